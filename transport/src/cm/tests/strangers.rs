use super::*;
use crate::wire::cm::{Number, Req};

const STRANGER_LID: u16 = 9;

/// Distinct requests from the stranger, made from a genuine one.
fn flood(pair: &mut Pair, model: &Mad, numbers: core::ops::Range<u32>) {
    for number in numbers {
        let mut mad = *model;
        let req = mad.body_mut::<Req>();
        (req.local_id, req.qpn) = (number.into(), Number::new().with_number(number));
        pair.server
            .receive(pair.now, &from_lid(STRANGER_LID), &mad, Mtu::Bytes4096);
        assert!(drain(&mut pair.server, pair.now).len() <= 1);
    }
}

#[test]
fn a_flood_of_requests_keeps_nobody_else_out() {
    // The flood runs into the backlog's limit first, then into the table's.
    for (backlog, connections) in [(4, 16), (16, 4)] {
        let mut pair = Pair::listening(&SERVICE, Transport::Rc, backlog, connections);
        let (_, established) = pair.connect(1);
        pair.start(&SERVICE, &offer(2), &[]);
        let req = pair.client_loses(&[REQ])[0];
        flood(&mut pair, &req, 0..500);
        pair.deliver_to_server(&req);
        flood(&mut pair, &req, 500..1000);

        let first_two = [(); 2].map(|()| {
            let id = pair.server.take_request(pair.listener).unwrap();
            pair.server
                .request(id)
                .unwrap()
                .terms
                .path
                .av
                .remote_lid
                .get()
        });
        assert!(first_two.contains(&CLIENT_LID));
        assert!(pair.server.open(&SERVICE, &offer(3), &[]).is_ok());
        assert_eq!(pair.server.state(established), State::Established);
    }
}

#[test]
fn a_stranger_who_knows_every_id_cannot_end_a_connection() {
    let mut pair = Pair::new();
    let client = pair.start(&SERVICE, &offer(1), &[]);
    let mut same_queue_pair = pair.client_sends(&[REQ])[0];
    same_queue_pair.body_mut::<Req>().local_id += 1;
    let server = pair.finish(client, 2);
    pair.client.disconnect(pair.now, client, &[]).unwrap();
    let dreq = pair.client_loses(&[DREQ])[0];
    let mut rej = dreq;
    rej.header.attribute.set(REJ);
    for mad in [dreq, rej, same_queue_pair] {
        pair.server
            .receive(pair.now, &from_lid(STRANGER_LID), &mad, Mtu::Bytes4096);
        assert_eq!(pair.server.state(server), State::Established);
    }
    pair.deliver_to_server(&rej);
    assert!(matches!(
        pair.server.state(server),
        State::Closed(Ending::Rejected(_))
    ));
}
