//! The card's configuration space, which a reset wipes.

use bareverbs_hal::{Platform, find_express};

use crate::hw::{ALL_ONES, Page, REGISTER_BAR};
use crate::{Capabilities, Error, Model};

const RESET_PAGE: u64 = 0xf_0000;
const WORD: usize = size_of::<u32>();

/// Gives zero for the window on the card's internal registers, which must not be touched.
pub(super) fn read_config(platform: &mut impl Platform, offset: u16) -> Result<u32, Error> {
    match offset {
        0x58..0x60 => Ok(0),
        _ => Ok(platform.read_config(offset)?),
    }
}

mod config {
    pub(super) const IDS: u16 = 0x00;
    pub(super) const COMMAND: u16 = 0x04;
    pub(super) const CLASS: u16 = 0x08;
    pub(super) const FIRST_BAR: u16 = 0x10;
    pub(super) const HEADER_BYTES: u16 = 0x40;
    pub(super) const MEMORY_SPACE: u32 = 1 << 1;
    pub(super) const BUS_MASTER: u32 = 1 << 2;
    /// A control register, without the status bits above it that a write would clear.
    pub(super) const CONTROL_HALF: u32 = 0xffff;
    /// Device Control and Link Control, within the PCI Express capability.
    pub(super) const EXPRESS_CONTROLS: [u16; 2] = [0x08, 0x10];
}

pub(crate) struct Pci<P: Platform> {
    pub(crate) reset_page: Page<P::Bar>,
    header: [u32; config::HEADER_BYTES as usize / WORD],
    /// The offset and value of each PCI Express control register.
    express: Option<[(u16, u16); 2]>,
    /// Whether the ownership word is ours to release.
    pub(crate) owned: bool,
}

impl<P: Platform> Pci<P> {
    pub(super) fn identify(platform: &mut P) -> Result<(Self, Capabilities), Error> {
        let ids = platform.read_config(config::IDS)?;
        let (vendor, device) = (ids as u16, (ids >> 16) as u16);
        let model = Model::from_pci_id(vendor, device).ok_or(match ids {
            ALL_ONES => Error::Vanished,
            _ => Error::UnknownDevice { vendor, device },
        })?;
        let pci = Self {
            reset_page: Page::map(platform, REGISTER_BAR, RESET_PAGE)?,
            header: Default::default(),
            express: None,
            owned: false,
        };
        Ok((pci, Capabilities::unknown(model, device)))
    }

    fn command(&self) -> u32 {
        self.header[usize::from(config::COMMAND) / WORD] & config::CONTROL_HALF
    }

    /// Notes what a reset will wipe, and makes the registers reachable.
    pub(crate) fn save(&mut self, platform: &mut P) -> Result<(), Error> {
        // A card that has reset itself since the last time has lost its BARs.
        let saved = self.header[usize::from(config::FIRST_BAR) / WORD];
        if saved != 0 && platform.read_config(config::FIRST_BAR)? != saved {
            self.restore(platform)?;
        }
        for (index, word) in self.header.iter_mut().enumerate() {
            *word = platform.read_config((index * WORD) as u16)?;
        }
        let express = find_express(|offset| read_config(platform, offset))?;
        self.express = express.map(|offset| config::EXPRESS_CONTROLS.map(|at| (offset + at, 0)));
        for (offset, value) in self.express.as_mut_slice().as_flattened_mut() {
            *value = read_config(platform, *offset)? as u16;
        }
        if self.command() & config::MEMORY_SPACE == 0 {
            self.allow_dma(platform, false)?;
        }
        Ok(())
    }

    /// Puts back what `save` found, the command register last and with DMA off.
    pub(crate) fn restore(&self, platform: &mut P) -> Result<(), Error> {
        // SAFETY: these are the values that the platform had set, BARs included.
        let mut write = |offset, value| unsafe { platform.write_config(offset, value) };
        for &(offset, value) in self.express.as_slice().as_flattened() {
            write(offset, value.into())?;
        }
        for index in usize::from(config::COMMAND) / WORD + 1..self.header.len() {
            write((index * WORD) as u16, self.header[index])?;
        }
        self.allow_dma(platform, false)
    }

    /// Decoding stays on, since queue sets may outlive the device and still ring doorbells.
    pub(crate) fn allow_dma(&self, platform: &mut P, allow: bool) -> Result<(), Error> {
        let master = if allow { config::BUS_MASTER } else { 0 };
        let command = self.command() & !config::BUS_MASTER | config::MEMORY_SPACE | master;
        // SAFETY: DMA is allowed only straight after a reset, when the card knows no address.
        Ok(unsafe { platform.write_config(config::COMMAND, command) }?)
    }

    /// VFIO gives the IDs from a copy of its own, and the class from the card.
    pub(crate) fn answers(&self, platform: &mut P) -> Result<bool, Error> {
        Ok(
            platform.read_config(config::IDS)? as u16 == Model::VENDOR_ID
                && platform.read_config(config::CLASS)? != ALL_ONES,
        )
    }
}
