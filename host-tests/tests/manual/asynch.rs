use bareverbs::{Address, ChannelOptions, Config, ConnectionId, Error, Node, Options, SrqOptions};
use bareverbs_host_tests::executor::Executor;
use bareverbs_manual::block;
use bareverbs_sim::{CardType, SimPlatform, Simulation};
use futures_util::future::join;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::Outcome;

type Shared = bareverbs::tokio::AsyncNode<SimPlatform>;

async fn echo(node: Shared) -> Outcome {
    block!("docs/async.md", "tokio::io::copy");
}

async fn greet(node: &Shared, address: Address) -> Outcome<Vec<u8>> {
    block!("docs/async.md", "try_join");
    Ok(answer.buffer().unwrap().to_vec())
}

async fn answer(node: &Shared, address: Address) -> Outcome {
    let listener = node.listen(address)?;
    node.active().await?;
    block!("docs/async.md", "create_srq");
    client.send(message.into_buffer().unwrap()).await?;
    client.closed().await?;
    Ok(())
}

#[tokio::test]
async fn the_page_s_programs_run_in_an_async_test() -> Outcome {
    block!("docs/testing.md", "Simulation::real_time(7)");
    let ((), answer) = tokio::try_join!(answer(&far, address), greet(&near, address))?;
    assert_eq!(answer, b"hello");

    tokio::spawn(echo(far));
    // On this one thread it has begun to listen after that.
    tokio::task::yield_now().await;
    let mut stream = near
        .connect_channel(address, &ChannelOptions::new())
        .await?;
    stream.write_all(b"again").await?;
    stream.shutdown().await?;
    let mut echoed = String::new();
    stream.read_to_string(&mut echoed).await?;
    assert_eq!(echoed, "again");
    Ok(())
}

#[test]
fn a_node_runs_on_any_executor_s_timer() -> Result<(), Error> {
    use bareverbs::asynch::AsyncNode;

    let sim = Simulation::new(1);
    let [card, peer] = crate::rig::cabled(&sim);
    let node = Node::start(card.platform(), &Config::new())?;
    let mut tasks = Executor::new(&sim);
    tasks.share(Node::start(
        peer.platform(),
        &Config::new().subnet_manager(true),
    )?);
    let clock = tasks.clock();
    tasks.block_on(async move {
        let sleep_until = |time| clock.until(time);
        block!("docs/async.md", "node.run(");
        stopped.and(worked)
    })
}
