//! What a wake-up and an idle second cost when 10 tasks wait, and when 10,000 do.
//!
//! `cargo bench -p bareverbs-host-tests --bench wakeups` runs itself under callgrind, and counts the
//! instructions of every task of both nodes, less those of the simulator beneath them.

#[path = "scale/callgrind.rs"]
mod callgrind;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bareverbs::asynch::AsyncConnection;
use bareverbs::{Address, Config, Error, Node, Options};
use bareverbs_host_tests::executor::Executor;
use bareverbs_sim::{CardType, Host, SimPlatform, Simulation};
use futures_util::future::try_join;

use crate::callgrind::end_of_step;

const COUNTS: [usize; 2] = [10, 10_000];
/// One waits for the connection's end, one for a request, and the rest for its messages.
const TASKS_PER_CONNECTION: usize = 10;
const MESSAGES: usize = 500;
const IDLE_SECONDS: usize = 20;
const TOLERANCE: f64 = 0.2;
const FLAG: &str = "--tasks=";

async fn take_messages(
    connection: AsyncConnection<SimPlatform>,
    taken: Rc<Cell<usize>>,
) -> Result<(), Error> {
    while let Some(buffer) = connection.receive().await?.into_buffer() {
        taken.set(taken.get() + 1);
        connection.post_receive(buffer)?;
    }
    Ok(())
}

fn work(count: usize) -> Result<()> {
    let (sim, connections) = (Simulation::new(1), count / TASKS_PER_CONNECTION);
    let host = || Host::default().without_store_checks();
    let cards = [(); 2].map(|()| sim.add_card_with(sim.next_model(CardType::ConnectX3), host()));
    sim.connect(&cards[0], &cards[1]);
    let (mut tasks, config) = (
        Executor::new(&sim),
        Config::for_connections(connections as u32 + 1),
    );
    let client = tasks.share(Node::start(
        cards[0].platform(),
        &config.subnet_manager(true),
    )?);
    let server = tasks.share(Node::start(cards[1].platform(), &config)?);
    let address = Address::gid(cards[1].gid(1).into(), 7471);
    let listener = Rc::new(server.listen(address)?);

    let (mut senders, taken) = (Vec::new(), Rc::new(Cell::new(0)));
    let mut receivers = Vec::new();
    for _ in 0..connections {
        let (client, server, listener) = (client.clone(), server.clone(), listener.clone());
        let (near, far) = tasks.block_on(async move {
            try_join(client.active(), server.active()).await?;
            // Keep-alive is work for each connection, whether or not a task waits on it.
            let options = Options::new()
                .send_depth(2)
                .receive_depth(2)
                .keep_alive(None);
            let (near, far) = try_join(client.open(&options), server.open(&options)).await?;
            far.post_receive(server.buffer(8)?)?;
            let accepting = async { far.accept(&listener.request().await?, b"").await };
            try_join(near.connect(address, b""), accepting).await?;
            Ok::<_, Error>((near, far))
        })?;
        senders.push(near);
        receivers.push(far);
    }
    for far in receivers {
        for _ in 2..TASKS_PER_CONNECTION {
            tasks.spawn(take_messages(far.clone(), taken.clone()));
        }
        let listener = listener.clone();
        tasks.spawn(async move { listener.request().await });
        tasks.spawn(async move { far.closed().await });
    }
    tasks.run_for(Duration::from_secs(30));
    end_of_step("start", 0);

    let senders = Rc::new(senders);
    let ends = senders.clone();
    tasks.block_on(async move {
        for near in ends.iter().cycle().take(MESSAGES) {
            near.send(b"wake up").await?;
        }
        Ok::<_, Error>(())
    })?;
    tasks.run_for(Duration::from_millis(1));
    ensure!(
        taken.get() == MESSAGES,
        "{} messages were taken",
        taken.get()
    );
    end_of_step("wake-up", 2 * MESSAGES);

    tasks.run_for(Duration::from_secs(IDLE_SECONDS as u64));
    end_of_step("idle_second", 2 * IDLE_SECONDS);
    // Closing a thousand connections would only take callgrind's time.
    std::process::exit(0)
}

fn main() -> Result<()> {
    if let Some(count) = std::env::args().find_map(|it| it.strip_prefix(FLAG)?.parse().ok()) {
        return work(count);
    }
    let measure = |count| callgrind::measure("*executor::poll_task", &format!("{FLAG}{count}"));
    let (few, many) = (measure(COUNTS[0])?, measure(COUNTS[1])?);
    println!(
        "{:<32}{:>10}{:>10}{:>9}",
        "instructions, with tasks", COUNTS[0], COUNTS[1], "change"
    );
    let mut is_flat = few.len() == 2;
    for ((key, few), (_, many)) in few.into_iter().zip(many) {
        let change = many / few - 1.0;
        println!("{key:<32}{few:>10.0}{many:>10.0}{:>+8.1}%", change * 100.0);
        is_flat &= change.abs() <= TOLERANCE;
    }
    ensure!(
        is_flat,
        "a cost changed by more than {}%",
        TOLERANCE * 100.0
    );
    Ok(())
}
