//! Registering memory, and what the card then lets through.

mod owned;
mod physical;
mod protection;
mod read_only;
mod requests;
mod unpinning;
mod unwinding;
mod withdrawal;

use crate::queues::rig::*;

/// Options for a queue pair that leaves every decision to the keys.
fn open_qp() -> QpOptions {
    QpOptions::reliable()
        .access(ALL_RIGHTS)
        .send_depth(8)
        .receive_depth(8)
}

/// How one request from `a` ends, on a connection of its own: a failure would close a shared one.
fn outcome<'s, P: Platform, O, D>(
    a: &mut End<'s, P>,
    b: &mut End<'s, P>,
    request: Request<O, D>,
) -> Result<(), Failure>
where
    O: operation::Operation + Safe,
    D: Payload + Safe,
{
    let (qa, qb) = connect(a, b, &open_qp());
    a.post(qa, request);
    let status = a.next().status();
    for (end, qp) in [(a, qa), (b, qb)] {
        end.run(|device, _| device.destroy_qp(qp));
        end.rest();
    }
    status
}

fn write<'s, P: Platform>(
    a: &mut End<'s, P>,
    b: &mut End<'s, P>,
    bytes: &[u8],
    to: RemoteSlice,
) -> Result<(), Failure> {
    let request = Request::write(
        a.holding(bytes),
        RemoteSlice {
            len: bytes.len() as u64,
            ..to
        },
    );
    outcome(a, b, request)
}

fn expose_with<P: Platform>(end: &mut End<'_, P>, bytes: &[u8], access: Access) -> Exposed<P> {
    let (buffer, pd) = (end.holding(bytes), end.pd.clone());
    end.run(|device, _| Ok(device.expose(&pd, buffer, access)?))
}

/// Two linked ConnectX-3 cards, each in a host like `host`.
fn linked_on<'a>(sim: &'a Simulation, host: &Host) -> [End<'a>; 2] {
    let card = |()| sim.add_card_with(sim.next_model(CardType::ConnectX3), host.clone());
    link([(); 2].map(card), sim, SimCard::platform).0
}
