//! The subcommands on a simulated card, against mock targets and with real files.

use std::fs;
use std::io::Write;
use std::os::fd::AsRawFd;

use bareverbs_mock_targets::{Fault, HOST, Io, Server, Storage, Unit};
use bareverbs_sim::{CardType, Host, LinkLayer, SimCard, SimPlatform, Simulation};
use clap::{Args as _, FromArgMatches};
use tempfile::{TempDir, tempdir};

use super::*;

const NVME: &str = "nvme+rdma://10.0.0.1/NAME/1";
const ISER: &str = "iser://10.0.0.1/NAME/1";

struct Bench {
    server: Server,
    card: SimCard,
    folder: TempDir,
    sim: Simulation,
}

impl Bench {
    fn new(unit: Unit) -> Self {
        // The files' threads know no other time.
        let sim = Simulation::real_time(1);
        let model = || {
            sim.next_model(CardType::ConnectX3Pro)
                .with_link(LinkLayer::Ethernet)
        };
        let [card, far] =
            [(); 2].map(|()| sim.add_card_with(model(), Host::default().without_store_checks()));
        sim.connect(&card, &far);
        let mut server = Server::start(&far, Storage::default());
        *server.storage.unit() = unit;
        let folder = tempdir().unwrap();
        Self {
            server,
            card,
            folder,
            sim,
        }
    }

    fn prepare(&self, line: &str) -> Result<(Job, PortOptions)> {
        let folder = self.folder.path().to_str().unwrap();
        let line = format!("{line} --ip {HOST}")
            .replace("NAME", Storage::NAME)
            .replace('~', folder);
        let command = Args::augment_args(clap::Command::new("disk").no_binary_name(true));
        let matches = command.try_get_matches_from(line.split(' '))?;
        Args::from_arg_matches(&matches)?.action.prepare()
    }

    /// Does `work` in the session that `line` asks for.
    fn session<T: Send>(
        &mut self,
        line: &str,
        work: impl FnOnce(Job, &mut Session<SimPlatform>) -> Result<T> + Send,
    ) -> Result<T, String> {
        let outcome = self.prepare(line).and_then(|(job, card)| {
            let platform = self.card.platform();
            self.server.beside(&self.sim, move || {
                let work = |session: &mut _, ()| work(job, session);
                Session::serve_on(platform, &card, Default::default(), |_| Ok(()), work)
            })
        });
        outcome.map_err(|error| format!("{error:#}"))
    }

    fn run(&mut self, line: &str) -> Result<(), String> {
        self.session(line, Job::run)
    }
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[test]
fn a_range_that_is_not_whole_blocks_is_written_between_its_neighbours_and_read_back() {
    const OFFSET: usize = 4000;
    let (mut expected, bytes) = (noise(1, 2 << 20), noise(2, (1 << 20) + 777));
    let mut bench = Bench::new(Unit::new(512, 4096));
    bench.server.storage.unit().write(0, &expected);
    fs::write(bench.folder.path().join("in"), &bytes).unwrap();
    // The first chunk's write, which the second then overtakes.
    bench.server.storage.faults = [None, None, Some(Fault::Attention)].into();
    bench
        .run(&format!("write {ISER} ~/in --offset {OFFSET}"))
        .unwrap();
    expected[OFFSET..][..bytes.len()].copy_from_slice(&bytes);
    assert!(bench.server.storage.unit().read(0, 2 << 20) == expected);
    assert_eq!(bench.server.storage.log.last(), Some(&Io::Flush));

    bench.server.storage.faults = [Some(Fault::Busy)].into();
    bench
        .run(&format!("read {NVME} --out ~/out --offset 1000001"))
        .unwrap();
    assert!(fs::read(bench.folder.path().join("out")).unwrap() == expected[1_000_001..]);
}

#[test]
fn a_file_or_a_pipe_that_does_not_fit_is_refused_before_anything_is_written() {
    let mut bench = Bench::new(Unit::new(4, 512));
    fs::write(bench.folder.path().join("in"), [1; 2000]).unwrap();
    let error = bench
        .run(&format!("write {NVME} ~/in --offset 49"))
        .unwrap_err();
    assert!(
        error.ends_with(
            "2000 bytes from byte 49 would pass the end of the disk, which has 2048 bytes"
        ),
        "{error}"
    );
    for (offset, fits) in [(49, false), (48, true)] {
        assert_eq!(bench.server.storage.log, []);
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&[1; 2000]).unwrap();
        drop(writer);
        let line = format!(
            "write {ISER} /dev/fd/{} --offset {offset}",
            reader.as_raw_fd()
        );
        assert_eq!(bench.run(&line).is_ok(), fits);
    }
    assert_eq!(
        bench.server.storage.unit().read(0, 2048),
        [&[0; 48][..], &[1; 2000]].concat()
    );
}

#[test]
fn a_read_that_fails_leaves_the_old_file() {
    let mut bench = Bench::new(Unit::new(4, 512));
    let out = bench.folder.path().join("out");
    fs::write(&out, "old").unwrap();
    bench.server.storage.faults = [Some(Fault::Medium)].into();
    let error = bench.run(&format!("read {ISER} --out ~/out")).unwrap_err();
    assert!(
        error.contains("MEDIUM ERROR, unrecovered read error"),
        "{error}"
    );
    assert_eq!(fs::read(&out).unwrap(), b"old");
    for mistake in ["--offset 2049", "--length 2049", "--chap-user me"] {
        let line = format!("read {NVME} --out ~/out {mistake}");
        bench.run(&line).unwrap_err();
        assert_eq!(fs::read(&out).unwrap(), b"old", "{mistake}");
    }
}

#[test]
fn a_list_has_every_disk_and_says_which_cannot_be_used() {
    let mut bench = Bench::new(Unit::new(4, 512));
    bench.server.storage.targets[0]
        .units
        .insert(2, Unit::new(4, 520));
    bench.server.storage.chap = Some(("me".into(), b"sesame".into()));
    fs::write(bench.folder.path().join("secret"), "sesame\r\n").unwrap();
    let line = "list iser://10.0.0.1 --chap-user me --secret-file ~/secret";
    let rows = bench.session(line, |job, session| {
        show::survey(session, &job.url, &job.options)
    });
    let rows = rows.unwrap().into_iter();
    let rows: Vec<_> = rows
        .map(|(url, info)| (url.unit(), info.ok().map(|it| it.bytes())))
        .collect();
    assert_eq!(rows, [(Some(1), Some(2048)), (Some(2), None)]);
}

#[test]
fn a_list_fails_only_if_none_of_its_disks_can_be_used() {
    let mut bench = Bench::new(Unit::new(4, 520));
    let listed = bench.run("list iser://10.0.0.1");
    assert!(listed.unwrap_err().contains("can be opened"));
    let units = &mut bench.server.storage.targets[0].units;
    units.insert(2, Unit::new(4, 512));
    bench.run("list iser://10.0.0.1").unwrap();
}

#[test]
fn mistakes_are_named_before_the_card_starts_and_no_secret_is_quoted() {
    let bench = Bench::new(Unit::new(4, 512));
    for (line, cause) in [
        ("info iser://me:sesame@10.0.0.1/a/1", "no user or secret"),
        (
            "info iser://10.0.0.1/a",
            "`bareverbs disk list iser://10.0.0.1:3260/a`",
        ),
        ("list iser://[fd00::1]", "--ip"),
        ("list nvme+rdma://10.0.0.1 --chap-user me", "for iser://"),
        (
            "list iser://10.0.0.1 --chap-user me --secret-file ~/none",
            "cannot read a secret",
        ),
        ("read iser://10.0.0.1/a/1 --out ~", "directory"),
        ("write iser://10.0.0.1/a/1 ~/none", "cannot read"),
    ] {
        let error = format!("{:#}", bench.prepare(line).err().unwrap());
        assert!(
            error.contains(cause) && !error.contains("sesame"),
            "{error}"
        );
    }
}
