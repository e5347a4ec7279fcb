//! Unreliable datagrams.

use super::Qp;
use crate::Rule;
use crate::engine::Cx;
use crate::engine::address::Datagram;
use crate::engine::cqe::{Arrival, Cqe, Syndrome};
use crate::engine::offload::{cut_into_segments, fill_checksums};
use crate::engine::wqe::{Extra, Segmentation, Wqe};
use crate::wire::{Frame, GRH_BYTES, Operation, Packet, Position, Route};

/// A Q_Key with this bit set stands for the QP's own.
const OWN_QUEUE_KEY: u32 = 1 << 31;

impl Qp {
    pub(super) fn send_datagram(
        &mut self,
        cx: &mut Cx,
        wqe: &Wqe,
        address: &Datagram,
        extra: Extra,
    ) -> Result<(), Syndrome> {
        let payload = wqe.gather_all(cx, self.accessor())?;
        self.send_payload(cx, wqe, address, extra, payload)
    }

    /// Segmentation for IPoIB.
    pub(super) fn send_datagram_segments(
        &mut self,
        cx: &mut Cx,
        wqe: &Wqe,
        address: &Datagram,
        sizes: Segmentation,
    ) -> Result<(), Syndrome> {
        let whole = wqe.gather_all(cx, self.accessor())?;
        let (headers, payload) = whole.split_at(sizes.header_bytes.get().into());
        let most = usize::from(sizes.payload_bytes.get());
        if headers.len() + most > self.context.mtu() as usize {
            return Err(Syndrome::LocalLength);
        }
        let datagrams = headers
            .split_first_chunk()
            .and_then(|(&[high, low, _, _], network)| {
                cut_into_segments(
                    headers,
                    (u16::from_be_bytes([high, low]), network),
                    payload,
                    most,
                )
            });
        for datagram in datagrams.ok_or(Syndrome::LocalQpOperation)? {
            self.send_payload(cx, wqe, address, Extra::None, datagram)?;
        }
        Ok(())
    }

    fn send_payload(
        &mut self,
        cx: &mut Cx,
        wqe: &Wqe,
        address: &Datagram,
        extra: Extra,
        mut payload: Vec<u8>,
    ) -> Result<(), Syndrome> {
        let wrong_port = cx.chip.setup.check_ud_port && address.owner.port() != self.port();
        if wrong_port || address.owner.pd() != self.context.pd.value() {
            return Err(Syndrome::LocalQpOperation);
        }
        // Checksum offload is for IPoIB, whose header is an EtherType and two spare bytes.
        if let Some(([high, low, _, _], packet)) = payload.split_first_chunk_mut() {
            fill_checksums(u16::from_be_bytes([*high, *low]), packet, wqe.control.flags);
        }
        let operation = if extra == Extra::Immediate {
            Operation::SendWithImmediate
        } else {
            Operation::Send
        };
        let psn = self.requester.take_psn();
        let mut header = self.header(cx.chip, operation(Position::Only), psn);
        let key = address.queue_key.get();
        header.queue_key = if key & OWN_QUEUE_KEY == 0 {
            key
        } else {
            self.context.queue_key.get()
        };
        (header.destination_qp, header.source_qp) = (address.qp.value(), self.number);
        (header.solicited, header.immediate) =
            (wqe.control.flags.solicited(), wqe.control.immediate.get());
        match address.route(cx.chip, self.number, &self.context.path) {
            Ok(route) => cx.transmit(
                self.port(),
                Frame::build(&route, &header, &payload),
                payload.len(),
                address.owner.force_loopback(),
            ),
            Err(why) => {
                let message = format_args!(
                    "the address in WQE {} of QP {:#x} is unusable: {why}",
                    wqe.counter, self.number
                );
                cx.chip.violate(Rule::UnusableAddress, message);
            }
        }
        Ok(())
    }

    /// Delivers a datagram, and says whether a receive was posted for it. A special QP is told the
    /// `partition_index`, and is not protected by its own Q_Key.
    pub(super) fn receive_datagram(
        &mut self,
        cx: &mut Cx,
        packet: &Packet,
        partition_index: Option<u8>,
    ) -> bool {
        let header = &packet.transport;
        if partition_index.is_none() && self.context.queue_key != header.queue_key {
            cx.count(self.port(), |counters| counters.qkey_violations += 1);
            return false;
        }
        let has_immediate = matches!(header.opcode.operation, Operation::SendWithImmediate(_));
        let port = cx.chip.port(self.port());
        let path_bits = match packet.route {
            Route::InfiniBand(local, _) => {
                (local.destination % port.map_or(1, |port| 1 << port.lmc)) as u8
            }
            Route::RoceV1(mac, _) | Route::RoceV2(mac, ..) => port
                .and_then(|port| port.mac_index(&mac.destination))
                .unwrap_or(0),
        };
        // The payload always starts after the GRH's place; an IPv4 header takes the end of that.
        let parts = [
            (GRH_BYTES, packet.payload),
            (
                GRH_BYTES - packet.network_header.len(),
                packet.network_header,
            ),
        ];
        let arrival = if has_immediate {
            Arrival::SendWithImmediate
        } else {
            Arrival::Send
        };
        self.deliver(cx, &parts, arrival, header.solicited, |cqe| {
            cqe.immediate.set(if has_immediate {
                header.immediate
            } else {
                partition_index.unwrap_or(0).into()
            });
            cqe.source.set_has_grh(packet.route.global().is_some());
            cqe.source.set_path_bits(path_bits);
            cqe.source.set_qp_or_srq(header.source_qp);
            match packet.route {
                Route::InfiniBand(local, _) => cqe.set_source(local),
                Route::RoceV1(mac, _) | Route::RoceV2(mac, ..) => {
                    cqe.queue.set_has_vlan(mac.vlan_tag.is_some());
                    cqe.level_or_tag.set(mac.vlan_tag.unwrap_or(0));
                    cqe.source_address = mac.source;
                }
            }
        })
    }

    /// Puts one packet, as `parts` at their offsets, into the next receive if there is one. The first
    /// part ends the message.
    pub(super) fn deliver(
        &mut self,
        cx: &mut Cx,
        parts: &[(usize, &[u8])],
        arrival: Arrival,
        solicited: bool,
        describe: impl FnOnce(&mut Cqe),
    ) -> bool {
        let receive = match self.take_receive(cx, None) {
            Ok(Some(receive)) => receive,
            Ok(None) => return false,
            Err(_) => {
                self.collapse(cx);
                return false;
            }
        };
        match parts
            .iter()
            .try_for_each(|&(offset, data)| receive.list.scatter(cx, offset as u32, data))
        {
            Ok(()) => {
                let mut cqe =
                    self.receive_cqe(&receive, arrival, (parts[0].0 + parts[0].1.len()) as u32);
                describe(&mut cqe);
                self.complete(cx, receive.cq, cqe, solicited);
            }
            Err(why) => {
                self.fail_receive(cx, &receive, why);
                if why != Syndrome::LocalLength || cx.chip.model.unknowns.long_datagram_fails_qp {
                    self.enter_error(cx);
                }
            }
        }
        true
    }
}
