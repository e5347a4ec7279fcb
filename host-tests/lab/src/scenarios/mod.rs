//! The list of scenarios, in the order that a plain `cargo lab` runs them.

mod bare_metal;
mod bench;
mod captures;
mod channel;
mod demo;
mod device_memory;
mod doctor;
mod fabric;
mod firmware_counts;
mod footprint;
mod fuzz;
mod idle;
mod interop;
mod interop_ip;
mod interrupts;
mod ip_peer;
mod kernel_client;
mod linux;
mod linux_on_sim;
mod no_std;
mod ours;
mod perftest;
mod private_data;
mod programs;
mod pyverbs;
mod rack;
mod real_cards;
mod roce;
mod same_commands;
mod script;
mod soak;
mod storage;
mod switch;
mod uefi_boot;
mod vfio;
mod xrc;

use anyhow::Result;

use crate::Lab;

#[rustfmt::skip]
pub(crate) const SCENARIOS: &[Scenario] = &[
    Scenario::new("demo", "the demo's packets, as tshark decodes them", demo::capture),
    Scenario::new("soak", "nodes under random faults: [--seeds N] [--from SEED] [--in-turn]", soak::run).with_arguments(),
    Scenario::new("linux-on-sim", "Linux's driver and tools on both simulated cards", linux_on_sim::run).with_arguments(),
    Scenario::new("pyverbs", "rdma-core's own tests on a simulated card", pyverbs::run).with_arguments(),
    Scenario::new("programs", "Debian's own verbs programs under `bareverbs run`: [PART]...", programs::run).with_arguments(),
    Scenario::new("kernel-client", "Linux's NVMe over RDMA on simulated cards", kernel_client::run),
    Scenario::new("perftest", "bareverbs perf against ib_write_bw, ib_read_bw and ib_send_lat", perftest::run),
    Scenario::new("channel", "the message channel against its Linux half in C", channel::run),
    Scenario::new("roce", "RoCE v1 and v2 against Linux's mlx4 drivers, and against Soft-RoCE", roce::run).with_arguments(),
    Scenario::new("switch", "opensm and Linux across the simulated InfiniBand switch", switch::run),
    Scenario::new("real-cards", "each published firmware under Linux and under us: [CARD|two-ports|payload]...", real_cards::run).with_arguments(),
    Scenario::new("interop", "our stack against Linux's programs, as client and as server", interop::run).with_arguments(),
    Scenario::new("fabric", "other people's fabrics: [managers|partitions|lossless|router]...", fabric::run).with_arguments(),
    Scenario::new("idle", "keep-alive against a Linux peer that idles and then dies: [mlx4|soft]...", idle::run).with_arguments(),
    Scenario::new("xrc", "XRC with a Linux process, in both directions", xrc::run),
    Scenario::new("private-data", "private data for each way of addressing", private_data::run),
    Scenario::new("captures", "captures of real cards against our parsers and tshark", captures::run).with_arguments().when(When::Unless(captures::missing)),
    Scenario::new("vfio", "the bareverbs command under vfio-pci, on both cards", vfio::run).with_arguments(),
    Scenario::new("device-memory", "a process's own memory, and another device's, under VFIO", device_memory::run),
    Scenario::new("no-std", "the libraries and images build, lint-free, for each bare-metal target", no_std::run),
    Scenario::new("bare-metal", "each firmware image against stock Linux", bare_metal::run).with_arguments(),
    Scenario::new("storage", "remote disks of stock targets: [ib|ethernet|nvmet|tgtd|lio|process|command|firmware]...", storage::run).with_arguments(),
    Scenario::new("uefi-boot", "Debian boots from a remote disk: [ib|ethernet|nvmet|tgtd|lio]...", uefi_boot::run).with_arguments(),
    Scenario::new("storage-bench", "the cost of a remote read, beside Linux's initiators: [nvmet|tgtd|lio]...", storage::bench::run).with_arguments().when(When::Named),
    Scenario::new("interrupts", "programs that sleep until the card interrupts: [embassy|tokio]...", interrupts::run).with_arguments(),
    Scenario::new("bench", "instructions and bus traffic beside rdma-core's, for the same work", bench::run),
    Scenario::new("footprint", "the code, RAM, stack and DMA memory of a ping image", footprint::run),
    Scenario::new("firmware-counts", "the instructions of post and poll in an aarch64 image", firmware_counts::run),

    Scenario::new("same-commands", "the part of real-cards that sets our firmware commands beside Linux's: [CARD]...", real_cards::same_commands).with_arguments().when(When::Named),
    Scenario::new("programs-speed", "perftest under `bareverbs run`, beside Soft-RoCE in the same guest", programs::speed).when(When::Named),
    Scenario::new("demo-speed", "the demo's speed and memory on a file of 1 GiB", demo::speed).when(When::Named),
    Scenario::new("fuzz", "hostile input under libFuzzer: [TARGET] [--seconds N]", fuzz::run).with_arguments().when(When::Named),
    Scenario::new("script", "your own shell scripts, in one or two guests", script::run).with_arguments().when(When::Named),
];

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) summary: &'static str,
    pub(crate) run: fn(&Lab) -> Result<()>,
    pub(crate) takes_arguments: bool,
    pub(crate) when: When,
}

/// Whether a plain `cargo lab` runs a scenario.
#[derive(Clone, Copy)]
pub(crate) enum When {
    Always,
    Named,
    /// Unless this gives a reason, which is printed.
    Unless(fn() -> Option<String>),
}

impl Scenario {
    const fn new(name: &'static str, summary: &'static str, run: fn(&Lab) -> Result<()>) -> Self {
        Self {
            name,
            summary,
            run,
            takes_arguments: false,
            when: When::Always,
        }
    }

    /// It reads [`Lab::arguments`].
    const fn with_arguments(mut self) -> Self {
        self.takes_arguments = true;
        self
    }

    const fn when(mut self, when: When) -> Self {
        self.when = when;
        self
    }
}
