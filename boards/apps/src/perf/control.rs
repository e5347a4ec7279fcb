//! perftest's parameter exchange: the client sends a value, and the server answers with its own.

use core::time::Duration;

use bareverbs::driver::RemoteKey;
use bareverbs::hal::Platform;
use bareverbs::{Buffer, Connection, Node, RemoteSlice};
use zerocopy::big_endian::{F64, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Error, Report, Side, stack};

/// The exchange that this speaks has been the same since 5.70.
const VERSION: [u8; 16] = *b"6.24\0\0\0\0\0\0\0\0\0\0\0\0";
const OLDEST_VERSION: &[u8] = b"5.70";
const STRIDE: u32 = 4096;
const MAX_STRIDE: u32 = 1 << 20;
const CACHE_LINE: u32 = 64;
const MEBIBYTE: f64 = (1 << 20) as f64;
const MILLION: f64 = 1e6;

/// What each side tells the other at every meeting. Connected by CM, only the memory matters.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Endpoint {
    lid: U32,
    reads: U32,
    qpn: U32,
    psn: U32,
    key: U32,
    padding: U32,
    address: U64,
    gid: [u8; 16],
    srq: U32,
    gid_index: U32,
}

pub(super) const LONGEST_MESSAGE: usize = size_of::<Endpoint>();

pub(super) struct Control<P: Platform> {
    connection: Connection<P>,
    ours: Endpoint,
    /// The next message, if it overtook the acknowledgement of our answer.
    early: Option<Buffer>,
    /// The next answer comes only when the client's test has ended.
    patient: bool,
}

impl<P: Platform> Control<P> {
    pub(super) fn new(node: &mut Node<P>, mut connection: Connection<P>) -> Result<Self, Error> {
        // The second takes the next message while the first is being read.
        for _ in 0..2 {
            connection
                .receive(node.buffer(LONGEST_MESSAGE)?)
                .map_err(stack)?;
        }
        Ok(Self {
            connection,
            ours: Endpoint::new_zeroed(),
            early: None,
            patient: false,
        })
    }

    /// The opening exchange. It gives the span over which the client may spread short messages.
    pub(super) async fn agree(&mut self, side: &mut Side<'_, P>) -> Result<usize, Error> {
        let version = self.exchange(side, VERSION).await?;
        let stride = self.exchange(side, U32::new(STRIDE)).await?.get();
        self.exchange(side, U32::new(CACHE_LINE)).await?;
        let mtu = side.node.agreed(&self.connection)?.mtu;
        self.exchange(side, [b'0' + mtu.code(), 0]).await?;
        if version.as_slice() < OLDEST_VERSION || stride > MAX_STRIDE {
            return Err(Error::Mismatch);
        }
        self.meet(side).await?;
        Ok(stride.max(STRIDE) as usize)
    }

    pub(super) fn offer(&mut self, memory: RemoteSlice) {
        self.ours.address.set(memory.address);
        self.ours.key.set(memory.key.get());
    }

    /// Waits for the peer to come this far, and gives the start of its memory.
    pub(super) async fn meet(&mut self, side: &mut Side<'_, P>) -> Result<RemoteSlice, Error> {
        let theirs = self.exchange(side, self.ours).await?;
        Ok(RemoteSlice {
            address: theirs.address.get(),
            len: side.test.size as u64,
            key: RemoteKey::new(theirs.key.get()),
        })
    }

    /// Passes the client's `rate`, in messages a second, to the server.
    pub(super) async fn report(
        &mut self,
        side: &mut Side<'_, P>,
        rate: f64,
    ) -> Result<Report, Error> {
        self.patient = !side.is_client();
        self.meet(side).await?;
        let (size, iterations) = (side.test.size as u64, side.test.iterations);
        let their_size = self.exchange(side, U64::new(size)).await?.get();
        let their_iterations = self.exchange(side, U64::new(iterations)).await?.get();
        // The peak, which is not measured, and the mean.
        self.exchange(side, F64::ZERO).await?;
        self.exchange(side, F64::new(rate * size as f64 / MEBIBYTE))
            .await?;
        let their_rate = self.exchange(side, F64::new(rate / MILLION)).await?.get() * MILLION;
        Ok(match side.is_client() {
            true => Report::Bandwidth {
                size,
                iterations,
                rate,
            },
            false => Report::Bandwidth {
                size: their_size,
                iterations: their_iterations,
                rate: their_rate,
            },
        })
    }

    async fn exchange<T: FromBytes + IntoBytes + Immutable>(
        &mut self,
        side: &mut Side<'_, P>,
        ours: T,
    ) -> Result<T, Error> {
        let mut theirs = T::new_zeroed();
        self.exchange_bytes(side, ours.as_bytes(), theirs.as_mut_bytes())
            .await?;
        Ok(theirs)
    }

    async fn exchange_bytes(
        &mut self,
        side: &mut Side<'_, P>,
        ours: &[u8],
        theirs: &mut [u8],
    ) -> Result<(), Error> {
        let (mut posted, mut sent, mut heard) = (false, false, false);
        while !(sent && heard) {
            if !posted && (heard || side.is_client()) {
                self.connection.send(ours).map_err(stack)?;
                posted = true;
            }
            let timeout = if core::mem::take(&mut self.patient) {
                Duration::MAX
            } else {
                side.test.timeout
            };
            let arrived = match self.early.take_if(|_| !heard) {
                None => side
                    .wait(timeout, "the peer", false, |node| {
                        self.connection.check(node)
                    })
                    .await?
                    .into_buffer(),
                early => early,
            };
            let Some(message) = arrived else {
                sent = true;
                continue;
            };
            if heard {
                self.early = Some(message);
                continue;
            }
            if message.len() != theirs.len() {
                return Err(Error::Mismatch);
            }
            theirs.copy_from_slice(&message);
            heard = true;
            // The peer hangs up after its last message; any earlier, the next send fails.
            let _ = self.connection.receive(message);
        }
        Ok(())
    }
}
