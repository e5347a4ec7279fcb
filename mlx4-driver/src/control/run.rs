//! A running card: its ports' states, and the queued operations, one at a time.

use core::mem;
use core::time::Duration;

use bareverbs_hal::{Instant, Platform};

use super::task::Verdict;
use super::{Cx, required};
use crate::cmd::{Command, Request};
use crate::hca::{Hca, Operation, Phase};
use crate::hw::{Opcode, QpState};
use crate::mcg::Membership;
use crate::owned::Number;
use crate::port::{self, Query};
use crate::verbs::modify::Modify;
use crate::{Error, Event, LinkLayer, PortNumber, Qpn, ResourceKind};

/// How often a queue pair that is being drained is looked at.
const DRAIN_INTERVAL: Duration = Duration::from_micros(50);

/// Ends once a shutdown has been asked for and the queue is empty.
pub(super) async fn run<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    cx.with(Hca::follow_mtus);
    loop {
        cx.attend().await?;
        match cx.with(next_job) {
            Job::QueryPort(port) => query_port(cx, port).await?,
            Job::WriteMcg(entry) => write_mcg(cx, entry).await??,
            Job::Required => required::serve(cx).await?,
            Job::Operation => {
                let outcome = execute(cx).await?;
                cx.with(|hca| hca.end_operation(outcome));
            }
            Job::Done => {}
            Job::Stop => return Ok(()),
            Job::Rest(until) => cx.pause(until).await,
        }
    }
}

enum Job {
    QueryPort(PortNumber),
    WriteMcg(u16),
    Required,
    Operation,
    /// An operation that took no command.
    Done,
    Stop,
    Rest(Instant),
}

fn next_job<P: Platform>(hca: &mut Hca<P>) -> Job {
    let is_due = |port: &PortNumber| hca.ports[port.index()].next_query <= hca.now;
    if let Some(port) = PortNumber::ALL.into_iter().find(is_due) {
        Job::QueryPort(port)
    } else if let Some(entry) = hca.tables.groups.remove_orphan() {
        Job::WriteMcg(entry)
    } else if required::is_due(hca) {
        Job::Required
    } else if hca.free_unheld() {
        Job::Done
    } else if !hca.tables.operations.is_empty() {
        Job::Operation
    } else if hca.phase() == Phase::Draining {
        Job::Stop
    } else {
        Job::Rest(hca.rest())
    }
}

/// The operation whose turn it is, or why it is skipped: something that it builds on has failed.
fn next_operation<P: Platform>(hca: &mut Hca<P>) -> Result<Operation, Error> {
    let operations = &mut hca.tables.operations;
    operations.batch_error().map_or(Ok(()), Err)?;
    let operation = operations.head().ok_or(Error::Stale)?.operation;
    match operation {
        Operation::Command(_, Some(needed)) if !hca.tables.is_on_card(needed) => Err(Error::Stale),
        operation => Ok(operation),
    }
}

async fn execute<P: Platform>(cx: &Cx<P>) -> Result<Verdict, Error> {
    let operation = match cx.with(next_operation) {
        Ok(operation) => operation,
        Err(reason) => return Ok(Err(reason)),
    };
    match operation {
        Operation::Nothing => Ok(Ok(())),
        Operation::Command(request, _) => run_queued_command(cx, request).await,
        Operation::ModifyQp(qpn, ref modify) => modify_qp(cx, qpn, modify).await,
        Operation::QueryQp(qpn) => query_qp(cx, qpn).await,
        Operation::TakeBack(Number(ResourceKind::QueuePair, qpn)) => {
            reset_qp(cx, Qpn::new(qpn)).await.map(Ok)
        }
        Operation::TakeBack(number) => take_back(cx, number).await.map(Ok),
        Operation::Attach(member) => attach(cx, member).await,
        Operation::Detach(member) => detach(cx, member).await,
    }
}

async fn run_queued_command<P: Platform>(cx: &Cx<P>, request: Request) -> Result<Verdict, Error> {
    cx.with(|hca| {
        let inbox = hca.tables.operations.head_inbox();
        hca.hcr
            .start(&Command { request, inbox }, hca.stage, hca.now);
    });
    let verdict = cx.verdict().await?;
    Ok(verdict.map(|()| cx.with(|hca| note_success(hca, &request))))
}

fn note_success<P: Platform>(hca: &mut Hca<P>, request: &Request) {
    let operations = &mut hca.tables.operations;
    if request.opcode == Opcode::MadIfc {
        port::snoop(
            &mut hca.ports,
            &hca.capabilities,
            request,
            operations.head_inbox(),
        );
    }
    if request.has_outbox {
        hca.hcr.output().read_bytes(0, operations.head_outbox());
    }
    let kind = match request.opcode {
        Opcode::Sw2HwCq => ResourceKind::CompletionQueue,
        Opcode::Sw2HwSrq => ResourceKind::SharedReceiveQueue,
        Opcode::Sw2HwEq => ResourceKind::InterruptVector,
        Opcode::Sw2HwMpt | Opcode::Hw2SwMpt => ResourceKind::MemoryKey,
        _ => return,
    };
    hca.tables.set_on_card(
        Number(kind, request.in_modifier),
        request.opcode != Opcode::Hw2SwMpt,
    );
}

/// Takes an object from the card, if that holds it. A card that refuses may go on using its memory,
/// so it needs a reset.
pub(super) async fn take_back<P: Platform>(cx: &Cx<P>, object: Number) -> Result<(), Error> {
    loop {
        // The card does not give up a region while a window is bound to it.
        let child = cx.with(|hca| hca.child_on_card(object));
        let next = child.unwrap_or(object);
        let Some(command) = cx.with(|hca| hca.tables.take_back_command(next)) else {
            return Ok(());
        };
        cx.command(command).await?;
        cx.with(|hca| hca.tables.set_on_card(next, false));
        if child.is_none() {
            return Ok(());
        }
    }
}

async fn modify_qp<P: Platform>(cx: &Cx<P>, qpn: Qpn, modify: &Modify) -> Result<Verdict, Error> {
    let transition = match cx.with(|hca| hca.begin_transition(qpn, modify)) {
        Ok(Some(transition)) => transition,
        other => return Ok(other.map(drop)),
    };
    let verdict = cx.verdict().await?;
    Ok(verdict.map(|()| cx.with(|hca| hca.end_transition(qpn, transition, modify))))
}

async fn query_qp<P: Platform>(cx: &Cx<P>, qpn: Qpn) -> Result<Verdict, Error> {
    match cx.with(|hca| hca.record_in_turn(qpn).map(|record| record.state)) {
        // The card holds no context for it.
        Ok(QpState::Reset) => cx.with(|hca| hca.tables.operations.head_outbox().fill(0)),
        Ok(_) => {
            let query = Command::new(Opcode::QueryQp, qpn.get()).with_outbox();
            if let Err(error) = cx.attempt(query).await? {
                return Ok(Err(error));
            }
            cx.with(|hca| {
                hca.hcr
                    .output()
                    .read_bytes(0, hca.tables.operations.head_outbox())
            });
        }
        Err(error) => return Ok(Err(error)),
    }
    Ok(Ok(()))
}

async fn reset_qp<P: Platform>(cx: &Cx<P>, qpn: Qpn) -> Result<(), Error> {
    drain(cx, qpn).await?;
    take_back(cx, Number::qp(qpn)).await?;
    cx.with(|hca| {
        hca.numbered_record(qpn)
            .map(|record| record.state = QpState::Reset)
    });
    Ok(())
}

/// Gets a shared receive back before its queue pair is reset.
///
/// 2RST completes nothing, and only the card knows which receive of an SRQ a message is half-way
/// into. So, as in Linux's IPoIB, the queue pair first enters the error state, which flushes that
/// receive, and is reset once the card reports its last WQE.
async fn drain<P: Platform>(cx: &Cx<P>, qpn: Qpn) -> Result<(), Error> {
    let Some((context, patience)) = cx.with(|hca| hca.begin_drain(qpn)) else {
        return Ok(());
    };
    // The reset follows, whatever comes of it.
    _ = (cx.attempt(Command::new(Opcode::ToErrQp, qpn.get()).inbox(&context))).await?;
    let deadline = cx.now() + patience;
    while cx.now() < deadline && cx.with(|hca| hca.awaits_last_wqe(qpn)) {
        cx.pause(deadline.min(cx.now() + DRAIN_INTERVAL)).await;
        cx.attend().await?;
    }
    Ok(())
}

pub(super) async fn detach<P: Platform>(cx: &Cx<P>, member: Membership) -> Result<Verdict, Error> {
    match cx.with(|hca| hca.tables.groups.leave(&member)) {
        // A group that cannot be left no longer matches our list.
        Some(entry) => write_mcg(cx, entry).await?.map(Ok),
        None => Ok(Err(Error::NotAttached(member.qpn))),
    }
}

pub(super) async fn attach<P: Platform>(cx: &Cx<P>, member: Membership) -> Result<Verdict, Error> {
    let address = member.address.octets();
    let hash = Command::new(Opcode::MgidHash, 0).op_modifier(member.ethernet.into());
    let hashed = cx.attempt(hash.inbox(&address)).await?;
    let join = |hca: &mut Hca<P>| hca.tables.groups.join(member, hca.hcr.out_param() as u16);
    let entries = match hashed.and_then(|()| cx.with(join)) {
        Ok(entries) => entries,
        Err(error) => return Ok(Err(error)),
    };
    for entry in entries.into_iter().flatten() {
        if let Err(error) = write_mcg(cx, entry).await? {
            // The card's chains do not lead to it.
            cx.with(|hca| hca.tables.groups.forget(&member));
            return Ok(Err(error));
        }
    }
    Ok(Ok(()))
}

async fn write_mcg<P: Platform>(cx: &Cx<P>, entry: u16) -> Result<Verdict, Error> {
    let layout = cx.with(|hca| hca.tables.groups.entry(entry));
    cx.attempt(Command::new(Opcode::WriteMcg, entry.into()).inbox(&layout))
        .await
}

async fn query_port<P: Platform>(cx: &Cx<P>, port: PortNumber) -> Result<(), Error> {
    let index = port.index();
    let is_infiniband = cx.with(|hca| hca.ports[index].status.link_layer) == LinkLayer::InfiniBand;
    while is_infiniband && cx.with(|hca| mem::take(&mut hca.ports[index].lanes_are_stale)) {
        if cx.attempt(Query::lanes().command(port)).await?.is_ok() {
            cx.with(|hca| hca.ports[index].read_lanes(&hca.hcr.reply()));
        }
    }
    // News that comes from now on has the port queried once more.
    cx.with(|hca| hca.ports[index].next_query = Instant::NEVER);
    let port_info = Query::port_info(port);
    let command = match is_infiniband {
        true => port_info.command(port),
        false => Command::new(Opcode::QueryPort, port.get().into()).with_outbox(),
    };
    let verdict = cx.attempt(command).await?;
    cx.with(|hca| {
        let reply = verdict.ok().map(|()| hca.hcr.reply());
        let announce = |event| hca.tables.report(Event::Port { port, event });
        hca.ports[index].update(reply.as_ref(), hca.now, announce);
        hca.tables.operations.has_moved = true;
        hca.follow_mtus();
    });
    Ok(())
}
