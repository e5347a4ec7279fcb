//! A key-value service on Tokio: a GET is an RDMA read, and a PUT a send to a shared receive queue.
//!
//! ```sh
//! cargo run -p bareverbs --features tokio,vfio --example kv     # 50 clients, on simulated cards
//! cargo run -p bareverbs --features tokio,vfio --example kv -- 03:00.0 10.0.0.2/24     # serves on a card
//! ```

mod client;
mod server;
mod table;

use std::time::Duration;

use bareverbs::hal::vfio::Vfio;
use bareverbs::{Address, Config, Node, PortNumber};
use bareverbs_sim::{CardType, Simulation};
use tokio::task::JoinSet;

use client::Client;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PORT: u16 = 7471;
const CLIENTS: usize = 50;

#[tokio::main]
async fn main() -> Outcome {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => {
            demonstrate().await?;
            println!("{CLIENTS} clients have read back what they stored");
            Ok(())
        }
        [device, ip] => serve(device, ip).await,
        _ => Err("give a card's PCI address and its IP address, or nothing".into()),
    }
}

async fn serve(device: &str, ip: &str) -> Outcome {
    let config = Config::new();
    let mut node = Node::start(Vfio::open(device.parse()?, config.dma_bytes())?, &config)?;
    node.add_address(ip.parse()?)?;
    let node = bareverbs::tokio::spawn(node)?;
    let listener = node.listen(format!("ip:{PORT}").parse()?)?;
    let report = async {
        node.ip_ready(PortNumber::One).await?;
        let mut ticks = tokio::time::interval(Duration::from_secs(5));
        loop {
            ticks.tick().await;
            println!("serving; the node has been polled {} times", node.polls());
        }
    };
    tokio::select! {
        failed = server::serve(node.clone(), listener) => Ok(failed?),
        failed = report => failed,
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
    }
}

async fn demonstrate() -> Outcome {
    let sim = Simulation::real_time(1);
    let [near, far] = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
    sim.connect(&near, &far);
    let address = Address::gid(far.gid(1).into(), PORT);

    let config = Config::new().subnet_manager(true);
    let server = bareverbs::tokio::spawn(Node::start(far.platform(), &config)?)?;
    let service = tokio::spawn(server::serve(server.clone(), server.listen(address)?));
    let node = bareverbs::tokio::spawn(Node::start(near.platform(), &Config::new())?)?;
    node.active().await?;

    let mut clients = JoinSet::new();
    for number in 0..CLIENTS {
        let node = node.clone();
        clients.spawn(async move {
            let (client, key) = (
                Client::connect(&node, address).await?,
                format!("key {number}"),
            );
            for round in 0..10 {
                let value = format!("value {round} of {number}");
                client.put(&key, value.as_bytes()).await?;
                let found = tokio::try_join!(client.get(&key), client.get("no such key"))?;
                assert_eq!(found, (Some(value.into_bytes()), None));
            }
            Outcome::Ok(())
        });
    }
    while let Some(ended) = clients.join_next().await {
        ended??;
    }
    node.shutdown().await?;
    service.abort();
    Ok(server.shutdown().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn fifty_clients_read_back_what_they_stored() -> Outcome {
    demonstrate().await
}
