//! Paths to ports. Each question is asked again after every poll until it is answered.

use core::net::IpAddr;
use core::task::{Poll, ready};

use bareverbs_hal::Platform;
use bareverbs_mlx4::{Lid, PKey, PortNumber};

use super::{PathRecord, Purpose, Target, VerbsCm};
use crate::Error;
use crate::address::Host;
use crate::options::Policy;
use crate::path::Path;
use crate::sa::PathQuery;

/// 268 ms, which the programs that were written for Linux count their retries by.
const ROCE_PACKET_LIFETIME: u8 = 16;

impl<P: Platform> VerbsCm<'_, P> {
    /// The path from `port` to `target`. It is ready, or has failed, in bounded time.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn resolve(
        &mut self,
        port: PortNumber,
        target: Target,
        purpose: &Purpose,
    ) -> Poll<Result<PathRecord, Error>> {
        let host = match target {
            Target::Gid(gid) => Host::Gid(gid),
            Target::Ip(ip) => Host::Ip(ip.to_canonical()),
        };
        if !host.is_one_port() {
            return Poll::Ready(Err(Error::NoHost));
        }
        let policy = Policy {
            dscp: Some(purpose.type_of_service >> 2),
            ..Policy::default()
        };
        let query = PathQuery {
            partition: purpose.partition.map(crate::path::full_member),
            service: purpose.service,
            type_of_service: policy.type_of_service(),
            ..PathQuery::default()
        };
        self.0.poll_again = true;
        let (mut path, _) = ready!(self.0.resolve(port, host, query))?;
        policy.mark(&mut path.av);
        if path.av.ethernet.is_some() {
            path.packet_lifetime = ROCE_PACKET_LIFETIME;
        }
        Poll::Ready(self.record(path))
    }

    /// Whether the port has `address` in the partition or VLAN of `path`.
    #[must_use]
    pub fn has_address(&self, path: &PathRecord, address: IpAddr) -> bool {
        self.0.network.has_address(&path.found.av, address)
    }

    /// The partition that `port` tries first.
    #[must_use]
    pub fn default_partition(&self, port: PortNumber) -> PKey {
        self.0.ports[port.index()].pkeys.preferred()
    }

    /// The entry of the port's P_Key table for `partition`, as a full member if it is one.
    #[must_use]
    pub fn pkey_index(&self, port: PortNumber, partition: PKey) -> Option<u8> {
        self.0.ports[port.index()].pkeys.index_of(partition)
    }

    pub(in crate::node) fn record(&self, found: Path) -> Result<PathRecord, Error> {
        let av = &found.av;
        Ok(PathRecord {
            path: self.0.full_card_path(&found)?,
            source: av.local_gid,
            destination: av.remote_gid,
            source_lid: Lid::new(self.0.port(av.port)?.lid.get() | u16::from(av.path_bits)),
            pkey: av.pkey,
            mtu: found.mtu,
            packet_lifetime: found.packet_lifetime,
            found,
        })
    }
}
