//! Reads, writes and flushes while all is well.

use bareverbs::{Config, DeviceError, MemoryError};
use bareverbs_mock_targets::{Io, Unit};
use bareverbs_sim::{LinkLayer, SimCard};
use bareverbs_storage::{Disk, Error, Options, Protocol, Request, State};

use crate::rig::{PROTOCOLS, Rig, noise, seconds, url};

#[test]
fn a_long_request_is_split_to_the_limit_beyond_two_tebibytes_with_either_block_size() {
    let mut rig = Rig::with(
        LinkLayer::InfiniBand,
        Config::minimal(),
        SimCard::non_coherent_platform,
    );
    rig.server.storage.max_transfer = 8192;
    for (protocol, block_size) in PROTOCOLS.into_iter().flat_map(|it| [(it, 512), (it, 4096)]) {
        *rig.server.storage.unit() = Unit::new(1 << 34, block_size);
        let mut disk = rig.open(protocol);
        let info = disk.info().unwrap();
        assert_eq!(
            (info.blocks, info.block_size, info.max_transfer),
            (1 << 34, block_size, 8192)
        );

        let (bytes, size) = (noise(1, 20_480), u64::from(block_size));
        let block = (1 << 34) - 20_480 / size;
        rig.write(&mut disk, block, &bytes).unwrap();
        assert_eq!(rig.server.storage.unit().read(block * size, 20_480), bytes);
        rig.server.storage.log.clear();
        assert_eq!(rig.read(&mut disk, block, 20_480), Ok(bytes));
        let pieces = [(0, 8192), (8192, 8192), (16_384, 4096)].map(|(start, len)| Io::Read {
            block: block + start / size,
            blocks: len / size,
        });
        assert_eq!(rig.server.storage.log, pieces);
        rig.close(disk);
    }
    assert_eq!(rig.server.storage.farewells, 4);
}

#[test]
fn thirty_two_commands_are_in_flight_for_one_doorbell_and_complete_in_any_order() {
    let mut rig = Rig::new();
    let bytes = noise(2, 32 * 512);
    rig.server.storage.unit().write(0, &bytes);
    for protocol in PROTOCOLS {
        let mut disk = rig.open(protocol);
        let doorbells = rig.card.counters().doorbells;
        rig.server.holds = true;
        for block in 0..32 {
            let request = Request::read(block, rig.holding(&[0; 512]));
            disk.submit(request.id(block)).unwrap();
        }
        assert!(disk.submit(Request::flush()).unwrap_err().error.is_busy());
        rig.until(&mut disk, |_, server| (server.held() == 32).then_some(()));
        assert_eq!(rig.card.counters().doorbells - doorbells, 1);

        rig.server.holds = false;
        let mut ids = Vec::new();
        for _ in 0..32 {
            let done = rig.next(&mut disk);
            assert_eq!(
                *done.buffer.unwrap(),
                bytes[done.id as usize * 512..][..512]
            );
            ids.push(done.id);
        }
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..32));
        let first = rig.server.storage.log.drain(..).next();
        assert_eq!(
            first,
            Some(Io::Read {
                block: 31,
                blocks: 1
            })
        );
        rig.close(disk);
    }
}

#[test]
fn a_target_with_a_narrow_window_gets_no_more_than_it_takes() {
    let mut rig = Rig::new();
    (rig.server.storage.window, rig.server.storage.max_transfer) = (3, 8192);
    for protocol in PROTOCOLS {
        let mut disk = rig.open(protocol);
        rig.server.holds = true;
        disk.submit(Request::read(0, rig.holding(&[1; 5 * 8192])))
            .unwrap();
        rig.run_for(&mut disk, seconds(1));
        assert_eq!(rig.server.held(), 3);
        rig.server.holds = false;
        assert_eq!(*rig.next(&mut disk).buffer.unwrap(), [0; 5 * 8192]);
        rig.close(disk);
    }
}

#[test]
fn commands_take_no_firmware_command_and_no_memory_however_often_a_key_is_used() {
    let mut rig = Rig::new();
    for (protocol, invalidates) in [(Protocol::Nvme, true), (Protocol::Iser, false)] {
        rig.server.storage.invalidates = invalidates;
        let mut disk = rig.open(protocol);
        let mut buffer = rig.holding(&[0; 512]);
        let (before, allocations) = (rig.card.counters(), rig.card.allocations());
        for _ in 0..300 {
            disk.submit(Request::read(0, buffer)).unwrap();
            let done = rig.next(&mut disk);
            assert_eq!(done.result, Ok(()));
            buffer = done.buffer.unwrap();
        }
        let after = rig.card.counters();
        assert_eq!(
            (after.commands, rig.card.allocations()),
            (before.commands, allocations)
        );
        let ours = after.local_invalidations - before.local_invalidations;
        let theirs = after.remote_invalidations - before.remote_invalidations;
        assert_eq!(
            (ours, theirs),
            if invalidates { (0, 300) } else { (300, 0) }
        );
        assert_eq!(after.doorbells - before.doorbells, 300 + ours);
        rig.close(disk);
    }
}

#[test]
fn a_flush_waits_for_earlier_writes_which_ask_for_the_medium_unless_told_not_to() {
    let mut rig = Rig::new();
    for (protocol, fua) in PROTOCOLS
        .into_iter()
        .flat_map(|it| [(it, true), (it, false)])
    {
        let options = if fua {
            Options::new()
        } else {
            Options::new().write_back(true)
        };
        let mut disk = rig.try_open(&url(protocol, "/NAME/1"), &options).unwrap();
        disk.submit(Request::write(5, rig.holding(&[1; 1024])))
            .unwrap();
        disk.submit(Request::flush()).unwrap();
        // Closing finishes them.
        rig.close(disk);
        let write = Io::Write {
            block: 5,
            blocks: 2,
            fua,
        };
        assert_eq!(
            std::mem::take(&mut rig.server.storage.log),
            [write, Io::Flush]
        );
    }
}

#[test]
fn a_request_that_cannot_be_right_fails_alone_and_reaches_no_target() {
    let mut rig = Rig::with(
        LinkLayer::Ethernet,
        Config::for_connections(2),
        SimCard::platform,
    );
    let mut stranger = Rig::new();
    for protocol in PROTOCOLS {
        *rig.server.storage.unit() = Unit::new(8, 4096);
        rig.server.storage.unit().read_only = true;
        let mut disk = rig.open(protocol);
        let past_end = Err(Error::PastEnd { disk_bytes: 32_768 });
        assert_eq!(rig.read(&mut disk, 7, 8192), past_end);
        assert_eq!(rig.read(&mut disk, u64::MAX, 4096), past_end);
        assert_eq!(
            rig.read(&mut disk, 0, 512),
            Err(Error::PartialBlock { block_size: 4096 })
        );
        assert_eq!(rig.write(&mut disk, 0, &[0; 4096]), Err(Error::ReadOnly));

        let pd = rig.node.device_mut().create_pd().unwrap();
        let registering = rig.node.device_mut().register(&pd, vec![0; 4096]).unwrap();
        let registered = registering.into_parts().unwrap().1;
        let mut empty = rig.holding(&[0]);
        empty.set_len(0).unwrap();
        for (buffer, result) in [
            (
                stranger.holding(&[0; 4096]),
                Err(DeviceError::WrongDevice.into()),
            ),
            (registered, Err(MemoryError::WrongDomain.into())),
            (empty, Ok(())),
        ] {
            disk.submit(Request::read(0, buffer)).unwrap();
            assert_eq!(rig.next(&mut disk).result, result);
        }
        assert_eq!(
            (&rig.server.storage.log[..], disk.reconnections()),
            (&[][..], 0)
        );
        disk.begin_close();
        assert_eq!(
            disk.submit(Request::flush()).unwrap_err().error,
            Error::Closed
        );
        rig.close(disk);
    }
}

#[test]
fn any_slice_is_read_and_written_at_any_offset() {
    let mut rig = Rig::new();
    for (protocol, block_size) in [(Protocol::Nvme, 4096), (Protocol::Iser, 512)] {
        const SIZE: usize = 32_768;
        let mut model = noise(3, SIZE);
        *rig.server.storage.unit() = Unit::new(SIZE as u64 / u64::from(block_size), block_size);
        rig.server.storage.unit().write(0, &model);
        rig.block(|node| {
            let options = Options::new().staging(9000);
            let mut disk = Disk::open(node, &url(protocol, "/NAME/1"), &options).unwrap();
            let ranges = [
                (0, 0),
                (1, 1),
                (511, 2),
                (4096, 100),
                (4000, 96),
                (100, 21_000),
                (SIZE - 4097, 4097),
            ];
            for (offset, len) in ranges {
                let mut bytes = noise(offset as u64, len);
                disk.write_at(node, offset as u64, &bytes).unwrap();
                model[offset..][..len].copy_from_slice(&bytes);
                disk.read_at(node, offset as u64 / 2, &mut bytes).unwrap();
                assert_eq!(bytes, model[offset / 2..][..len]);
            }
            let past_end = Err(Error::PastEnd {
                disk_bytes: SIZE as u64,
            });
            assert_eq!(disk.write_at(node, 1, &[0; SIZE]), past_end);
            assert_eq!(disk.read_at(node, u64::MAX, &mut [0; 2]), past_end);
            disk.flush(node).unwrap();
            disk.close(node).unwrap();
            assert_eq!(disk.state(), State::Closed);
        });
        assert_eq!(rig.server.storage.unit().read(0, SIZE), model);
    }
}

#[test]
fn an_idle_disk_keeps_its_controller_alive_and_answers_pings() {
    let mut rig = Rig::new();
    for (protocol, signs) in [(Protocol::Nvme, 4), (Protocol::Iser, 5)] {
        let mut disk = rig.open(protocol);
        for _ in 0..5 {
            rig.server.ping();
            rig.run_for(&mut disk, seconds(5));
        }
        assert_eq!(std::mem::take(&mut rig.server.storage.keep_alives), signs);
        assert_eq!((disk.state(), disk.reconnections()), (State::Ready, 0));
        rig.close(disk);
    }
}
