//! Nodes and their connections, on simulated cards.

mod asynch;
mod channel;
mod endings;
mod failures;
mod pair;
mod ports;
mod private_data;
mod transfers;
mod transports;
