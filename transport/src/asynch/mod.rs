//! Futures for any executor, with no heap.
//!
//! One task [runs](AsyncNode::run) the node, and sleeps until the card interrupts. Any number of
//! others use it, and each is woken by its own completion. No wait has a timeout: race it with the
//! executor's timer, since any of them can be cancelled.
//!
//! With the feature `tokio`, the module of that name has the same handles as `Send` types.

// From the bottom up: `lock` and `line` share state and queue tasks on it; `sends`, `set` and `pipe`
// hand completions out, which `execution` and `reception` wait for; `hub` leads the node's events to
// those; the rest are the handles.
mod channel;
mod connection;
mod execution;
mod hub;
mod line;
mod listener;
mod lock;
mod node;
mod pipe;
mod reception;
mod sends;
mod set;
#[cfg(feature = "srq")]
mod srq;

pub use channel::{AsyncChannel, ChannelReader, ChannelWriter};
pub use connection::{AsyncConnection, OneBuffer};
pub use listener::AsyncListener;
pub use lock::{Local, Lock};
pub use node::AsyncNode;
#[cfg(feature = "srq")]
pub use srq::AsyncSrq;
