//! An Ethernet port as a smoltcp device, for TCP and UDP beside RDMA.

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::Sender;
use bareverbs_mlx4::{Buffer, LinkLayer, PortNumber};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::ETHERNET_HEADER_LEN;

use super::Node;
use super::frames::{Frames, Transmitter};
use crate::net::{Frame, Outgoing, Recipient, VLAN_TAG_BYTES, insert_tag, remove_tag};
use crate::{Error, IpAddress, IpError};

/// Which frames are the program's.
#[derive(Clone, Copy)]
pub(super) struct Tap {
    port: PortNumber,
    vlan: Option<u16>,
}

impl Tap {
    pub(super) fn takes(self, port: PortNumber, frame: &[u8], sender: Sender) -> bool {
        port == self.port
            && Frame::ethernet(frame, sender.vlan()).is_some_and(|frame| frame.vlan == self.vlan)
    }
}

impl<P: Platform> Node<P> {
    /// Makes the node a [`smoltcp::phy::Device`] for the Ethernet port and VLAN of `address`, which
    /// is [added](Self::add_address) to the port.
    ///
    /// Give smoltcp's interface the same address and the port's [MAC](crate::PortStatus::mac), and
    /// poll it after each [`poll`](Self::poll) of the node. It gets every frame that is neither
    /// RoCE nor a question that the node has answered.
    pub fn share_ethernet(&mut self, address: IpAddress) -> Result<(), Error> {
        if self.port(address.port)?.link_layer != LinkLayer::Ethernet {
            return Err(IpError::InvalidAddress(
                "only an Ethernet port can be shared with smoltcp",
            )
            .into());
        }
        self.add_address(address)?;
        self.network.tap = Some(Tap {
            port: address.port,
            vlan: address.vlan,
        });
        Ok(())
    }

    /// The shared port's queues and VLAN, while a frame can be sent.
    fn tapped(&mut self) -> Option<(&mut Frames<P>, Option<u16>)> {
        let Tap { port, vlan } = self.network.tap?;
        let port = &mut self.network.ports[port.index()];
        port.interface.link_address(0)?;
        let frames = port.links[0].frames.as_mut()?;
        if let Some(read) = frames.lent.take() {
            frames.repost(read);
        }
        frames.sender.has_room().then_some((frames, vlan))
    }
}

/// smoltcp's hold on a received frame.
pub struct ReceiveToken<'a>(&'a mut Buffer);

impl phy::RxToken for ReceiveToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(remove_tag(self.0))
    }
}

/// smoltcp's right to send a frame.
pub struct TransmitToken<'a, P: Platform> {
    sender: &'a mut Transmitter<P>,
    vlan: Option<u16>,
}

impl<P: Platform> phy::TxToken for TransmitToken<'_, P> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let start = self.vlan.map_or(0, |_| VLAN_TAG_BYTES);
        // smoltcp keeps to the MTU in `capabilities`, for which the buffers were made.
        let frame = &mut self.sender.room()[..start + length];
        let result = write(&mut frame[start..]);
        self.vlan.into_iter().for_each(|id| insert_tag(frame, id));
        self.sender.send(
            Outgoing {
                length: start + length,
                to: Recipient::Sender,
            },
            None,
        );
        result
    }
}

impl<P: Platform> phy::Device for Node<P> {
    type RxToken<'a>
        = ReceiveToken<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = TransmitToken<'a, P>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(ReceiveToken<'_>, TransmitToken<'_, P>)> {
        let (
            Frames {
                sender, kept, lent, ..
            },
            vlan,
        ) = self.tapped()?;
        Some((
            ReceiveToken(lent.insert(kept.pop_front()?)),
            TransmitToken { sender, vlan },
        ))
    }

    fn transmit(&mut self, _: Instant) -> Option<TransmitToken<'_, P>> {
        self.tapped().map(|(frames, vlan)| TransmitToken {
            sender: &mut frames.sender,
            vlan,
        })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let status = self.network.tap.and_then(|tap| self.port(tap.port).ok());
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit =
            ETHERNET_HEADER_LEN + status.map_or(0, |status| status.ethernet_mtu.into());
        capabilities.max_burst_size = Some(super::frames::KEPT);
        capabilities
    }
}
