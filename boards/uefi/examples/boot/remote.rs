//! The node and its disk, as the firmware and a loader use them.

use core::cell::RefCell;
use core::time::Duration;

use bareverbs::{DeviceError, Node};
use bareverbs_storage::{Disk, Error, Options, Url};
use bareverbs_uefi::{Blocks, Geometry, Uefi};
use uefi::Status;

use crate::common::{Reported, complain};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds the time that a busy fabric takes from the loader.
const POLLS_PER_TICK: usize = 32;

pub(crate) struct Remote<'a>(RefCell<(&'a mut Node<Uefi>, Disk<Uefi>)>);

impl<'a> Remote<'a> {
    /// Tries until `timeout`, since a target may start later than its clients.
    pub(crate) fn connect(
        node: &'a mut Node<Uefi>,
        url: &Url,
        options: &Options,
        timeout: Duration,
    ) -> Result<(Self, Geometry), Reported> {
        let deadline = node.now() + timeout;
        let mut last_cause = None;
        let mut disk = Disk::open(node, url, options).map_err(complain)?;
        loop {
            let cause = match disk.wait_ready(node) {
                Ok(info) => {
                    let geometry = Geometry {
                        blocks: info.blocks,
                        block_size: info.block_size,
                        read_only: info.read_only,
                    };
                    return Ok((Self(RefCell::new((node, disk))), geometry));
                }
                Err(cause) => cause,
            };
            if node.now() >= deadline || is_lasting(cause) {
                return Err(complain(format_args!("cannot open {url}: {cause}")));
            }
            if last_cause.replace(cause) != Some(cause) {
                complain(format_args!("{cause}; trying again"));
            }
            let again = node.now() + RETRY_INTERVAL;
            let is_due = |node: &mut Node<Uefi>| Ok((node.now() >= again).then_some(()));
            node.wait_for(Duration::MAX, "the next try", is_due)
                .map_err(complain)?;
        }
    }

    /// Answers the subnet manager, ARP and the target, and keeps the connection alive.
    pub(crate) fn tick(&self) {
        let Ok(mut parts) = self.0.try_borrow_mut() else {
            return;
        };
        let (node, disk) = &mut *parts;
        for _ in 0..POLLS_PER_TICK {
            let now = node.now();
            if node.poll(now).min(disk.poll(node)) > now {
                break;
            }
        }
    }

    /// Leaves the target, and has the card give its memory back. It prints nothing, and each step has
    /// a deadline: a card that does not obey is reset.
    pub(crate) fn stop(&self) {
        if let Ok(mut parts) = self.0.try_borrow_mut() {
            let (node, disk) = &mut *parts;
            disk.close(node).ok();
            node.shutdown().ok();
        }
    }

    fn attempt(
        &self,
        work: impl FnOnce(&mut Disk<Uefi>, &mut Node<Uefi>) -> Result<(), Error>,
    ) -> Status {
        let Ok(mut parts) = self.0.try_borrow_mut() else {
            return Status::NOT_READY;
        };
        let (node, disk) = &mut *parts;
        match work(disk, node) {
            Ok(()) => Status::SUCCESS,
            Err(cause) => {
                // A loader can say no more than that the disk failed.
                complain(cause);
                Status::DEVICE_ERROR
            }
        }
    }
}

/// Whether the options ask for what this card will never have.
fn is_lasting(cause: Error) -> bool {
    use DeviceError::{NoLinkLayer, NoSuchPort, WrongLinkLayer};
    matches!(
        cause,
        Error::Node(bareverbs::Error::Device(
            NoSuchPort(_) | NoLinkLayer(_) | WrongLinkLayer { .. }
        ))
    )
}

impl Blocks for Remote<'_> {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Status {
        self.attempt(|disk, node| disk.read_at(node, offset, bytes))
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Status {
        self.attempt(|disk, node| disk.write_at(node, offset, bytes))
    }

    fn flush(&self) -> Status {
        self.attempt(|disk, node| disk.flush(node))
    }
}
