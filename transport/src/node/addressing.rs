//! Between address vectors and the card's own forms, which name entries of a port's tables.

use bareverbs_hal::Platform;
use bareverbs_mlx4::queue::{self, GRH_LEN, Global, Sender};
use bareverbs_mlx4::{Gid, PortNumber};

use super::Node;
use super::pkeys::PKeyTable;
use crate::Closed;
use crate::cm::Agreement;
use crate::options::Terms;
use crate::path::{AddressVector, Path};
use crate::wire::{Grh, view};

/// The header of an answer from `own` to the sender of `grh`.
pub(super) fn global_back(own: Gid, grh: &[u8; GRH_LEN]) -> Global {
    let header: &Grh = view(grh);
    Global::new(0, own, Gid::read(&header.source_gid))
        .hop_limit(u8::MAX)
        .traffic_class(header.flow.traffic_class())
        .flow_label(header.flow.flow_label())
}

/// None if the port is no longer in the partition.
pub(super) fn infiniband_path(pkeys: &PKeyTable, av: &AddressVector) -> Option<queue::Path> {
    let path = queue::Path::infiniband(av.port, av.remote_lid)
        .source_bits(av.path_bits)
        .service_level(av.service_level)
        .pkey_index(pkeys.index_of(av.pkey)?);
    let global = Global::new(0, av.local_gid, av.remote_gid)
        .hop_limit(av.hop_limit)
        .traffic_class(av.traffic_class)
        .flow_label(av.flow_label);
    Some(if av.global { path.global(global) } else { path })
}

impl<P: Platform> Node<P> {
    /// The way back to the sender of a datagram, in the default partition.
    pub(super) fn av_from_wc(
        &self,
        port: PortNumber,
        sender: &Sender,
        grh: Option<&[u8; GRH_LEN]>,
    ) -> Option<AddressVector> {
        #[cfg(feature = "roce")]
        if self.is_ethernet(port) {
            return self.roce_av_from_wc(port, sender, grh?);
        }
        let mut av = AddressVector::to_lid(port, sender.lid());
        (av.service_level, av.path_bits) = (sender.service_level(), sender.path_bits());
        av.local_gid = self.device.port(port).ok()?.gid;
        if let Some(grh) = grh {
            let back = global_back(av.local_gid, grh);
            (av.global, av.remote_gid) = (true, back.destination);
            (av.traffic_class, av.flow_label) = (back.traffic_class, back.flow_label);
            av.hop_limit = back.hop_limit;
        }
        Some(av)
    }

    /// `av` in terms of the port's tables; None if they no longer hold its addresses.
    pub(super) fn card_path(&self, av: &AddressVector) -> Option<queue::Path> {
        #[cfg(feature = "roce")]
        if let Some(ethernet) = av.ethernet {
            return self.roce_card_path(av, ethernet);
        }
        infiniband_path(&self.ports[av.port.index()].pkeys, av)
    }

    pub(super) fn full_card_path(&self, path: &Path) -> Result<queue::Path, Closed> {
        let card_path = self.card_path(&path.av);
        Ok(card_path
            .ok_or(Closed::PortLost(path.av.port))?
            .rate(path.rate))
    }

    pub(super) fn card_route(
        &self,
        agreement: &Agreement,
        terms: &Terms,
    ) -> Result<queue::Route, Closed> {
        let path = self.full_card_path(&agreement.path)?;
        let qp_route = queue::Route::new(path, agreement.remote_qpn, agreement.path.mtu)
            .psns(agreement.send_psn, agreement.receive_psn)
            .read_depths(agreement.initiator_depth, agreement.responder_resources)
            .ack_timeout_code(terms.ack_timeout(agreement.ack_timeout))
            .retries(agreement.retry_count)
            .rnr_retries(agreement.rnr_retry_count);
        Ok(terms
            .rnr_code
            .map_or(qp_route, |code| qp_route.rnr_code(code)))
    }
}
