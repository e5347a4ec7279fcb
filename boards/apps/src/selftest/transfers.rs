//! Each operation of a reliable connection.

use core::iter::repeat_n;

use bareverbs::driver::Feature;
use bareverbs::hal::Platform;
use bareverbs::{Access, Request};

use super::Fault;
use super::rig::{
    DEPTH, EVERY_RIGHT, LONG, Rig, SHORT, expect, pattern, received, verify, verify_exposed,
};

const IMMEDIATE: u32 = 0x1234_5678;
const INLINE: usize = 24;

pub(super) async fn send<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    let mut pair = rig.reliable().await?;
    rig.exchange(&mut pair, 1, SHORT).await?;
    rig.exchange(&mut pair, 2, LONG).await
}

/// A lone inline request may go to the card by BlueFlame, which has two buffers that take turns.
pub(super) async fn inline<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    let mut pair = rig.reliable().await?;
    for (seed, len) in [(3, INLINE), (4, 1), (5, 0)] {
        let bytes = rig.patterned(seed, INLINE)?;
        pair.set.receive(pair.far, 0, rig.blank(SHORT)?)?;
        pair.set
            .post(pair.near, Request::send(&bytes[..len]).immediate(IMMEDIATE))?;
        let message = rig.delivery(&mut pair.set).await?;
        verify(received(&message), seed, len)?;
        expect(message.immediate() == Some(IMMEDIATE), "immediate data")?;
    }
    Ok(())
}

pub(super) async fn lists<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    let mut pair = rig.reliable().await?;
    let whole = rig.patterned(6, LONG)?.freeze();
    let pieces = [
        whole.slice(0, 1)?,
        whole.slice(1, SHORT)?,
        whole.slice(1 + SHORT, LONG - SHORT - 1)?,
    ];
    pair.set
        .receive(pair.far, 0, [rig.blank(LONG - SHORT)?, rig.blank(SHORT)?])?;
    pair.set.post(pair.near, Request::send(pieces))?;
    let (mut expected, mut arrived) = (pattern(6), 0);
    while arrived < LONG {
        let completion = rig.success(&mut pair.set).await?;
        for &byte in received(&completion)
            .iter()
            .filter(|_| completion.is_receive())
        {
            if Some(byte) != expected.next() {
                return Err(Fault::Data(arrived));
            }
            arrived += 1;
        }
    }
    Ok(())
}

pub(super) async fn write<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    let mut pair = rig.reliable().await?;
    let blank = rig.blank(LONG + 2 * SHORT)?;
    let target = rig.expose(blank, Access::REMOTE_WRITE).await?;
    let middle = target
        .remote()
        .slice(SHORT as u64, LONG as u64)
        .ok_or(Fault::Wrong("size of region"))?;
    pair.set
        .post(pair.near, Request::write(rig.patterned(7, LONG)?, middle))?;
    rig.success(&mut pair.set).await?;
    verify_exposed(&target, repeat_n(0, SHORT).chain(pattern(7).take(LONG)))?;

    pair.set.receive(pair.far, 0, ())?;
    pair.set.post(
        pair.near,
        Request::write(rig.patterned(8, LONG)?, middle).immediate(IMMEDIATE),
    )?;
    let notice = rig.delivery(&mut pair.set).await?;
    expect(
        notice.is_write() && notice.immediate() == Some(IMMEDIATE) && notice.len() == LONG,
        "notice of a write",
    )?;
    verify_exposed(&target, repeat_n(0, SHORT).chain(pattern(8).take(LONG)))
}

pub(super) async fn read<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    let mut pair = rig.reliable().await?;
    let bytes = rig.patterned(9, LONG)?;
    let source = rig
        .expose(bytes, Access::REMOTE_READ | Access::REMOTE_WRITE)
        .await?;
    pair.set
        .post(pair.near, Request::read(rig.blank(LONG)?, source.remote()))?;
    // Without the fence, this write could change what the read finds.
    pair.set.post(
        pair.near,
        Request::write(rig.patterned(10, LONG)?, source.remote()).fence(),
    )?;
    verify(received(&rig.success(&mut pair.set).await?), 9, LONG)?;
    rig.success(&mut pair.set).await?;
    verify_exposed(&source, pattern(10).take(LONG))
}

/// Each value has eight equal bytes, so that the byte order of the card's arithmetic plays no part.
pub(super) async fn atomics<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    const WORD: usize = size_of::<u64>();
    let word = |byte: u8| u64::from_ne_bytes([byte; WORD]);
    rig.require(Feature::Atomics)?;
    let mut pair = rig.reliable().await?;
    let mut start = rig.blank(WORD)?;
    start.fill(1);
    let counter = rig.expose(start, EVERY_RIGHT).await?;
    let remote = counter.remote();
    for (request, before, after) in [
        (Request::fetch_add(rig.blank(WORD)?, remote, word(2)), 1, 3),
        (
            Request::compare_swap(rig.blank(WORD)?, remote, word(9), word(4)),
            3,
            3,
        ),
        (
            Request::compare_swap(rig.blank(WORD)?, remote, word(3), word(5)),
            3,
            5,
        ),
    ] {
        pair.set.post(pair.near, request)?;
        expect(
            received(&rig.success(&mut pair.set).await?) == [before; WORD],
            "original value",
        )?;
        expect(counter.read_u64(0)? == word(after), "new value")?;
    }
    Ok(())
}

/// Enough requests to go round the send ring and the completion ring, where owner bits flip.
pub(super) async fn batch<P: Platform>(rig: &mut Rig<'_, P>) -> Result<(), Fault> {
    const ROUNDS: usize = 160;
    const EACH: usize = DEPTH as usize / 4;
    let mut pair = rig.reliable().await?;
    let blank = rig.blank(ROUNDS * EACH)?;
    let target = rig.expose(blank, Access::REMOTE_WRITE).await?;
    let mut bytes = (0..).zip(pattern(11));
    for round in 0..ROUNDS {
        let mut batch = pair.set.batch(pair.near)?;
        for (index, (offset, byte)) in (1..=EACH).zip(&mut bytes) {
            let (byte, place) = (
                [byte],
                target
                    .remote()
                    .slice(offset, 1)
                    .ok_or(Fault::Wrong("size of region"))?,
            );
            let request = Request::write(&byte, place).id(offset);
            batch.post(if index < EACH {
                request.unsignalled()
            } else {
                request
            })?;
        }
        drop(batch);
        for id in round * EACH..(round + 1) * EACH {
            expect(
                rig.success(&mut pair.set).await?.id() == id as u64,
                "order of completions",
            )?;
        }
    }
    verify_exposed(&target, pattern(11))
}
