//! One pool of receives for many connections, awaited.

use core::fmt;

use bareverbs_hal::{Platform, Shared};
use bareverbs_mlx4::queue::Posted;

use super::connection::{Owner, Served, send_depth};
use super::lock::{Local, Lock};
use super::reception::Reception;
use super::sends::Sends;
use super::set::{Set, Source};
use super::{AsyncConnection, AsyncNode};
use crate::{Buffer, Completion, Error, Options, SetOptions, Srq, SrqOptions, Transport};

/// A shared receive queue, with the queue set of the connections that draw from it.
///
/// Clones are the same queue, which lasts as long as any of them or of its connections.
pub struct AsyncSrq<P: Platform, L: Lock = Local> {
    served: Shared<Served<P, L>>,
    srq: Srq,
    options: Options,
}

impl<P: Platform, L: Lock> AsyncNode<P, L> {
    /// Makes a shared receive queue for up to `connections` connections like `options`.
    pub async fn create_srq(
        &self,
        srq_options: &SrqOptions,
        connections: u32,
        options: &Options,
    ) -> Result<AsyncSrq<P, L>, Error> {
        let depth = srq_options.depth();
        // Their own receives do not count, though it is too early to say so.
        let sends = options.clone().receive_depth(1).queue_pair().requests();
        let requests = connections.saturating_mul(sends).saturating_add(depth);
        let size = SetOptions::new()
            .qps(connections)
            .srqs(1)
            .requests(requests);
        let creating = self.when_idle(|hub| Ok(hub.node.device_mut().create_queue_set(&size)?));
        let creating = creating.await?;
        let mut queues = self.wait(creating).await?;
        let creating = self.when_idle(|hub| {
            let device = hub.node.device_mut();
            // Buffers need no key of this domain. An XRC initiator names keys in it.
            let pd = (options.pd.clone()).map_or_else(|| device.create_pd(), Ok)?;
            Ok(device.create_srq(&mut queues, &pd, srq_options)?)
        });
        let creating = creating.await?;
        let srq = self.wait(creating).await?;
        let served = self.hub.with(|hub| {
            let places = hub.node.connection_limit().max(1);
            let memory = hub.node.device_mut().table_memory();
            let set = Set::new(
                memory,
                queues,
                (Source::Shared(srq), depth as usize),
                places,
            )?;
            Served::new(self, hub, set, true)
        })?;
        Ok(AsyncSrq {
            served,
            srq,
            options: options.clone().srq(srq),
        })
    }
}

impl<P: Platform, L: Lock> AsyncSrq<P, L> {
    /// The queue, whose number an XRC initiator sends to.
    pub fn srq(&self) -> Srq {
        self.srq
    }

    /// Opens a connection or an endpoint whose messages arrive here.
    pub async fn open(&self) -> Result<AsyncConnection<P, L>, Error> {
        let opened = self.served.node.when_idle(|hub| {
            hub.node.ensure_room_to_open()?;
            let room = Shared::reserve(hub.node.device_mut().table_memory())?;
            let sends = Sends::new(
                hub.node.device_mut().table_memory(),
                send_depth(&self.options),
            )?;
            let id = self.served.set.with(|set| {
                let id = hub.node.open_on(&mut set.queues, &self.options)?;
                set.sends(id.qp().tag()).renew(sends);
                Ok::<_, Error>(id)
            })?;
            hub.join(id, self.served.index);
            Ok(AsyncConnection(room.fill(Owner {
                pd: hub.node.pd(id)?.clone(),
                served: self.served.clone(),
                id,
                is_datagram: self.options.terms.offer.transport == Transport::Ud,
            })))
        });
        opened.await?.usable().await
    }

    /// Offers all of `buffer` for a message of any of its connections. If that receive fails, which
    /// ends the one connection, the buffer is offered again.
    pub fn post_receive(&self, buffer: Buffer) -> Posted<Buffer> {
        self.served.set.with(|set| set.post_receive(buffer))
    }

    /// Waits for a message; [`ConnectionId::of`](crate::ConnectionId::of) says whose it is.
    /// Several tasks take turns, and cancelling loses no message.
    #[inline]
    pub fn receive(&self) -> impl Future<Output = Result<Completion, Error>> {
        Reception::new(Some(&self.served.set))
    }

    /// As [`AsyncConnection::spin`].
    pub fn spin(&self, turns: u32) {
        self.served.set.with(|set| set.patience.spins = turns);
    }
}

impl<P: Platform, L: Lock> Clone for AsyncSrq<P, L> {
    fn clone(&self) -> Self {
        Self {
            served: self.served.clone(),
            srq: self.srq,
            options: self.options.clone(),
        }
    }
}

impl<P: Platform, L: Lock> fmt::Debug for AsyncSrq<P, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncSrq").field(&self.srq.number()).finish()
    }
}
