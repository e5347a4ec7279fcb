//! `bareverbs ping`: either end of `rping`.

use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bareverbs::Address;
use bareverbs_apps::ping::{self, Client, Event, Server};
use bareverbs_hal::Platform;
use serde_json::json;

use crate::options::PortOptions;
use crate::output::{self, say};
use crate::parse;
use crate::session::{self, Session, any_address};

/// Clients at once by IP, and as many by GID. That leaves connections for their requests.
const CLIENTS: usize = crate::target::CONNECTIONS as usize / 2 - 2;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server: an IP address, a GID or a port GUID
    #[arg(required_unless_present = "listen", conflicts_with_all = ["listen", "clients"])]
    server: Option<String>,

    /// Answer pings, by IP address and by GID
    #[arg(long, short, conflicts_with_all = ["count", "size", "interval", "json"])]
    listen: bool,

    /// The server's port number
    #[arg(long, short, default_value_t = ping::DEFAULT_PORT, value_parser = parse::port)]
    port: u16,

    /// Stop listening after this many clients [default: at Ctrl-C]
    #[arg(long, value_name = "N")]
    clients: Option<NonZeroU64>,

    /// How many pings to send
    #[arg(long, short, value_name = "N", default_value = "5")]
    count: NonZeroU64,

    /// The size of each, such as 64 or 4K; the server's must be no smaller
    #[arg(long, short, default_value = "64", value_parser = size)]
    size: usize,

    /// The pause between pings
    #[arg(long, short, value_name = "TIME", default_value = "0", value_parser = parse::duration)]
    interval: Duration,

    /// Print only the summary, as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    card: PortOptions,
}

fn size(text: &str) -> Result<usize, String> {
    let size = usize::try_from(parse::size(text)?).unwrap_or(usize::MAX);
    ping::SIZES
        .contains(&size)
        .then_some(size)
        .ok_or_else(|| ping::Error::Size(size).to_string())
}

pub(crate) fn run(args: Args) -> Result<()> {
    let Some(server) = &args.server else {
        let [by_ip, by_gid] = any_address(args.port);
        return session::serve!(
            &args.card,
            args.port,
            |node| {
                let mut on = |address| Server::listen_with(node, args.card.connection(), address);
                Ok([on(by_ip)?, on(by_gid)?])
            },
            |session, servers| serve(session, servers, &args),
        );
    };
    let server = args.card.peer(server, args.port)?;
    session::run!(&args.card, |session| {
        send_pings(session, server, &args).with_context(|| format!("cannot ping {server}"))
    })
}

fn serve<P: Platform>(
    session: &mut Session<P>,
    mut servers: [Server<P, CLIENTS>; 2],
    args: &Args,
) -> Result<()> {
    say!("listening on {}", session.address(args.port)?);
    let (mut served, mut failed, mut unsaid) = (0, 0, 0);
    while args.clients.is_none_or(|clients| served < clients.get()) {
        let now = session.node.now();
        session.turn(!servers.iter().all(|server| server.is_idle(now)))?;
        if unsaid > 0 && !output::is_backed_up() {
            say!(
                "{} lines were left out while nobody read them",
                std::mem::take(&mut unsaid)
            );
        }
        for event in servers
            .iter_mut()
            .filter_map(|server| server.poll(&mut session.node))
        {
            if output::is_backed_up() {
                unsaid += 1;
            } else {
                say!("{event}");
            }
            if let Event::Finished { error, .. } = event {
                served += 1;
                failed += u64::from(error.is_some());
            }
        }
    }
    ensure!(failed == 0, "{failed} of {served} clients failed");
    Ok(())
}

fn send_pings(session: &mut Session<impl Platform>, server: Address, args: &Args) -> Result<()> {
    let server = session.reach(server)?;
    let mut client =
        Client::connect_with(&mut session.node, args.card.connection(), server, args.size)?;
    let (mut least, mut most, mut total) = (Duration::MAX, Duration::ZERO, Duration::ZERO);
    let mut resume = session.node.now();
    let mut count = 0;
    while count < args.count.get() && !output::is_closed() {
        while session.node.now() < resume || output::is_backed_up() {
            session.turn(false)?;
        }
        let pong = loop {
            session.turn(true)?;
            if let Some(pong) = client.poll(&mut session.node)? {
                break pong;
            }
        };
        (least, most, total) = (
            least.min(pong.round_trip),
            most.max(pong.round_trip),
            total + pong.round_trip,
        );
        if !args.json {
            say!(
                "ping {}: {} bytes came back intact in {:.1?}",
                pong.sequence,
                args.size,
                pong.round_trip
            );
        }
        count += 1;
        resume = session.node.now() + args.interval;
    }

    let mean = total.div_f64(count.max(1) as f64);
    if args.json {
        let [least, mean, most] = [least, mean, most].map(|time| time.as_secs_f64());
        say!(
            "{:#}",
            json!({"pings": count, "bytes": args.size, "seconds": {"least": least, "mean": mean, "most": most}})
        )
    } else {
        say!("{count} pings to {server}: least {least:.1?}, mean {mean:.1?}, most {most:.1?}");
    }
    Ok(())
}
