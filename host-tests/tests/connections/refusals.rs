//! Calls that cannot work are refused at once, with the cause, and do no harm.

use std::time::Duration;

use bareverbs::driver::queue::{Destination, GRH_LEN, Path, Verb};
use bareverbs::driver::{Lid, Mtu, QKey, SrqNumber};
use bareverbs::{
    Access, Channel, ChannelError, ChannelOptions, Closed, Config, Error, Failure, Options,
    PortNumber, PostError, Profile, Received, RejectReason, RemoteSlice, Request, Transport,
};

use crate::channel::channels;
use crate::datagrams::endpoints;
use crate::pair::*;

const ALL_RIGHTS: Access = Access::REMOTE_READ
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

#[derive(Clone, Copy, Debug)]
enum Call {
    Send,
    Write,
    Read,
    Atomic,
    Datagram,
    ToSharedQueue,
    LongInline,
    LongList,
    WritePastTheEnd,
    ReadIntoTooLittle,
    MisalignedAtomic,
    ShortAtomic,
}

/// What a call needs besides its connection.
struct Targets {
    /// 64 bytes.
    remote: RemoteSlice,
    to: Destination,
}

impl Call {
    fn make(
        self,
        node: &mut SimNode,
        end: &mut Connection,
        targets: &Targets,
    ) -> Result<(), Error> {
        let (remote, mut buffer) = (targets.remote, |len| node.buffer(len).unwrap());
        let word = |offset, len| remote.slice(offset, len).unwrap();
        match self {
            Self::Send => end.send(b"message")?,
            Self::Write => end.write(buffer(64), remote)?,
            Self::Read => end.read(buffer(64), remote)?,
            Self::Atomic => end.post(Request::fetch_add(buffer(8), remote, 1))?,
            Self::Datagram => end.post(Request::send(b"datagram").to(&targets.to))?,
            Self::ToSharedQueue => end.post(Request::send(()).srq(SrqNumber::new(64)))?,
            Self::LongInline => end.send(&[0; 45])?,
            Self::LongList => end.send([buffer(1), buffer(1)])?,
            Self::WritePastTheEnd => end.write(buffer(65), remote)?,
            Self::ReadIntoTooLittle => end.read(buffer(63), remote)?,
            Self::MisalignedAtomic => {
                end.post(Request::compare_swap(buffer(8), word(4, 8), 0, 1))?
            }
            Self::ShortAtomic => end.post(Request::fetch_add(buffer(8), word(0, 4), 1))?,
        }
        Ok(())
    }
}

/// Each call, and how a reliable connection with default options takes it while it is up.
const CALLS: [(Call, Result<(), PostError>); 12] = [
    (Call::Send, Ok(())),
    (Call::Write, Ok(())),
    (Call::Read, Ok(())),
    (Call::Atomic, Ok(())),
    (Call::Datagram, Err(PostError::Unsupported(Verb::Datagram))),
    (
        Call::ToSharedQueue,
        Err(PostError::Unsupported(Verb::Targeted)),
    ),
    (
        Call::LongInline,
        Err(PostError::InlineTooLong { len: 45, limit: 44 }),
    ),
    (
        Call::LongList,
        Err(PostError::TooManySegments { given: 2, limit: 1 }),
    ),
    (
        Call::WritePastTheEnd,
        Err(PostError::RemoteTooShort { needed: 65 }),
    ),
    (
        Call::ReadIntoTooLittle,
        Err(PostError::BufferTooShort { needed: 64 }),
    ),
    (Call::MisalignedAtomic, Err(PostError::Misaligned)),
    (
        Call::ShortAtomic,
        Err(PostError::RemoteTooShort { needed: 8 }),
    ),
];

/// Makes every call on `client`. What is accepted must succeed.
fn try_all(
    pair: &mut Pair,
    (client, server): (&mut Connection, &mut Connection),
    expected: impl Fn(Call, Result<(), PostError>) -> Result<(), PostError>,
) {
    let memory = pair.expose(server.pd(), &[0; 64], ALL_RIGHTS);
    let path = Path::infiniband(PortNumber::One, Lid::new(1));
    let targets = Targets {
        remote: memory.remote(),
        to: Destination::new(client.pd(), &path, server.id().qp().number(), QKey::new(1)),
    };
    for (call, usually) in CALLS {
        let outcome = call.make(&mut pair.client, client, &targets);
        assert_eq!(
            outcome,
            expected(call, usually).map_err(Error::Post),
            "{call:?}"
        );
        if outcome.is_ok() {
            server.receive(pair.server.buffer(64).unwrap()).unwrap();
            assert_eq!(pair.completion(client).status(), Ok(()), "{call:?}");
        }
    }
}

fn fetches(call: Call) -> Option<Verb> {
    match call {
        Call::Read | Call::ReadIntoTooLittle => Some(Verb::Read),
        Call::Atomic | Call::MisalignedAtomic | Call::ShortAtomic => Some(Verb::Atomic),
        _ => None,
    }
}

#[test]
fn in_every_state_a_request_succeeds_or_is_refused_with_its_own_fault_first() {
    let mut pair = Pair::new();
    let (mut client, mut server) = pair.open(&Options::new());
    let refused = |error| move |_, usually: Result<(), _>| usually.and(Err(error));
    try_all(
        &mut pair,
        (&mut client, &mut server),
        refused(PostError::NotReady),
    );
    let request = pair.request(&client, b"");
    try_all(
        &mut pair,
        (&mut client, &mut server),
        refused(PostError::NotReady),
    );
    pair.server.accept(&request, &server, b"").unwrap();
    pair.establish(&client, &server);
    try_all(&mut pair, (&mut client, &mut server), |_, usually| usually);
    pair.server.disconnect(&server, b"").unwrap();
    assert_eq!(pair.client_closed(&client), Closed::ByPeer);
    try_all(
        &mut pair,
        (&mut client, &mut server),
        refused(PostError::Closed),
    );

    let (mut client, mut server) = pair.open(&Options::new());
    let request = pair.request(&client, b"");
    pair.server.reject(&request, b"").unwrap();
    pair.client_closed(&client);
    try_all(
        &mut pair,
        (&mut client, &mut server),
        refused(PostError::Closed),
    );
}

#[test]
fn reads_and_atomics_are_refused_wherever_the_two_ends_have_agreed_on_none() {
    let usual = Options::new;
    for (ours, theirs, may_read) in [
        (usual().initiator_depth(0), usual(), false),
        (usual(), usual().responder_depth(0), false),
        (usual(), usual().access(Access::REMOTE_WRITE), false),
        (usual().responder_depth(0), usual().initiator_depth(0), true),
        (
            usual().initiator_depth(255),
            usual().responder_depth(1),
            true,
        ),
        (
            usual().send_depth(0).segments(0),
            usual().responder_depth(255),
            true,
        ),
    ] {
        for connects in [true, false] {
            let mut pair = Pair::new();
            let mut client = pair.client.open(&ours).unwrap();
            let mut server = pair.server.open(&theirs).unwrap();
            if connects {
                pair.join(&client, &server);
            } else {
                pair.swap();
                pair.join(&server, &client);
                pair.swap();
            }
            try_all(
                &mut pair,
                (&mut client, &mut server),
                |call, usually| match fetches(call) {
                    Some(_) if !may_read => Err(PostError::NoReadDepth),
                    _ => usually,
                },
            );
        }
    }
}

impl Pair {
    /// Has the client listen, and the server connect.
    fn swap(&mut self) {
        self.server.stop_listening(self.listener).unwrap();
        std::mem::swap(&mut self.client, &mut self.server);
        self.listener = self.server.listen(self.address()).unwrap();
    }
}

#[test]
fn an_unreliable_connection_refuses_reads_and_atomics_by_name() {
    let mut pair = Pair::new();
    pair.listener = pair
        .server
        .listen_for(pair.address(), Transport::Uc, 1)
        .unwrap();
    let (mut client, mut server) = pair.connected(&Options::unreliable());
    try_all(&mut pair, (&mut client, &mut server), |call, usually| {
        fetches(call).map_or(usually, |verb| Err(PostError::Unsupported(verb)))
    });
}

#[test]
fn a_right_that_the_peers_memory_lacks_fails_as_that() {
    for call in [Call::Write, Call::Atomic] {
        let mut pair = Pair::new();
        let (_, _, to) = endpoints(&mut pair, &Options::datagram());
        let (mut client, server) = pair.connected(&Options::new());
        let memory = pair.expose(server.pd(), &[0; 64], Access::REMOTE_READ);
        let remote = memory.remote();
        call.make(&mut pair.client, &mut client, &Targets { remote, to })
            .unwrap();
        let failure = client.wait(&mut pair.client, LIMIT).unwrap_err();
        assert_eq!(failure, Failure::RemoteAccess.into());
    }
}

#[test]
fn a_datagram_over_the_mtu_or_for_another_endpoint_is_refused_and_the_endpoint_goes_on() {
    for mtu in [Mtu::Bytes256, Mtu::Bytes2048, Mtu::Bytes4096] {
        let mut pair = Pair::active(
            1,
            Config::minimal().profile(Profile::minimal().max_mtu(mtu)),
        );
        let options = Options::datagram().inline(300);
        let (mut client, mut server, to) = endpoints(&mut pair, &options);
        let (limit, needed) = (mtu.bytes() as u32, GRH_LEN as u32);
        let too_long = Err(PostError::MessageTooLong { limit }.into());
        let send = |node: &mut SimNode, end: &mut Connection, to, len| -> Result<(), Error> {
            Ok(end.post(Request::send(node.buffer(len)?).to(&to))?)
        };
        let refused = server.receive(pair.server.buffer(GRH_LEN - 1).unwrap());
        assert_eq!(
            refused.unwrap_err().error,
            PostError::BufferTooShort { needed }
        );
        server
            .receive(pair.server.buffer(GRH_LEN + 4096).unwrap())
            .unwrap();

        assert_eq!(
            send(&mut pair.client, &mut client, to, mtu.bytes() + 1),
            too_long
        );
        if mtu == Mtu::Bytes256 {
            let inline = client.post(Request::send(&[0; 257]).to(&to));
            assert_eq!(inline.map_err(Error::from), too_long);
        }
        let mut other = pair.client.open(&options).unwrap();
        pair.client.wait_connected(&other, LIMIT).unwrap();
        let foreign = send(&mut pair.client, &mut other, to, 1);
        assert_eq!(foreign, Err(PostError::ForeignDestination.into()));

        send(&mut pair.client, &mut client, to, mtu.bytes()).unwrap();
        let datagram = pair.completion(&mut server);
        assert_eq!(datagram.len(), GRH_LEN + mtu.bytes());
        let back = pair.server.sender(&server, &datagram).unwrap();
        assert_eq!(
            send(&mut pair.server, &mut server, back, datagram.len()),
            too_long
        );
    }
}

#[test]
fn sizes_beyond_the_card_are_refused_on_opening_and_take_no_place() {
    let mut pair = Pair::active(1, Config::for_connections(1));
    let usual = Options::new;
    for (options, cause) in [
        (usual().send_depth(20_000), "sends in a queue"),
        (usual().receive_depth(20_000), "receives in a queue"),
        (usual().receive_depth(u32::MAX), "requests in a queue set"),
        (usual().segments(33), "segments in a list"),
        (Options::datagram().segments(32), "segments in a list"),
        (usual().inline(1000), "inline bytes"),
    ] {
        let refusal = pair.client.open(&options).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
        pair.run_for(Duration::from_millis(10));
    }
    let usual = ChannelOptions::new;
    for (options, cause) in [
        (usual().window(u16::MAX), "sends in a queue"),
        (
            usual().message_size((16 << 20) + 1),
            "the limit is 16777216",
        ),
        (
            usual().connection(Options::unreliable()),
            "a reliable connection",
        ),
        (
            usual().connection(Options::datagram()),
            "a reliable connection",
        ),
    ] {
        let refusal = Channel::open(&mut pair.client, &options)
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(cause), "{refusal}");
        pair.run_for(Duration::from_millis(10));
    }
    let (mut client, mut server) = pair.connected(&Options::new().send_depth(0).receive_depth(0));
    pair.transfer(&mut client, &mut server, 100);
}

#[test]
fn a_wait_for_unsignalled_sends_alone_is_refused_at_once() {
    let mut pair = Pair::new();
    let (mut client, server) = pair.connected(&Options::new());
    let memory = pair.expose(server.pd(), &[0; 8], ALL_RIGHTS);
    let write = |id| Request::write(b"x", memory.remote()).id(id);
    client.post(write(0)).unwrap();
    client.post(write(1).unsignalled()).unwrap();
    assert_eq!(client.wait(&mut pair.client, LIMIT).unwrap().id(), 0);
    let start = pair.sim.now();
    let refusal = client.wait(&mut pair.client, LIMIT).unwrap_err();
    assert!(refusal.to_string().contains("only unsignalled sends"));
    assert!(pair.sim.now().since(start) < Duration::from_millis(1));

    // With a receive posted, a message could end the wait.
    client.receive(pair.client.buffer(8).unwrap()).unwrap();
    let timeout = client
        .wait(&mut pair.client, Duration::from_millis(10))
        .unwrap_err();
    assert!(matches!(timeout, Error::TimedOut(what) if what.contains("unsignalled")));
    client.post(write(2)).unwrap();
    let ids = [(); 2].map(|()| client.wait(&mut pair.client, LIMIT).unwrap().id());
    assert_eq!(ids, [1, 2]);
}

#[test]
fn a_channel_works_as_soon_as_its_node_says_that_it_is_connected() {
    let mut pair = Pair::new();
    let (options, address, listener) = (ChannelOptions::new(), pair.address(), pair.listener);
    let Pair {
        client,
        server,
        sim,
        ..
    } = &mut pair;
    let exchange = |node: &mut SimNode, mut channel: Channel<_>| {
        node.wait_connected(&channel, LIMIT).unwrap();
        assert_eq!(channel.max_message(), 4096);
        channel.send(&pattern(4096)).unwrap();
        let received = |_: &mut _| channel.read(&mut [0; 5000]);
        assert_eq!(node.wait_for(LIMIT, "a message", received), Ok(4096));
        channel
    };
    sim.run_both(
        || {
            let channel = Channel::open(client, &options).unwrap();
            channel.connect(client, address).unwrap();
            exchange(client, channel)
        },
        || {
            let request = server.wait_request(listener, LIMIT).unwrap();
            let channel = Channel::open(server, &options).unwrap();
            channel.accept(server, &request).unwrap();
            exchange(server, channel)
        },
    );
}

#[test]
fn a_channel_that_will_never_come_up_is_not_busy() {
    let mut pair = Pair::new();
    let mut unused = Channel::open(&mut pair.client, &ChannelOptions::new()).unwrap();
    let not_ready = Error::Post(PostError::NotReady);
    assert_eq!(unused.send(b"early"), Err(not_ready));
    assert_eq!(unused.write(b"early"), Err(not_ready));
    assert_eq!(
        unused.wait_receive(&mut pair.client, LIMIT).err(),
        Some(not_ready)
    );

    for accepts in [false, true] {
        let mut channel = Channel::open(&mut pair.client, &ChannelOptions::new()).unwrap();
        let (address, no_channel) = (pair.address(), pair.server.open(&Options::new()).unwrap());
        channel.connect(&mut pair.client, address).unwrap();
        assert!(channel.send(b"early").unwrap_err().is_busy());
        let request = pair.until(|pair| pair.server.next_request(pair.listener).unwrap());
        let cause = if accepts {
            pair.server.accept(&request, &no_channel, b"").unwrap();
            ChannelError::NotAChannel.into()
        } else {
            pair.server.reject(&request, b"").unwrap();
            Closed::Rejected(RejectReason::APPLICATION).into()
        };
        pair.run_for(Duration::from_millis(10));
        assert!(!channel.send(b"late").unwrap_err().is_busy());
        assert_eq!(
            channel.wait_receive(&mut pair.client, LIMIT).err(),
            Some(cause)
        );
    }
}

#[test]
fn a_channel_refuses_what_its_peer_could_never_take_even_while_its_window_is_full() {
    let over = |options| ChannelOptions::new().window(1).connection(options);
    for (ours, theirs) in [
        (Options::new().responder_depth(0), Options::new()),
        (Options::new().access(Access::REMOTE_ATOMIC), Options::new()),
        (Options::new(), Options::new().initiator_depth(0)),
    ] {
        let mut pair = Pair::new();
        let options = [over(ours), over(theirs).message_size(128)];
        let [mut client, mut server] = channels(&mut pair, options.each_ref());
        let remote = pair.expose(server.pd(), &[0; 8], ALL_RIGHTS).remote();
        client.send(b"fills the window").unwrap();
        assert!(client.send(&[0; 128]).unwrap_err().is_busy());
        let too_long = PostError::MessageTooLong { limit: 128 };
        assert_eq!(client.send(&[0; 129]), Err(too_long.into()));
        assert_eq!(client.offer(remote), Err(ChannelError::NoReads.into()));
        let received = server.wait_receive(&mut pair.server, LIMIT);
        assert!(matches!(
            received,
            Ok(Received::Message(b"fills the window"))
        ));
    }
}

#[test]
fn a_wait_on_a_connection_that_was_only_opened_is_refused_at_once() {
    let mut pair = Pair::new();
    let (start, node) = (pair.sim.now(), &mut pair.client);
    let mut unused = node.open(&Options::new()).unwrap();
    unused.receive(node.buffer(8).unwrap()).unwrap();
    for refusal in [
        node.wait_connected(&unused, LIMIT).unwrap_err(),
        node.wait_closed(&unused, LIMIT).unwrap_err(),
        unused.wait(node, LIMIT).unwrap_err(),
    ] {
        assert!(refusal.to_string().contains("connect or accept"));
    }
    assert!(pair.sim.now().since(start) < Duration::from_millis(50));
}

#[test]
fn a_wait_with_nothing_posted_says_so_or_ends_with_the_connection() {
    let mut pair = Pair::new();
    let (mut client, server) = pair.connected(&Options::new());
    let timeout = client.wait(&mut pair.client, Duration::from_millis(10));
    assert!(timeout.unwrap_err().to_string().contains("nothing posted"));
    pair.server.abort(&server).unwrap();
    pair.run_for(Duration::from_millis(10));
    let ended = client.wait(&mut pair.client, LIMIT);
    assert_eq!(ended.err(), Some(Closed::ByPeer.into()));
}

#[test]
fn what_no_port_of_the_card_can_have_is_refused_when_it_is_given() {
    let mut pair = Pair::new();
    for (options, cause) in [
        (Options::new().port(PortNumber::Two), "port 2"),
        (Options::new().priority(3), "a priority is for Ethernet"),
    ] {
        let refusal = pair.client.open(&options).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    let mut add = |prefix| {
        let address = bareverbs::IpAddress::new([10, 0, 0, 255].into(), prefix);
        pair.client.add_address(address)
    };
    assert!(add(24).unwrap_err().to_string().contains("broadcast"));
    assert_eq!([23, 31, 32].map(add), [Ok(()); 3]);
}
