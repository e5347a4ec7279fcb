//! Takes one file from whichever sender delivers first, so that no other can hold it up.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bareverbs::{Gid, Incoming, Instant, Listener, Node, Options};
use bareverbs_apps::copy::{self, Cause, Receiver, Summary};
use bareverbs_hal::Platform;

use crate::files::{Claim, Destination, WriteBehind};
use crate::output::{self, note};

/// Senders at once. Each takes a little over 1 MiB of the memory that a subcommand locks.
pub(super) const SENDERS: usize = 4;

/// A file that has been stored.
pub(super) struct Delivery {
    pub(super) path: PathBuf,
    pub(super) summary: Summary,
    pub(super) time: Duration,
}

struct Transfer<P: Platform> {
    receiver: Receiver<P, WriteBehind>,
    peer: Gid,
    start: Instant,
    /// When it last stored a byte.
    moved: Instant,
}

pub(super) struct Inbox<P: Platform> {
    listeners: Vec<Listener>,
    options: Options,
    destination: Destination,
    claims: Claim,
    /// A request that is waiting for room.
    request: Option<Incoming>,
    transfers: Vec<Transfer<P>>,
}

impl<P: Platform> Inbox<P> {
    pub(super) fn new(
        listeners: Vec<Listener>,
        options: Options,
        destination: Destination,
    ) -> Self {
        Self {
            listeners,
            options,
            destination,
            claims: Claim::default(),
            request: None,
            transfers: Vec::new(),
        }
    }

    /// Whether to stop now could leave a file stored, and its sender unaware.
    pub(super) fn is_committing(&self) -> bool {
        self.transfers
            .iter()
            .any(|transfer| transfer.receiver.is_committing())
    }

    /// The bytes and the size of the transfer that has come furthest.
    pub(super) fn progress(&self) -> (u64, Option<u64>) {
        let receivers = self.transfers.iter().map(|transfer| &transfer.receiver);
        let progress = receivers.filter_map(|one| Some((one.bytes(), one.offer()?.size)));
        progress.max().unwrap_or_default()
    }

    /// Call it after each poll of the node. It fails when the last sender has.
    pub(super) fn poll(&mut self, node: &mut Node<P>) -> Result<Option<Delivery>> {
        self.admit(node)?;
        for index in (0..self.transfers.len()).rev() {
            let transfer = &mut self.transfers[index];
            let before = transfer.receiver.bytes();
            let polled = transfer.receiver.poll(node).transpose();
            if transfer.receiver.bytes() != before {
                transfer.moved = node.now();
            }
            let Some(outcome) = polled else {
                continue;
            };
            let Transfer {
                receiver,
                peer,
                start,
                ..
            } = self.transfers.swap_remove(index);
            let outcome = outcome.with_context(|| format!("cannot receive from {peer}"));
            let is_decided = receiver.store().has_won() || self.transfers.is_empty();
            let Some(offer) = receiver.offer().filter(|_| is_decided) else {
                outcome.map_err(complain).ok();
                continue;
            };
            for other in self.transfers.drain(..) {
                other.receiver.refuse(Cause::Taken);
            }
            return Ok(Some(Delivery {
                path: self
                    .destination
                    .path_of(OsStr::from_bytes(offer.name.as_bytes())),
                summary: outcome?,
                time: node.now().since(start),
            }));
        }
        Ok(None)
    }

    fn admit(&mut self, node: &mut Node<P>) -> Result<()> {
        let mut listeners = self.listeners.iter();
        let request = match self.request.take() {
            Some(request) => request,
            None => match listeners.find_map(|&one| node.next_request(one).transpose()) {
                Some(request) => request?,
                None => return Ok(()),
            },
        };
        let (peer, now) = (request.peer_gid(), node.now());
        if self.transfers.len() == SENDERS && !self.displace(now) {
            self.request = Some(request);
            return Ok(());
        }
        let store = WriteBehind::new(self.destination.clone(), self.claims.next());
        match Receiver::accept(node, self.options.clone(), &request, store) {
            Ok(receiver) => self.transfers.push(Transfer {
                receiver,
                peer,
                start: now,
                moved: now,
            }),
            Err(copy::Error::Stack(error)) if error.is_busy() => self.request = Some(request),
            Err(error) => {
                // This fails only if the sender has given up.
                node.reject(&request, &[]).ok();
                complain(anyhow::Error::new(error).context(format!("cannot accept {peer}")));
            }
        }
        Ok(())
    }

    /// Drops the sender that has been idle the longest, if any is.
    fn displace(&mut self, now: Instant) -> bool {
        const IDLE_AFTER: Duration = Duration::from_secs(3);
        let is_idle = |Transfer {
                           receiver, moved, ..
                       }: &Transfer<P>| {
            now.since(*moved) >= IDLE_AFTER
                && !receiver.is_committing()
                && !receiver.store().has_won()
        };
        let idle = self
            .transfers
            .iter()
            .enumerate()
            .filter(|(_, one)| is_idle(one));
        let Some((index, _)) = idle.min_by_key(|(_, one)| one.moved) else {
            return false;
        };
        let Transfer { receiver, peer, .. } = self.transfers.swap_remove(index);
        receiver.refuse(Cause::Taken);
        complain(anyhow::anyhow!(
            "dropped {peer}: it was idle while another sender waited"
        ));
        true
    }
}

fn complain(error: anyhow::Error) {
    if !output::is_backed_up() {
        note!("{error:#}; still listening");
    }
}
