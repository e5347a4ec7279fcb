//! Shared receive queues.

use std::collections::BTreeMap;

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U64};

use super::keys::{Accessor, WITHOUT_MAILBOX};
use super::layout::{LOW_24, Number, Pages, words};
use super::mtt::{Ring, Unreachable};
use super::receive_queue::{RECORD_ALIGNMENT, ReceiveRing, ScatterList};
use super::watch::{Watch, Watched};
use super::wqe::{CHUNK_BYTES, SEGMENT_BYTES};
use super::{check_pd, doorbell_record, require};
use crate::chip::event::Event;
use crate::chip::icm::Object;
use crate::chip::{Chip, Command, Outcome};
use crate::layout::layout;
use crate::{Rule, Status};

const STATE_ERROR: u8 = 1;

words! {
    Identity { state: u8 = 4, log_size: u8 = 4, number: u32 = 24 }

    StrideAndDomain { __: u8 = 5, log_segments: u8 = 3, __: u8 = 8, xrc_domain: u16 = 16 }

    OffsetAndCq { page_offset_chunks: u8 = 6, __: u8 = 2, cq: u32 = 24 }
}

layout! {
    pub(in crate::engine) struct Context[48] {
        0x00 => identity: Identity,
        0x04 => shape: StrideAndDomain,
        0x08 => place: OffsetAndCq,
        0x10 => pages: Pages,
        0x18 => pd: Number,
        0x1c => limit: U16,
        0x1e => waiting: U16,
        0x22 => counter: U16,
        0x28 => record: U64,
    }

    /// The first segment of each entry.
    pub(in crate::engine) struct Link[16] {
        0x02 => next: U16,
    }
}

pub(super) struct Srq {
    context: Context,
    pub(super) queue: ReceiveRing,
    /// The entry at the head of the list.
    head: u16,
    /// The QPs that receive from here.
    pub(super) users: u32,
}

#[derive(Default)]
pub(super) struct Srqs(BTreeMap<u32, Srq>);

impl Srqs {
    pub(super) fn get(&mut self, number: u32) -> Option<&mut Srq> {
        self.0.get_mut(&number)
    }

    fn named(&mut self, chip: &mut Chip, command: &Command) -> Result<&mut Srq, Status> {
        self.get(command.in_modifier).ok_or_else(|| {
            let message = format_args!(
                "{} of SRQ {:#x}, which the card does not own",
                command.opcode, command.in_modifier
            );
            chip.refuse(Status::BAD_RESOURCE_STATE, Rule::ContextState, message)
        })
    }

    pub(super) fn create(
        &mut self,
        chip: &mut Chip,
        watch: &mut Watch,
        command: &Command,
    ) -> Outcome {
        let (mut context, number): (Context, _) =
            (chip.input(command)?, command.in_modifier & LOW_24);
        if self.0.contains_key(&number) {
            let message = format_args!("SW2HW_SRQ of SRQ {number:#x}, which the card already owns");
            return Err(chip.refuse(Status::BAD_RESOURCE_STATE, Rule::ContextState, message));
        }
        let (log_size, stride) = (
            context.identity.log_size(),
            SEGMENT_BYTES << context.shape.log_segments(),
        );
        let fits = (1..=chip.profile.log_max_wqes()).contains(&log_size)
            && (2 * SEGMENT_BYTES..=chip.profile.max_receive_wqe_bytes()).contains(&stride)
            && context.identity.number() == number;
        require(
            chip,
            fits,
            format_args!(
                "SRQ {number:#x} is described as {:?} with a stride of {stride}",
                context.identity
            ),
        )?;
        check_pd(chip, context.pd.value())?;
        let start = u64::from(context.place.page_offset_chunks()) * CHUNK_BYTES as u64;
        let ring = Ring {
            pages: context.pages.list(chip)?,
            start,
            entries: 1 << log_size,
            stride: stride as u32,
            name: "an SRQ",
        };
        let queue = ReceiveRing::new(
            ring,
            doorbell_record(chip, context.record.get(), RECORD_ALIGNMENT),
        );
        context.identity.set_state(0);
        chip.claim(Object::Srq, number)?;
        watch.add_counted_ring(chip, Watched::Srq(number), &ring, queue.record);
        self.0.insert(
            number,
            Srq {
                context,
                queue,
                head: 0,
                users: 0,
            },
        );
        Ok(0)
    }

    pub(super) fn query(&mut self, chip: &mut Chip, command: &Command) -> Outcome {
        let srq = self.named(chip, command)?;
        let waiting = srq.queue.waiting(chip)?.into();
        chip.output(
            command,
            &Context {
                waiting,
                counter: srq.queue.taken.into(),
                ..srq.context
            },
        )
    }

    pub(super) fn arm(&mut self, chip: &mut Chip, command: &Command) -> Outcome {
        self.named(chip, command)?
            .context
            .limit
            .set(command.in_param as u16);
        Ok(0)
    }

    pub(super) fn destroy(
        &mut self,
        chip: &mut Chip,
        watch: &mut Watch,
        command: &Command,
    ) -> Outcome {
        let (number, users) = (command.in_modifier, self.named(chip, command)?.users);
        if users != 0 {
            let message = format_args!("HW2SW_SRQ of SRQ {number:#x}, which {users} QPs still use");
            return Err(chip.refuse(Status::RESOURCE_BUSY, Rule::QueueInUse, message));
        }
        if command.op_modifier != WITHOUT_MAILBOX {
            self.query(chip, command)?;
        }
        self.0.remove(&number);
        watch.remove(Watched::Srq(number));
        chip.release(Object::Srq, number);
        Ok(0)
    }
}

impl Srq {
    pub(super) fn pd(&self) -> u32 {
        self.context.pd.value()
    }

    pub(super) fn xrc_domain(&self) -> u16 {
        self.context.shape.xrc_domain()
    }

    /// Where XRC messages complete.
    pub(super) fn cq(&self) -> u32 {
        self.context.place.cq()
    }

    /// Takes the request at the head of the list for the QP `who`, and gives its index.
    pub(super) fn take(
        &mut self,
        chip: &mut Chip,
        who: Accessor,
    ) -> Result<Option<(u16, ScatterList)>, Unreachable> {
        if self.context.identity.state() == STATE_ERROR {
            return Err(Unreachable);
        }
        self.dequeue(
            chip,
            Accessor {
                pd: self.pd(),
                ..who
            },
        )
        .inspect_err(|_| self.fail(chip))
    }

    pub(super) fn fail(&mut self, chip: &mut Chip) {
        self.context.identity.set_state(STATE_ERROR);
        chip.raise(Event::SrqCatastrophic {
            srq: self.context.identity.number(),
        });
    }

    fn dequeue(
        &mut self,
        chip: &mut Chip,
        who: Accessor,
    ) -> Result<Option<(u16, ScatterList)>, Unreachable> {
        let (srq, index) = (self.context.identity.number(), self.head);
        let Some(entry) = self.queue.take(chip, index)? else {
            return Ok(None);
        };
        let (link, segments) = Link::read_from_prefix(&entry).map_err(|_| Unreachable)?;
        self.head = link.next.get();
        let (left, entries) = (self.queue.waiting(chip)?, self.queue.ring.entries);
        if u32::from(self.head) >= entries || self.head == index || u32::from(left) + 1 >= entries {
            let message = format_args!(
                "entry {index} of SRQ {srq:#x} links to {}, with {left} more posted; it has {entries} entries, and one stays spare",
                self.head
            );
            chip.violate(Rule::SrqList, message);
            return Err(Unreachable);
        }
        if left < self.context.limit.get() {
            self.context.limit.set(0);
            chip.raise(Event::SrqLimit { srq });
        }
        Ok(Some((index, ScatterList::parse(chip, who, segments))))
    }
}
