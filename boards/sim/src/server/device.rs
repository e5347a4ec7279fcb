//! One card as a vfio-user PCI device.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixListener;

use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_PCI_CONFIG_REGION_INDEX,
    VFIO_PCI_MSIX_IRQ_INDEX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS, VFIO_REGION_INFO_FLAG_READ,
    VFIO_REGION_INFO_FLAG_WRITE, vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion};

use super::Notice;
use super::bench::{Bench, State};
use super::memory::ClientMemory;
use crate::card::config::CONFIG_BYTES;
use crate::{Card, Fault};

/// The protocol's value. The `vfio_user` crate's name for it is one bit too high.
const UNMAP_ALL: u32 = 1 << 1;

/// Serves one client after another, until the listener is shut down.
pub(super) fn serve(bench: &Bench, slot: usize, listener: UnixListener) {
    let vectors = bench.with(|state| state.card(slot).chip.profile.pci.msix_vectors);
    let interrupts = (0..VFIO_PCI_NUM_IRQS).map(|index| IrqInfo {
        index,
        flags: VFIO_IRQ_INFO_EVENTFD,
        count: if index == VFIO_PCI_MSIX_IRQ_INDEX {
            vectors.into()
        } else {
            0
        },
    });
    let regions = bench.with(|state| {
        let card = state.card(slot);
        (0..VFIO_PCI_NUM_REGIONS)
            .map(|index| region(card, index))
            .collect()
    });
    let server =
        vfio_user::Server::from_owned_fd(listener.into(), true, interrupts.collect(), regions);
    loop {
        let mut device = Device {
            bench,
            slot,
            attached: false,
        };
        // Any other error is a client that went away in mid-message.
        let listening = !matches!(
            server.run(&mut device),
            Err(vfio_user::Error::SocketAccept(_))
        );
        device.detach();
        if !listening {
            return;
        }
    }
}

fn region_bytes(card: &Card, index: u32) -> u64 {
    match index {
        VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_BYTES as u64,
        bar => (bar.try_into().ok())
            .and_then(|bar| card.chip.profile.bar_bytes(bar))
            .unwrap_or(0),
    }
}

fn region(card: &Card, index: u32) -> ServerRegion {
    let size = region_bytes(card, index);
    let region_info = vfio_region_info {
        argsz: size_of::<vfio_region_info>() as u32,
        flags: if size == 0 {
            0
        } else {
            VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
        },
        index,
        size,
        ..Default::default()
    };
    ServerRegion {
        region_info,
        sparse_areas: Vec::new(),
        mmap_fd: None,
    }
}

fn check_range(card: &Card, region: u32, offset: u64, len: usize) -> io::Result<()> {
    let inside = offset.saturating_add(len as u64) <= region_bytes(card, region);
    inside
        .then_some(())
        .ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

fn memory(card: &mut Card) -> &mut ClientMemory {
    card.host_mut()
        .expect("the server made this card with a client's memory")
}

struct Device<'a> {
    bench: &'a Bench,
    slot: usize,
    attached: bool,
}

impl Device<'_> {
    fn with<T>(&mut self, access: impl FnOnce(&mut State, usize) -> T) -> T {
        self.bench.with(|state| {
            state.clients += usize::from(!std::mem::replace(&mut self.attached, true));
            access(state, self.slot)
        })
    }

    fn with_card<T>(&mut self, access: impl FnOnce(&mut Card) -> T) -> T {
        self.with(|state, slot| access(state.card(slot)))
    }

    /// A client that leaves has cut the card's power.
    fn detach(mut self) {
        if !self.attached {
            return;
        }
        self.with(|state, slot| {
            let card = state.card(slot);
            card.inject(Fault::Vanish);
            card.clear_faults();
            card.cycle_power();
            *memory(card) = ClientMemory::default();
            state.slots[slot].vectors.clear();
            state.slots[slot].pending.clear();
            state.clients -= 1;
            if state.clients == 0 {
                (state.notify)(Notice::ClientsGone);
            }
        });
    }
}

impl ServerBackend for Device<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.with_card(|card| {
            check_range(card, region, offset, data.len())?;
            match region {
                VFIO_PCI_CONFIG_REGION_INDEX => card.config_read(offset as u16, data),
                bar => card.bar_read(bar as u8, offset, data),
            }
            Ok(())
        })
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        self.with_card(|card| {
            check_range(card, region, offset, data.len())?;
            match region {
                VFIO_PCI_CONFIG_REGION_INDEX if card.starts_function_reset(offset as u16, data) => {
                    card.function_reset_in_guest()
                }
                VFIO_PCI_CONFIG_REGION_INDEX => card.config_write(offset as u16, data),
                bar => card.bar_write(bar as u8, offset, data),
            }
            Ok(())
        })
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // ROMs and other devices' registers come with no file, and DMA cannot reach them.
        let Some(file) = file else { return Ok(()) };
        self.with_card(|card| {
            memory(card).map(
                address,
                size,
                &file,
                offset,
                flags.contains(DmaMapFlags::WRITE),
            )
        })
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let (address, size) = if flags.bits() & UNMAP_ALL == 0 {
            (address, size)
        } else {
            (0, u64::MAX)
        };
        self.with_card(|card| {
            memory(card).unmap(address, size);
            card.host_unmapped(address, size);
        });
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.with_card(Card::bus_reset);
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        eventfds: Vec<File>,
    ) -> io::Result<()> {
        if index != VFIO_PCI_MSIX_IRQ_INDEX || flags & VFIO_IRQ_SET_ACTION_TRIGGER == 0 {
            return Ok(());
        }
        let first = u16::try_from(start).map_err(io::Error::other)?;
        self.with(|state, slot| {
            let slot = &mut state.slots[slot];
            if count == 0 {
                slot.vectors.clear();
                slot.pending.clear();
            }
            slot.vectors.retain(|&vector, _| {
                !(start..start.saturating_add(count)).contains(&vector.into())
            });
            slot.vectors.extend((first..=u16::MAX).zip(eventfds));
        });
        Ok(())
    }
}
