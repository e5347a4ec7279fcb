use bareverbs::asynch::AsyncChannel;
use bareverbs::{ChannelError, ChannelOptions, Closed, Error, Received};
use embedded_io_async::{Read, Write};

use super::*;
use crate::pair::pattern;

/// The client's end and the server's.
pub(super) fn channels(rig: &mut Rig<'_>, window: u16) -> [AsyncChannel<SimPlatform>; 2] {
    let (client, server, listener) = (rig.client.clone(), rig.server.clone(), rig.listener.clone());
    let (address, options) = (rig.address, ChannelOptions::new().window(window));
    rig.tasks.block_on(async move {
        let accepting = async {
            server
                .accept_channel(&listener.request().await?, &options)
                .await
        };
        let (near, far) = join(client.connect_channel(address, &options), accepting).await;
        [near.unwrap(), far.unwrap()]
    })
}

async fn read_to_end(mut from: impl Read<Error = Error>) -> Result<Vec<u8>, Error> {
    let (mut all, mut part) = (Vec::new(), [0; 3000]);
    while let count @ 1.. = from.read(&mut part).await? {
        all.extend(&part[..count]);
    }
    Ok(all)
}

#[test]
fn halves_in_four_tasks_carry_bytes_both_ways_and_a_dropped_writer_ends_them() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let readers = channels(&mut rig, 2).map(|channel| {
        let (mut reader, mut writer) = channel.split();
        cancel(reader.read(&mut [0; 8]));
        rig.tasks
            .spawn(async move { writer.write_all(&pattern(50_000)).await.unwrap() });
        rig.tasks.spawn(read_to_end(reader))
    });
    let started = sim.now();
    assert!(
        readers
            .iter()
            .all(|task| rig.tasks.finish(task) == Ok(pattern(50_000)))
    );
    assert!(sim.now().since(started) < MOMENT);
}

#[test]
fn a_channel_that_is_dropped_with_no_credit_still_ends_unless_the_peer_never_reads() {
    for (delay, expected) in [(1, Ok(b"all".to_vec())), (20, Err(Closed::ByPeer.into()))] {
        let sim = Simulation::new(1);
        let mut rig = Rig::new(&sim);
        let [mut near, far] = channels(&mut rig, 1);
        rig.tasks
            .block_on(async move { near.write_all(b"all").await })
            .unwrap();
        rig.tasks.run_for(Duration::from_secs(delay));
        assert_eq!(rig.tasks.block_on(read_to_end(far)), expected);
    }
}

#[test]
fn a_large_message_is_offered_and_fetched() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let [mut near, mut far] = channels(&mut rig, 4);
    let (client, server) = (rig.client.clone(), rig.server.clone());
    let sent = rig.tasks.spawn(async move {
        let message = filled(&client, &pattern(100_000));
        let message = client
            .expose(near.writer.pd(), message, Access::REMOTE_READ)
            .await?;
        near.writer.offer(message.remote()).await?;
        near.writer.flushed().await?;
        near.disconnect().await
    });
    let _far = rig.tasks.block_on(async move {
        let is_offer = far
            .reader
            .receive(|next| matches!(next, Received::Offer(100_000)));
        assert_eq!(is_offer.await, Ok(true));
        far.reader.fetch(server.buffer(100_000).unwrap()).unwrap();
        let is_whole =
            |next: Received<'_>| matches!(next, Received::Fetched(got) if *got == pattern(100_000));
        assert_eq!(far.reader.receive(is_whole).await, Ok(true));
        far
    });
    assert_eq!(rig.tasks.finish(&sent), Ok(Closed::Here));
}

#[test]
fn a_peer_that_is_no_channel_is_turned_away() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let near = rig.open(&rig.client.clone(), &Options::new());
    let (server, listener, address) = (rig.server.clone(), rig.listener.clone(), rig.address);
    let (connected, accepted) = rig.tasks.block_on(async move {
        let accepting = async {
            server
                .accept_channel(&listener.request().await?, &ChannelOptions::new())
                .await
        };
        join(near.connect(address, b"hello"), accepting).await
    });
    assert!(matches!(connected, Err(Error::Closed(Closed::Rejected(_)))));
    assert_eq!(accepted.unwrap_err(), ChannelError::NotAChannel.into());
}

#[test]
fn a_request_whose_place_was_taken_meanwhile_is_rejected_and_a_dropped_place_is_waited_for() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    let (client, server, listener) = (rig.client.clone(), rig.server.clone(), rig.listener.clone());
    let (address, options) = (rig.address, ChannelOptions::new());
    rig.tasks.block_on(async move {
        let serving = async {
            let (request, mut others) = (listener.request().await.unwrap(), Vec::new());
            while let Ok(other) = server.open(&Options::new()).await {
                others.push(other);
            }
            assert!(server.accept_channel(&request, &options).await.is_err());
            others.pop();
            server.open(&Options::new()).await.unwrap();
        };
        let (connected, ()) = join(client.connect_channel(address, &options), serving).await;
        assert!(matches!(connected, Err(Error::Closed(Closed::Rejected(_)))));
    });
}
