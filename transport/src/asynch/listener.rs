//! Requests for connections, awaited.

use core::fmt;

use bareverbs_hal::Platform;

use super::AsyncNode;
use super::lock::{Local, Lock};
use crate::{Address, Error, Incoming, Listener, Transport};

/// An address that a node listens on until this is dropped.
pub struct AsyncListener<P: Platform, L: Lock = Local> {
    node: AsyncNode<P, L>,
    listener: Listener,
}

impl<P: Platform, L: Lock> AsyncNode<P, L> {
    /// [`Node::listen`](crate::Node::listen).
    pub fn listen(&self, address: Address) -> Result<AsyncListener<P, L>, Error> {
        self.listen_for(address, Transport::Rc, usize::MAX)
    }

    /// [`Node::listen_for`](crate::Node::listen_for).
    pub fn listen_for(
        &self,
        address: Address,
        transport: Transport,
        backlog: usize,
    ) -> Result<AsyncListener<P, L>, Error> {
        Ok(AsyncListener {
            listener: self.with(|node| node.listen_for(address, transport, backlog))?,
            node: self.clone(),
        })
    }

    /// Refuses `request`.
    pub fn reject(&self, request: &Incoming, private_data: &[u8]) -> Result<(), Error> {
        self.with(|node| node.reject(request, private_data))
    }
}

impl<P: Platform, L: Lock> AsyncListener<P, L> {
    /// Waits until a peer asks for a connection, and the node has room to open one. Cancelling
    /// loses no request.
    pub async fn request(&self) -> Result<Incoming, Error> {
        let index = self.listener.id.index();
        self.node
            .in_line(
                |hub| &mut hub.listeners[index],
                |hub| {
                    // The next request has an event of its own.
                    if hub.node.ensure_alive().is_ok() {
                        hub.listeners[index].close();
                    }
                    hub.node.next_request(self.listener)
                },
            )
            .await
    }
}

impl<P: Platform, L: Lock> Drop for AsyncListener<P, L> {
    fn drop(&mut self) {
        // Only this handle can have stopped it.
        _ = self.node.with(|node| node.stop_listening(self.listener));
    }
}

impl<P: Platform, L: Lock> fmt::Debug for AsyncListener<P, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncListener")
            .field(&self.listener)
            .finish()
    }
}
