//! The order of a driver's stores and barriers.

use bareverbs_sim::Barrier;

use crate::rig::*;
use crate::verbs::*;

/// One thing that a CPU does while posting.
#[derive(Clone, Copy)]
enum Step {
    /// Stores these bytes of the WQE, a word at a time.
    Store(usize, usize),
    /// Stores them with a copy, in no known order.
    Copy(usize, usize),
    Fence(Barrier),
    Ring,
}

use Step::*;

const ORDER: Step = Fence(Barrier::Stores);
const FLUSH: Step = Fence(Barrier::Doorbell);
/// The parts of a WQE whose last data segment is the start of its second chunk.
const OWNER: Step = Store(0, 4);
const FIRST_CHUNK: Step = Store(4, 64);
const BYTE_COUNT: Step = Store(64, 68);
const KEY_AND_ADDRESS: Step = Store(68, 80);

fn watched() -> End {
    let (mut end, ..) = End::pair();
    end.card().watch_stores();
    let context = end.qp_context(RC, end.lid);
    end.start(&context).unwrap();
    end
}

fn store(end: &End, address: u64, bytes: &[u8]) {
    end.card().before_store(address, bytes, bytes.len() == 4);
    end.poke(address, bytes);
}

fn post(steps: &[Step]) -> End {
    let end = watched();
    let wqe = end.wqe(
        WRITE,
        SIGNAL,
        &[
            end.exposed(0),
            end.local(9, 1),
            end.local(9, 1),
            end.local(9, 1),
        ],
    );
    let store = |from: usize, to: usize| store(&end, end.rings + from as u64, &wqe.0[from..to]);
    for &step in steps {
        match step {
            Store(from, to) => (from..to).step_by(4).for_each(|word| store(word, word + 4)),
            Copy(from, to) => store(from, to),
            Fence(barrier) => end.card().after_barrier(barrier),
            Ring => end.ring(),
        }
    }
    end
}

#[test]
fn the_order_that_linux_uses_passes() {
    let mut end = post(&[
        KEY_AND_ADDRESS,
        ORDER,
        BYTE_COUNT,
        FIRST_CHUNK,
        ORDER,
        OWNER,
        FLUSH,
        Ring,
    ]);
    assert_eq!(end.outcomes(), [Ok(())]);
    store(&end, end.rings + 64, &[0xff; 4]);
}

breaches! {
    StoreOrder: fn writing_a_segment_forwards() {
        post(&[BYTE_COUNT, ORDER, KEY_AND_ADDRESS]).rig
    }
    MissingBarrier: fn no_barrier_before_the_byte_count() {
        post(&[KEY_AND_ADDRESS, BYTE_COUNT]).rig
    }
    MissingBarrier: fn copying_a_whole_segment_over_the_stamp() {
        post(&[Copy(64, 80)]).rig
    }
    MissingBarrier: fn no_barrier_before_the_owner_bit() {
        post(&[KEY_AND_ADDRESS, ORDER, BYTE_COUNT, FIRST_CHUNK, OWNER]).rig
    }
    MissingBarrier: fn too_weak_a_barrier_before_the_doorbell() {
        post(&[KEY_AND_ADDRESS, ORDER, BYTE_COUNT, FIRST_CHUNK, ORDER, OWNER, ORDER, Ring]).rig
    }
    MissingBarrier: fn no_barrier_before_the_receive_record() {
        let end = watched();
        store(&end, end.rings + u64::from(SEND_SLOTS) * SEND_STRIDE, &end.local(0, 1));
        store(&end, end.records + 8, &1_u32.to_be_bytes());
        end.rig
    }
    PostedWqeChanged: fn setting_the_owner_bit_first() {
        post(&[OWNER, ORDER, FIRST_CHUNK]).rig
    }
    PostedWqeChanged: fn stamping_a_wqe_that_has_not_completed() {
        let end = post(&[KEY_AND_ADDRESS, ORDER, BYTE_COUNT, FIRST_CHUNK, ORDER, OWNER, FLUSH, Ring]);
        store(&end, end.rings + 64, &[0xff; 4]);
        end.rig
    }
    CqArming: fn arming_without_the_record() {
        let end = watched();
        end.write_uar(UAR * PAGE + 0x20, &Bytes::zeroed(8).with32(0, 1 << 28 | 2 << 24 | CQ).0);
        end.rig
    }
}
