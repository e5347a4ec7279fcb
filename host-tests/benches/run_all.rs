//! What `Simulation::run_all` costs for the same work among 10 programs and among 100.
//!
//! `cargo bench -p bareverbs-host-tests --bench run_all` runs itself under callgrind, and fails if
//! the larger simulation takes a fifth more instructions.

use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bareverbs::{Address, Config, Connection, Error, Node, Options};
use bareverbs_sim::{CardType, Host, LinkLayer, SimCard, SimPlatform, Simulation};

const PROGRAMS: [usize; 2] = [10, 100];
const MOST_GROWTH: f64 = 1.2;
/// Shared among the pairs that are busy.
const ROUND_TRIPS: usize = 2000;
const TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than the busy pairs take.
const IDLE_TIME: Duration = Duration::from_millis(50);

type End = (Node<SimPlatform>, Connection<SimPlatform>);

fn connect(card: &SimCard, server: Address, listens: bool) -> Result<End, Error> {
    let mut node = Node::start(card.platform(), &Config::minimal())?;
    let listener = node.listen(server)?;
    node.wait_active(TIMEOUT)?;
    let mut connection = node.open(&Options::new())?;
    connection.receive(node.buffer(64)?)?;
    if listens {
        let request = node.wait_request(listener, TIMEOUT)?;
        node.accept(&request, &connection, b"")?;
    } else {
        node.connect(&connection, server, b"")?;
    }
    node.wait_connected(&connection, TIMEOUT)?;
    Ok((node, connection))
}

/// Every step is taken inside a pause of this function, on one thread or another.
#[inline(never)]
fn measured_program((node, connection): &mut End, begins: bool, messages: usize) -> Result<()> {
    if messages == 0 {
        let idled = node.wait_closed(&*connection, IDLE_TIME);
        ensure!(matches!(idled, Err(Error::TimedOut(_))), "{idled:?}");
    }
    for _ in 0..messages {
        if begins {
            connection.send(b"ping")?;
        }
        let buffer = loop {
            if let Some(buffer) = connection.wait(node, TIMEOUT)?.into_buffer() {
                break buffer;
            }
        };
        connection.receive(buffer).map_err(Error::from)?;
        if !begins {
            connection.send(b"pong")?;
        }
    }
    Ok(())
}

fn work(programs: usize, busy: usize) -> Result<()> {
    let sim = Simulation::new(1);
    let model = || {
        sim.next_model(CardType::ConnectX3)
            .with_link(LinkLayer::Ethernet)
    };
    let cards = Vec::from_iter((0..programs).map(|_| sim.add_card_with(model(), Host::default())));
    for [first, second] in cards.as_chunks().0 {
        sim.connect(first, second);
    }
    let ends = sim.run_all(cards.iter().enumerate().map(|(index, card)| {
        let server = Address::gid(cards[index | 1].gid(1).into(), 7471);
        move || connect(card, server, index % 2 == 1)
    }));
    let mut ends = ends.into_iter().collect::<Result<Vec<_>, _>>()?;
    let outcomes = sim.run_all(ends.iter_mut().enumerate().map(|(index, end)| {
        let messages = if index < busy {
            2 * ROUND_TRIPS / busy
        } else {
            0
        };
        move || measured_program(end, index % 2 == 0, messages)
    }));
    outcomes.into_iter().collect()
}

fn instructions_per_round_trip(programs: usize, busy: usize) -> Result<f64> {
    let program = env::current_exe()?;
    let profile = program.with_extension("callgrind");
    let status = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--collect-atstart=no"])
        .arg("--toggle-collect=*measured_program")
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(program)
        .args(["--work", &programs.to_string(), &busy.to_string()])
        .status()
        .context("cannot run valgrind: is it installed?")?;
    ensure!(status.success(), "the work failed: {status}");
    let profile = fs::read_to_string(profile)?;
    let total = profile.lines().find_map(|it| it.strip_prefix("totals: "));
    let total: u64 = total.context("the profile has no total")?.parse()?;
    ensure!(total > 0, "callgrind counted nothing");
    Ok(total as f64 / ROUND_TRIPS as f64)
}

fn main() -> Result<()> {
    if let [_, flag, programs, busy] = &Vec::from_iter(env::args())[..]
        && flag == "--work"
    {
        return work(programs.parse()?, busy.parse()?);
    }
    let [few, many] = PROGRAMS;
    println!("{:32}{few:>10}{many:>10}", "instructions per round trip");
    let mut growth = 0.0;
    for (name, most_busy) in [("one pair is busy", 2), ("every pair is busy", many)] {
        let [few, many] =
            PROGRAMS.map(|count| instructions_per_round_trip(count, count.min(most_busy)));
        let (few, many) = (few?, many?);
        println!("{name:32}{few:10.0}{many:10.0}");
        growth = f64::max(growth, many / few);
    }
    ensure!(
        growth <= MOST_GROWTH,
        "{many} programs cost {growth:.2} times as much as {few}"
    );
    Ok(())
}
