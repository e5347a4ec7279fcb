//! The in-process platform and the simulation's clock.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;

use bareverbs_hal::{
    Bar, BarIndex, BarUse, Bus, DmaAccess, DmaBlock, DmaKind, Error, Instant, Platform, Table,
};
use bareverbs_sim::{Breach, CardType, Host, Opcode, Rule, SimCard, Simulation};

use crate::rig::{GO, HCR, TOGGLE};

pub(crate) const BROKEN: &[Rule] = &[
    Rule::PlatformMisuse,
    Rule::CachedStoreLost,
    Rule::RegisteredMemoryFreed,
];

const PAGE: Layout = Layout::new::<Page>();

#[repr(align(4096))]
struct Page([u8; 4096]);

fn card_in(host: Host) -> (Simulation, SimCard) {
    let sim = Simulation::new(1);
    let card = sim.add_card_with(sim.next_model(CardType::ConnectX3), host);
    (sim, card)
}

fn broken_rules(sim: &Simulation) -> Vec<Rule> {
    sim.take_violations()
        .iter()
        .map(|violation| violation.rule)
        .collect()
}

/// Has the card write to bus address `address`, by the first command since it was reset.
fn query_firmware(sim: &Simulation, platform: &mut impl Platform, address: u64) {
    let registers = platform
        .map_bar(BarIndex(0), 0, 1 << 20, BarUse::Registers)
        .unwrap();
    let words = [
        0,
        0,
        0,
        (address >> 32) as u32,
        address as u32,
        0,
        GO | TOGGLE | u32::from(Opcode::QUERY_FW.0),
    ];
    for (offset, word) in (HCR as usize..).step_by(4).zip(words) {
        // SAFETY: the register is in the window, and a simulated card checks its DMA.
        unsafe { registers.write(offset, word.to_be_bytes()) };
    }
    sim.run_for(Duration::from_millis(1));
}

fn was_written(block: &DmaBlock) -> bool {
    // SAFETY: the block is allocated, and the card is idle.
    unsafe { block.memory().as_ref() }
        .iter()
        .any(|&byte| byte != 0)
}

#[test]
fn the_card_reaches_a_block_within_the_hosts_bus_addresses() {
    for (host, below_4_gib) in [
        (Host::default(), false),
        (Host::default().with_32_bit_dma(), true),
    ] {
        let (sim, card) = card_in(host);
        let mut platform = card.platform();
        let block = platform.allocate(PAGE, DmaKind::Coherent).unwrap();
        query_firmware(&sim, &mut platform, block.bus().0);
        assert_eq!(
            (was_written(&block), block.bus().0 < 1 << 32),
            (true, below_4_gib)
        );
    }
}

#[test]
fn dma_into_freed_unpinned_or_read_only_memory_is_a_violation() {
    let mut page = Box::new(Page([0; 4096]));
    for case in 0..3 {
        let (sim, card) = card_in(Host::default());
        let mut platform = card.platform();
        let block = platform.allocate(PAGE, DmaKind::Coherent).unwrap();
        // SAFETY: the page outlives the simulation, and nothing uses what is given back.
        let addresses = unsafe {
            let [unpinned, read_only] = [DmaAccess::ReadWrite, DmaAccess::Read].map(|access| {
                platform
                    .pin(NonNull::from(&mut page.0[..]), access)
                    .unwrap()
            });
            let addresses = [block.bus(), unpinned.bus(), read_only.bus()];
            platform.free(block);
            platform.unpin(&unpinned).unwrap();
            addresses
        };
        query_firmware(&sim, &mut platform, addresses[case].0);
        assert_eq!(
            (broken_rules(&sim), page.0),
            (vec![Rule::DmaUnmapped], [0; 4096])
        );
    }
}

#[test]
fn pinning_refuses_memory_that_the_card_could_not_use() {
    static CONSTANT: [u8; 8] = [1; 8];
    let (_sim, card) = card_in(Host::default());
    let nowhere = NonNull::slice_from_raw_parts(NonNull::dangling(), 8);
    // SAFETY: the constant is always mapped, and the other range is refused.
    let pin = |memory| unsafe { card.platform().pin(memory, DmaAccess::ReadWrite) };
    assert!(matches!(
        pin(NonNull::from(&CONSTANT[..])),
        Err(Error::ReadOnly { .. })
    ));
    assert!(matches!(pin(nowhere), Err(Error::NotMapped { address: 1 })));
}

#[test]
fn scattered_pages_come_in_runs_of_the_page_size() {
    const HOST_PAGE: usize = 64 << 10;
    let (_sim, card) = card_in(
        Host::default()
            .with_page_size(HOST_PAGE)
            .with_scattered_pages(),
    );
    let (mut platform, mut memory) = (card.platform(), vec![0_u8; 3 * HOST_PAGE]);
    // SAFETY: the card is never started.
    let pinned =
        unsafe { platform.pin(NonNull::from(&mut memory[..]), DmaAccess::ReadWrite) }.unwrap();
    let (first, len) = platform.bus_run(&pinned, 0);
    assert_eq!(len, HOST_PAGE - memory.as_ptr().addr() % HOST_PAGE);
    let (second, whole) = platform.bus_run(&pinned, len);
    assert_eq!(
        (
            second == first.offset(len),
            second.0 % HOST_PAGE as u64,
            whole
        ),
        (false, 0, HOST_PAGE)
    );
}

#[test]
fn cached_payload_is_stale_until_it_is_synced_and_a_dirty_line_is_lost() {
    let (sim, card) = card_in(Host::default());
    let mut platform = card.non_coherent_platform();
    let block = platform.allocate(PAGE, DmaKind::Payload).unwrap();
    query_firmware(&sim, &mut platform, block.bus().0);
    assert!(!was_written(&block));
    // SAFETY: the block is allocated.
    unsafe { platform.bus().sync_for_cpu(block.memory()) };
    assert!(was_written(&block) && broken_rules(&sim).is_empty());

    // SAFETY: as above.
    unsafe {
        block.cpu().add(4000).write(1);
        platform
            .bus()
            .sync_for_cpu(NonNull::slice_from_raw_parts(block.cpu().add(4001), 1));
        assert_eq!(block.cpu().add(4000).read(), 0);
    }
    assert_eq!(broken_rules(&sim), [Rule::CachedStoreLost]);
}

#[test]
fn a_host_in_breach_keeps_the_card_from_its_memory() {
    use Breach::*;
    for breach in [
        UnsyncedCaches,
        CachedRings,
        WrongPayloadAddresses,
        TruncatedAddresses,
        ByteWrites,
    ] {
        let (sim, card) = card_in(Host::default().with_breach(breach));
        let mut platform = card.platform();
        let block = platform.allocate(PAGE, DmaKind::Payload).unwrap();
        query_firmware(&sim, &mut platform, block.bus().0);
        assert!(!was_written(&block), "{breach:?}");
        sim.take_violations();
    }
}

#[test]
fn freeing_twice_and_leaving_a_window_are_violations() {
    let (sim, card) = card_in(Host::default());
    let mut platform = card.platform();
    let block = platform.allocate(PAGE, DmaKind::Coherent).unwrap();
    let window = platform
        .map_bar(BarIndex(0), 0, 4096, BarUse::Registers)
        .unwrap();
    // SAFETY: the simulated platform checks both instead of acting on them.
    unsafe {
        platform.free(DmaBlock::new(block.memory(), block.bus()));
        platform.free(block);
        window.read(4096);
    }
    assert_eq!(broken_rules(&sim), [Rule::PlatformMisuse; 2]);
}

#[test]
#[should_panic = "DmaUnmapped"]
fn a_violation_that_nobody_takes_fails_the_test() {
    let (sim, card) = card_in(Host::default());
    query_firmware(&sim, &mut card.platform(), 0x1000);
}

#[test]
fn allocations_fail_on_request_and_beyond_the_budget_and_leaks_are_counted() {
    let (_sim, card) = card_in(Host::default().with_dma_budget(6000));
    let mut platform = card.platform();
    card.fail_allocation(2);
    let table = Table::from_fn(&mut platform, 40, |_| 0_u8).unwrap();
    assert!(platform.allocate(PAGE, DmaKind::Coherent).is_err());
    let block = platform.allocate(PAGE, DmaKind::Coherent).unwrap();
    let refusal = platform.allocate(PAGE, DmaKind::Coherent).unwrap_err();
    assert_eq!(
        refusal,
        Error::OutOfDmaMemory {
            needed: 4096,
            available: 1904
        }
    );
    assert_eq!(
        (
            card.memory_in_use().dma_bytes,
            card.memory_in_use().table_bytes
        ),
        (4096, 64)
    );
    drop(table);
    // SAFETY: nothing uses the block.
    unsafe { platform.free(block) };
    assert!(card.memory_in_use().is_empty());
}

#[test]
fn a_ports_gid_is_known_before_any_driver_runs() {
    let sim = Simulation::new(1);
    let mut model = sim.next_model(CardType::ConnectX3).with_two_ports();
    model.links[1] = bareverbs_sim::LinkLayer::Ethernet;
    let card = sim.add_card_with(model, Host::default());
    assert_eq!(
        [1, 2].map(|port| card.gid(port).to_string()),
        ["fe80::2:c903:b0:11", "fe80::202:c9ff:feb0:12"]
    );
}

#[test]
fn a_reboot_cuts_the_old_platform_off() {
    let (sim, card) = card_in(Host::default());
    let mut old = card.platform();
    let block = old.allocate(PAGE, DmaKind::Coherent).unwrap();
    card.reboot();
    let mut new = card.platform();
    assert_eq!(
        (old.read_config(0), new.read_config(0)),
        (Ok(u32::MAX), Ok(0x1003_15b3))
    );
    query_firmware(&sim, &mut new, block.bus().0);
    assert_eq!(
        (was_written(&block), broken_rules(&sim)),
        (false, vec![Rule::DmaUnmapped])
    );
}

#[test]
fn blocking_programs_take_turns_on_one_clock() {
    let (sim, card) = card_in(Host::default());
    let log = Mutex::new(Vec::new());
    sim.run_all([(0, 30), (1, 20)].map(|(program, period)| {
        let (mut platform, log) = (card.platform(), &log);
        move || {
            for wake in [period, 2 * period].map(Instant::from_nanos) {
                while platform.now() < wake {
                    platform.pause(wake);
                }
                log.lock()
                    .unwrap()
                    .push((program, platform.now().as_nanos()));
            }
        }
    }));
    assert_eq!(*log.lock().unwrap(), [(1, 20), (0, 30), (1, 40), (0, 60)]);
}

#[test]
#[should_panic = "the client failed"]
fn a_panic_in_one_program_ends_one_that_would_wait_for_ever() {
    let sim = Simulation::new(1);
    let server = || sim.run_until(Duration::MAX, |_| None::<()>);
    sim.run_both::<_, ()>(server, || panic!("the client failed"));
}

#[test]
#[should_panic = "programs are already running"]
fn a_program_that_starts_programs_ends_them_all() {
    let sim = Simulation::new(1);
    sim.run_both(|| sim.run_all([|| ()]), || ());
}

#[test]
fn a_host_can_use_the_top_of_the_bus() {
    let (_sim, card) = card_in(Host::default().with_bus_addresses(u64::MAX - 0x1fff..u64::MAX));
    let mut platform = card.platform();
    let granted = [(); 2].map(|()| platform.allocate(PAGE, DmaKind::Coherent).is_ok());
    assert_eq!(granted, [true, false]);
}

#[test]
fn a_reboot_ends_a_reset_that_is_under_way() {
    let (_sim, card) = card_in(Host::default());
    card.inject(bareverbs_sim::Fault::Reset);
    card.reboot();
    assert_eq!(card.platform().read_config(4).map(|word| word & 6), Ok(6));
}

#[test]
#[should_panic = "2 is not a fraction from 0 to 1"]
fn a_percentage_is_refused_as_a_loss() {
    _ = bareverbs_sim::Faults::none().loss(2.0);
}

#[test]
fn in_real_time_pinned_memory_that_has_gone_is_a_violation_and_no_crash() {
    let sim = Simulation::real_time(1);
    let mut platform = sim.add_card(CardType::ConnectX3).platform();
    let mut page = Box::new(Page([0; 4096]));
    let address = page.0.as_mut_ptr().cast();
    // SAFETY: the page is the test's own, and is made accessible again before it is freed.
    unsafe {
        let pinned = platform.pin(NonNull::from(&mut page.0[..]), DmaAccess::ReadWrite);
        assert_eq!(libc::mprotect(address, 4096, libc::PROT_NONE), 0);
        query_firmware(&sim, &mut platform, pinned.unwrap().bus().0);
        libc::mprotect(address, 4096, libc::PROT_READ | libc::PROT_WRITE);
    }
    assert_eq!(broken_rules(&sim), [Rule::RegisteredMemoryFreed]);
}
