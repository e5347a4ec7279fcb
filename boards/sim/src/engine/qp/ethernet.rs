//! Raw Ethernet QPs, and the RSS QPs that spread frames over them.

use zerocopy::{FromBytes, IntoBytes};

use super::context::Context;
use super::{Kind, Qp, Qps};
use crate::LinkLayer;
use crate::engine::Cx;
use crate::engine::cqe::{Arrival, Syndrome};
use crate::engine::offload::{Rss, cut_into_segments, fill_checksums};
use crate::engine::wqe::{Control, Segmentation, Wqe};
use crate::wire::Frame;
use crate::wire::ethernet::{
    self, ADDRESS_BYTES, MINIMUM_FRAME, TAG_BYTES, TYPE_VLAN, VLAN_ID_MASK,
};

/// In the byte after a control segment's VLAN tag.
const INSERT_VLAN: u8 = 1 << 6;
/// An RSS QP keeps its settings from the end of the path on.
const RSS_OFFSET: usize = std::mem::offset_of!(Context, path.schedule) + size_of::<u32>();

/// Does to an outgoing frame what its control segment asks for.
pub(super) fn finish_frame(frame: &mut Vec<u8>, control: &Control) {
    if let Some((_, ether_type, rest)) = ethernet::split(frame) {
        let start = frame.len() - rest.len();
        fill_checksums(ether_type, &mut frame[start..], control.flags);
        let [_, high, low, insertion] = control.size.qp().to_be_bytes();
        if insertion & INSERT_VLAN != 0 {
            frame.splice(
                ADDRESS_BYTES..ADDRESS_BYTES,
                TYPE_VLAN.to_be_bytes().into_iter().chain([high, low]),
            );
        }
    }
    frame.resize(frame.len().max(MINIMUM_FRAME), 0);
}

impl Qp {
    pub(super) fn send_segments(
        &self,
        cx: &mut Cx,
        wqe: &Wqe,
        sizes: Segmentation,
    ) -> Result<(), Syndrome> {
        let whole = wqe.gather_all(cx, self.accessor())?;
        let (headers, payload) = whole.split_at(sizes.header_bytes.get().into());
        let frames = ethernet::split(headers).and_then(|(_, ether_type, network)| {
            cut_into_segments(
                headers,
                (ether_type, network),
                payload,
                sizes.payload_bytes.get().into(),
            )
        });
        for mut bytes in frames.ok_or(Syndrome::LocalQpOperation)? {
            finish_frame(&mut bytes, &wqe.control);
            let (len, layer) = (bytes.len(), LinkLayer::Ethernet);
            cx.transmit(self.port(), Frame { layer, bytes }, len, false);
        }
        Ok(())
    }
}

impl Qps {
    /// A frame that is not RoCE.
    pub(in crate::engine) fn receive_frame(&mut self, cx: &mut Cx, port: u8, frame: &[u8]) {
        let Some((route, ether_type, payload)) = ethernet::split(frame) else {
            return;
        };
        let vlan = route.vlan_tag.map(|tag| tag & VLAN_ID_MASK);
        for member in cx.chip.steer_frame(port, &route.destination, vlan) {
            let Some(qp) = self
                .get(cx.chip, member.qp)
                .filter(|qp| qp.can_receive(port))
            else {
                continue;
            };
            let rss = Rss::read_from_prefix(&qp.context.as_bytes()[RSS_OFFSET..])
                .ok()
                .filter(|_| qp.context.flags.rss());
            let (number, hash) =
                rss.map_or((member.qp, 0), |(rss, _)| rss.choose(ether_type, payload));
            let Some(qp) = self
                .get(cx.chip, number)
                .filter(|qp| qp.kind == Kind::Mlx && qp.can_receive(port))
            else {
                continue;
            };

            let mut bytes = frame.to_vec();
            let stripped_tag = route.vlan_tag.filter(|_| !qp.context.ethernet.keeps_vlan());
            if stripped_tag.is_some() {
                bytes.drain(ADDRESS_BYTES..ADDRESS_BYTES + TAG_BYTES);
            }
            if qp.context.ethernet.keeps_fcs() {
                bytes.extend(crc32fast::hash(frame).to_le_bytes());
            }
            // No checksum is vouched for, so the host checks them itself.
            qp.deliver(cx, &[(0, &bytes)], Arrival::Send, false, |cqe| {
                cqe.immediate.set(hash);
                cqe.queue.set_has_vlan(stripped_tag.is_some());
                cqe.level_or_tag.set(stripped_tag.unwrap_or(0));
            });
            qp.settle(cx);
        }
    }
}
