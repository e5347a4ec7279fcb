//! A port's part in its subnet: the agent that every port has, and an optional small manager.

#![forbid(unsafe_code)]

mod agent;
#[cfg(feature = "subnet-manager")]
mod manager;

pub(crate) use agent::{Disposition, decline, dispatch, finish_relay};
#[cfg(feature = "subnet-manager")]
pub(crate) use manager::{Link, Manager};
#[cfg(feature = "subnet-manager")]
pub use manager::{ManagerScope, ManagerState, Obstacle};
