//! `bareverbs perf`: either end of perftest's `ib_write_bw`, `ib_read_bw` and `ib_send_lat`.

use anyhow::{Context, Result, bail};
use bareverbs_apps::perf::{self, Kind, Report, Test};
use bareverbs_apps::task;
use serde_json::json;

use crate::options::PortOptions;
use crate::output::{note, say};
use crate::parse;
use crate::session::{self, any_address};

/// Measure bandwidth or latency, against itself or perftest with -R
///
/// Give both sides the same test, size and iterations.
#[derive(clap::Args)]
pub(crate) struct Args {
    test: Name,

    /// The server: an IP address, a GID or a port GUID
    #[arg(required_unless_present = "listen", conflicts_with = "listen")]
    server: Option<String>,

    /// Serve one client, by IP address or by GID
    #[arg(long, short)]
    listen: bool,

    /// The server's port number
    #[arg(long, short, default_value_t = perf::DEFAULT_PORT, value_parser = parse::port)]
    port: u16,

    /// The size of each message, such as 64K [default: 64K, or 2 for latency]
    #[arg(long, short, value_parser = size)]
    size: Option<usize>,

    /// How many messages [default: 1000, or 5000 writes]
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(2..))]
    iterations: Option<u64>,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    card: PortOptions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Name {
    /// The bandwidth of RDMA writes, as ib_write_bw
    WriteBw,
    /// The bandwidth of RDMA reads, as ib_read_bw
    ReadBw,
    /// The latency of sends, as ib_send_lat
    SendLat,
}

fn size(text: &str) -> Result<usize, String> {
    let size = usize::try_from(parse::size(text)?).ok();
    size.filter(|size| (1..=perf::MAX_SIZE).contains(size))
        .ok_or_else(|| "a message has from 1 byte to 1 GiB".to_owned())
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    let mut test = Test::new(match args.test {
        Name::WriteBw => Kind::WriteBandwidth,
        Name::ReadBw => Kind::ReadBandwidth,
        Name::SendLat => Kind::SendLatency,
    });
    test.size = args.size.unwrap_or(test.size);
    test.iterations = args.iterations.unwrap_or(test.iterations);
    test.timeout = test.timeout.max(args.card.timeout);
    args.card.extra_bytes = test.buffer_bytes(args.server.is_some());
    let options = args.card.connection();

    let report = if let Some(server) = &args.server {
        let server = args.card.peer(server, args.port)?;
        session::run!(&args.card, |session| {
            let server = session.reach(server)?;
            let measuring = perf::measure(&mut session.node, &options, server, &test);
            task::run_while(measuring, || session.interrupt.check())?
                .with_context(|| format!("cannot measure against {server}"))
        })
    } else {
        let [by_ip, by_gid] = any_address(args.port);
        session::serve!(
            &args.card,
            args.port,
            |node| Ok([node.listen(by_ip)?, node.listen(by_gid)?]),
            |session, listeners| {
                note!("listening on {}", session.address(args.port)?);
                let serving = perf::serve(&mut session.node, &options, &listeners, &test);
                Ok(task::run_while(serving, || session.interrupt.check())??)
            }
        )
    }?;
    print(report, &test, args.json)
}

fn print(report: Report, test: &Test, as_json: bool) -> Result<()> {
    let (text, json) = match report {
        Report::Bandwidth {
            size,
            iterations,
            rate,
        } => {
            let bytes = rate * size as f64;
            (
                format!(
                    "{iterations} messages of {size} bytes: {:.2} MB/s, {rate:.0} messages/s",
                    bytes / 1e6
                ),
                json!({"bytes": size, "iterations": iterations, "bytes_per_second": bytes, "messages_per_second": rate}),
            )
        }
        Report::Latency { least, mean, most } => {
            let Test {
                size, iterations, ..
            } = test;
            let text = format!(
                "{iterations} messages of {size} bytes, one way: least {least:.2?}, mean {mean:.2?}, most {most:.2?}"
            );
            let [least, mean, most] = [least, mean, most].map(|time| time.as_secs_f64());
            (
                text,
                json!({"bytes": size, "iterations": iterations, "seconds": {"least": least, "mean": mean, "most": most}}),
            )
        }
        other => bail!("cannot show {other:?}"),
    };
    if as_json {
        say!("{json:#}");
    } else {
        say!("{text}");
    }
    Ok(())
}
