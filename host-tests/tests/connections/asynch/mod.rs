//! Futures, on an executor that polls a task only when it has been woken.

mod channels;
mod connections;
mod endings;
mod races;
mod shared;
mod tokio;

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use bareverbs::asynch::{AsyncConnection, AsyncListener, AsyncNode};
use bareverbs::{Access, Address, Buffer, Completion, Config, Exposed, Node, Options};
use bareverbs_host_tests::executor::Executor;
use bareverbs_sim::{CardType, Host, SimCard, SimPlatform, Simulation};
use futures_util::future::join;

use crate::pair::{SERVICE, small};

type Shared = AsyncNode<SimPlatform>;
type Connection = AsyncConnection<SimPlatform>;

/// Long enough for all to settle, and far less than the node's own tick.
const MOMENT: Duration = Duration::from_millis(5);

struct Rig<'a> {
    tasks: Executor<'a>,
    client: Shared,
    server: Shared,
    listener: std::rc::Rc<AsyncListener<SimPlatform>>,
    address: Address,
    /// The client's and the server's.
    cards: [SimCard; 2],
}

impl<'a> Rig<'a> {
    fn new(sim: &'a Simulation) -> Self {
        Self::with(sim, small(), Host::default)
    }

    fn with(sim: &'a Simulation, config: Config, host: fn() -> Host) -> Self {
        let cards =
            [(); 2].map(|()| sim.add_card_with(sim.next_model(CardType::ConnectX3), host()));
        sim.connect(&cards[0], &cards[1]);
        let mut tasks = Executor::new(sim);
        let client = tasks.share(Node::start(cards[0].platform(), &config).unwrap());
        let managing = config.subnet_manager(true);
        let server = tasks.share(Node::start(cards[1].platform(), &managing).unwrap());
        for node in [client.clone(), server.clone()] {
            tasks.block_on(async move { node.active().await }).unwrap();
        }
        let address = Address::service(cards[1].gid(1).into(), SERVICE);
        Self {
            listener: server.listen(address).unwrap().into(),
            tasks,
            client,
            server,
            address,
            cards,
        }
    }

    fn open(&mut self, node: &Shared, options: &Options) -> Connection {
        let (node, options) = (node.clone(), options.clone());
        (self.tasks).block_on(async move { node.open(&options).await.unwrap() })
    }

    /// Connects a new connection of the client's to `far`.
    fn connect(&mut self, far: &Connection, options: &Options) -> Connection {
        let near = self.open(&self.client.clone(), options);
        let (far, listener, address) = (far.clone(), self.listener.clone(), self.address);
        self.tasks.block_on(async move {
            let accepting = async { far.accept(&listener.request().await?, b"").await };
            let outcomes = join(near.connect(address, b""), accepting).await;
            assert_eq!(outcomes, (Ok(()), Ok(())));
            near
        })
    }

    /// The client's end and the server's.
    fn connected(&mut self, options: &Options) -> (Connection, Connection) {
        let far = self.open(&self.server.clone(), options);
        (self.connect(&far, options), far)
    }

    fn expose(&mut self, far: &Connection, bytes: &[u8]) -> Exposed<SimPlatform> {
        let (far, memory) = (far.clone(), filled(&self.server, bytes));
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        (self.tasks)
            .block_on(async move { far.node().expose(far.pd(), memory, access).await.unwrap() })
    }
}

fn filled(node: &Shared, bytes: &[u8]) -> Buffer {
    node.with(|node| crate::pair::filled(node, bytes))
}

fn offer_receives(connection: &Connection, count: usize) {
    for _ in 0..count {
        (connection.post_receive(connection.node().buffer(64).unwrap())).unwrap();
    }
}

fn bytes(completion: Completion) -> Vec<u8> {
    completion.buffer().unwrap().to_vec()
}

/// Polls `future` once, and drops it.
#[track_caller]
fn cancel(future: impl Future) {
    let context = &mut Context::from_waker(Waker::noop());
    assert!(pin!(future).poll(context).is_pending());
}
