//! The jobs of `host-tests/lab/guest/commands.c`, with the same values, through our driver.

use std::time::Duration;

use anyhow::Result;
use bareverbs::driver::queue::{
    Ethernet, Global, Path, Qp, QpOptions, Route, SetOptions, SrqOptions,
};
use bareverbs::driver::{
    Device, Error, Feature, Lid, LinkLayer, MacAddress, Pending, Psn, QKey, Qpn, WindowKind,
};
use bareverbs::{
    Access, Config, Exposed, IpAddress, Mtu, NodeState, Pd, PortNumber, QueueSet, RoceVersion,
};
use bareverbs_hal::vfio::Vfio;

use crate::{Node, TIMEOUT, open_card};

const PORT: PortNumber = PortNumber::One;
const DEPTH: u32 = 64;
const READS: u8 = 4;
/// A node gives each address two GIDs, for RoCE v1 and v2, and the link-local one comes first.
const GID_INDEX: u8 = 2;
const SRQ_LIMIT: u32 = 8;
const REGION_BYTES: usize = 10_000;
const REMOTE: Access = Access::REMOTE_READ
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);
/// After this long with no command, the driver has sent those that it sends unasked.
const SETTLING_TIME: Duration = Duration::from_millis(100);

fn set_options() -> SetOptions {
    SetOptions::new().qps(8).srqs(2).requests(12 * DEPTH)
}

struct Jobs {
    node: Node,
    pd: Pd,
    path: Path,
}

pub(crate) fn run() -> Result<()> {
    let config = Config::new();
    let mut node = Node::start(open_card(&config)?, &config)?;
    let running = |node: &mut Node| Ok((node.state() == NodeState::Running).then_some(()));
    node.wait_for(TIMEOUT, "the card", running)?;
    let pd = node.device_mut().create_pd()?;
    let path = Path::infiniband(PORT, Lid::new(0x21)).service_level(3);
    let mut jobs = Jobs { node, pd, path };
    match jobs.node.device().port(PORT)?.link_layer {
        LinkLayer::InfiniBand => jobs.on_infiniband()?,
        LinkLayer::Ethernet => jobs.on_ethernet()?,
    }
    jobs.settle()?;
    Ok(jobs.node.shutdown()?)
}

impl Jobs {
    fn on_infiniband(&mut self) -> Result<()> {
        self.done("bring-up")?;
        let _kept = (self.memory()?, self.queues()?);
        let _fast = self.command(|device, pd| device.create_fast_region_for_pages(pd, 256))?;
        self.done("fast-region")
    }

    /// Only what an Ethernet port changes, with the newest RoCE that the card has.
    fn on_ethernet(&mut self) -> Result<()> {
        let ready = |node: &mut Node| Ok(node.ip_ready(PORT)?.then_some(()));
        self.node.wait_for(TIMEOUT, "the link", ready)?;
        self.node.add_address("10.0.0.1/24".parse()?)?;
        self.node.wait_for(TIMEOUT, "the address", ready)?;
        let mut set = self.command(|device, _| device.create_queue_set(&set_options()))?;
        self.done("eth-bring-up")?;

        let version = match self.node.device().capabilities().has(Feature::RoceV2) {
            true => RoceVersion::V2,
            false => RoceVersion::V1,
        };
        let peer = MacAddress::new([2, 0, 0, 0, 0, 0x21]);
        let ethernet = Ethernet::new(0, self.node.device().port(PORT)?.mac, peer, version);
        let global = Global::new(
            GID_INDEX + u8::from(version == RoceVersion::V2),
            "::ffff:10.0.0.1".parse()?,
            "::ffff:10.0.0.2".parse()?,
        );
        self.path = Path::ethernet(PORT, global.hop_limit(64), ethernet).service_level(3);
        self.transports("eth-", &mut set)?;
        self.done("eth-op-required")?;

        let tagged = IpAddress::new([10, 0, 7, 1].into(), 24).vlan(7);
        self.node.add_address(tagged)?;
        self.node.wait_for(TIMEOUT, "the VLAN", ready)?;
        self.done("eth-vlan")
    }

    fn settle(&mut self) -> Result<()> {
        let mut settled = self.node.now() + SETTLING_TIME;
        Ok(self.node.wait_for(TIMEOUT, "a pause", |node| {
            if node.device_mut().has_commands() {
                settled = node.now() + SETTLING_TIME;
            }
            Ok((node.now() > settled).then_some(()))
        })?)
    }

    /// Waits until the host has noted which commands belong to the job.
    fn done(&mut self, job: &str) -> Result<()> {
        self.settle()?;
        println!("done: {job}");
        Ok(self
            .node
            .wait_for(TIMEOUT, "the host", |_| Ok(std::fs::remove_file("go").ok()))?)
    }

    fn command<T>(
        &mut self,
        submit: impl FnOnce(&mut Device<Vfio>, &Pd) -> Result<Pending<T>, Error>,
    ) -> Result<T> {
        let pending = submit(self.node.device_mut(), &self.pd)?;
        Ok(self.node.wait(pending)?)
    }

    fn expose(&mut self, job: &str, access: Access) -> Result<Exposed<Vfio>> {
        let buffer = self.node.buffer(REGION_BYTES)?;
        let exposed = self.command(|device, pd| Ok(device.expose(pd, buffer, access)?))?;
        self.done(job)?;
        Ok(exposed)
    }

    /// Returns what it made, since destroying that would send commands.
    fn memory(&mut self) -> Result<impl Sized + use<>> {
        let mut region = self.expose("region", Access::LOCAL_WRITE | REMOTE)?;
        self.command(|device, pd| device.reregister(&mut region, pd, Access::REMOTE_READ))?;
        self.done("reregister")?;
        drop(region);
        self.done("deregister")?;
        let read_only = self.expose("read-only-region", Access::empty())?;
        let bindable = self.expose("bindable-region", Access::LOCAL_WRITE | Access::BIND)?;
        let mut windows = Vec::new();
        for (job, kind, feature) in [
            ("window-1", WindowKind::Type1, Feature::MemoryWindow),
            ("window-2", WindowKind::Type2, Feature::MemoryWindowType2),
        ] {
            if self.node.device().capabilities().has(feature) {
                windows.push(self.command(|it, _| it.create_window(&bindable, kind))?);
                self.done(job)?;
            }
        }
        Ok((read_only, bindable, windows))
    }

    fn queues(&mut self) -> Result<QueueSet<Vfio>> {
        let mut set = self.command(|device, _| device.create_queue_set(&set_options()))?;
        self.done("cq")?;
        self.command(|it, _| it.moderate_queue_set(&set, 16, Duration::from_micros(10)))?;
        self.done("cq-moderation")?;
        self.command(|device, _| device.resize_queue_set(&mut set, 24 * DEPTH))?;
        set.poll();
        self.done("cq-resize")?;

        self.transports("", &mut set)?;

        let shared = || SrqOptions::new(DEPTH - 1);
        let srq = self.command(|device, pd| device.create_srq(&mut set, pd, &shared()))?;
        self.command(|device, _| device.arm_srq(&set, srq, SRQ_LIMIT))?;
        self.done("srq")?;
        self.queue_pair(
            "rc-on-srq",
            &mut set,
            &QpOptions::reliable().access(REMOTE).srq(srq),
        )?;
        let domain = self.node.device_mut().create_xrc_domain()?;
        self.command(|device, pd| device.create_srq(&mut set, pd, &shared().xrc(&domain)))?;
        self.done("xrc-srq")?;
        self.queue_pair("xrc-initiator", &mut set, &QpOptions::xrc_initiator())?;
        self.queue_pair(
            "xrc-target",
            &mut set,
            &QpOptions::xrc_target(&domain).access(REMOTE),
        )?;
        Ok(set)
    }

    fn transports(&mut self, prefix: &str, set: &mut QueueSet<Vfio>) -> Result<()> {
        let job = |name| format!("{prefix}{name}");
        self.queue_pair(&job("rc"), set, &QpOptions::reliable().access(REMOTE))?;
        self.queue_pair(
            &job("uc"),
            set,
            &QpOptions::unreliable().access(Access::REMOTE_WRITE),
        )?;
        let datagram = self.create(set, &QpOptions::datagram(PORT, QKey::new(0x1234)))?;
        self.done(&job("ud"))?;
        let group = "ff12::1".parse()?;
        self.command(|device, _| device.attach_multicast(datagram.number(), group))?;
        self.done(&job("multicast-attach"))?;
        self.command(|device, _| device.detach_multicast(datagram.number(), group))?;
        self.done(&job("multicast-detach"))
    }

    fn create(&mut self, set: &mut QueueSet<Vfio>, options: &QpOptions) -> Result<Qp> {
        self.command(|device, pd| device.create_qp(set, pd, options))
    }

    fn queue_pair(
        &mut self,
        job: &str,
        set: &mut QueueSet<Vfio>,
        options: &QpOptions,
    ) -> Result<()> {
        let route = Route::new(self.path, Qpn::new(0x4321), Mtu::Bytes2048)
            .psns(Psn::new(0x11_1111), Psn::new(0x22_2222))
            .read_depths(READS, READS)
            .ack_timeout_code(14)
            .retries(6)
            .rnr_retries(5)
            .rnr_delay(Duration::from_micros(640));
        let qp = self.create(set, options)?;
        self.command(|device, _| device.connect_qp(qp, &route))?;
        self.command(|device, _| device.flush_qp(qp))?;
        self.command(|device, _| device.destroy_qp(qp))?;
        set.poll();
        self.done(job)
    }
}
