//! Nodes and their connections, on simulated cards.

mod abandoned;
mod asynch;
mod channel;
mod copy;
mod datagrams;
mod endings;
mod fabric;
mod failures;
mod flood;
mod forgery;
mod hostile;
mod ip;
mod isolation;
mod manager;
mod meddling;
mod pair;
mod perf;
mod ports;
mod private_data;
mod recovery;
mod refusals;
mod scale;
mod soak;
mod switches;
mod transfers;
mod transports;
