//! Whatever sleeps is woken by what it waits for. A node wakes by itself every 100 ms, so in virtual
//! time a lost wake-up shows as a delay.

mod node;
mod races;
mod workers;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bareverbs::{Completion, Error, Instant, Options};
use bareverbs_sim::{Fault, SimCard, Simulation};

use crate::pair::{Connection, LIMIT, Pair, SimNode};

/// Far more than a message takes, and far less than a lost wake-up.
const PROMPT: Duration = Duration::from_micros(500);
const MESSAGE: usize = 8;

/// Set once a test's main program has ended, however it did.
#[derive(Default)]
struct Done(AtomicBool);

impl Done {
    fn get(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// A client's end and a server's, which has `receives` posted.
fn connected(pair: &mut Pair, options: &Options, receives: usize) -> (Connection, Connection) {
    let client = pair.client.open(&Options::new().inline(8)).unwrap();
    let mut server = pair.server.open(&options.clone().inline(8)).unwrap();
    for _ in 0..receives {
        server
            .receive(pair.server.buffer(MESSAGE).unwrap())
            .unwrap();
    }
    pair.join(&client, &server);
    pair.run_for(Duration::from_millis(10));
    (client, server)
}

fn send_the_time(sim: &Simulation, connection: &mut Connection) {
    while connection.poll().is_some() {}
    connection
        .send(&sim.now().as_nanos().to_le_bytes())
        .unwrap();
}

/// How long ago [`send_the_time`] sent the message.
fn delay(sim: &Simulation, completion: &Completion) -> Duration {
    let sent = completion.buffer().unwrap()[..].try_into().unwrap();
    sim.now()
        .since(Instant::from_nanos(u64::from_le_bytes(sent)))
}

/// Has the card fail and be reset, after which its sets complete their requests themselves.
fn fail_card(card: &SimCard, node: &mut SimNode) {
    card.inject(Fault::FatalError);
    let failure = node.wait_for(LIMIT, "the reset", |_| Ok(None::<()>));
    assert!(matches!(failure, Err(Error::Device(_))), "{failure:?}");
}

/// Polls and sleeps until `done`, and counts the polls.
fn keep_running(node: &mut SimNode, done: &Done) -> u32 {
    let mut polls = 0;
    while !done.get() {
        let next = node.poll(node.now());
        polls += 1;
        node.sleep(next).unwrap();
    }
    polls
}

/// Runs `peer` and `worker` to their ends beside the node's own thread, and counts its polls.
fn beside_node(
    sim: &Simulation,
    node: &mut SimNode,
    peer: impl FnOnce() + Send,
    worker: impl FnOnce() + Send,
) -> u32 {
    let (done, mut polls) = (Done::default(), 0);
    let programs: [Box<dyn FnOnce() + Send>; 3] = [
        Box::new(|| polls = keep_running(node, &done)),
        Box::new(peer),
        Box::new(|| {
            worker();
            done.0.store(true, Relaxed);
        }),
    ];
    sim.run_all(programs);
    polls
}
