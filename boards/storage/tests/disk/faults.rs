//! Cables, targets and cards that fail.

use std::time::Duration;

use bareverbs::{Closed, Config, RejectReason};
use bareverbs_mock_targets::{Fault, Server, Storage, Unit};
use bareverbs_sim::{Faults, LinkLayer, SimCard, SimPlatform};
use bareverbs_storage::{Disk, Error, Options, Protocol, Request, State};

use crate::rig::{PROTOCOLS, Rig, noise, seconds, url};

/// What the manual allows for the last attempt, and for telling a target that does not answer.
const DISCONNECTION: Duration = Duration::from_secs(8);
/// The vendor of tgt's disks.
const TGT: &str = "IET";

fn impatient(rig: &mut Rig, protocol: Protocol) -> Disk<SimPlatform> {
    let options = Options::new()
        .timeout(seconds(3))
        .reconnect_time(seconds(4));
    rig.try_open(&url(protocol, "/NAME/1"), &options).unwrap()
}

/// Writes 128 KiB in 16 commands, and has `strike` happen when the target has done a few.
fn write_through(
    rig: &mut Rig,
    protocol: Protocol,
    strike: impl FnOnce(&mut Rig, &mut Disk<SimPlatform>),
) {
    rig.server.storage.max_transfer = 8192;
    rig.server.storage.log.clear();
    let (mut disk, bytes) = (rig.open(protocol), noise(protocol as u64, 128 << 10));
    disk.submit(Request::write(3, rig.holding(&bytes))).unwrap();
    rig.until(&mut disk, |_, server| {
        (server.storage.log.len() >= 2).then_some(())
    });
    assert!(rig.server.storage.log.len() < 16);
    strike(rig, &mut disk);
    assert_eq!(rig.next(&mut disk).result, Ok(()));
    assert_eq!(rig.server.storage.unit().read(3 * 512, bytes.len()), bytes);
    assert_eq!(disk.reconnections(), 1);
    rig.close(disk);
}

#[test]
fn a_write_is_finished_after_a_pulled_cable() {
    for (protocol, layer) in PROTOCOLS
        .into_iter()
        .zip([LinkLayer::InfiniBand, LinkLayer::Ethernet])
    {
        let mut rig = Rig::with(layer, Config::minimal(), SimCard::platform);
        write_through(&mut rig, protocol, |rig, disk| {
            rig.cable.unplug();
            rig.run_for(disk, seconds(40));
            assert!(disk.next_completion().is_none());
            rig.cable.plug_in();
        });
    }
}

#[test]
fn a_write_is_finished_after_the_target_restarts() {
    let mut rig = Rig::new();
    for protocol in PROTOCOLS {
        write_through(&mut rig, protocol, |rig, disk| {
            rig.server.stop();
            rig.run_for(disk, seconds(1));
            // It listens before it has its disks again.
            let targets = std::mem::take(&mut rig.server.storage.targets);
            rig.server.listen();
            rig.run_for(disk, seconds(1));
            assert_eq!(disk.state(), State::Reconnecting(Error::NoSuchTarget));
            rig.server.storage.targets = targets;
        });
    }
}

#[test]
fn a_write_is_finished_after_the_target_loses_power() {
    write_through(&mut Rig::new(), Protocol::Iser, |rig, _| {
        rig.server_card.reboot();
        let storage = std::mem::take(&mut rig.server.storage);
        // Its program is gone, and says no goodbye.
        let gone = std::mem::replace(&mut rig.server, Server::start(&rig.server_card, storage));
        std::mem::forget(gone);
    });
}

#[test]
fn a_write_is_finished_after_the_card_restarts() {
    let config = Config::minimal().auto_restart(true);
    let mut rig = Rig::with(LinkLayer::Ethernet, config, SimCard::platform);
    write_through(&mut rig, Protocol::Nvme, |rig, _| {
        rig.card.inject(bareverbs_sim::Fault::FatalError);
    });
}

#[test]
fn a_card_that_stays_dead_fails_the_request_and_gives_its_buffer_back() {
    use bareverbs_sim::Fault::{FatalError, Vanish, Wedge};
    for fault in [FatalError, Vanish, Wedge] {
        let mut rig = Rig::new();
        let mut disk = impatient(&mut rig, Protocol::Nvme);
        rig.card.inject(fault);
        // Wedged firmware still moves data.
        rig.server.holds = true;
        let error = rig.read(&mut disk, 0, 512).unwrap_err();
        assert!(
            matches!(error, Error::Node(_) | Error::TimedOut(_)),
            "{error}"
        );
    }
}

#[test]
fn a_bad_cable_changes_no_byte() {
    let mut rig = Rig::new();
    rig.server.storage.max_transfer = 8192;
    rig.cable
        .set_faults(Faults::none().loss(0.02).duplication(0.02).reordering(0.02));
    for protocol in PROTOCOLS {
        rig.server.storage.invalidates = protocol == Protocol::Nvme;
        let (mut disk, bytes) = (rig.open(protocol), noise(protocol as u64, 160 << 10));
        rig.write(&mut disk, 0, &bytes).unwrap();
        assert_eq!(rig.read(&mut disk, 0, bytes.len()), Ok(bytes));
        rig.close(disk);
    }
    assert!(rig.card.counters().retransmissions > 0);
}

#[test]
fn a_target_that_stays_away_fails_requests_in_time_and_the_next_one_tries_anew() {
    let mut rig = Rig::new();
    for protocol in PROTOCOLS {
        let mut disk = impatient(&mut rig, protocol);
        rig.server.stop();
        let start = rig.sim.now();
        let cause = Closed::Rejected(RejectReason::NO_LISTENER).into();
        assert_eq!(rig.read(&mut disk, 0, 512), Err(cause));
        assert!((seconds(4)..seconds(5)).contains(&rig.sim.now().since(start)));
        assert_eq!(disk.state(), State::Failed(cause));

        rig.server.listen();
        assert_eq!(rig.read(&mut disk, 0, 512), Ok(vec![0; 512]));

        rig.cable.unplug();
        let start = rig.sim.now();
        let error = rig.read(&mut disk, 0, 512).unwrap_err();
        assert!(
            rig.sim.now().since(start) < seconds(3 + 4) + DISCONNECTION,
            "{error}"
        );
        rig.cable.plug_in();
        rig.close(disk);
        rig.idle(seconds(5));
    }
}

#[test]
fn a_disk_that_was_not_polled_since_it_lost_its_target_still_gets_its_full_time() {
    let mut rig = Rig::new();
    let mut disk = impatient(&mut rig, Protocol::Nvme);
    rig.server.stop();
    rig.run_for(&mut disk, seconds(1));
    rig.idle(seconds(10));
    rig.server.listen();
    assert_eq!(rig.read(&mut disk, 0, 512), Ok(vec![0; 512]));
}

#[test]
fn another_disk_at_the_same_url_is_never_written() {
    let mut rig = Rig::new();
    let original = rig.server.storage.unit().clone();
    let mut twin = original.clone();
    twin.id[15] ^= 1;
    let others = [
        (twin, "identifier"),
        (Unit::new(original.blocks / 8, 4096), "block size"),
        (Unit::new(original.blocks + 1, 512), "size"),
    ];
    for protocol in PROTOCOLS {
        let mut disk = rig.open(protocol);
        // The first is swapped under a live connection.
        rig.server.storage.faults.push_back(Some(Fault::Attention));
        for (other, what) in others.clone() {
            *rig.server.storage.unit() = other;
            assert_eq!(
                rig.write(&mut disk, 0, &[1; 4096]),
                Err(Error::DiskChanged(what))
            );
        }
        assert_eq!(rig.server.storage.log, []);
        *rig.server.storage.unit() = original.clone();
        rig.close(disk);
    }
}

#[test]
fn a_failure_is_named_and_fails_only_its_request() {
    let mut rig = Rig::new();
    rig.server.storage.max_transfer = 8192;
    for (protocol, fault, text) in [
        (
            Protocol::Nvme,
            Fault::Medium,
            "Unrecovered Read Error (NVMe status 0x281)",
        ),
        (
            Protocol::Iser,
            Fault::Medium,
            "MEDIUM ERROR, unrecovered read error (sense 3/11/00)",
        ),
        (
            Protocol::Iser,
            Fault::Short,
            "a success for only part of a command's data",
        ),
    ] {
        let mut disk = rig.open(protocol);
        rig.server.storage.faults.extend([None, Some(fault)]);
        let error = rig.read(&mut disk, 0, 3 * 8192).unwrap_err().to_string();
        assert!(error.ends_with(text), "{error}");
        assert_eq!(
            (rig.read(&mut disk, 0, 512), disk.reconnections()),
            (Ok(vec![0; 512]), 0)
        );
        rig.close(disk);
    }
}

#[test]
fn a_command_that_is_put_off_or_ignored_is_repeated_but_not_for_ever() {
    let mut rig = Rig::new();
    rig.server.storage = Storage {
        max_transfer: 8192,
        ..Storage::default()
    };
    for protocol in PROTOCOLS {
        let mut disk = impatient(&mut rig, protocol);
        for (fault, reconnections) in [(Fault::Busy, 0), (Fault::Attention, 1), (Fault::Silence, 1)]
        {
            let (bytes, before) = (noise(fault as u64, 3 * 8192), disk.reconnections());
            rig.server.storage.faults = [None, Some(fault)].into();
            rig.write(&mut disk, 0, &bytes).unwrap();
            assert_eq!(rig.server.storage.unit().read(0, bytes.len()), bytes);
            assert_eq!(disk.reconnections() - before, reconnections);

            rig.server.storage.faults = vec![Some(fault); 10_000].into();
            let start = rig.sim.now();
            let error = rig.write(&mut disk, 0, &[0; 512]).unwrap_err();
            assert!(
                (seconds(4)..seconds(3 + 4 + 3)).contains(&rig.sim.now().since(start)),
                "{error}"
            );
            assert_eq!(
                fault == Fault::Silence,
                matches!(error, Error::TimedOut(_)),
                "{error}"
            );
            rig.server.storage.faults.clear();
            rig.read(&mut disk, 0, 512).unwrap();
        }
        rig.close(disk);
    }
}

#[test]
fn a_write_that_the_target_still_holds_cannot_land_on_a_newer_one() {
    let mut rig = Rig::new();
    rig.server.storage.model = TGT.into();
    for protocol in PROTOCOLS {
        let mut disk = impatient(&mut rig, protocol);
        rig.server.storage.faults.push_back(Some(Fault::Stall));
        for byte in [1, 2] {
            let error = rig.write(&mut disk, 0, &[byte; 512]).unwrap_err();
            let cause = "has not finished the writes of the lost connection";
            assert!(error.to_string().ends_with(cause), "{error}");
        }
        rig.server.storage.finish_stalled();
        rig.write(&mut disk, 0, &[3; 512]).unwrap();
        assert_eq!(rig.server.storage.unit().read(0, 512), [3; 512]);
        rig.close(disk);
    }
}

#[test]
fn writes_that_the_target_never_shows_to_be_over_are_waited_out() {
    let mut rig = Rig::new();
    rig.server.storage.model = TGT.into();
    let options = Options::new().timeout(seconds(3));
    let url = url(Protocol::Iser, "/NAME/1");
    let mut disk = rig.try_open(&url, &options).unwrap();
    rig.server.storage.faults.push_back(Some(Fault::Stall));
    let start = rig.sim.now();
    rig.write(&mut disk, 0, &[1; 512]).unwrap();
    assert!((seconds(3 + 45)..seconds(3 + 45 + 3)).contains(&rig.sim.now().since(start)));
}

#[test]
fn a_window_that_stays_shut_is_no_hang() {
    let mut rig = Rig::new();
    rig.server.storage.window = 1;
    let mut disk = impatient(&mut rig, Protocol::Iser);
    rig.server.storage.window = 0;
    rig.read(&mut disk, 0, 512).unwrap();
    assert!(matches!(
        rig.read(&mut disk, 0, 512),
        Err(Error::TimedOut(_))
    ));
}

#[test]
fn an_answer_to_no_command_is_not_taken_for_one() {
    let mut rig = Rig::new();
    // The high byte of the command's tag.
    for (protocol, len, at) in [(Protocol::Nvme, 16, 13), (Protocol::Iser, 76, 46)] {
        let mut disk = rig.open(protocol);
        let mut is_first = true;
        rig.server.tamper = Some(Box::new(move |message| {
            if message.len() == len && std::mem::take(&mut is_first) {
                message[at] ^= 1;
            }
        }));
        disk.submit(Request::write(0, rig.holding(&[1; 512])))
            .unwrap();
        let lost = State::Reconnecting(Error::Protocol("an answer to no command"));
        rig.until(&mut disk, |disk, _| (disk.state() == lost).then_some(()));
        assert!(disk.next_completion().is_none());
        assert_eq!(rig.next(&mut disk).result, Ok(()));
        rig.close(disk);
    }
}
