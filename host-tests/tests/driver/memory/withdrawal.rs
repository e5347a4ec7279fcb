//! Windows and fast regions go with their memory, and never give a key twice.

use std::collections::HashSet;

use bareverbs_mlx4::{FastRegion, MemoryError, Opcode, Window, WindowKind};
use bareverbs_sim::{Fault, Status};

use super::requests::{BINDABLE, DENIED, write_on};
use super::*;
use crate::fixture::{opcode, poll_until};

const WRITE: Access = Access::REMOTE_WRITE;

enum Key {
    Window(Window),
    Fast(FastRegion<SimPlatform>),
}

impl Key {
    /// A window of each type and a fast region.
    fn each_kind(end: &mut End<'_>, memory: &Exposed<SimPlatform>) -> [Self; 3] {
        let [first, second] = [WindowKind::Type1, WindowKind::Type2]
            .map(|kind| Self::Window(end.run(|device, _| device.create_window(memory, kind))));
        let fast = end.run(|device, _| device.create_fast_region(memory));
        [first, second, Self::Fast(fast)]
    }

    fn grant(&mut self, end: &mut End<'_>, qp: Qp, access: Access) -> Result<RemoteSlice, Error> {
        let slice = match self {
            Self::Window(window) => end.set.bind(qp, 1, window, 0, 8, access),
            Self::Fast(region) => end.set.fast_register(qp, 1, region, 0, 8, access),
        }?;
        end.done(1);
        Ok(slice)
    }

    fn close(&mut self, end: &mut End<'_>, qp: Qp) -> Result<(), Error> {
        match self {
            Self::Window(window) => end.set.unbind(qp, 2, window),
            Self::Fast(region) => end.set.invalidate(qp, 2, region),
        }?;
        end.done(2);
        Ok(())
    }

    fn grants_left(&self) -> u32 {
        match self {
            Self::Window(window) => window.grants_left(),
            Self::Fast(region) => region.grants_left(),
        }
    }
}

#[test]
fn dropping_revoking_or_re_registering_memory_closes_every_key_to_it() {
    for way in ["drop", "revoke", "reregister"] {
        let sim = Simulation::new(1);
        let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3Pro);
        let mut memory = expose_with(&mut b, &[0; 8], BINDABLE | WRITE);
        let (own, pd) = (memory.remote(), b.pd.clone());
        let granted = Key::each_kind(&mut b, &memory).map(|mut key| {
            let (qa, qb) = connect(&mut a, &mut b, &open_qp());
            let slice = key.grant(&mut b, qb, WRITE).unwrap();
            assert_eq!(write_on(&mut a, qa, &[1; 8], slice), Ok(()));
            (key, qa, qb, slice)
        });
        let kept = match way {
            "revoke" => {
                b.run(|device, _| device.revoke(&mut memory));
                let late = b.device.create_window(&memory, WindowKind::Type1);
                assert_eq!(late.err(), Some(MemoryError::Withdrawn.into()));
                assert_eq!(*memory.into_buffer().unwrap(), [1; 8]);
                None
            }
            "reregister" => {
                b.run(|device, _| device.reregister(&mut memory, &pd, BINDABLE));
                Some(memory)
            }
            _ => {
                drop(memory);
                b.idle();
                None
            }
        };
        assert_eq!(write(&mut a, &mut b, &[9], own), DENIED, "{way}");
        for (mut key, qa, qb, slice) in granted {
            let withdrawn = Some(MemoryError::Withdrawn.into());
            assert_eq!(key.grant(&mut b, qb, WRITE).err(), withdrawn);
            assert_eq!(key.close(&mut b, qb).err(), withdrawn);
            assert_eq!(write_on(&mut a, qa, &[9; 8], slice), DENIED, "{way}");
        }
        drop((kept, pd));
        b.finish();
    }
}

#[test]
fn a_window_made_straight_after_a_re_registration_is_not_withdrawn_by_it() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3Pro);
    let mut memory = expose_with(&mut b, &[0; 8], BINDABLE);
    let _old = Key::each_kind(&mut b, &memory);
    drop(b.device.reregister(&mut memory, &b.pd, BINDABLE).unwrap());
    let [mut window, ..] = Key::each_kind(&mut b, &memory);
    let (qa, qb) = connect(&mut a, &mut b, &open_qp());
    let slice = window.grant(&mut b, qb, WRITE).unwrap();
    assert_eq!(write_on(&mut a, qa, &[1; 8], slice), Ok(()));
}

#[test]
fn no_key_is_granted_twice_and_the_grant_that_would_repeat_one_is_refused() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3Pro);
    let memory = expose_with(&mut b, &[0; 8], BINDABLE);
    let ((_, qb), mut seen) = (connect(&mut a, &mut b, &open_qp()), HashSet::new());
    for _ in 0..2 {
        for mut key in Key::each_kind(&mut b, &memory) {
            while key.grants_left() > 0 {
                assert!(seen.insert(key.grant(&mut b, qb, WRITE).unwrap().key));
                key.close(&mut b, qb).unwrap();
            }
            let used_up = MemoryError::KeysUsedUp.into();
            assert_eq!(key.grant(&mut b, qb, WRITE), Err(used_up));
        }
    }
    assert_eq!(seen.len(), 2 * 3 * 255);
}

#[test]
fn a_grant_that_would_break_the_connection_is_refused_with_its_cause() {
    let sim = Simulation::new(1);
    let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3Pro);
    let memory = expose_with(&mut b, &[0; 8], BINDABLE);
    let (qa, qb) = connect(&mut a, &mut b, &open_qp());
    b.pd = b.device.create_pd().unwrap();
    let (_, stranger) = connect(&mut a, &mut b, &open_qp());
    for mut key in Key::each_kind(&mut b, &memory) {
        let wrong_domain = Some(MemoryError::WrongDomain.into());
        assert_eq!(key.grant(&mut b, stranger, WRITE).err(), wrong_domain);
        assert_eq!(key.close(&mut b, stranger).err(), wrong_domain);
        assert_eq!(key.grant(&mut a, qa, WRITE), Err(Error::WrongDevice));
        let binding = key.grant(&mut b, qb, Access::BIND);
        assert!(matches!(binding, Err(Error::Invalid(_))));
        assert_eq!(key.grants_left(), 255);
        key.grant(&mut b, qb, WRITE).unwrap();
    }
}

#[test]
fn keys_from_before_a_restart_are_refused() {
    let sim = Simulation::new(1);
    let ([_a, mut b], _) = linked(&sim, CardType::ConnectX3Pro);
    let memory = expose_with(&mut b, &[0; 8], BINDABLE);
    let keys = Key::each_kind(&mut b, &memory);
    b.device.shutdown().unwrap();
    b.device.restart().unwrap();
    b.device.wait_until_running().unwrap();
    b.set = b.run(|device, _| device.create_queue_set(&SetOptions::for_qps(1, &open_qp())));
    let (qp, withdrawn) = (b.qp(&open_qp()), Some(MemoryError::Withdrawn.into()));
    assert_eq!(b.device.create_fast_region(&memory).err(), withdrawn);
    for mut key in keys {
        assert_eq!(key.grant(&mut b, qp, WRITE).err(), withdrawn);
    }
}

#[test]
fn shutting_down_with_windows_bound_needs_no_reset_and_no_set_rings_during_one() {
    for refused in [None, Some(Opcode::Hw2SwMpt), Some(Opcode::UnmapFa)] {
        let sim = Simulation::new(1);
        let ([mut a, mut b], _) = linked(&sim, CardType::ConnectX3Pro);
        let memory = expose_with(&mut b, &[0; 8], BINDABLE);
        let (_, qb) = connect(&mut a, &mut b, &open_qp());
        let mut keys = Key::each_kind(&mut b, &memory);
        for key in &mut keys {
            key.grant(&mut b, qb, WRITE).unwrap();
        }
        if let Some(command) = refused {
            b.card.inject(Fault::CommandFails {
                opcode: Some(opcode(command)),
                after: 0,
                status: Status::INTERNAL_ERROR,
            });
        }
        let resets = b.card.counters().resets;
        b.device.begin_shutdown();
        let limit = std::time::Duration::from_secs(5);
        assert!(poll_until(&sim, &mut b.device, limit, |device| {
            assert!(b.set.post(qb, Request::send(())).is_err());
            b.set.arm(Wake::Any);
            device.card_memory().firmware == 0
        }));
        assert_eq!(
            b.card.counters().resets - resets,
            u64::from(refused.is_some())
        );
        assert_eq!(b.device.fault().is_some(), refused.is_some());
    }
}
