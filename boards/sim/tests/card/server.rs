//! The vfio-user server, through the `vfio_user` crate's client.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use bareverbs_sim::server::{Notice, Server};
use bareverbs_sim::wire::Frame;
use bareverbs_sim::{CardType, LinkLayer, Model, Opcode, Rule};
use tempfile::TempDir;
use vfio_user::Client;

use crate::rig::{GO, HCR, OWNERSHIP, PAGE, TOGGLE};

const CONFIG: u32 = 7;
const BUS_ADDRESS: u64 = 0x7000_0000;
const PATIENCE: Duration = Duration::from_secs(30);

fn start() -> (Server, Receiver<Notice>, TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let mut builder = Server::builder(0);
    builder
        .add_card(
            Model::new(CardType::ConnectX3Pro, 1),
            &dir.path().join("card"),
        )
        .unwrap();
    let (sender, notices) = mpsc::channel();
    (
        builder
            .start(move |notice| _ = sender.send(notice))
            .unwrap(),
        notices,
        dir,
    )
}

/// A client that has enabled the card and shared three pages with it.
fn attach(dir: &TempDir) -> (Client, File) {
    let mut client = Client::new(&dir.path().join("card")).unwrap();
    let memory = tempfile::tempfile().unwrap();
    memory.set_len(4 * PAGE).unwrap();
    client
        .dma_map(PAGE, BUS_ADDRESS, 3 * PAGE, memory.as_raw_fd())
        .unwrap();
    client.region_write(CONFIG, 4, &[6, 0]).unwrap();
    (client, memory)
}

fn until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "the server did not answer");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn read(client: &mut Client, offset: u64) -> u32 {
    let mut word = [0; 4];
    client.region_read(0, offset, &mut word).unwrap();
    u32::from_be_bytes(word)
}

fn post_query_fw(client: &mut Client, toggle: u32, mailbox: u64) {
    client
        .region_write(0, HCR + 12, &mailbox.to_be_bytes())
        .unwrap();
    let control = GO | toggle | u32::from(Opcode::QUERY_FW.0);
    client
        .region_write(0, HCR + 24, &control.to_be_bytes())
        .unwrap();
}

#[test]
fn dma_reaches_shared_memory_unprompted_but_not_a_page_unmapped_from_its_middle() {
    let (_server, notices, dir) = start();
    let (mut client, memory) = attach(&dir);
    client.dma_unmap(BUS_ADDRESS + PAGE, PAGE).unwrap();

    post_query_fw(&mut client, TOGGLE, BUS_ADDRESS + 2 * PAGE);
    let mut pages = [0; 2];
    until(|| {
        memory
            .read_exact_at(&mut pages, 3 * PAGE)
            .ok()
            .filter(|()| u16::from_be_bytes(pages) == 1542)
    });

    post_query_fw(&mut client, 0, BUS_ADDRESS + PAGE);
    let notice = notices.recv_timeout(PATIENCE).unwrap();
    assert!(
        matches!(&notice, Notice::Violation { card: 0, violation } if violation.rule == Rule::DmaUnmapped),
        "{notice:?}"
    );
}

#[test]
fn a_client_that_leaves_cuts_the_power_and_the_next_finds_a_free_card() {
    let (server, notices, dir) = start();
    for _ in 0..2 {
        let (mut client, _memory) = attach(&dir);
        assert_eq!(
            [read(&mut client, OWNERSHIP), read(&mut client, OWNERSHIP)],
            [0, 1]
        );
        drop(client);
        assert!(matches!(
            notices.recv_timeout(PATIENCE),
            Ok(Notice::ClientsGone)
        ));
    }
    drop(server);
    assert!(!dir.path().join("card").exists());
}

#[test]
fn a_network_backend_exchanges_length_prefixed_frames() {
    let dir = tempfile::tempdir().unwrap();
    let mut builder = Server::builder(0);
    let backend = builder.network_backend(&dir.path().join("net")).unwrap();
    let probe = builder.fabric().add_tap(LinkLayer::Ethernet);
    builder.fabric().connect(backend.port(1), probe.port(1));
    let server = builder.start(drop).unwrap();

    let mut stream = UnixStream::connect(dir.path().join("net")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let message = [&[0, 0, 0, 60][..], &[0xab; 60]].concat();
    stream.write_all(&message).unwrap();
    let frame: Frame = until(|| server.with_fabric(|fabric| fabric.tap_receive(probe)));
    assert_eq!(frame.bytes, [0xab; 60]);
    server.with_fabric(|fabric| fabric.tap_send(probe, frame));
    let mut echo = [0; 64];
    stream.read_exact(&mut echo).unwrap();
    assert_eq!(echo[..], message);

    stream.write_all(&u32::MAX.to_be_bytes()).unwrap();
    assert_eq!(
        stream.read(&mut echo).unwrap(),
        0,
        "an absurd length ends the connection"
    );
}

#[test]
fn a_function_level_reset_leaves_the_guest_to_restore_all_but_the_bars() {
    let (_server, notices, dir) = start();
    let (mut client, _memory) = attach(&dir);
    client
        .region_write(CONFIG, 0x10, &0xe000_0000_u32.to_le_bytes())
        .unwrap();
    assert_eq!(read(&mut client, OWNERSHIP), 0);
    client.region_write(CONFIG, 0x68, &[0x20, 0]).unwrap();
    client.region_write(CONFIG, 0x68, &[0x20, 0x80]).unwrap();
    until(|| {
        let mut command = [0; 2];
        client.region_read(CONFIG, 4, &mut command).unwrap();
        (command == [0; 2]).then_some(())
    });
    client.region_write(CONFIG, 4, &[6, 0]).unwrap();
    assert_eq!(read(&mut client, OWNERSHIP), 0);
    post_query_fw(&mut client, TOGGLE, BUS_ADDRESS);
    let notice = notices.recv_timeout(PATIENCE).unwrap();
    assert!(
        matches!(&notice, Notice::Violation { violation, .. } if violation.rule == Rule::PayloadSize),
        "{notice:?}"
    );
}
