//! Memory named by address: bus ranges, lists of pages, and mappings that Rust does not own.

use std::ptr::NonNull;

use bareverbs_hal::BusAddress;
use bareverbs_mlx4::{MemoryError, PageList, ResourceKind};

use super::*;

pub(super) const PAGE: usize = 4096;

/// Stands in for physical memory: eight zeroed pages, aligned to their whole size.
pub(super) fn frames(end: &mut End<'_>) -> Buffer {
    let mut padded = end.empty(16 * PAGE);
    let skip = 8 * PAGE - padded.address() as usize % (8 * PAGE);
    let mut frames = padded.split_off(skip).unwrap();
    frames.set_len(8 * PAGE).unwrap();
    frames
}

pub(super) fn pages<const N: usize>(frames: &Buffer, numbers: [usize; N]) -> [BusAddress; N] {
    numbers.map(|number| BusAddress(frames.address()).offset(number * PAGE))
}

/// What `frames` hold once `bytes` have been written from `offset` of the pages `numbers`.
pub(super) fn laid_out(bytes: &[u8], numbers: &[usize], offset: usize) -> Vec<u8> {
    let mut expected = vec![0; 8 * PAGE];
    for (position, &byte) in (offset..).zip(bytes) {
        expected[numbers[position / PAGE] * PAGE + position % PAGE] = byte;
    }
    expected
}

#[test]
fn writes_land_on_the_right_bytes_of_a_list_of_pages() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX2);
    for (numbers, page_size, entries) in [
        ([5, 0, 2], PAGE, 3),
        ([1, 6, 7], 2 * PAGE, 2),
        ([1, 2, 3], 4 * PAGE, 1),
    ] {
        let (frames, pd) = (frames(&mut b), b.pd.clone());
        let pages = pages(&frames, numbers);
        let list = PageList::new(&pages, PAGE as u64, 10_000)
            .first_byte_offset(1234)
            .io_address(0x7001_1000 + 1234);
        // SAFETY: the pages belong to `frames`, which is not borrowed while the peer writes.
        let region =
            b.run(|device, _| unsafe { device.register_pages(&pd, &list, Access::REMOTE_WRITE) });
        assert_eq!(
            (region.page_size(), region.translation_entries()),
            (Some(page_size as u64), entries)
        );
        assert_eq!(
            (region.remote().address, region.remote().len),
            (0x7001_1000 + 1234, 10_000)
        );

        let remote = region.remote();
        assert_eq!(
            write(&mut a, &mut b, &[1; 10_001], remote),
            Err(Failure::RemoteAccess)
        );
        assert_eq!(write(&mut a, &mut b, &pattern(1, 10_000), remote), Ok(()));
        b.run(|device, _| Ok(device.deregister(region)?));
        assert_eq!(b.device.usage(ResourceKind::MemoryKey).used, 0);
        assert_eq!(
            write(&mut a, &mut b, &[1; 8], remote),
            Err(Failure::RemoteAccess)
        );
        assert!(
            *frames == laid_out(&pattern(1, 10_000), &numbers, 1234),
            "{numbers:?}"
        );
    }
}

#[test]
fn re_registration_moves_a_key_to_other_pages() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (frames, pd) = (frames(&mut b), b.pd.clone());
    let (old, new) = (pages(&frames, [0]), pages(&frames, [7, 3]));
    let [old, new, short] = [(&old[..], 8), (&new, 5000), (&old, 5000)]
        .map(|(pages, len)| PageList::new(pages, PAGE as u64, len));
    // SAFETY: the pages belong to `frames`, which is not borrowed while the peer writes.
    let mut region = b.run(|device, _| unsafe { device.register_pages(&pd, &old, ALL_RIGHTS) });
    let key = region.remote().key;
    let mut change = |list| {
        // SAFETY: as above.
        b.attempt(|device, _| unsafe {
            device.reregister_pages(&mut region, &pd, list, ALL_RIGHTS)
        })
    };
    assert_eq!(change(&new), Ok(()));
    assert_eq!(
        change(&short),
        Err(MemoryError::PageCount {
            given: 1,
            needed: 2
        }
        .into())
    );
    assert_eq!(region.remote().key, key);
    assert_eq!(
        write(&mut a, &mut b, &pattern(1, 5000), region.remote()),
        Ok(())
    );
    assert!(*frames == laid_out(&pattern(1, 5000), &[7, 3], 0));
}

#[test]
fn a_physical_range_takes_no_translation_entry_and_keeps_its_bounds() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (frames, pd) = (frames(&mut b), b.pd.clone());
    let used = b.device.usage(ResourceKind::TranslationEntry);
    let mut register = |start, len| {
        // SAFETY: the one range that is accepted lies in `frames`.
        b.attempt(|device, _| unsafe {
            device.register_physical(&pd, BusAddress(start), len, ALL_RIGHTS)
        })
    };
    assert_eq!(register(8, 0).unwrap_err(), MemoryError::Empty.into());
    assert_eq!(
        register(8, u64::MAX).unwrap_err(),
        MemoryError::Overflow {
            start: 8,
            len: u64::MAX
        }
        .into()
    );
    let region = register(frames.address() + 3, 6000).unwrap();
    assert_eq!(
        (
            region.page_size(),
            b.device.usage(ResourceKind::TranslationEntry)
        ),
        (None, used)
    );
    assert_eq!(
        write(&mut a, &mut b, &[1; 6001], region.remote()),
        Err(Failure::RemoteAccess)
    );
    assert_eq!(
        write(&mut a, &mut b, &pattern(1, 6000), region.remote()),
        Ok(())
    );
    assert!(*frames == laid_out(&pattern(1, 6000), &[0, 1], 3));
}

#[test]
fn a_borrowed_mapping_is_unpinned_by_the_time_deregistration_has_succeeded() {
    let sim = Simulation::new(1);
    let [mut a, mut b] = linked_on(&sim, &Host::default().with_scattered_pages());
    let (mut mapping, pd, before) = (vec![0u8; 9000], b.pd.clone(), b.card.memory_in_use());
    let memory = NonNull::from(&mut mapping[1..]);
    // SAFETY: the vector is left alone until the region is deregistered.
    let region =
        b.run(|device, _| unsafe { device.register_memory(&pd, memory, Access::REMOTE_WRITE) });
    assert_eq!(
        write(&mut a, &mut b, &pattern(1, 8999), region.remote()),
        Ok(())
    );
    b.run(|device, _| Ok(device.deregister(region)?));
    assert_eq!(b.card.memory_in_use(), before);
    assert_eq!(mapping[1..], pattern(1, 8999));
}

#[test]
fn as_many_scattered_pages_fit_as_the_profile_has_translation_entries() {
    for count in [1, 512, 94_720, 1 << 17] {
        let sim = Simulation::new(1);
        let profile = Profile::minimal().translation_entries(count);
        let mut device =
            Device::open(sim.add_card(CardType::ConnectX3).platform(), &profile).unwrap();
        let (pd, size) = (device.create_pd().unwrap(), PAGE as u64);
        let pages: Vec<_> = (1..=u64::from(count))
            .map(|page| BusAddress(2 * page * size))
            .collect();
        let list = PageList::new(&pages, size, u64::from(count) * size);
        // SAFETY: no request uses the key, and no peer has a right to.
        let region = unsafe { device.register_pages(&pd, &list, Access::empty()) }.unwrap();
        assert_eq!(device.wait(region).unwrap().translation_entries(), count);
    }
}
