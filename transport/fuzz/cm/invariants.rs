//! What holds of a manager's tables between any two calls.

extern crate std;

use std::vec::Vec;

use bareverbs_hal::Instant;
use zerocopy::IntoBytes;

use crate::cm::listener::SHARES;
use crate::cm::lists::{Lane, List};
use crate::cm::{Agreement, Cm, State};

/// All that the program or the peer could notice of a slot.
#[derive(PartialEq)]
pub(super) struct Summary(State, Agreement, Instant, bool, Vec<u8>);

pub(super) fn summary(cm: &Cm, index: usize) -> Summary {
    let slot = &cm.slots[index];
    let mut messages = slot.outgoing.as_bytes().to_vec();
    messages.extend([&slot.opening, slot.progress.get(), slot.closing.get()].concat());
    let is_queued = cm.lists.is_linked(Lane::Transmit, index);
    Summary(
        slot.state,
        slot.agreement,
        slot.deadline,
        is_queued,
        messages,
    )
}

/// The messages that connections which have closed have yet to send.
pub(super) fn last_words(cm: &Cm) -> Vec<Vec<u8>> {
    let slots = cm.slots.iter().enumerate();
    slots
        .filter(|(index, slot)| {
            matches!(slot.state, State::Closed(_)) && cm.lists.is_linked(Lane::Transmit, *index)
        })
        .map(|(_, slot)| slot.outgoing.as_bytes().to_vec())
        .collect()
}

fn is_in(cm: &Cm, list: List, index: usize) -> bool {
    cm.lists.find(list, &|member| member == index).is_some()
}

pub(super) fn check(cm: &Cm, backlog: usize) {
    let mut waiting = std::vec![0; cm.listeners.len()];
    for (index, slot) in cm.slots.iter().enumerate() {
        let (listener, share) = (usize::from(slot.backlog.0), usize::from(slot.backlog.1));
        let state = slot.state;
        let is_linked = |lane| cm.lists.is_linked(lane, index);
        match state {
            State::Vacant => assert!(!slot.held && is_in(cm, List::Vacant, index)),
            State::Waiting => {
                assert!(!slot.held && share < SHARES);
                assert!(is_in(cm, List::Backlog { listener, share }, index));
                waiting[listener] += 1;
            }
            _ if slot.held => assert!(!is_linked(Lane::Queue)),
            State::DisconnectSent | State::Closed(_) => {
                assert!(is_in(cm, List::Reclaimable, index) && is_linked(Lane::Timer));
            }
            _ => panic!("nobody holds a connection that is {state:?}"),
        }
        // Only these wait for the program without a limit.
        let is_timed = !matches!(
            state,
            State::Vacant | State::Prepared | State::Established | State::DisconnectRequested
        );
        assert!(is_linked(Lane::Timer) == is_timed || matches!(state, State::Closed(_)));
        assert!(!is_linked(Lane::Timer) || cm.deadline() <= slot.deadline);
        assert_eq!(
            is_in(cm, List::ByLocalId(slot.local_id), index),
            state != State::Vacant
        );
        let has_peer = !slot.is_lookup()
            && !matches!(
                state,
                State::Vacant | State::Prepared | State::RequestSent | State::Closed(_)
            );
        assert_eq!(is_linked(Lane::RemoteQpn), has_peer);
        if has_peer {
            // So no two connections lead to one queue pair.
            let Agreement {
                path, remote_qpn, ..
            } = &slot.agreement;
            assert_eq!(
                cm.by_remote_qpn(
                    cm.qpn_bucket(&path.av, *remote_qpn),
                    &path.av,
                    slot.remote_guid,
                    *remote_qpn
                ),
                Some(index)
            );
        }
    }
    for (listener, waiting) in cm.listeners.iter().zip(waiting) {
        assert!(listener.waiting() == waiting && waiting <= backlog);
    }
}
