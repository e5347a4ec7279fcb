//! A small subnet manager, for fabrics that have no other.
//!
//! It sweeps the fabric with one directed-route packet at a time, gives out LIDs, routes along a
//! spanning tree, and answers path and multicast queries. It never announces itself in the port's
//! capability mask, so a real manager does not defer to it. It writes only after a sweep that
//! accounted for every station and met no [`Obstacle`]. Among its own kind a master stays master,
//! and the lowest GUID wins a tie.

mod administrator;
mod configure;
mod discover;
mod fabric;
mod ownership;
mod state;
#[cfg(test)]
mod tests;

use core::time::Duration;

use bareverbs_hal::{Instant, OutOfTableMemory, TableMemory};
use bareverbs_mlx4::PortNumber;

use super::decline;
use crate::path::AddressVector;
use crate::random::Random;
use crate::wire::smp::{ManagerInfo, PERMISSIVE_LID, PriorityState, Smp, attribute, manager_state};
use crate::wire::{Mad, class, method, status, view, view_mut};
use fabric::{Fabric, Hop};
pub use state::{ManagerScope, ManagerState, Obstacle};

const RESPONSE_TIME: Duration = Duration::from_millis(200);
const ATTEMPTS: u8 = 5;
/// How often the master looks for changes, and a standby for the master.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// The pause after a sweep that did not succeed, which doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// How far the manager's own port has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
pub(crate) enum Link {
    Down,
    /// Up, and waiting for a manager.
    Unmanaged,
    /// Armed or active.
    Managed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
enum Role {
    Discovering,
    Standby,
    Master,
}

/// What the outstanding request is for.
#[derive(Clone, Copy)]
enum Step {
    Discover(discover::Step),
    Configure(configure::Step),
}

/// Why a request brought no data.
#[derive(Clone, Copy)]
enum Failure {
    Refused,
    Unanswered,
}

type Reply<'a> = Result<&'a [u8; 64], Failure>;

/// The manager on one port.
pub(crate) struct Manager {
    port: PortNumber,
    link: Link,
    role: Role,
    /// What stopped the last sweep.
    obstacle: Option<Obstacle>,
    /// Whether that obstacle lasts as long as the link, so that there are no more sweeps.
    resigned: bool,
    fabric: Fabric,
    /// None between sweeps.
    step: Option<Step>,
    request: Mad,
    attempts: u8,
    /// When to send the request again, or to start the next sweep.
    due: Instant,
    /// Whether a `Set` was refused or a trap came in this sweep, so that the next should follow soon.
    unfinished: bool,
    /// How long to wait if this sweep does not succeed.
    pause: Duration,
    /// An answer to another port. If it is overwritten, that port asks again.
    answer: Mad,
    answer_av: Option<AddressVector>,
    transaction: u64,
}

impl Manager {
    /// The manager that `scope` asks for on `port`, if any.
    pub(crate) fn on_port(
        memory: &mut dyn TableMemory,
        scope: ManagerScope,
        port: PortNumber,
        random: &mut Random,
    ) -> Result<Option<Self>, OutOfTableMemory> {
        (scope.stations())
            .map(|stations| Self::new(memory, stations, port, random.fork()))
            .transpose()
    }

    pub(crate) fn table_bytes(scope: ManagerScope) -> usize {
        scope.stations().map_or(0, Fabric::table_bytes)
    }

    /// Manages up to `stations` end ports and switches, its own port included. With room for
    /// only two, it manages only a direct cable.
    pub(crate) fn new(
        memory: &mut dyn TableMemory,
        stations: usize,
        port: PortNumber,
        mut random: Random,
    ) -> Result<Self, OutOfTableMemory> {
        Ok(Self {
            port,
            link: Link::Down,
            role: Role::Discovering,
            obstacle: None,
            resigned: false,
            fabric: Fabric::new(memory, stations)?,
            step: None,
            request: Mad::default(),
            attempts: 0,
            due: Instant::NEVER,
            unfinished: false,
            pause: FIRST_PAUSE,
            answer: Mad::default(),
            answer_av: None,
            transaction: random.next(),
        })
    }

    pub(crate) fn state(&self) -> ManagerState {
        match (self.obstacle, self.role) {
            _ if self.link == Link::Down => ManagerState::Off,
            (Some(obstacle), _) => ManagerState::Aside(obstacle),
            (None, Role::Discovering) => ManagerState::Discovering,
            (None, Role::Standby) => ManagerState::Standby,
            (None, Role::Master) => ManagerState::Master,
        }
    }

    fn set_role(&mut self, role: Role) {
        if role != self.role {
            log!(info, "port {}: {:?} -> {:?}", self.port, self.role, role);
        }
        self.role = role;
    }

    fn set_obstacle(&mut self, obstacle: Obstacle) {
        if self.obstacle.replace(obstacle) != Some(obstacle) {
            log!(info, "port {} stands aside: {}", self.port, obstacle);
        }
    }

    fn is_master(&self) -> bool {
        self.role == Role::Master
    }

    /// Follows the port's state. A link that has just come up is swept at once.
    pub(crate) fn set_link(&mut self, now: Instant, state: Link) {
        let before = core::mem::replace(&mut self.link, state);
        // A managed port waits for a manager again only if its link was down in between.
        let dropped = state < before;
        if dropped {
            (self.obstacle, self.resigned, self.pause) = (None, false, FIRST_PAUSE);
            self.fabric.forget_stations();
        }
        if state == Link::Down {
            self.rest(Role::Discovering, Instant::NEVER);
        } else if dropped || before == Link::Down {
            self.rest(Role::Discovering, now);
        }
    }

    /// Sees a request from the wire on its way to firmware. Only a manager sets a port up.
    pub(crate) fn observe(&mut self, now: Instant, mad: &Mad) {
        if mad.is_smp() && mad.is_set() && mad.header.attribute == attribute::PORT_INFO {
            match ownership::foreign_manager(view(&mad.body::<Smp>().data)) {
                Some(manager) => self.resign(Obstacle::Configured { manager }),
                None => self.stand_by(now),
            }
        }
    }

    /// Takes a datagram that [`super::dispatch`] gave to the manager, or firmware's answer to a local one.
    pub(crate) fn receive(&mut self, now: Instant, from: &AddressVector, mad: &Mad) {
        if !mad.is_response() {
            self.answer = *mad;
            self.answer_av = self.serve(now, from).then_some(*from);
            if self.answer_av.is_none() {
                log!(
                    debug,
                    "dropped {} from {}: no answer is due from a {:?}",
                    mad.summary(),
                    from.peer(),
                    self.role
                );
            }
        } else if mad.is_directed() && mad.header.transaction == self.transaction {
            let reply = match mad.status() {
                status::OK => Ok(&mad.body::<Smp>().data),
                _ => Err(Failure::Refused),
            };
            if reply.is_err() {
                log!(
                    debug,
                    "port {}: {} has status {:#06x}",
                    self.port,
                    mad.summary(),
                    mad.status()
                );
            }
            self.advance(now, reply);
        } else {
            log!(
                debug,
                "dropped {}: it answers no open request",
                mad.summary()
            );
        }
    }

    /// Writes the next datagram to `mad` and says where it goes, unless it [`Mad::is_local`].
    pub(crate) fn transmit(&mut self, now: Instant, mad: &mut Mad) -> Option<AddressVector> {
        if let Some(av) = self.answer_av.take() {
            *mad = self.answer;
            return Some(av);
        }
        if self.due <= now && self.step.is_none() {
            self.begin_sweep();
        } else if self.due <= now && self.attempts == ATTEMPTS {
            log!(
                debug,
                "port {}: no answer to {}",
                self.port,
                self.request.summary()
            );
            self.advance(now, Err(Failure::Unanswered));
        }
        if now < self.due {
            return None;
        }
        self.attempts += 1;
        self.due = now + RESPONSE_TIME;
        *mad = self.request;
        Some(AddressVector::directed(self.port))
    }

    /// When to call [`Manager::transmit`] again.
    #[inline]
    pub(crate) fn deadline(&self) -> Instant {
        self.answer_av.map_or(self.due, |_| Instant::ZERO)
    }

    /// Goes on with the answer to the outstanding request.
    fn advance(&mut self, now: Instant, reply: Reply<'_>) {
        match self.step {
            Some(Step::Discover(step)) => self.discovered(now, step, reply),
            Some(Step::Configure(step)) => self.configured(now, step, reply),
            None => {}
        }
    }

    /// Makes a request to the far end of a hop, or to the own port, and returns its data.
    fn ask(
        &mut self,
        step: Step,
        method: u8,
        attribute: u16,
        modifier: u32,
        to: Option<Hop>,
    ) -> &mut [u8; 64] {
        self.transaction = self.transaction.wrapping_add(1);
        (self.step, self.attempts, self.due) = (Some(step), 0, Instant::ZERO);
        self.request
            .begin(class::SUBNET_DIRECTED, method, attribute, self.transaction);
        let Mad { header, body } = &mut self.request;
        let smp: &mut Smp = view_mut(body);
        header.modifier.set(modifier);
        header.hop_count = self.fabric.write_route(to, &mut smp.initial_path);
        header.hop_pointer = header.hop_count.min(1);
        smp.directed_source_lid.set(PERMISSIVE_LID);
        smp.directed_destination_lid.set(PERMISSIVE_LID);
        &mut smp.data
    }

    /// Ends the sweep, and starts the next at `until`.
    fn rest(&mut self, role: Role, until: Instant) {
        if !self.resigned {
            self.set_role(role);
            (self.step, self.due) = (None, until);
        }
    }

    /// Leaves the subnet to another bareverbs manager.
    fn stand_by(&mut self, now: Instant) {
        if !self.resigned {
            (self.obstacle, self.pause) = (None, FIRST_PAUSE);
            self.rest(Role::Standby, now + SWEEP_INTERVAL);
        }
    }

    /// Gives the sweep up, and tries again later. A master's ports still need their queries answered.
    fn stand_aside(&mut self, now: Instant, obstacle: Obstacle) {
        let role = match (self.role, obstacle) {
            (_, Obstacle::OtherManager { .. }) => Role::Standby,
            (Role::Master, _) => Role::Master,
            _ => Role::Standby,
        };
        self.set_obstacle(obstacle);
        let pause = self.back_off();
        self.rest(role, now + pause);
    }

    /// Sends no more requests until the link drops.
    fn resign(&mut self, obstacle: Obstacle) {
        self.rest(Role::Standby, Instant::NEVER);
        self.set_obstacle(obstacle);
        self.resigned = true;
    }

    fn back_off(&mut self) -> Duration {
        let doubled = LONGEST_PAUSE.min(self.pause * 2);
        core::mem::replace(&mut self.pause, doubled)
    }

    fn end_sweep(&mut self, now: Instant) {
        let pause = if self.unfinished {
            SWEEP_INTERVAL.min(self.back_off())
        } else {
            self.pause = FIRST_PAUSE;
            SWEEP_INTERVAL
        };
        self.rest(self.role, now + pause);
    }

    /// Turns the request in `self.answer` into its answer; false if none is due.
    fn serve(&mut self, now: Instant, from: &AddressVector) -> bool {
        let master = self.is_master();
        let mad = &mut self.answer;
        if !mad.is_smp() {
            // Silence makes the asker try again, by when it may have heard of the new master.
            return master && administrator::serve(&self.fabric, from, mad);
        }
        match (mad.header.method, mad.header.attribute.get()) {
            (method::GET, attribute::MANAGER_INFO) => {
                let state = match self.role {
                    Role::Discovering => manager_state::DISCOVERING,
                    Role::Standby => manager_state::STANDBY,
                    Role::Master => manager_state::MASTER,
                };
                *view_mut(&mut mad.body_mut::<Smp>().data) = ManagerInfo {
                    guid: self.fabric.own_guid().get().into(),
                    key: 0.into(),
                    activity: (self.transaction as u32).into(),
                    priority_state: PriorityState::new().with_state(state),
                };
                mad.respond(status::OK);
                true
            }
            (method::TRAP, _) if master => {
                log!(
                    debug,
                    "port {} sweeps soon, for a trap from {}",
                    self.port,
                    from.peer()
                );
                mad.header.method = method::TRAP_REPRESS;
                (self.unfinished, self.pause) = (true, FIRST_PAUSE);
                if self.step.is_none() {
                    self.due = self.due.min(now + FIRST_PAUSE);
                }
                true
            }
            _ => decline(mad),
        }
    }
}
