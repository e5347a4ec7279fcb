use std::os::fd::AsRawFd;
use std::time::Duration;

use bareverbs::{Config, Error, Notifier};
use bareverbs_manual::block;
use bareverbs_sim::Simulation;

use crate::rig::*;

/// Gives `receive` a connection on cards that work by themselves, and checks the message that it gets.
fn receives_a_message(receive: fn(SimNode, Connection) -> Outcome<Vec<u8>>) -> Outcome {
    let sim = Simulation::real_time(1);
    let [near, far] = cabled(&sim);
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            let (node, connection) = accept(far.platform())?;
            receive(node, connection)
        });
        let mut node = client(near.platform(), &Config::minimal())?;
        let mut connection = connect(&mut node, service(far.gid(1)))?;
        // So that the server is asleep.
        std::thread::sleep(Duration::from_millis(20));
        connection.send(filled(&mut node, b"wake up")?)?;
        node.wait_closed(&connection, TIMEOUT)?;
        assert_eq!(server.join().unwrap()?, b"wake up");
        Ok(())
    })
}

#[test]
fn the_event_loop_gets_its_message() -> Outcome {
    receives_a_message(|mut node, mut connection| {
        block!("docs/sleeping.md", "libc::poll(");
        Ok(message.buffer().unwrap().to_vec())
    })
}

#[test]
fn the_worker_gets_its_message() -> Outcome {
    receives_a_message(|mut node, mut connection| {
        block!("docs/sleeping.md", "thread::spawn");
        node.wait_for(TIMEOUT, "the worker", |_| {
            Ok(worker.is_finished().then_some(()))
        })?;
        Ok(worker.join().unwrap()?.buffer().unwrap().to_vec())
    })
}
