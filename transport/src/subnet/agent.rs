//! Who answers a management datagram.
//!
//! Firmware knows the answers about the port, but once the host owns QP0 and QP1 it sees only the
//! requests that the host hands to it.

use bareverbs_mlx4::Lid;

use crate::path::AddressVector;
use crate::wire::smp::{PERMISSIVE_LID, ROUTE_ENTRIES, Smp, attribute, clear_loopback_lid};
use crate::wire::{Mad, class, method, status, view_mut};

/// What to do with a datagram that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Disposition {
    /// Hand it to firmware, pass the answer through [`finish_relay`], and send that back.
    Firmware,
    /// Hand it to firmware, and send nothing.
    FirmwareNoReply,
    /// It is firmware's own trap: send it on to the subnet manager.
    TrapToManager,
    /// It is for this port's subnet manager. If there is none, [`decline`] it.
    Manager,
    Connections,
    SaClient,
    /// It has been turned into its own answer: send it back.
    Reply,
    Drop,
}

/// Decides who gets `mad`, and records a directed route's last hop in it.
pub(crate) fn dispatch(from: &AddressVector, mad: &mut Mad) -> Disposition {
    let dropped = |mad: &Mad, why: &str| {
        log!(
            debug,
            "dropped {} from {}: {}",
            mad.summary(),
            from.peer(),
            why
        );
        Disposition::Drop
    };
    if !mad.has_known_header() {
        return dropped(mad, "unknown base version");
    }
    if mad.is_directed() && !ends_here(from, mad) {
        return dropped(mad, "its directed route does not end here");
    }
    match (mad.header.class, mad.header.method) {
        (_, method::TRAP) if from.remote_lid == Lid::UNASSIGNED && from.ethernet.is_none() => {
            Disposition::TrapToManager
        }
        (_, method::TRAP_REPRESS) if mad.is_smp() => Disposition::FirmwareNoReply,
        (_, method::GET | method::SET)
            if mad.is_smp() && mad.header.attribute != attribute::MANAGER_INFO =>
        {
            Disposition::Firmware
        }
        _ if mad.is_smp() => Disposition::Manager,
        (class::CONNECTION, method::SEND) => Disposition::Connections,
        (class::SUBNET_ADMINISTRATION, _) if mad.is_response() => Disposition::SaClient,
        (class::SUBNET_ADMINISTRATION, _) => Disposition::Manager,
        (
            class::PERFORMANCE | class::MELLANOX_1 | class::MELLANOX_2 | class::CONGESTION,
            method::GET | method::SET,
        ) if from.ethernet.is_none() => Disposition::Firmware,
        _ if decline(mad) => Disposition::Reply,
        _ => dropped(mad, "nobody here takes it"),
    }
}

/// Whether a directed route is valid and over. Only switches pass such packets on.
fn ends_here(from: &AddressVector, mad: &mut Mad) -> bool {
    let (pointer, count) = (mad.header.hop_pointer, mad.header.hop_count);
    let returning = mad.header.status.get() & status::RETURNING != 0;
    if usize::from(count) >= ROUTE_ENTRIES || returning != mad.is_response() {
        return false;
    }
    let smp = mad.body_mut::<Smp>();
    if returning {
        return pointer <= 1 && smp.directed_source_lid == PERMISSIVE_LID;
    }
    if pointer == count && count > 0 {
        smp.return_path[usize::from(count)] = from.port.get();
    }
    pointer == count && smp.directed_destination_lid == PERMISSIVE_LID || pointer == count + 1
}

/// Makes firmware's answer fit to send.
pub(crate) fn finish_relay(answer: &mut Mad) {
    if answer.is_directed() {
        answer.header.status |= status::RETURNING;
    }
    if answer.is_smp() && answer.header.attribute == attribute::PORT_INFO {
        clear_loopback_lid(view_mut(&mut answer.body_mut::<Smp>().data));
    }
}

/// Turns a request that nobody here serves into the answer that says so; false if none is due.
pub(crate) fn decline(mad: &mut Mad) -> bool {
    let expects_answer = matches!(mad.header.method, method::GET | method::SET);
    if expects_answer {
        log!(debug, "answering that {} is unsupported", mad.summary());
        mad.respond(status::UNSUPPORTED);
    }
    expects_answer
}

#[cfg(test)]
mod tests {
    use bareverbs_mlx4::PortNumber;

    use super::*;

    fn request(class: u8, method: u8, attribute: u16) -> Mad {
        let mut mad = Mad::default();
        mad.begin(class, method, attribute, 1);
        mad
    }

    #[test]
    fn each_class_and_method_goes_to_its_owner() {
        use Disposition::*;
        const SMP: u8 = class::SUBNET_LID_ROUTED;
        let cases = [
            (SMP, method::SET, attribute::PORT_INFO, 1, Firmware),
            (SMP, method::GET, attribute::MANAGER_INFO, 1, Manager),
            (SMP, method::TRAP, 2, 0, TrapToManager),
            (SMP, method::TRAP, 2, 1, Manager),
            (SMP, method::TRAP_REPRESS, 2, 1, FirmwareNoReply),
            (class::PERFORMANCE, method::GET, 0x12, 1, Firmware),
            (class::PERFORMANCE, method::GET_RESPONSE, 0x12, 1, Drop),
            (class::CONNECTION, method::SEND, 0x10, 1, Connections),
            (class::CONNECTION, method::GET, 1, 1, Reply),
        ];
        for (class, method, attribute, lid, expected) in cases {
            let from = AddressVector::to_lid(PortNumber::One, Lid::new(lid));
            assert_eq!(
                dispatch(&from, &mut request(class, method, attribute)),
                expected
            );
        }
    }

    #[test]
    fn a_directed_route_is_answered_only_at_its_end() {
        let arrive = |pointer, count| {
            let mut mad = request(class::SUBNET_DIRECTED, method::GET, attribute::NODE_INFO);
            (mad.header.hop_pointer, mad.header.hop_count) = (pointer, count);
            mad.body_mut::<Smp>()
                .directed_destination_lid
                .set(PERMISSIVE_LID);
            (
                dispatch(&AddressVector::directed(PortNumber::Two), &mut mad),
                mad,
            )
        };
        for (pointer, count) in [(0, 1), (1, 2), (4, 2), (64, 64), (255, 255)] {
            assert_eq!(arrive(pointer, count).0, Disposition::Drop);
        }
        let (disposition, mut mad) = arrive(2, 2);
        finish_relay(&mut mad);
        assert_eq!(disposition, Disposition::Firmware);
        assert_eq!(
            (mad.body::<Smp>().return_path[2], mad.header.status.get()),
            (2, status::RETURNING)
        );
    }
}
