//! The shared programs, with this board's address and log.

use core::net::{IpAddr, Ipv4Addr};

use bareverbs::{Closed, Config, Error, IpAddress, Node, Platform, PortNumber};
use bareverbs_apps::ping::{self, Event};
use bareverbs_apps::selftest;
use defmt::{Display2Format, info};

use crate::{Card, or_exit};

/// The address of every image.
pub const ADDRESS: IpAddress = IpAddress::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)), 24);

/// A node at [`ADDRESS`], which polling then starts.
pub fn node<P: Platform>(card: P) -> Node<P> {
    let mut node = or_exit(Node::start(card, &Config::minimal()));
    or_exit(node.add_address(ADDRESS));
    node
}

/// Runs the self-test, and stops QEMU unless it passes.
pub async fn self_test<P: Platform>(card: P) -> P {
    let mut print = |line: &selftest::Line<'_>| info!("{}", Display2Format(line));
    let (summary, card) =
        selftest::run(card, &Config::minimal(), PortNumber::One, &mut print).await;
    let card = or_exit(
        card.filter(|_| summary.is_pass())
            .ok_or(Display2Format(&summary)),
    );
    info!("{}", Display2Format(&summary));
    card
}

/// Serves one `rping` client, so that the run has an end, and logs the memory that it all took.
pub async fn serve_one_client(node: &mut Node<Card>) {
    let serving = ping::serve(node, |node, event| match event {
        Some(Event::Finished { pings, error, .. }) => {
            or_exit(error.map_or(Ok(()), Err));
            let card = node.device().card_memory();
            info!(
                "answered {=u64} pings; the firmware's bytes: card={=usize}",
                pings,
                card.firmware + card.auxiliary
            );
            false
        }
        _ => match node.ip_ready(PortNumber::One) {
            // Such as too little memory for IP: no client could ever find us.
            Err(Error::Closed(Closed::Device(error))) => or_exit(Err(error)),
            _ => true,
        },
    });
    or_exit(serving.await);
    let memory = node.device().platform().memory();
    info!(
        "peak bytes: tables={=usize} dma={=usize}",
        memory.peak_tables(),
        memory.peak_dma()
    );
}
