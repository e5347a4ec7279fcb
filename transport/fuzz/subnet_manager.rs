//! Subnet-management packets and administration queries, as the agent and the manager read them.
//!
//! The input plays the fabric: a switch with a port on it, and a second switch with another. A step
//! answers the manager's request, rightly and then damaged, or sends it a datagram unasked.

extern crate std;

use std::collections::BTreeMap;
use std::vec::Vec;

use bareverbs_hal::{Heap, Instant};
use bareverbs_mlx4::{Gid, Guid, Lid, PortNumber};
use zerocopy::FromZeros;

use super::{damage, steps};
use crate::path::AddressVector;
use crate::random::Random;
use crate::subnet::{Disposition, Link, Manager, dispatch};
use crate::wire::sa::{self, MemberRecord, Message, PathRecord, member_component, path_component};
use crate::wire::smp::{NodeInfo, PortInfo, ROUTE_ENTRIES, Smp, attribute, port_state};
use crate::wire::{Mad, class, method, status, view, view_mut};

const ANSWER: u8 = 0;
const ASK: u8 = 1;
const WAIT: u8 = 2;
const RELINK: u8 = 3;

const PORT: PortNumber = PortNumber::One;
const STATIONS: usize = 6;
/// Where an SMP's data starts.
const DATA: u8 = 64;

/// What the manager has set, by route and port.
#[derive(Default)]
struct Fabric(BTreeMap<(Vec<u8>, u32), PortInfo>);

impl Fabric {
    fn answer(&mut self, mut mad: Mad) -> Mad {
        let (header, smp) = (mad.header, *mad.body::<Smp>());
        let av = smp.initial_path[1..=header.hop_count.into()].to_vec();
        let data = &mut mad.body_mut::<Smp>().data;
        match header.attribute.get() {
            attribute::NODE_INFO => {
                let info: &mut NodeInfo = view_mut(data);
                let guid = |guid: u64, &port| guid.wrapping_mul(4) | u64::from(port);
                info.port_guid.set(av.iter().fold(1, guid));
                let is_switch = matches!(av[..], [1] | [1, 3]);
                info.kind = if is_switch { NodeInfo::SWITCH } else { 1 };
                (info.port_count, info.local_port) = (4 - av.len().min(3) as u8, 1);
            }
            attribute::PORT_INFO => {
                let info = self
                    .0
                    .entry((av, header.modifier.get()))
                    .or_insert_with(|| {
                        let mut info = PortInfo::new_zeroed();
                        info.states.set_logical(port_state::INIT);
                        info.limits.set_mtu_supported(5);
                        info
                    });
                if header.method == method::SET {
                    let before = info.states.logical();
                    *info = *view(&smp.data);
                    info.states.set_logical(info.states.logical().max(before));
                }
                *view_mut(data) = *info;
            }
            _ => {}
        }
        mad.respond(status::OK);
        mad.header.hop_pointer = 0;
        mad
    }
}

/// One of the datagrams that other ports send.
fn question(which: u8) -> Mad {
    const SA: u8 = class::SUBNET_ADMINISTRATION;
    let kinds = [
        (SA, method::GET, sa::attribute::PATH_RECORD),
        (SA, method::GET_TABLE, sa::attribute::PATH_RECORD),
        (SA, method::SET, sa::attribute::MEMBER_RECORD),
        (SA, method::GET, sa::attribute::CLASS_PORT_INFO),
        (class::SUBNET_DIRECTED, method::GET, attribute::MANAGER_INFO),
        (class::SUBNET_LID_ROUTED, method::TRAP, 2),
        (class::PERFORMANCE, method::GET, 0x12),
        (class::SUBNET_LID_ROUTED, method::SET, attribute::PORT_INFO),
    ];
    let (class, method, attribute) = kinds[usize::from(which) % kinds.len()];
    let mut mad = Mad::default();
    mad.begin(class, method, attribute, 7);
    let Message {
        components, record, ..
    } = mad.body_mut();
    match attribute {
        sa::attribute::PATH_RECORD => {
            components.set(path_component::DESTINATION_GID);
            view_mut::<PathRecord, _>(record).destination_gid =
                Gid::from_parts(Gid::DEFAULT_PREFIX, Guid::new(1)).octets();
        }
        sa::attribute::MEMBER_RECORD => {
            use member_component::{GROUP, JOIN_STATE, PORT_GID};
            components.set(GROUP | PORT_GID | JOIN_STATE);
            view_mut::<MemberRecord, _>(record).group[0] = 0xff;
        }
        _ => mad.header.hop_pointer = mad.is_directed().into(),
    }
    mad
}

struct Rig {
    manager: Manager,
    now: Instant,
    request: Option<Mad>,
    /// Queries that were answered with a record.
    served: usize,
}

impl Rig {
    fn deliver(&mut self, from: &AddressVector, mut mad: Mad) {
        let original = mad;
        match dispatch(from, &mut mad) {
            Disposition::Manager => self.manager.receive(self.now, from, &mad),
            Disposition::Firmware => self.manager.observe(self.now, &mad),
            Disposition::Reply => check_answer(&original, &mad),
            _ => {}
        }
        self.drain(Some((from, &original)));
    }

    fn drain(&mut self, asked: Option<(&AddressVector, &Mad)>) {
        let (mut mad, mut count) = (Mad::default(), 0);
        while let Some(to) = self.manager.transmit(self.now, &mut mad) {
            count += 1;
            assert!(count <= 2, "one answer and one request at most");
            if matches!(mad.header.method, method::GET | method::SET) {
                check_request(&mad);
                self.request = Some(mad);
                continue;
            }
            let (from, question) = asked.expect("an answer needs a question");
            assert_eq!(to, *from);
            check_answer(question, &mad);
            self.served += usize::from(!mad.is_smp() && mad.status() == status::OK);
        }
        assert!(self.manager.deadline() > self.now);
    }
}

fn check_request(mad: &Mad) {
    assert!(mad.is_directed() && usize::from(mad.header.hop_count) < ROUTE_ENTRIES);
    let info: &PortInfo = view(&mad.body::<Smp>().data);
    if mad.is_set() && mad.header.attribute == attribute::PORT_INFO {
        assert_ne!(info.states.logical(), port_state::DOWN);
        assert_eq!(info.states.physical(), port_state::UNCHANGED);
    }
}

/// Neither an answer nor a repression is ever answered, so two ports cannot keep each other busy.
fn check_answer(question: &Mad, answer: &Mad) {
    assert!(!question.is_response() && question.header.method != method::TRAP_REPRESS);
    assert!(answer.is_response() || answer.header.method == method::TRAP_REPRESS);
    let name = |mad: &Mad| {
        (
            mad.header.class,
            mad.header.attribute,
            mad.header.transaction,
        )
    };
    assert_eq!(name(question), name(answer));
}

pub(super) fn run(input: &[u8]) -> usize {
    let mut rig = Rig {
        manager: Manager::new(&mut Heap, STATIONS, PORT, Random::new([1; 16])).unwrap(),
        now: Instant::ZERO,
        request: None,
        served: 0,
    };
    let mut fabric = Fabric::default();
    rig.manager.set_link(rig.now, Link::Unmanaged);
    rig.drain(None);
    for [action, which, flips @ ..] in steps::<8>(input) {
        match action % (RELINK + 1) {
            // So many are answered rightly before the damaged one.
            ANSWER => {
                for left in (0..=which % 64).rev() {
                    let Some(request) = rig.request.take() else {
                        break;
                    };
                    let mut mad = fabric.answer(request);
                    damage(&mut mad, if left == 0 { &flips } else { &[] });
                    rig.deliver(&AddressVector::directed(PORT), mad);
                }
            }
            ASK => {
                let mut mad = question(which);
                damage(&mut mad, &flips);
                rig.deliver(
                    &AddressVector::to_lid(PORT, Lid::new((which / 8).into())),
                    mad,
                );
            }
            // One that has resigned waits only for its link to drop.
            WAIT if rig.manager.deadline() != Instant::NEVER => {
                rig.now = rig.manager.deadline();
                rig.drain(None);
            }
            _ => {
                rig.manager.set_link(rig.now, Link::Down);
                rig.manager.set_link(rig.now, Link::Managed);
                rig.drain(None);
            }
        }
    }
    rig.served
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let step = |action, which| [action, which, DATA + 2, 0, DATA + 17, 0, DATA + 32, 0];
    let sweep = [step(ANSWER, 63), step(ANSWER, 63)].concat();
    let one_by_one = step(ANSWER, 0).repeat(80);
    let ask = (16..24)
        .flat_map(|which| step(ASK, which))
        .collect::<Vec<_>>();
    std::vec![
        [&sweep[..], &ask].concat(),
        [&one_by_one[..], &ask].concat(),
        [&sweep[..], &step(WAIT, 0), &one_by_one[..200], &ask].concat(),
        [&sweep[..], &step(RELINK, 0), &sweep, &ask].concat(),
    ]
}
