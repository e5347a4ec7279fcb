//! A target reaches a buffer only while its command is outstanding.

use bareverbs::{Closed, RemoteSlice};
use bareverbs_storage::{Disk, Error, Request, State};

use crate::rig::{PROTOCOLS, Rig, seconds, url};
use bareverbs_mock_targets::Fault;
use bareverbs_sim::SimPlatform;

/// Has the target write to `remote`, which the card must refuse.
fn trespass(rig: &mut Rig, disk: &mut Disk<SimPlatform>, remote: RemoteSlice) {
    rig.server.write(&[0xba], remote);
    let cause = rig.until(disk, |disk, _| match disk.state() {
        State::Reconnecting(cause) => Some(cause),
        _ => None,
    });
    // The target's own end of the connection may be first to say so.
    assert!(
        [Closed::AccessViolation, Closed::ByPeer]
            .map(Error::from)
            .contains(&cause),
        "{cause}"
    );
    rig.until(disk, |disk, _| (disk.state() == State::Ready).then_some(()));
}

#[test]
fn a_key_opens_nothing_once_its_request_has_completed() {
    let mut rig = Rig::new();
    for (protocol, invalidates) in PROTOCOLS
        .into_iter()
        .flat_map(|it| [(it, true), (it, false)])
    {
        rig.server.storage.invalidates = invalidates;
        let mut disk = rig.open(protocol);
        disk.submit(Request::read(0, rig.holding(&[1; 512])))
            .unwrap();
        let buffer = rig.next(&mut disk).buffer.unwrap();
        let remote = rig.server.last_transfer.unwrap().remote;
        assert_eq!(remote.address, buffer.address(), "the data was not copied");
        // Nor does it in the next session.
        for _ in 0..2 {
            trespass(&mut rig, &mut disk, remote);
        }
        assert_eq!(*buffer, [0; 512]);
        rig.close(disk);
    }
}

#[test]
fn a_key_opens_only_its_own_bytes_in_its_own_direction() {
    let mut rig = Rig::new();
    for (protocol, is_read) in PROTOCOLS.into_iter().zip([true, false]) {
        let mut disk = rig.open(protocol);
        let mut buffer = rig.holding(&[0; 1024]);
        buffer.set_len(512).unwrap();
        rig.server.storage.faults.push_back(Some(Fault::Silence));
        let request = if is_read {
            Request::read
        } else {
            Request::write
        };
        disk.submit(request(0, buffer)).unwrap();
        rig.until(&mut disk, |_, server| {
            server.storage.faults.is_empty().then_some(())
        });
        let mut remote = rig.server.last_transfer.unwrap().remote;
        remote.address += 512 * u64::from(is_read);
        trespass(&mut rig, &mut disk, remote);

        let done = rig.next(&mut disk);
        let mut buffer = done.buffer.unwrap();
        buffer.reset_len();
        assert_eq!((done.result, &*buffer), (Ok(()), &[0; 1024][..]));
        rig.close(disk);
    }
}

/// The simulator reports DMA to memory that has been freed.
#[test]
fn a_disk_that_is_dropped_at_any_moment_frees_all_but_nothing_early() {
    let mut rig = Rig::new();
    rig.server.storage.max_transfer = 8192;
    rig.open_and_close(PROTOCOLS[0]);
    rig.idle(seconds(1));
    let baseline = rig.card.memory_in_use();
    for protocol in PROTOCOLS {
        let options = bareverbs_storage::Options::new().depth(8);
        let mut has_completed = false;
        for polls in (0..).step_by(23) {
            let mut disk = Disk::open(&mut rig.node, &url(protocol, "/NAME/1"), &options).unwrap();
            disk.submit(Request::read(0, rig.holding(&[1; 65_536])))
                .unwrap();
            let mut left = polls;
            rig.until(&mut disk, |disk, _| {
                has_completed |= disk.next_completion().is_some();
                left -= 1;
                (left < 0 || has_completed).then_some(())
            });
            drop(disk);
            rig.idle(seconds(1));
            assert_eq!(rig.card.memory_in_use(), baseline, "after {polls} polls");
            if has_completed {
                break;
            }
        }
    }
}
