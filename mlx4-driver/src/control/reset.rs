//! Claiming the card, resetting it, and leaving it to the next driver.

use core::time::Duration;

use bareverbs_hal::{Bus, Platform};

use super::Cx;
use crate::Error;
use crate::hca::{Activity, Hca, Moment, Phase};
use crate::hw::ALL_ONES;

/// In the reset page.
const RESET: usize = 0x010;
/// Reading it takes it, and one read between reset and RUN_FW hangs the firmware.
const FLASH_SEMAPHORE: usize = 0x3fc;
/// Linux's value.
const RESET_VALUE: u32 = 1;

const SEMAPHORE_TIMEOUT: Duration = Duration::from_secs(10);
/// The card may answer sooner, but goes on to abort accesses and revert its registers.
const QUIET_TIME: Duration = Duration::from_secs(1);
const RETURN_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(1);

/// Saves configuration space, which a reset wipes, and takes the ownership word.
pub(super) fn claim<P: Platform>(hca: &mut Hca<P>) -> Result<(), Error> {
    let (pci, platform) = (&mut hca.pci, &mut *hca.platform);
    if !pci.answers(platform)? {
        return Err(Error::Vanished);
    }
    if pci.owned {
        // It vanished while it was ours, and may have come back with no BARs.
        return pci.restore(platform);
    }
    pci.save(platform)?;
    match hca.hcr.take_ownership() {
        ALL_ONES => return Err(Error::Vanished),
        1.. if !hca.profile.take_over => return Err(Error::Owned),
        _ => pci.owned = true,
    }
    Ok(())
}

/// Leaves the card with DMA off, knowing no address of ours.
pub(super) async fn reset<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    log!(debug, "resetting the card");
    let by_register = !cx.with(|hca| {
        hca.disable_interrupts();
        hca.note(Moment::Of(&Activity::Config { is_restored: false }));
        hca.platform.reset_function()
    })?;
    // Nothing says that the platform's reset frees the semaphore, which RUN_FW needs.
    if by_register {
        let deadline = cx.now() + SEMAPHORE_TIMEOUT;
        while !cx.with(take_flash_semaphore)? {
            if cx.now() < deadline {
                cx.pause(cx.now() + RETRY).await;
            } else if cx.with(|hca| hca.profile.take_over || hca.card_is_live) {
                // A killed driver may have left it taken, and a card with our memory must stop.
                break;
            } else {
                return Err(Error::FlashBusy);
            }
        }
        cx.with(|hca| hca.pci.reset_page.write(RESET, RESET_VALUE));
    }
    let written = cx.with(|hca| {
        hca.platform.bus().order_all();
        hca.note(Moment::Of(&Activity::Reset { by_register }));
        hca.platform.now().max(hca.now)
    });
    cx.sleep_until(written + QUIET_TIME).await;

    let deadline = cx.now() + RETURN_TIMEOUT;
    while !cx.with(has_returned)? {
        if cx.now() >= deadline {
            return Err(Error::ResetFailed);
        }
        cx.pause(cx.now() + RETRY).await;
    }
    cx.with(|hca| {
        hca.note(Moment::Of(&Activity::Config { is_restored: true }));
        hca.card_has_stopped();
    });
    Ok(())
}

fn take_flash_semaphore<P: Platform>(hca: &mut Hca<P>) -> Result<bool, Error> {
    let (pci, platform) = (&hca.pci, &mut *hca.platform);
    let mut semaphore = pci.reset_page.read(FLASH_SEMAPHORE);
    if semaphore == ALL_ONES && pci.answers(platform)? {
        // A card that has reset itself has lost its BARs.
        pci.restore(platform)?;
        semaphore = pci.reset_page.read(FLASH_SEMAPHORE);
    }
    match semaphore {
        ALL_ONES => Err(Error::Vanished),
        _ => Ok(semaphore == 0),
    }
}

fn has_returned<P: Platform>(hca: &mut Hca<P>) -> Result<bool, Error> {
    if !hca.pci.answers(&mut hca.platform)? {
        return Ok(false);
    }
    hca.pci.restore(&mut hca.platform)?;
    Ok(hca.hcr.ready_after_reset())
}

/// Ends in [`Phase::Stopped`], with DMA off and the card free for the next driver.
pub(super) fn release<P: Platform>(hca: &mut Hca<P>) {
    hca.enter(Phase::Stopped);
    let (pci, platform) = (&mut hca.pci, &mut *hca.platform);
    if !pci.owned {
        return;
    }
    // A card that reads as all ones stays ours, so that a restart does not find it taken. It
    // may have lost its BARs, and then decoding must not be turned on before they are back.
    pci.owned = hca.hcr.is_gone();
    let stopped = match pci.owned {
        true if !matches!(pci.answers(platform), Ok(true)) => return,
        true => pci.restore(platform),
        false => pci.allow_dma(platform, false),
    };
    hca.fault = hca.fault.or(stopped.err());
    if !pci.owned {
        hca.hcr.release_ownership();
    }
}
