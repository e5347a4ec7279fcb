//! The fuzz target of the protocols. It needs no card, so tests and the fuzzer build it as a module
//! of the crate.
//!
//! An input is a byte that chooses the URL, and then all that the target says: pieces with their
//! length in front, each a message or the data of a command.

extern crate std;

use core::time::Duration;
use std::string::ToString;
use std::vec::Vec;
use std::{format, vec};

use bareverbs::driver::{Guid, RemoteKey};
use bareverbs::{Instant, RemoteSlice};

use crate::session::{
    Command, Context, Data, Direction, Nexus, Operation, SCRATCH_LEN, Session, Step, Tag,
};
use crate::{Chap, Error, Options, Url};

/// The target is called `a`, and an iSER one may ask for the user `u` with the secret `s`.
pub const URLS: [&str; 7] = [
    "nvme+rdma://10.0.0.1",
    "nvme+rdma://10.0.0.1/a",
    "nvme+rdma://10.0.0.1/a/1",
    "iser://10.0.0.1",
    "iser://10.0.0.1/a",
    "iser://10.0.0.1/a/1",
    "iser://10.0.0.1/a/300",
];

/// Given a request and its data, a target gives data and a message. `None` for the request is a
/// new connection.
pub type Target<'a> = &'a mut dyn FnMut(Option<&[u8]>, &[u8]) -> (Vec<u8>, Vec<u8>);

/// Takes any bytes, and panics if a promise is broken. Says whether the session reached its goal.
pub fn run(input: &[u8]) -> usize {
    let (&choice, mut rest) = input.split_first().unwrap_or((&0, &[]));
    let mut piece = || {
        let (len, tail) = rest.split_first_chunk().unwrap_or((&[0; 2], &[]));
        let piece;
        (piece, rest) = tail.split_at(tail.len().min(u16::from_le_bytes(*len).into()));
        piece.to_vec()
    };
    let outcome = converse(choice, &mut |request, _| match request {
        Some(_) => (piece(), piece()),
        None => Default::default(),
    });
    outcome.inspect_err(check_text).is_ok().into()
}

/// The input in which `target` says what it does to the host of one of the [`URLS`].
pub fn record(choice: u8, target: Target<'_>) -> Vec<u8> {
    let mut input = vec![choice];
    let outcome = converse(choice, &mut |request, data| {
        let (mut data, message) = target(request, data);
        data.truncate(
            data.iter()
                .rposition(|&byte| byte != 0)
                .map_or(0, |it| it + 1),
        );
        for piece in [&data, &message].into_iter().filter(|_| request.is_some()) {
            input.extend((piece.len() as u16).to_le_bytes().iter().chain(piece));
        }
        (data, message)
    });
    assert_eq!(outcome, Ok(()));
    input
}

fn check_text(shown: &impl ToString) {
    let text = shown.to_string();
    assert!(text.bytes().all(|it| matches!(it, b' '..=b'~')), "{text:?}");
}

/// Does for a session what its link would, with one read once it is ready.
fn converse(choice: u8, target: Target<'_>) -> Result<(), Error> {
    let url: Url = URLS[usize::from(choice) % URLS.len()].parse().unwrap();
    let options = Options::new().chap(Chap::new("u", b"s")?);
    let nexus = &Nexus {
        url,
        options,
        isid: [0x80; 6],
        fence: None,
    };
    let mut session = Session::new(nexus, Guid::new(1));
    let cx = &mut Context {
        nexus,
        now: Instant::ZERO,
        scratch: &mut vec![0; SCRATCH_LEN],
        found: &mut |url| {
            check_text(&url);
            assert_eq!(format!("{url}").parse(), Ok(url));
        },
    };
    let remote = |len| RemoteSlice {
        address: 0,
        len: len as u64,
        key: RemoteKey::new(1),
    };
    // Only the link's deadline ends a target's stalling.
    while cx.now < Instant::ZERO + Duration::from_secs(30) && !session.is_over() {
        if let Some(info) = session.disk().cloned() {
            [&info.model, &info.serial].into_iter().for_each(check_text);
            check_text(&info.id);
            assert!(
                info.block_size >= 512 && info.max_transfer >= info.block_size && info.depth > 0
            );
            let read = Command {
                operation: Operation::Read,
                block: 0,
                blocks: 1,
            };
            let mut capsule = session.encode(Tag::first(1), read);
            session.attach(
                &mut capsule,
                Direction::FromTarget,
                remote(info.block_size as usize),
            );
            let answer = session.receive(&target(Some(&capsule), &[]).1, &mut [])?;
            answer.map_or(Ok(()), |answer| answer.outcome)?;
            session.close();
            return Ok(());
        }
        let (mut capsule, data) = match session.step(cx, Tag::default())? {
            Step::Exchange(_, capsule, data) => (capsule, data),
            Step::Connect(..) => {
                target(None, &[]);
                continue;
            }
            Step::Receive { .. } => continue,
            Step::Wait(until) => {
                cx.now = until;
                continue;
            }
        };
        if let Data::Keyed(direction, len) = data {
            session.attach(&mut capsule, direction, remote(len));
        }
        let (mut read, mut message) = match data {
            Data::Appended(len) => target(Some(&[&capsule, &cx.scratch[..len]].concat()), &[]),
            Data::Keyed(Direction::ToTarget, len) => target(Some(&capsule), &cx.scratch[..len]),
            _ => target(Some(&capsule), &[]),
        };
        if let Data::Keyed(Direction::FromTarget, len) = data {
            read.resize(len, 0);
            cx.scratch[..len].copy_from_slice(&read);
        }
        let text_len = SCRATCH_LEN * usize::from(matches!(data, Data::Appended(_)));
        let answer = loop {
            match session.receive(&message, &mut cx.scratch[..text_len])? {
                Some(answer) => break answer,
                None => message = target(Some(&session.take_pong().unwrap_or_default()), &[]).1,
            }
        };
        session.conclude(cx, answer.outcome)?;
    }
    session.is_over().then_some(()).ok_or(session.stall())
}

#[cfg(test)]
#[test]
fn no_change_to_what_a_target_says_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for choice in 0..URLS.len() as u8 {
        let seed = record(
            choice,
            &mut bareverbs_mock_targets::scripted(URLS[usize::from(choice)]),
        );
        assert_eq!(run(&seed), 1);
        let successes = (0..300).map(|_| {
            let mut input = seed.clone();
            for _ in 0..random.u8(1..6) {
                input[random.usize(1..seed.len())] = [0, 0xff, random.u8(..)][random.usize(..3)];
            }
            run(&input)
        });
        assert!(successes.sum::<usize>() < 300);
    }
}
