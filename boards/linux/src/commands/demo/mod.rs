//! `bareverbs demo`: the whole stack, on two simulated cards.

mod bench;

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::task::Poll;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bareverbs::{Address, CmMessage, Options};
use bareverbs_apps::copy::{self, Mode, Offer, Receiver, Sender, Store, Summary};
use bareverbs_sim::CardType;

use self::bench::Bench;
use crate::files::{self, Destination, Input, Staged};
use crate::interrupt::{self, Interrupt};
use crate::link::Link;
use crate::mistake::require;
use crate::output::{self, say, shown};
use crate::parse;

const DEFAULT_PRIVATE_DATA: &[u8] = b"WHAZ UP SERVER?";
/// In simulated time. The connection manager gives up sooner, and names its reason.
const REQUEST_LIMIT: Duration = Duration::from_secs(120);

/// Copy a file between two simulated cards through the real driver; needs no hardware
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The file to copy, or - for standard input [default: generated data]
    file: Option<PathBuf>,
    /// Where to put the copy: a file, a folder, or - for standard output [default: it is verified and discarded]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
    /// Write what crosses the cable to a file for Wireshark, or with - to standard output
    #[arg(long, value_name = "PATH")]
    pcap: Option<PathBuf>,
    /// Up to 92 bytes for the connection request [default: a greeting]
    #[arg(long, value_name = "HEX", value_parser = parse::hex)]
    private_data: Option<Box<[u8]>>,
    /// cx2, cx3 or cx3pro [default: cx3, or cx3pro for RoCE v2]
    #[arg(long, value_name = "TYPE")]
    card: Option<CardType>,
    /// What the ports speak
    #[arg(long, default_value = "ib")]
    link: Link,
    /// The share of packets that the cable loses, from 0 to 1
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse::fraction, allow_negative_numbers = true)]
    loss: f64,
    /// Decides every random choice: the same seed gives the same packets
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How much data to generate
    #[arg(long, default_value = "16MiB", value_parser = parse::size, conflicts_with = "file")]
    size: u64,
}

/// The copy, which is committed only once the whole demo has succeeded.
struct Output<'a>(Option<&'a mut Staged>);

impl Store for Output<'_> {
    type Error = io::Error;

    fn begin(&mut self, _: &Offer) -> io::Result<()> {
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), |out| out.write(bytes))
    }

    fn commit(&mut self) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.as_mut().map_or(Ok(()), |out| out.flush()))
    }
}

/// File I/O blocks the simulation, whose clock then stands still: no node goes unpolled, and a seed
/// gives the same packets on any disk.
pub(crate) fn run(args: Args) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    interrupt::abandonable(move || demonstrate(&args, interrupt))
}

fn demonstrate(args: &Args, interrupt: Interrupt) -> Result<()> {
    let private_data = args.private_data.as_deref().unwrap_or(DEFAULT_PRIVATE_DATA);
    let capacity = CmMessage::Request.capacity();
    require!(
        private_data.len() <= capacity,
        "{} bytes of private data do not fit: a connection request carries {capacity}",
        private_data.len()
    );
    let name = args
        .file
        .as_deref()
        .map_or(OsStr::new("generated"), files::last_part);
    let out = args
        .out
        .as_deref()
        .map(|path| match path.is_dir() && !files::is_dash(path) {
            true => path.join(name),
            false => path.into(),
        });
    check_paths(args.file.as_deref(), out.as_deref(), args.pcap.as_deref())?;
    let input = match &args.file {
        Some(path) => Input::open(path)?,
        None => Input::generated(args.size, args.seed)?,
    };
    let open = |path: &Path, mode| match Destination::new(path, true) {
        Destination::Folder { .. } => Destination::File(path.into()).open(name, mode),
        destination => destination.open(name, mode),
    };
    let mut out = out.map(|path| open(&path, input.offer.mode)).transpose()?;
    // A capture holds the file's bytes, so it is as private as they are.
    let capture_mode = input
        .offer
        .mode
        .map(|mode| Mode::new(mode.bits() & 0o066 | 0o600));
    let mut pcap = args
        .pcap
        .as_deref()
        .map(|path| open(path, capture_mode))
        .transpose()?;
    let capture = pcap
        .as_ref()
        .zip(args.pcap.as_deref())
        .map(|(staged, path)| match staged.working_path() {
            Some(working) => working,
            None if files::is_dash(path) => Path::new("/dev/stdout"),
            None => path,
        });

    let mut bench = Bench::new(args, capture, interrupt.clone())?;
    let outcome = tell_story(
        &mut bench,
        args.link,
        input,
        private_data,
        Output(out.as_mut()),
    );
    bench.finish(outcome)?;
    pcap.as_mut().map(Staged::flush).transpose()?;
    interrupt.check()?;
    for (label, staged) in [("saved", &mut out), ("captured", &mut pcap)] {
        if let Some(staged) = staged {
            staged.commit()?;
            say!("{label:<13} {}", staged.label);
        }
    }
    Ok(())
}

/// No output may replace the file, or the other output.
fn check_paths(file: Option<&Path>, out: Option<&Path>, pcap: Option<&Path>) -> Result<()> {
    for (roles, target, other, is_read) in [
        ("--out and FILE", out, file, true),
        ("--pcap and FILE", pcap, file, true),
        ("--pcap and --out", pcap, out, false),
    ] {
        if let Some((target, other)) = target.zip(other) {
            ensure!(
                !files::collide(target, other, is_read),
                "{roles} are the same file, {}",
                shown(target)
            );
        }
    }
    Ok(())
}

fn tell_story(
    bench: &mut Bench,
    link: Link,
    input: Input,
    private_data: &[u8],
    to: Output<'_>,
) -> Result<()> {
    bench.boot()?;
    for (label, node) in [("card A", &bench.a), ("card B", &bench.b)] {
        let card = node.device().capabilities();
        say!(
            "{label:<13} {}, firmware {}, GUID {}",
            card.model,
            card.firmware,
            card.node_guid
        );
    }
    let [a, b] = bench.bring_link_up()?;
    let by_mac = || format!("MAC {} to MAC {}", a.mac, b.mac);
    let (ends, how) = match link {
        Link::Ib => (
            format!("LID {} to LID {}", a.lid, b.lid),
            "A's subnet manager",
        ),
        Link::Roce1 => (by_mac(), "RoCE v1"),
        Link::Roce2 => (by_mac(), "RoCE v2"),
    };
    say!("link up       {ends}, MTU {}, by {how}", a.mtu);

    let address = Address::service(b.gid, copy::SERVICE);
    let listener = bench.b.listen(address)?;
    let (label, offer) = (input.label.clone(), input.offer.clone());
    let mut sender = Sender::connect(
        &mut bench.a,
        Options::new(),
        address,
        private_data,
        &offer,
        input,
    )?;
    let request = bench.run(REQUEST_LIMIT, |a, b| {
        sender.poll(a)?;
        Ok(b.next_request(listener)?)
    });
    let request = request.context("cannot connect")?;
    say!(
        "private data  {}",
        show_private_data(request.private_data(), private_data.len())
    );
    let mut receiver = Receiver::accept(&mut bench.b, Options::new(), &request, to)?;

    let start = Instant::now();
    let (mut sent, mut received) = (None, None);
    let copied = bench.run(Duration::MAX, |a, b| {
        if received.is_none() {
            let before = receiver.bytes();
            received = receiver.poll(b)?;
            if receiver.bytes() != before {
                output::progress(receiver.bytes(), offer.size);
            }
        }
        if sent.is_none() {
            // The receiver knows better why it could not store the file.
            sent = Some(sender.poll(a)).filter(|result| !matches!(result, Ok(None)));
        }
        match sent.take() {
            Some(Err(error)) if !matches!(error, copy::Error::NotStored(_)) => Err(error.into()),
            result => {
                sent = result;
                Ok(received.filter(|_| sent.is_some()))
            }
        }
    });
    let summary: Summary = copied.context("the copy failed")?;
    say!(
        "copied        {label}: {}, the same at both ends",
        files::describe(summary)
    );
    say!(
        "speed         {}, simulated: it says nothing about a card",
        files::speed(summary.bytes, start.elapsed())
    );
    let (sent, lost) = bench.packets();
    say!("cable         {sent} packets, {lost} lost");

    drop((sender, receiver));
    bench.shut_down()?;
    say!("shut down     disconnected, both cards stopped");
    Ok(())
}

/// The wire carries no length, so the zeros after what was given are counted, not shown.
fn show_private_data(received: &[u8], given: usize) -> String {
    let used = received
        .iter()
        .rposition(|&byte| byte != 0)
        .map_or(0, |last| last + 1);
    let (shown, padding) = received.split_at(used.max(given).min(received.len()));
    let mut parts = vec![
        shown
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>(),
    ];
    if shown
        .iter()
        .all(|&byte| byte == b' ' || byte.is_ascii_graphic())
        && !shown.is_empty()
    {
        parts.push(format!("(\"{}\")", shown.escape_ascii()));
    }
    if !padding.is_empty() {
        parts.push(format!("+ {} bytes of zero padding", padding.len()));
    }
    format!(
        "{}, as B received it",
        parts.join(" ").trim_start_matches([' ', '+'])
    )
}
