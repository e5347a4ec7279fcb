//! Many cards in one guest, each handed to one driver at a time. A boot costs more than a card.

use anyhow::Result;

use crate::{Guest, GuestBuilder, Sim};

/// Loads the drivers, and lets none take a card unasked.
const LOAD_DRIVERS: &str = "echo 0 > /sys/bus/pci/drivers_autoprobe
    modprobe -a vfio_iommu_type1 vfio-pci mlx4_core mlx4_ib mlx4_en ib_uverbs ib_umad rdma_ucm 8021q";
/// The first device number on the root bus that QEMU leaves alone.
const FIRST_DEVICE: usize = 0x08;

pub(super) struct Rack {
    guest: Option<GuestBuilder>,
    cards: usize,
}

/// One card of a [`Rack`].
#[derive(Clone)]
pub(super) struct Bay<'a> {
    pub(super) sim: &'a Sim,
    /// The card's number in its simulator.
    pub(super) index: usize,
    /// Its PCI address, as a word of the guest's shell.
    pub(super) address: String,
}

impl Rack {
    pub(super) fn new(guest: GuestBuilder) -> Self {
        Self {
            guest: Some(guest),
            cards: 0,
        }
    }

    /// Behind a root port of its own, as in a slot. QEMU's take payloads of only 128 bytes.
    pub(super) fn slot<'a>(&mut self, sim: &'a Sim, index: usize) -> Bay<'a> {
        let device = self.next_device();
        let id = format!("port{device}");
        // After resetting a faster port's bus, Linux waits for a link status that QEMU never sets.
        let port = format!(
            "pcie-root-port,id={id},chassis={device},addr={device:x},io-reserve=0,x-speed=5,x-width=8"
        );
        let card = sim.card(index).with("bus", id.as_str());
        self.guest = (self.guest.take()).map(|guest| guest.args(["-device", &port]).card(card));
        let address = format!("$(card_behind 0000:00:{device:02x}.0)");
        Bay {
            sim,
            index,
            address,
        }
    }

    /// On the root bus, where Linux gives a card the largest payload that it takes.
    pub(super) fn integrate<'a>(&mut self, sim: &'a Sim, index: usize) -> Bay<'a> {
        let device = self.next_device();
        let card = sim.card(index).with("addr", format!("{device:x}"));
        self.guest = self.guest.take().map(|guest| guest.card(card));
        Bay {
            sim,
            index,
            address: format!("0000:00:{device:02x}.0"),
        }
    }

    fn next_device(&mut self) -> usize {
        self.cards += 1;
        FIRST_DEVICE + self.cards - 1
    }

    pub(super) fn boot(self) -> Result<Guest> {
        let guest = self.guest.expect("it is put back after each use").boot()?;
        super::roce::expect_mlx4_en(&guest);
        // vfio-pci's own reset of any card that has no function-level reset makes Linux say this.
        guest.expect_warning("unlocked secondary bus reset");
        guest.run(LOAD_DRIVERS)?;
        Ok(guest)
    }
}

impl Bay<'_> {
    /// `script`, run while `driver` has the card, whose address is `$card`.
    pub(super) fn under(&self, driver: &str, script: &str) -> String {
        let address = &self.address;
        format!("card={address}; bind_card $card {driver}\n{script}\nunbind_card $card")
    }

    pub(super) fn count(&self, counter: &str) -> Result<u64> {
        self.sim.counters()?.get(self.index, counter)
    }
}
