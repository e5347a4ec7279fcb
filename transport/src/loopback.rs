//! A LID for an InfiniBand port that has no subnet manager, so that it can send to itself.
//!
//! Each function starts one subnet-management request to the card's own firmware. Give what it
//! yields to [`PortInfo::parse`].

use bareverbs_hal::Platform;
use bareverbs_mlx4::{Device, Lid, MAD_BYTES, Pending, PortNumber, PortState};
use zerocopy::{transmute, transmute_ref};

use crate::DeviceError;
use crate::wire::smp::{self, LOOPBACK_LID, Smp, attribute, port_state};
use crate::wire::{Mad, class, method, status, view, view_mut};

/// The LID that such a port gets. A node shows it to no subnet manager.
pub const LID: Lid = Lid::new(LOOPBACK_LID);

/// A request that the firmware has yet to answer.
pub type Started = Result<Pending<[u8; MAD_BYTES]>, DeviceError>;

/// A port's `PortInfo` attribute, as the firmware last gave it.
#[derive(Clone, Copy, Debug)]
pub struct PortInfo(Mad);

impl PortInfo {
    /// Reads the attribute.
    pub fn get<P: Platform>(device: &mut Device<P>, port: PortNumber) -> Started {
        let mut mad = Mad::default();
        mad.begin(
            class::SUBNET_LID_ROUTED,
            method::GET,
            attribute::PORT_INFO,
            0,
        );
        mad.header.modifier.set(port.get().into());
        device.process_mad(port, transmute_ref!(&mad), None)
    }

    /// The attribute in the firmware's answer, unless that is a refusal.
    pub fn parse(answer: [u8; MAD_BYTES]) -> Result<Self, DeviceError> {
        let mad: Mad = transmute!(answer);
        match mad.status() {
            status::OK => Ok(Self(mad)),
            status => Err(DeviceError::Management {
                attribute: attribute::PORT_INFO,
                status,
            }),
        }
    }

    /// Whether a subnet manager has begun to configure the port, which is then its to finish.
    pub fn is_managed(&self) -> bool {
        let info = self.fields();
        Lid::new(info.manager_lid.get()).is_unicast() || info.management_key != 0
    }

    /// Whether the port has the loopback [`LID`].
    pub fn has_lid(&self) -> bool {
        smp::clear_loopback_lid(&mut { *self.fields() })
    }

    /// Gives the port the loopback [`LID`], and moves it on if `state` is `Armed` or `Active`.
    pub fn set_lid<P: Platform>(
        &self,
        device: &mut Device<P>,
        port: PortNumber,
        state: PortState,
    ) -> Started {
        let state = match state {
            PortState::Armed => port_state::ARMED,
            PortState::Active => port_state::ACTIVE,
            _ => port_state::UNCHANGED,
        };
        self.set(device, port, LID, state)
    }

    /// Takes the port's LID away. While a card shuts down, its firmware would show it to a manager.
    pub fn clear_lid<P: Platform>(&self, device: &mut Device<P>, port: PortNumber) -> Started {
        self.set(device, port, Lid::UNASSIGNED, port_state::UNCHANGED)
    }

    fn fields(&self) -> &smp::PortInfo {
        view(&self.0.body::<Smp>().data)
    }

    fn set<P: Platform>(
        &self,
        device: &mut Device<P>,
        port: PortNumber,
        lid: Lid,
        state: u8,
    ) -> Started {
        let mut mad = self.0;
        mad.header.method = method::SET;
        let info: &mut smp::PortInfo = view_mut(&mut mad.body_mut::<Smp>().data);
        info.lid.set(lid.get());
        info.manager_lid.set(lid.get());
        info.states.set_logical(state);
        info.states.set_physical(port_state::UNCHANGED);
        device.process_mad(port, transmute_ref!(&mad), None)
    }
}
