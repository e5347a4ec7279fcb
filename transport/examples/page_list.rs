//! Registers three scattered physical pages for a 10,000-byte message, under an I/O address of the
//! program's choosing.

mod support;

use bareverbs::driver::PageList;
use bareverbs::hal::BusAddress;
use bareverbs::{Access, Error};
use bareverbs_sim::Simulation;

const PAGE: usize = 4096;
const LEN: usize = 10_000;
const FIRST_BYTE: usize = 100;
const ORDER: [usize; 3] = [4, 0, 2];

/// What was written, and what the three pages then hold.
fn run() -> Result<(Vec<u8>, Vec<u8>), Error> {
    let sim = Simulation::new(1);
    let [mut ours, mut peer] = support::connected(&sim)?;

    // Firmware would take these from its own page allocator.
    let frames = ours.node.buffer(6 * PAGE)?;
    let start = (frames.address().next_multiple_of(PAGE as u64) - frames.address()) as usize;
    let pages = ORDER.map(|page| BusAddress(frames.address()).offset(start + page * PAGE));

    let mut register = |pages: &[BusAddress]| {
        let list = PageList::new(pages, PAGE as u64, LEN as u64)
            .first_byte_offset(FIRST_BYTE as u64)
            .io_address(0x10_0000 + FIRST_BYTE as u64);
        let (device, pd) = (ours.node.device_mut(), ours.connection.pd());
        // SAFETY: the pages are ours, and are not looked at until the region is deregistered.
        unsafe { device.register_pages(pd, &list, Access::REMOTE_WRITE) }
    };
    println!(
        "two pages: {}",
        register(&pages[..2]).expect_err("they cannot hold the message")
    );
    let registering = register(&pages)?;
    let region = ours.node.wait(registering)?;
    println!(
        "three pages: {} in use, {} entries allocated, I/O address {:#x}",
        region.page_count(),
        region.translation_entries(),
        region.remote().address
    );

    let message: Vec<u8> = (1..=251).cycle().take(LEN).collect();
    peer.write(&message, region.remote())?;
    let deregistering = ours.node.device_mut().deregister(region)?;
    ours.node.wait(deregistering)?;

    let joined = ORDER
        .map(|page| &frames[start + page * PAGE..][..PAGE])
        .concat();
    Ok((message, joined[FIRST_BYTE..][..LEN].to_vec()))
}

fn main() -> Result<(), Error> {
    let (message, arrived) = run()?;
    let right = message
        .iter()
        .zip(&arrived)
        .filter(|(sent, found)| sent == found)
        .count();
    println!("{right} of {LEN} bytes landed where the list said");
    Ok(())
}

#[test]
fn the_message_lands_in_the_pages_in_list_order() {
    let (message, arrived) = run().unwrap();
    assert!(message == arrived);
}
