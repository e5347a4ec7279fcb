//! Nodes and their connections, on simulated cards.

mod abandoned_attempts;
mod asynch;
mod auto_restart;
mod card_failures;
mod channel;
mod close_reasons;
mod closing;
mod datagrams;
mod dead_peers;
mod device_access;
mod fabric;
mod file_copy;
mod forged_mads;
mod fuzz_seeds;
mod ip;
mod isolation;
mod mad_flood;
mod pair;
mod perf;
mod ports;
mod private_data;
mod refusals;
mod request_bursts;
mod scale;
#[cfg(target_os = "linux")]
mod sleeping;
mod soak;
mod subnet_manager;
mod switches;
mod transfers;
mod transports;
mod wiretap;
