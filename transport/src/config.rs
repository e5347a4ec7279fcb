//! What is fixed when a node starts.

use bareverbs_mlx4::Profile;

#[cfg(feature = "subnet-manager")]
use crate::{PortNumber, subnet::ManagerScope};

/// The size of a [`Node`](crate::Node), and the services it runs.
///
/// ```
/// let config = bareverbs::Config::minimal();
/// assert!(config.dma_bytes() < 16 << 20 && config.table_bytes() < 80 << 10);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Config {
    pub(crate) profile: Profile,
    take_over: Option<bool>,
    pub(crate) connections: usize,
    pub(crate) listeners: usize,
    pub(crate) auto_restart: bool,
    #[cfg(feature = "subnet-manager")]
    pub(crate) managers: [ManagerScope; PortNumber::ALL.len()],
    #[cfg(feature = "roce")]
    pub(crate) roce: Option<crate::RoceVersion>,
}

impl Config {
    /// Room for 240 connections and 16 listeners.
    pub const fn new() -> Self {
        Self::for_connections(240)
    }

    /// Room for two connections and two listeners, in as little memory as possible.
    pub const fn minimal() -> Self {
        Self::for_connections(2)
            .listeners(2)
            .profile(Profile::minimal())
    }

    /// Room for `count` connections, and as many requests waiting as connections are unused.
    pub const fn for_connections(count: u32) -> Self {
        Self {
            profile: Profile::for_connections(count),
            connections: count as usize,
            take_over: None,
            listeners: 16,
            auto_restart: false,
            #[cfg(feature = "subnet-manager")]
            managers: [ManagerScope::Off; _],
            #[cfg(feature = "roce")]
            roce: None,
        }
    }

    /// Makes room for `count` listeners.
    pub const fn listeners(mut self, count: u16) -> Self {
        self.listeners = count as usize;
        self
    }

    /// Replaces the card's profile, which otherwise follows from the number of connections.
    pub const fn profile(mut self, profile: Profile) -> Self {
        self.profile = match self.take_over {
            Some(take_over) => profile.take_over(take_over),
            None => profile,
        };
        self
    }

    /// Starts the card even if another driver, perhaps one that was killed, still owns it.
    pub const fn take_over(mut self, take_over: bool) -> Self {
        self.take_over = Some(take_over);
        self.profile(self.profile)
    }

    /// Has the node restart its card after any failure, and try again each second until it runs.
    ///
    /// The node is then [`Recovering`](crate::NodeState::Recovering) where it would have
    /// [`Failed`](crate::NodeState::Failed). The program only has to replace its connections.
    pub const fn auto_restart(mut self, restart: bool) -> Self {
        self.auto_restart = restart;
        self
    }

    /// Runs a small subnet manager on each InfiniBand port, through switches too.
    ///
    /// This is [`subnet_manager_on`](Self::subnet_manager_on) both ports, with
    /// [`ManagerScope::Fabric`] or [`ManagerScope::Off`].
    #[cfg(feature = "subnet-manager")]
    pub const fn subnet_manager(mut self, run: bool) -> Self {
        self.managers = [match run {
            true => ManagerScope::Fabric,
            false => ManagerScope::Off,
        }; _];
        self
    }

    /// Says how much the built-in subnet manager may configure from `port`. By default, nothing.
    ///
    /// Whatever its scope, it leaves alone what another kind of manager runs or has configured.
    /// [`Node::subnet_manager`](crate::Node::subnet_manager) says where it stands.
    ///
    /// ```
    /// use bareverbs::{Config, ManagerScope, PortNumber};
    ///
    /// let config = Config::new().subnet_manager_on(PortNumber::One, ManagerScope::Cable);
    /// ```
    #[cfg(feature = "subnet-manager")]
    pub const fn subnet_manager_on(mut self, port: PortNumber, scope: ManagerScope) -> Self {
        self.managers[port.index()] = scope;
        self
    }

    /// Has Ethernet ports connect with this version of RoCE, and not with the newest that the card
    /// has. A card that lacks it fails to start.
    #[cfg(feature = "roce")]
    pub const fn roce(mut self, version: crate::RoceVersion) -> Self {
        self.roce = Some(version);
        self
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

#[test]
fn taking_over_holds_for_a_later_profile() {
    let config = Config::new().take_over(true).profile(Profile::minimal());
    assert_eq!(config.profile, Profile::minimal().take_over(true));
}
