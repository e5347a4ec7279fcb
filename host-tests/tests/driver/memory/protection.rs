//! Every way of holding the wrong key fails with its status, and changes no byte.

use bareverbs_mlx4::{MemoryError, RemoteKey};

use super::*;

const LEN: usize = 5000;
const DENIED: Result<(), Failure> = Err(Failure::RemoteAccess);

/// The outcomes of a write, a read and an atomic, on the eight bytes at `remote`.
fn each_verb<'s>(
    a: &mut End<'s>,
    b: &mut End<'s>,
    remote: RemoteSlice,
) -> [Result<(), Failure>; 3] {
    let remote = RemoteSlice { len: 8, ..remote };
    let (read, add) = (
        Request::read(a.empty(8), remote),
        Request::fetch_add(a.empty(8), remote, 1),
    );
    [
        write(a, b, &[0xff; 8], remote),
        outcome(a, b, read),
        outcome(a, b, add),
    ]
}

#[test]
fn a_key_that_differs_in_any_byte_opens_nothing() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let memory = b.expose(&pattern(1, LEN));
    for bit in [0, 8, 16, 31] {
        let key = RemoteKey::new(memory.remote().key.get() ^ 1 << bit);
        assert_eq!(
            each_verb(
                &mut a,
                &mut b,
                RemoteSlice {
                    key,
                    ..memory.remote()
                }
            ),
            [DENIED; 3]
        );
    }
    assert_eq!(contents(&memory), pattern(1, LEN));
    assert_eq!(each_verb(&mut a, &mut b, memory.remote()), [Ok(()); 3]);
}

#[test]
fn the_reserved_key_is_useless_to_a_peer() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let private = b.holding(&pattern(1, 64));
    let key = RemoteKey::new(b.device.reserved_local_key().unwrap().get());
    let remote = RemoteSlice {
        address: private.address(),
        len: 64,
        key,
    };
    assert_eq!(each_verb(&mut a, &mut b, remote), [DENIED; 3]);
    assert_eq!(*private, pattern(1, 64));
}

#[test]
fn a_key_of_another_domain_opens_nothing_here_or_there() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let memory = b.expose(&pattern(1, LEN));
    let (home, other) = (b.pd.clone(), b.device.create_pd().unwrap());
    b.pd = other.clone();
    assert_eq!(each_verb(&mut a, &mut b, memory.remote()), [DENIED; 3]);

    let local = b.run(|device, _| Ok(device.register(&home, vec![7; 8])?));
    let target = a.expose(&[0; 8]);
    let request = Request::write(local, target.remote());
    assert_eq!(
        outcome(&mut b, &mut a, request),
        Err(Failure::LocalProtection)
    );
    assert_eq!(
        (contents(&memory), contents(&target)),
        (pattern(1, LEN), vec![0; 8])
    );
}

#[test]
fn each_right_allows_its_verb_and_no_other() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    for (access, expected) in [
        (Access::LOCAL_WRITE, [DENIED; 3]),
        (Access::REMOTE_WRITE, [Ok(()), DENIED, DENIED]),
        (Access::REMOTE_READ, [DENIED, Ok(()), DENIED]),
        (Access::REMOTE_ATOMIC, [DENIED, DENIED, Ok(())]),
    ] {
        let memory = expose_with(&mut b, &[0; 16], access);
        assert_eq!(
            each_verb(&mut a, &mut b, memory.remote()),
            expected,
            "{access:?}"
        );
        let may_change = expected[0].or(expected[2]).is_ok();
        assert_eq!(contents(&memory) != [0; 16], may_change, "{access:?}");
    }
}

#[test]
fn one_byte_out_of_bounds_at_either_end_changes_nothing_inside_or_outside() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let mut before = b.holding(&pattern(1, LEN + 128));
    let mut middle = before.split_off(64).unwrap();
    let after = middle.split_off(LEN).unwrap();
    let pd = b.pd.clone();
    let memory = b.run(|device, _| Ok(device.expose(&pd, middle, ALL_RIGHTS)?));
    let start = memory.remote().address;
    for (address, len) in [
        (start - 1, 8),
        (start, LEN + 1),
        (start + 1, LEN),
        (start + LEN as u64, 1),
    ] {
        let remote = RemoteSlice {
            address,
            len: len as u64,
            ..memory.remote()
        };
        assert_eq!(write(&mut a, &mut b, &vec![0; len], remote), DENIED);
        let read = Request::read(a.empty(len), remote);
        assert_eq!(outcome(&mut a, &mut b, read), DENIED);
    }
    assert_eq!(
        [&before, &contents(&memory)[..], &after].concat(),
        pattern(1, LEN + 128)
    );
    assert_eq!(write(&mut a, &mut b, &[0; LEN], memory.remote()), Ok(()));
}

#[test]
fn a_misaligned_atomic_is_refused_and_changes_nothing() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let memory = b.expose(&[0; 32]);
    let request = Request::fetch_add(a.empty(8), memory.remote().slice(4, 8).unwrap(), 1);
    let (qa, _) = connect(&mut a, &mut b, &open_qp());
    assert_eq!(refusal(a.set.post(qa, request)), PostError::Misaligned);
    assert_eq!(a.rest(), []);
    assert_eq!(contents(&memory), [0; 32]);
    assert_eq!(
        memory.read_u64(4),
        Err(MemoryError::WordMisaligned { offset: 4 })
    );
}

#[test]
fn memory_is_a_slice_again_only_once_its_key_opens_nothing() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let memory = b.expose(&[0; LEN]);
    let remote = memory.remote();
    assert_eq!(write(&mut a, &mut b, &pattern(2, LEN), remote), Ok(()));
    let mut memory = memory.into_buffer().unwrap_err().value;
    let revoking = b.device.revoke(&mut memory).unwrap();
    let early = memory.into_buffer().unwrap_err();
    assert_eq!(early.error, MemoryError::StillExposed.into());

    b.device.wait(revoking).unwrap();
    let buffer = early.value.into_buffer().unwrap();
    assert_eq!(each_verb(&mut a, &mut b, remote), [DENIED; 3]);
    assert_eq!(*buffer, pattern(2, LEN));
}

#[test]
fn the_key_of_dropped_memory_does_not_open_what_takes_its_place() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let old_key = b.expose(&[0; 64]).remote().key;
    b.idle();
    // More than the table holds, so the old slot is used again.
    for _ in 0..200 {
        let successor = b.expose(&[0; 64]);
        assert_ne!(successor.remote().key, old_key);
    }
    let last = b.expose(&[0; 64]);
    assert_eq!(
        each_verb(
            &mut a,
            &mut b,
            RemoteSlice {
                key: old_key,
                ..last.remote()
            }
        ),
        [DENIED; 3]
    );
    assert_eq!(contents(&last), [0; 64]);
}

#[test]
fn re_registration_changes_rights_and_domain_under_the_same_key() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let mut memory = b.expose(&[0; 64]);
    let (remote, home, other) = (memory.remote(), b.pd.clone(), b.device.create_pd().unwrap());
    for (pd, access, expected) in [
        (&home, Access::REMOTE_READ, [DENIED, Ok(()), DENIED]),
        (&other, ALL_RIGHTS, [DENIED; 3]),
        (&home, ALL_RIGHTS, [Ok(()); 3]),
    ] {
        b.run(|device, _| device.revoke(&mut memory));
        b.run(|device, _| device.reregister(&mut memory, pd, access));
        b.run(|device, _| device.reregister(&mut memory, pd, access));
        assert_eq!(memory.remote(), remote);
        assert_eq!(each_verb(&mut a, &mut b, remote), expected);
        memory = memory.into_buffer().expect_err("it is open again").value;
    }
    drop((memory, home, other));
    b.finish();
}

#[test]
fn handles_of_another_card_are_refused() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3);
    let (ours, theirs, mut exposed) = (a.empty(8), b.empty(8), b.expose(&[0; 8]));
    assert_eq!(
        a.device.expose(&b.pd, ours, ALL_RIGHTS).unwrap_err().error,
        Error::WrongDevice
    );
    assert_eq!(
        a.device
            .expose(&a.pd, theirs, ALL_RIGHTS)
            .unwrap_err()
            .error,
        Error::WrongDevice
    );
    assert_eq!(
        a.device.revoke(&mut exposed).unwrap_err(),
        Error::WrongDevice
    );
    assert_eq!(
        a.device
            .reregister(&mut exposed, &a.pd, ALL_RIGHTS)
            .unwrap_err(),
        Error::WrongDevice
    );
    assert_eq!(
        a.device.create_fast_region(&exposed).unwrap_err(),
        Error::WrongDevice
    );
}
