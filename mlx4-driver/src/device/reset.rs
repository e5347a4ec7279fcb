//! Claiming the card and resetting it, which wipes its configuration space.

use core::time::Duration;

use bareverbs_hal::{Bus, Instant, Platform};

use super::{Next, Phase, StartStep};
use crate::registers::{ALL_ONES, Page, REGISTER_BAR};
use crate::{Capabilities, Device, Error, Model};

/// In the command page. Reading it takes it, so it is read once for each attempt.
const OWNERSHIP: usize = 0x69c;
const RESET_PAGE: u64 = 0xf_0000;
const RESET: usize = 0x010;
/// Reading it takes it too, and one read between reset and RUN_FW hangs the firmware.
const FLASH_SEMAPHORE: usize = 0x3fc;
/// Linux's value.
const RESET_VALUE: u32 = 1;

const WORD: usize = size_of::<u32>();

/// Queue sets have been told to stop. One on another core may be in the middle of a post.
const DOORBELL_GRACE: Duration = Duration::from_millis(1);
const SEMAPHORE_TIMEOUT: Duration = Duration::from_secs(10);
/// The card may answer sooner, but goes on to abort accesses and revert its registers.
const QUIET_TIME: Duration = Duration::from_secs(1);
const RETURN_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(1);

mod config {
    pub(super) const IDS: u16 = 0x00;
    pub(super) const COMMAND: u16 = 0x04;
    pub(super) const FIRST_BAR: u16 = 0x10;
    pub(super) const CAPABILITIES: u16 = 0x34;
    pub(super) const HEADER_BYTES: u16 = 0x40;
    /// A window on the card's internal registers, which must not be touched.
    pub(super) const GATEWAY: core::ops::Range<u16> = 0x58..0x60;
    pub(super) const MEMORY_SPACE: u32 = 1 << 1;
    pub(super) const BUS_MASTER: u32 = 1 << 2;
    /// A control register, without the status bits above it that a write would clear.
    pub(super) const CONTROL_HALF: u32 = 0xffff;
    pub(super) const EXPRESS: u8 = 0x10;
    /// Device Control and Link Control, within that capability.
    pub(super) const EXPRESS_CONTROLS: [u16; 2] = [0x08, 0x10];
    pub(super) const POINTER: u32 = 0xfc;
    /// As many capabilities as fit, in case the list is a loop.
    pub(super) const MAX_CAPABILITIES: usize = 48;
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ResetStep {
    Claim,
    /// Lets the last doorbells arrive, from the first look until this time.
    Grace(Option<Instant>),
    /// Waits for the flash semaphore, from the first try until this deadline.
    Semaphore(Option<Instant>),
    /// Leaves the card alone until this time.
    Quiet(Instant),
    /// Waits for it to answer, until this deadline.
    Return(Instant),
}

impl Phase {
    pub(super) const FIRST: Self = Self::Resetting {
        step: ResetStep::Claim,
        then_start: true,
    };
    /// Tries again to stop a card that did not answer its reset.
    pub(super) const RECLAIM: Self = Self::Resetting {
        step: ResetStep::Claim,
        then_start: false,
    };
    /// Stops a card that is ours, whatever it is doing.
    pub(super) const ABORT: Self = Self::Resetting {
        step: ResetStep::Grace(None),
        then_start: false,
    };
}

pub(super) struct Pci<P: Platform> {
    reset_page: Page<P::Bar>,
    header: [u32; config::HEADER_BYTES as usize / WORD],
    /// The offset and value of each PCI Express control register.
    express: Option<[(u16, u16); 2]>,
    /// Whether the ownership word is ours to release.
    owned: bool,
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

    /// Whether the card has reset itself since `save`.
    fn has_lost_bars(&self, platform: &mut P) -> Result<bool, Error> {
        let saved = self.header[usize::from(config::FIRST_BAR) / size_of::<u32>()];
        Ok(saved != 0 && platform.read_config(config::FIRST_BAR)? != saved)
    }

    fn save(&mut self, platform: &mut P) -> Result<(), Error> {
        for (index, word) in self.header.iter_mut().enumerate() {
            *word = platform.read_config((index * WORD) as u16)?;
        }
        self.express = None;
        let mut pointer = platform.read_config(config::CAPABILITIES)?;
        for _ in 0..config::MAX_CAPABILITIES {
            let offset = (pointer & config::POINTER) as u16;
            if offset < config::HEADER_BYTES || config::GATEWAY.contains(&offset) {
                break;
            }
            let capability = platform.read_config(offset)?;
            if capability as u8 == config::EXPRESS {
                let mut controls = config::EXPRESS_CONTROLS.map(|control| (offset + control, 0));
                for (offset, value) in &mut controls {
                    *value = platform.read_config(*offset)? as u16;
                }
                self.express = Some(controls);
                break;
            }
            pointer = capability >> 8;
        }
        Ok(())
    }

    /// Puts back what `save` found, the command register last and with DMA off.
    fn restore(&self, platform: &mut P) -> Result<(), Error> {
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
    fn allow_dma(&self, platform: &mut P, allow: bool) -> Result<(), Error> {
        let master = if allow { config::BUS_MASTER } else { 0 };
        let command = self.command() & !config::BUS_MASTER | config::MEMORY_SPACE | master;
        // SAFETY: DMA is allowed only straight after a reset, when the card knows no address.
        Ok(unsafe { platform.write_config(config::COMMAND, command) }?)
    }

    fn answers(platform: &mut P) -> Result<bool, Error> {
        Ok(platform.read_config(config::IDS)? as u16 == Model::VENDOR_ID)
    }
}

impl<P: Platform> Device<P> {
    pub(super) fn reset(
        &mut self,
        step: ResetStep,
        then_start: bool,
        now: Instant,
    ) -> Result<Next, Error> {
        let step = match step {
            ResetStep::Claim if !then_start && !self.card_is_live => {
                self.phase = Phase::Stopped;
                return Ok(Next::Now);
            }
            ResetStep::Claim => {
                self.claim()?;
                ResetStep::Semaphore(None)
            }
            ResetStep::Grace(None) => ResetStep::Grace(Some(now + DOORBELL_GRACE)),
            ResetStep::Grace(Some(until)) if now < until => return Ok(Next::At(until)),
            ResetStep::Grace(_) => ResetStep::Semaphore(None),
            ResetStep::Semaphore(deadline) => {
                let mut semaphore = self.pci.reset_page.read(FLASH_SEMAPHORE);
                if semaphore == ALL_ONES && Pci::answers(&mut *self.platform)? {
                    // A card that has reset itself has lost its BARs.
                    self.pci.restore(&mut self.platform)?;
                    semaphore = self.pci.reset_page.read(FLASH_SEMAPHORE);
                }
                let deadline = deadline.unwrap_or(now + SEMAPHORE_TIMEOUT);
                if semaphore == ALL_ONES {
                    return Err(Error::Vanished);
                }
                if semaphore != 0 && now < deadline {
                    let step = ResetStep::Semaphore(Some(deadline));
                    self.phase = Phase::Resetting { step, then_start };
                    return Ok(Next::At(now + RETRY));
                }
                // A killed driver may have left it taken, and a card with our memory must stop.
                if semaphore != 0 && !self.profile.take_over && !self.card_is_live {
                    return Err(Error::FlashBusy);
                }
                self.disable_interrupts();
                self.pci.reset_page.write(RESET, RESET_VALUE);
                self.platform.bus().order_all();
                ResetStep::Quiet(self.now().max(now) + QUIET_TIME)
            }
            ResetStep::Quiet(until) if now < until => return Ok(Next::At(until)),
            ResetStep::Quiet(_) => ResetStep::Return(now + RETURN_TIMEOUT),
            ResetStep::Return(deadline) => return self.await_return(deadline, then_start, now),
        };
        self.phase = Phase::Resetting { step, then_start };
        Ok(Next::Now)
    }

    fn claim(&mut self) -> Result<(), Error> {
        let platform = &mut *self.platform;
        if !Pci::answers(platform)? {
            return Err(Error::Vanished);
        }
        if self.pci.owned {
            // It vanished while it was ours, and may have come back with no BARs.
            return self.pci.restore(platform);
        }
        if self.pci.has_lost_bars(platform)? {
            self.pci.restore(platform)?;
        }
        self.pci.save(platform)?;
        if self.pci.command() & config::MEMORY_SPACE == 0 {
            self.pci.allow_dma(platform, false)?;
        }
        match self.hcr.page.read(OWNERSHIP) {
            ALL_ONES => return Err(Error::Vanished),
            1.. if !self.profile.take_over => return Err(Error::Owned),
            _ => self.pci.owned = true,
        }
        Ok(())
    }

    fn await_return(
        &mut self,
        deadline: Instant,
        then_start: bool,
        now: Instant,
    ) -> Result<Next, Error> {
        let answers = Pci::answers(&mut *self.platform)?;
        if answers {
            self.pci.restore(&mut self.platform)?;
        }
        // VFIO answers for the card in configuration space, so only a register proves it is back.
        if !(answers && self.hcr.ready_after_reset()) {
            return match now < deadline {
                true => Ok(Next::At(now + RETRY)),
                false => Err(Error::ResetFailed),
            };
        }
        self.card_has_stopped();
        if then_start {
            self.card_is_live = true;
            self.phase = Phase::Starting(StartStep::FIRST);
            self.pci.allow_dma(&mut self.platform, true)?;
        } else {
            self.leave_card();
        }
        Ok(Next::Now)
    }

    /// Ends in [`Phase::Stopped`], with DMA off and the card free for the next driver.
    pub(super) fn leave_card(&mut self) {
        self.phase = Phase::Stopped;
        if !self.pci.owned {
            return;
        }
        // A card that reads as all ones stays ours, so that a restart does not find it taken. It
        // may have lost its BARs, and then decoding must not be turned on before they are back.
        self.pci.owned = self.hcr.is_gone();
        let stopped = match self.pci.owned {
            true if Pci::answers(&mut *self.platform) != Ok(true) => return,
            true => self.pci.restore(&mut self.platform),
            false => self.pci.allow_dma(&mut self.platform, false),
        };
        self.fault = self.fault.or(stopped.err());
        if !self.pci.owned {
            self.hcr.page.write(OWNERSHIP, 0);
        }
    }
}
