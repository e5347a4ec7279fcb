//! The ledger alone, told of things that must not happen.

use std::panic::catch_unwind;

use bareverbs::{Closed, Failure, Instant};

use crate::soak::ledger::{Exit, Ledger, Manner, WINDOW, Work};

const NOW: Instant = Instant::ZERO;

/// Plays `script` on the ledger of ends 0 and 1, which have met.
#[track_caller]
fn assert_refused(reason: &str, script: impl FnOnce(&mut Ledger) + std::panic::UnwindSafe) {
    let outcome = catch_unwind(|| {
        let mut ledger = Ledger::default();
        let (a, b) = (ledger.open(), ledger.open());
        ledger.meet(a, b);
        ledger.meet(b, a);
        script(&mut ledger);
        ledger.settle();
    });
    let panic = outcome.expect_err(reason);
    let found = panic.downcast_ref::<String>().unwrap();
    assert!(found.contains(reason), "{found}");
}

static BUFFER: &[u8] = &[0; WINDOW];

/// Posts a request of end 0's.
fn post(ledger: &mut Ledger, work: Work) -> &'static [u8] {
    ledger.posted(0, BUFFER.as_ptr().addr(), work);
    BUFFER
}

/// End 0 sends three messages, and `arrange` says what end 1 receives.
fn deliver(ledger: &mut Ledger, arrange: impl FnOnce(&mut Vec<Vec<u8>>)) {
    let mut messages = Vec::new();
    for id in 1..=3 {
        messages.push(ledger.next_message(0, 100));
        let buffer = post(ledger, Work::Send(100));
        ledger.completed(0, id, true, buffer);
    }
    arrange(&mut messages);
    for message in messages {
        ledger.arrived(1, Some(&message));
    }
}

#[test]
fn the_ledger_refuses_messages_that_are_lost_doubled_swapped_or_damaged() {
    const WRONG: &str = "damaged, twice or out of turn";
    assert_refused("3 deliveries, and 2 arrived", |ledger| {
        deliver(ledger, |all| all.truncate(2));
    });
    assert_refused(WRONG, |ledger| deliver(ledger, |all| drop(all.remove(1))));
    assert_refused(WRONG, |ledger| {
        deliver(ledger, |all| all.push(all[2].clone()))
    });
    assert_refused(WRONG, |ledger| deliver(ledger, |all| all.swap(1, 2)));
    assert_refused(WRONG, |ledger| deliver(ledger, |all| all[2][0] ^= 1));
    assert_refused("from a stranger", |ledger| {
        ledger.meet(0, 0);
        deliver(ledger, |_| {});
    });
}

#[test]
fn the_ledger_refuses_writes_and_reads_that_are_wrong() {
    assert_refused("write of end 0 was lost", |ledger| {
        let buffer = post(ledger, Work::Write(vec![1]));
        ledger.completed(0, 1, true, buffer);
        ledger.leave(1, Exit::PowerCut, vec![0; WINDOW]);
    });
    assert_refused("read the wrong bytes", |ledger| {
        let buffer = post(ledger, Work::Write(vec![1]));
        post(ledger, Work::Read);
        (1..=2).for_each(|id| ledger.completed(0, id, true, buffer));
    });
}

#[test]
fn the_ledger_refuses_completions_and_events_that_are_wrong() {
    assert_refused("completed twice", |ledger| {
        ledger.disturb();
        let buffer = post(ledger, Work::Read);
        (0..2).for_each(|_| ledger.completed(0, 1, false, buffer));
    });
    assert_refused("gave another buffer back", |ledger| {
        let buffer = post(ledger, Work::Read);
        ledger.completed(0, 1, false, &buffer[1..]);
    });
    assert_refused("overtook a failure", |ledger| {
        ledger.disturb();
        let [buffer, _] = [(); 2].map(|()| post(ledger, Work::Read));
        ledger.completed(0, 1, false, buffer);
        ledger.completed(0, 2, true, buffer);
    });
    assert_refused("a receive of end 1 completed twice", |ledger| {
        ledger.returned(1, BUFFER);
    });
    assert_refused("came up twice", |ledger| {
        (0..2).for_each(|_| ledger.connected(0, NOW))
    });
    assert_refused("ended twice", |ledger| {
        (0..2).for_each(|_| ledger.closed(0, Closed::Here, NOW))
    });
    assert_refused("after its end", |ledger| {
        ledger.closed(0, Closed::Here, NOW);
        post(ledger, Work::Read);
    });
}

#[test]
fn the_ledger_refuses_an_atomic_that_is_done_twice_or_not_at_all() {
    assert_refused("found the wrong word", |ledger| {
        let word = 5u64.to_ne_bytes();
        ledger.posted(0, word.as_ptr().addr(), Work::Atomic(5));
        ledger.completed(0, 1, true, &word);
    });
    assert_refused("write of end 0 was lost", |ledger| {
        let buffer = post(ledger, Work::Atomic(5));
        ledger.completed(0, 1, true, &buffer[..8]);
        ledger.leave(1, Exit::PowerCut, vec![0; WINDOW]);
    });
}

#[test]
fn the_ledger_refuses_a_channel_that_ends_early_or_is_flushed_early() {
    assert_refused("out of turn", |ledger| {
        ledger.sent(0, Some(0));
        ledger.sent(0, None);
        ledger.arrived(1, None);
    });
    assert_refused("1 deliveries, and 0 arrived", |ledger| {
        ledger.sent(0, Some(1));
        ledger.flushed(0);
    });
}

#[test]
fn the_ledger_refuses_endings_that_nothing_explains() {
    for reason in [Closed::Here, Closed::ByPeer, Closed::PeerRestarted] {
        assert_refused("ended with no fault", |ledger| {
            ledger.connected(0, NOW);
            ledger.closed(0, reason, NOW);
        });
    }
    assert_refused("failed with no fault", |ledger| {
        let buffer = post(ledger, Work::Read);
        ledger.closing(0, Manner::Disconnect, NOW);
        ledger.completed(0, 1, false, buffer);
    });
    assert_refused("too long", |ledger| {
        ledger.disturb();
        ledger.closed(0, Closed::Failed(Failure::LocalLength), NOW);
    });
}

#[test]
fn the_ledger_refuses_a_closing_that_loses_a_message_or_a_write() {
    for work in [Work::Send(1), Work::Write(vec![1])] {
        assert_refused("not all that it had accepted arrived", |ledger| {
            post(ledger, work);
            ledger.closing(0, Manner::Drop, NOW);
            ledger.leave(1, Exit::Finished, vec![0; WINDOW]);
        });
    }
}

#[test]
fn the_ledger_refuses_a_loss_that_is_not_reported() {
    let lose = |ledger: &mut Ledger, manner| {
        ledger.deafen(1);
        ledger.sent(0, Some(1));
        ledger.closing(0, manner, NOW);
        ledger.leave(1, Exit::Finished, vec![0; WINDOW]);
    };
    assert_refused("was not told", |ledger| lose(ledger, Manner::Drop));
    assert_refused("as if all had arrived", |ledger| {
        lose(ledger, Manner::Disconnect);
        ledger.closed(0, Closed::Here, NOW);
    });
}
