//! `--device sim` for the subcommands with a peer: one process each, on a shared fabric.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::tempdir;

fn command(dir: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    command.current_dir(dir).env("TMPDIR", dir);
    command.args(arguments.split(' ')).args(["--device", "sim"]);
    command
}

/// Standard output on success, and standard error on failure.
fn finish(dir: &Path, arguments: &str) -> Result<String, String> {
    let output = command(dir, arguments).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    match output.status.success() {
        true => Ok(text(output.stdout)),
        false => Err(text(output.stderr)),
    }
}

struct Server {
    child: Child,
    address: String,
    _output: BufReader<std::io::PipeReader>,
}

impl Server {
    fn start(dir: &Path, arguments: &str) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let child = command(dir, arguments)
            .stdin(Stdio::null())
            .stderr(writer.try_clone().unwrap())
            .stdout(writer)
            .spawn()
            .unwrap();
        let (mut _output, mut line) = (BufReader::new(reader), String::new());
        _output.read_line(&mut line).unwrap();
        let address = line
            .strip_prefix("listening on ")
            .expect(&line)
            .trim()
            .into();
        Self {
            child,
            address,
            _output,
        }
    }

    fn succeeds(mut self) -> bool {
        self.child.wait().unwrap().success()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

#[test]
fn a_killed_member_frees_its_port_and_disturbs_nobody() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let first = Server::start(dir, "ping --listen");
    let bystander = Server::start(dir, "ping --listen --port 9 --clients 1");
    assert!(finish(dir, "ping --listen").unwrap_err().contains("in use"));
    assert!(finish(dir, "ping 127.0.0.1").unwrap().contains("5 pings"));
    let elsewhere = finish(dir, "ping 127.0.0.1 --fabric other").unwrap_err();
    assert!(elsewhere.contains("nothing listens on port"), "{elsewhere}");

    drop(first);
    assert!(
        finish(dir, "ping 127.0.0.1")
            .unwrap_err()
            .contains("nothing listens")
    );
    let second = Server::start(dir, "ping --listen --clients 1");
    finish(dir, "ping ::1").unwrap();
    finish(dir, &format!("ping {}", bystander.address)).unwrap();
    assert!(second.succeeds() && bystander.succeeds());
}

#[test]
fn a_file_crosses_roce_and_a_shared_capture_holds_each_frame_once() {
    let dir = tempdir().unwrap();
    let (dir, mut bytes) = (dir.path(), vec![0; 1 << 20]);
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    fs::write(dir.join("in"), &bytes).unwrap();
    fs::write(dir.join("both.pcap"), vec![1; 4 << 20]).unwrap();
    let receiver = Server::start(dir, "recv --out out --link roce2 --pcap both.pcap");
    finish(dir, "send in 127.0.0.1 --link roce2 --pcap both.pcap").unwrap();
    assert!(receiver.succeeds());
    assert!(fs::read(dir.join("out")).unwrap() == bytes);
    let captured = fs::metadata(dir.join("both.pcap")).unwrap().len();
    assert!((1 << 20..3 << 19).contains(&captured), "{captured} bytes");
}

#[test]
fn long_writes_arrive_whole_over_a_lossy_fabric() {
    let dir = tempdir().unwrap();
    let (dir, mut bytes) = (dir.path(), vec![0; (2 << 20) + 12_345]);
    fastrand::Rng::with_seed(2).fill(&mut bytes);
    fs::write(dir.join("in"), &bytes).unwrap();
    let receiver = Server::start(dir, "recv --out out");
    finish(dir, "send in 127.0.0.1 --loss 0.02").unwrap();
    assert!(receiver.succeeds());
    assert!(fs::read(dir.join("out")).unwrap() == bytes);
}

#[test]
fn a_server_without_roce_v2_is_named_to_a_client_that_speaks_it() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "ping --listen --link roce1");
    for address in ["127.0.0.1", &server.address] {
        let refusal = finish(dir.path(), &format!("ping {address} --link roce2")).unwrap_err();
        assert!(refusal.contains("has only RoCE v1"), "{refusal}");
    }
}

#[test]
fn a_limit_that_keeps_a_member_from_its_peers_is_named() {
    let dir = tempdir().unwrap();
    let _server = Server::start(dir.path(), "ping --listen");
    let mut client = Command::new("sh");
    let script = r#"ulimit -f 100; exec "$0" ping --device sim 127.0.0.1"#;
    client.args(["-c", script, env!("CARGO_BIN_EXE_bareverbs")]);
    let client = client.env("TMPDIR", dir.path()).stderr(Stdio::piped());
    let (mut client, mut line) = (client.spawn().unwrap(), String::new());
    BufReader::new(client.stderr.take().unwrap())
        .read_line(&mut line)
        .unwrap();
    client.kill().unwrap();
    client.wait().unwrap();
    assert!(
        line.contains("cannot talk to another process") && line.contains("ulimit -f"),
        "{line}"
    );
}

#[test]
fn perf_measures_between_two_processes() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "perf read-bw -n 20 --listen");
    let report = finish(dir.path(), "perf read-bw -n 20 127.0.0.1").unwrap();
    assert!(report.contains("20 messages of 65536 bytes"), "{report}");
    assert!(server.succeeds());
}

#[test]
fn a_default_fabric_that_others_could_reach_is_refused() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    let dir = tempdir().unwrap();
    let user = dir.path().metadata().unwrap().uid();
    let fabric = dir.path().join(format!("bareverbs-{user}"));
    fs::create_dir(&fabric).unwrap();
    fs::set_permissions(&fabric, fs::Permissions::from_mode(0o777)).unwrap();
    let refusal = finish(dir.path(), "ping 127.0.0.1").unwrap_err();
    assert!(refusal.contains("only you can use"), "{refusal}");
}

#[test]
fn a_command_that_cannot_start_leaves_an_old_capture() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    fs::write(dir.join("old"), "precious").unwrap();
    let _holder = Server::start(dir, "recv --out out");
    for (arguments, cause) in [
        ("ping 127.0.0.1 --fabric old", "cannot join the fabric"),
        ("recv --out out", "cannot listen on port"),
        ("recv --out absent/out", "cannot write"),
        ("send absent 127.0.0.1", "cannot read"),
    ] {
        let refusal = finish(dir, &format!("{arguments} --pcap old")).unwrap_err();
        assert!(refusal.contains(cause), "{arguments}: {refusal}");
        assert_eq!(fs::read(dir.join("old")).unwrap(), b"precious");
    }
}
