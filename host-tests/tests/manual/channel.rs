use bareverbs::{Channel, ChannelOptions, Config, Received};
use bareverbs_manual::block;
use bareverbs_sim::Simulation;

use crate::rig::*;

#[test]
fn a_message_is_sent_and_its_answer_awaited() -> Outcome {
    let sim = Simulation::new(1);
    let [near, far] = cabled(&sim);
    let (address, timeout) = (service(far.gid(1)), TIMEOUT);
    let ask = || -> Outcome {
        let mut node = client(near.platform(), &Config::new())?;
        block!("docs/channel.md", "channel.connect(&mut node, address)");
        Ok(node.shutdown()?)
    };
    let answer = || -> Outcome {
        let (mut node, listener) = server(far.platform())?;
        let request = node.wait_request(listener, TIMEOUT)?;
        let mut channel = Channel::open(&mut node, &ChannelOptions::new())?;
        channel.accept(&mut node, &request)?;
        let message = channel.wait_receive(&mut node, TIMEOUT)?;
        assert!(matches!(message, Received::Message(b"hello")));
        channel.send(b"welcome")?;
        node.wait_closed(&channel, TIMEOUT)?;
        Ok(())
    };
    let (asked, answered) = sim.run_both(ask, answer);
    asked.and(answered)
}
