//! Keys that work requests grant and withdraw: windows and fast regions.

use bareverbs_mlx4::{Feature, MemoryError, PageList, WindowKind};

use super::physical::{PAGE, frames, laid_out, pages};
use super::*;

pub(super) const DENIED: Result<(), Failure> = Err(Failure::RemoteAccess);
pub(super) const BINDABLE: Access = Access::BIND.union(Access::LOCAL_WRITE);

pub(super) fn write_on(
    a: &mut End<'_>,
    qp: Qp,
    bytes: &[u8],
    to: RemoteSlice,
) -> Result<(), Failure> {
    let buffer = a.holding(bytes);
    a.post(qp, Request::write(buffer, to));
    a.next().status()
}

#[test]
fn a_type_1_window_opens_only_its_latest_range_to_the_whole_domain() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (mut memory, (_, qb)) = (
        expose_with(&mut b, &[0; 300], BINDABLE),
        connect(&mut a, &mut b, &open_qp()),
    );
    let mut window = b.run(|device, _| device.create_window(&memory, WindowKind::Type1));
    let first = b
        .set
        .bind(qb, 1, &mut window, 10, 20, Access::REMOTE_WRITE)
        .unwrap();
    assert!(b.done(1).buffer().is_none());
    assert_eq!(write(&mut a, &mut b, &[1; 20], first), Ok(()));
    assert_eq!(write(&mut a, &mut b, &[9; 21], first), DENIED);
    assert_eq!(write(&mut a, &mut b, &[9], memory.remote()), DENIED);

    let second = b
        .set
        .bind(qb, 2, &mut window, 200, 100, Access::REMOTE_WRITE)
        .unwrap();
    b.done(2);
    assert_eq!(write(&mut a, &mut b, &[9], first), DENIED);
    assert_eq!(write(&mut a, &mut b, &[2; 100], second), Ok(()));

    b.set.unbind(qb, 3, &mut window).unwrap();
    b.done(3);
    assert_eq!(write(&mut a, &mut b, &[9], second), DENIED);
    drop(window);
    b.run(|device, _| device.revoke(&mut memory));
    assert_eq!(
        *memory.into_buffer().unwrap(),
        [&[0; 10][..], &[1; 20], &[0; 170], &[2; 100]].concat()
    );
}

#[test]
fn a_type_2_window_belongs_to_one_connection_and_either_side_can_close_it() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3Pro);
    let memory = expose_with(&mut b, &[0; 8], BINDABLE);
    let mut window = b.run(|device, _| device.create_window(&memory, WindowKind::Type2));
    for closed_by_peer in [true, false] {
        let (qa, qb) = connect(&mut a, &mut b, &open_qp());
        let slice = b
            .set
            .bind(qb, 1, &mut window, 0, 8, Access::REMOTE_WRITE)
            .unwrap();
        b.done(1);
        assert_eq!(write(&mut a, &mut b, &[9; 8], slice), DENIED);
        assert_eq!(write_on(&mut a, qa, &[1; 8], slice), Ok(()));
        if closed_by_peer {
            b.receive(qb, 2, 8);
            a.post(qa, Request::send(()).invalidating(slice.key));
            a.done(0);
            assert_eq!(b.done(2).invalidated(), Some(slice.key));
        } else {
            b.set.unbind(qb, 2, &mut window).unwrap();
            b.done(2);
        }
        assert_eq!(write_on(&mut a, qa, &[9; 8], slice), DENIED);
        assert_eq!(contents(&memory), [1; 8]);
    }
    // The memory goes first here; the card must still hear of the window first.
    drop(memory);
    drop(window);
    b.finish();
}

#[test]
fn a_window_cannot_reach_beyond_its_memory_or_its_rights() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let missing = |missing| Error::from(MemoryError::MissingRights { missing });
    let (plain, read_only) = (
        b.expose(&[0; 8]),
        expose_with(&mut b, &[0; 8], Access::BIND),
    );
    assert_eq!(
        b.device
            .create_window(&plain, WindowKind::Type1)
            .unwrap_err(),
        missing(Access::BIND)
    );
    let mut window = b.run(|device, _| device.create_window(&read_only, WindowKind::Type1));
    let (_, qb) = connect(&mut a, &mut b, &open_qp());
    assert_eq!(
        b.set.bind(qb, 0, &mut window, 0, 8, Access::REMOTE_WRITE),
        Err(missing(Access::LOCAL_WRITE))
    );
    let outside = MemoryError::OutOfBounds {
        offset: 1,
        len: 8,
        capacity: 8,
    };
    assert_eq!(
        b.set.bind(qb, 0, &mut window, 1, 8, Access::REMOTE_READ),
        Err(outside.into())
    );
}

#[test]
fn a_card_without_type_2_windows_says_so() {
    let sim = Simulation::new(1);
    let ([_a, mut b], _) = linked(&sim, CardType::ConnectX2);
    let memory = expose_with(&mut b, &[0; 8], BINDABLE);
    let refusal = b
        .device
        .create_window(&memory, WindowKind::Type2)
        .unwrap_err();
    assert_eq!(refusal, Error::Unsupported(Feature::MemoryWindowType2));
}

#[test]
fn a_fast_region_opens_one_part_at_a_time_without_a_command() {
    for host in [Host::default(), Host::default().with_scattered_pages()] {
        let sim = Simulation::new(1);
        let [mut a, mut b] = linked_on(&sim, &host);
        let ((qa, qb), pd) = (connect(&mut a, &mut b, &open_qp()), b.pd.clone());
        let buffer = b.run(|device, _| Ok(device.register(&pd, vec![0; 30_000])?));
        let mut memory = b.run(|device, _| Ok(device.expose(&pd, buffer, Access::empty())?));
        let mut fast = b.run(|device, _| device.create_fast_region(&memory));
        let (mut expected, mut last) = (vec![0; 30_000], memory.remote());
        for (seed, offset, len) in [(1, 9001, 12_000), (2, 29_999, 1), (3, 0, 5000)] {
            let slice = b
                .set
                .fast_register(qb, 1, &mut fast, offset, len, Access::REMOTE_WRITE)
                .unwrap();
            let early = b
                .set
                .fast_register(qb, 1, &mut fast, 0, 1, Access::REMOTE_WRITE);
            assert_eq!(early, Err(MemoryError::StillRegistering.into()));
            b.done(1);
            assert_eq!(
                write(
                    &mut a,
                    &mut b,
                    &[9],
                    RemoteSlice {
                        key: last.key,
                        ..slice
                    }
                ),
                DENIED
            );
            assert_eq!(write(&mut a, &mut b, &vec![9; len + 1], slice), DENIED);
            assert_eq!(write_on(&mut a, qa, &pattern(seed, len), slice), Ok(()));
            expected[offset..][..len].copy_from_slice(&pattern(seed, len));
            b.set.invalidate(qb, 2, &fast).unwrap();
            b.done(2);
            assert_eq!(write(&mut a, &mut b, &[9], slice), DENIED);
            last = slice;
        }
        b.run(|device, _| device.revoke(&mut memory));
        assert!(*memory.into_buffer().unwrap() == expected);
    }
}

#[test]
fn the_longest_page_list_leads_to_its_last_page() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (qa, qb) = connect(&mut a, &mut b, &open_qp());
    let (pd, frames) = (b.pd.clone(), frames(&mut b));
    let mut fast = b.run(|device, _| device.create_fast_region_for_pages(&pd, 511));
    let mut order = [0; 511];
    order[510] = 5;
    let addresses = pages(&frames, order);
    let list = PageList::new(&addresses, PAGE as u64, 511 * PAGE as u64);
    // SAFETY: the pages belong to `frames`, which is not borrowed while the peer writes.
    let whole = unsafe {
        b.set
            .fast_register_pages(qb, 1, &mut fast, &list, Access::REMOTE_WRITE)
    };
    let last = whole.unwrap().slice(510 * PAGE as u64, 100).unwrap();
    b.done(1);
    assert_eq!(write_on(&mut a, qa, &pattern(1, 100), last), Ok(()));
    assert!(*frames == laid_out(&pattern(1, 100), &[5], 0));
}

#[test]
fn a_fast_region_reports_its_real_size_and_takes_any_list_that_fits() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX2);
    let ((qa, qb), pd, frames) = (
        connect(&mut a, &mut b, &open_qp()),
        b.pd.clone(),
        frames(&mut b),
    );
    assert!(matches!(
        b.device.create_fast_region_for_pages(&pd, 512),
        Err(Error::Limit { limit: 511, .. })
    ));
    let mut fast = b.run(|device, _| device.create_fast_region_for_pages(&pd, 3));
    assert_eq!(fast.max_pages(), 4);

    let (five, three) = (pages(&frames, [0, 2, 4, 6, 1]), pages(&frames, [6, 1, 3]));
    let too_long = PageList::new(&five, PAGE as u64, 20_000);
    let fitting = PageList::new(&three, PAGE as u64, 10_000).first_byte_offset(100);
    // SAFETY: the pages belong to `frames`, which is not borrowed while the peer writes.
    let mut register = |list| unsafe {
        b.set
            .fast_register_pages(qb, 1, &mut fast, list, Access::REMOTE_WRITE)
    };
    assert!(matches!(
        register(&too_long),
        Err(Error::Limit {
            requested: 5,
            limit: 4,
            ..
        })
    ));
    let slice = register(&fitting).unwrap();
    b.done(1);
    assert_eq!(write_on(&mut a, qa, &pattern(1, 10_000), slice), Ok(()));
    b.receive(qb, 2, 8);
    a.post(qa, Request::send(()).invalidating(slice.key));
    assert_eq!(b.done(2).invalidated(), Some(slice.key));
    a.done(0);
    assert_eq!(write_on(&mut a, qa, &[9], slice), DENIED);
    assert!(*frames == laid_out(&pattern(1, 10_000), &[6, 1, 3], 100));
}
