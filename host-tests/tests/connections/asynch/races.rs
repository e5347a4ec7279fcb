//! Completions, arming and cancelling, in every order that a seed finds.
//!
//! The node's own tick would hide a lost wake-up after 100 ms, so each run must end well before.

use std::cell::RefCell;
use std::rc::Rc;

use bareverbs::Received;
use bareverbs_host_tests::executor::Clock;
use futures_util::future::{Either, select};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

const SEEDS: u8 = 40;
const MESSAGES: u8 = 60;
const LIMIT: Duration = Duration::from_millis(30);

#[derive(Clone)]
struct Chance(Rc<RefCell<TestRng>>, Clock);

impl Chance {
    fn new(seed: u8, rig: &mut Rig<'_>) -> Self {
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let chance = Self(Rc::new(random.into()), rig.tasks.clock());
        let delays = chance.clone();
        rig.tasks.delay = Box::new(move || delays.time() * delays.below(2));
        chance
    }

    fn below(&self, limit: u32) -> u32 {
        self.0.borrow_mut().next_u32() % limit
    }

    /// About as long as a message takes.
    fn time(&self) -> Duration {
        Duration::from_nanos(self.below(8000).into())
    }

    /// Cancels some futures after a while. The others depend on their wake-up alone.
    async fn impatiently<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        if self.below(2) == 0 {
            return Some(future.await);
        }
        match select(pin!(self.1.sleep(self.time())), pin!(future)).await {
            Either::Left(_) => None,
            Either::Right((value, _)) => Some(value),
        }
    }
}

#[test]
fn a_connection_loses_no_wake_up_and_no_message() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    for seed in 0..SEEDS {
        let (near, far) = rig.connected(&Options::new().send_depth(3));
        let (chance, started) = (Chance::new(seed, &mut rig), sim.now());
        near.spin(chance.below(3));
        far.spin(chance.below(3));
        let memory = rig.expose(&far, &[0; 8]);
        offer_receives(&far, MESSAGES.into());
        let (remote, received) = (memory.remote(), Rc::new(RefCell::new(Vec::new())));
        let tasks = [0, 1, 2].map(|third| {
            let (near, far, received) = (near.clone(), far.clone(), received.clone());
            let (sending, receiving) = (chance.clone(), chance.clone());
            let sender = rig.tasks.spawn(async move {
                for number in (third..MESSAGES).step_by(3) {
                    let write = sending.impatiently(near.write(b"x", remote)).await;
                    write.transpose().unwrap();
                    near.send(&[number]).await.unwrap();
                }
            });
            let receiver = rig.tasks.spawn(async move {
                for _ in 0..MESSAGES / 3 {
                    let message = loop {
                        if let Some(message) = receiving.impatiently(far.receive()).await {
                            break message;
                        }
                    };
                    received.borrow_mut().extend(bytes(message.unwrap()));
                }
            });
            [sender, receiver]
        });
        tasks
            .iter()
            .flatten()
            .for_each(|task| rig.tasks.finish(task));
        assert!(sim.now().since(started) < LIMIT, "seed {seed}");
        received.borrow_mut().sort();
        assert_eq!(
            *received.borrow(),
            Vec::from_iter(0..MESSAGES),
            "seed {seed}"
        );
    }
}

#[test]
fn a_channel_loses_no_wake_up_and_no_message() {
    let sim = Simulation::new(1);
    let mut rig = Rig::new(&sim);
    for seed in 0..SEEDS {
        let ends = channels::channels(&mut rig, 1 + u16::from(seed % 3));
        let (chance, started) = (Chance::new(seed, &mut rig), sim.now());
        let tasks = ends.map(|end| {
            end.spin(chance.below(3));
            let ((mut reader, mut writer), sending, receiving) =
                (end.split(), chance.clone(), chance.clone());
            let sender = rig.tasks.spawn(async move {
                for number in 0..MESSAGES {
                    while sending
                        .impatiently(writer.send(&[number]))
                        .await
                        .transpose()
                        .unwrap()
                        .is_none()
                    {}
                }
                writer
            });
            let receiver = rig.tasks.spawn(async move {
                for number in 0..MESSAGES {
                    let check = |next: Received<'_>| {
                        assert!(matches!(next, Received::Message(got) if got == [number]))
                    };
                    while receiving
                        .impatiently(reader.receive(check))
                        .await
                        .transpose()
                        .unwrap()
                        .is_none()
                    {}
                }
                reader
            });
            (sender, receiver)
        });
        let _halves = tasks
            .each_ref()
            .map(|(sender, receiver)| (rig.tasks.finish(sender), rig.tasks.finish(receiver)));
        assert!(sim.now().since(started) < LIMIT, "seed {seed}");
    }
}
