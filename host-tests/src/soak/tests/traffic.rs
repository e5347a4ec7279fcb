//! The checks on channels, shared receives and datagrams.

use std::time::Duration;

use bareverbs::driver::queue::GRH_LEN;

use super::{World, assert_failed, sabotaged};
use crate::soak::program::Traffic;
use crate::soak::program::endpoint::{ECHO, STRANGER, datagram, inspect};
use crate::soak::rack::Mix;

#[track_caller]
fn assert_caught(reason: &str, harm: impl FnOnce(&mut World)) {
    assert_failed(reason, sabotaged(Mix::from_fn(|| true), harm));
}

fn posted(world: &mut World) -> &mut Vec<usize> {
    &mut world.stations[0].program.pool.as_mut().unwrap().posted
}

#[test]
fn a_shared_receive_that_the_card_has_lost_is_caught() {
    assert_caught("1 of them never complete", |world| posted(world).push(0));
}

#[test]
fn a_shared_receive_that_was_not_posted_is_caught() {
    assert_caught("a shared receive completed twice", |world| {
        posted(world)[0] += 1;
    });
}

#[test]
fn a_message_on_a_channel_that_nobody_sent_is_caught() {
    assert_caught("damaged, twice or out of turn", |world| {
        for _ in 0..20 {
            world.undergo_closings();
            world.expect_traffic("a channel");
            for end in &mut world.stations[0].program.ends {
                if let Traffic::Channel(messages) = &mut end.traffic {
                    let _ = messages.channel.send(b"no message of the ledger's");
                }
            }
        }
    });
}

#[test]
fn a_datagram_that_is_damaged_or_somebody_elses_is_caught() {
    let echo = datagram(ECHO, STRANGER, 1, 100);
    for (reason, bytes) in [("arrived damaged", &echo[..99]), ("went astray", &echo)] {
        assert_caught(reason, |world| {
            world.send_from_nowhere(0, bytes);
            world.run(Duration::from_millis(1), |_| false);
        });
    }
}

#[test]
#[should_panic = "old contents"]
fn a_datagram_that_shows_what_its_buffer_held_before_is_caught() {
    inspect(&[&[0xfd; GRH_LEN][..], &datagram(ECHO, 0, 1, 100)].concat());
}
