//! The multi-threaded runtime, on cards that run in real time.

use std::io::{ErrorKind, Result};

use bareverbs::tokio::{AsyncNode, spawn};
use bareverbs::{Address, ChannelOptions, Config, Node};
use bareverbs_sim::{CardType, SimCard, SimPlatform, Simulation};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::pair::{SERVICE, pattern};

/// The client, the server, and the server's address.
async fn nodes(sim: &Simulation) -> Result<([SimCard; 2], [AsyncNode<SimPlatform>; 2], Address)> {
    let cards = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
    sim.connect(&cards[0], &cards[1]);
    let config = Config::for_connections(16);
    let client = spawn(Node::start(cards[0].platform(), &config)?)?;
    let server = spawn(Node::start(
        cards[1].platform(),
        &config.subnet_manager(true),
    )?)?;
    tokio::try_join!(client.active(), server.active())?;
    let address = Address::service(cards[1].gid(1).into(), SERVICE);
    Ok((cards, [client, server], address))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn streams_are_echoed_across_threads_and_dropping_all_stops_the_cards() -> Result<()> {
    let sim = Simulation::real_time(1);
    let (cards, [client, server], address) = nodes(&sim).await?;
    let listener = server.listen(address)?;
    let mut tasks = JoinSet::new();
    for len in (0..8).map(|step| step * 30_000) {
        let client = client.clone();
        tasks.spawn(async move {
            let stream = client
                .connect_channel(address, &ChannelOptions::new())
                .await?;
            let ((mut reader, mut writer), mut echo) = (stream.split(), Vec::new());
            let writing = tokio::spawn(async move {
                writer.write_all(&pattern(len)).await?;
                writer.shutdown().await
            });
            reader.read_to_end(&mut echo).await?;
            assert!(echo == pattern(len));
            writing.await?
        });
        let (server, request) = (server.clone(), listener.request().await?);
        tasks.spawn(async move {
            let mut stream = server
                .accept_channel(&request, &ChannelOptions::new().window(2))
                .await?;
            tokio::io::copy(&mut stream.reader, &mut stream.writer).await?;
            stream.shutdown().await
        });
    }
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;

    drop((listener, client, server));
    for _ in 0..3000 {
        if cards.iter().all(|card| card.memory_in_use().is_empty()) {
            return Ok(());
        }
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    panic!("the nodes outlive their handles");
}

#[tokio::test]
async fn errors_have_the_usual_kinds() -> Result<()> {
    let sim = Simulation::real_time(1);
    let (_cards, [client, _server], address) = nodes(&sim).await?;
    let refusal = client
        .connect_channel(address, &ChannelOptions::new())
        .await
        .unwrap_err();
    assert_eq!(
        std::io::Error::from(refusal).kind(),
        ErrorKind::ConnectionRefused
    );
    Ok(())
}

#[test]
fn a_handle_that_outlives_its_runtime_fails_and_does_not_wait() -> Result<()> {
    let sim = Simulation::real_time(1);
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
    };
    let (_cards, [client, _server], address) = runtime()?.block_on(nodes(&sim))?;
    runtime()?.block_on(async {
        let connected = client
            .connect_channel(address, &ChannelOptions::new())
            .await;
        assert_eq!(
            connected.unwrap_err(),
            bareverbs::DeviceError::NotRunning.into()
        );
        Ok(client.shutdown().await?)
    })
}
