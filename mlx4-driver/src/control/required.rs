//! Operations that the firmware requires of the driver: steering frames to queue pairs of its own.

use bareverbs_hal::Platform;

use super::Cx;
use super::run::{attach, detach};
use crate::cmd::{Command, parse};
use crate::hca::{Hca, Phase};
use crate::hw::Opcode;
use crate::mcg::SteeringRequest;
use crate::{Error, Feature};

const ACKNOWLEDGE: u8 = 1;
/// Linux answers with an errno, and this is EINVAL.
const NOT_DONE: u32 = 22;

/// A card that is being shut down is leaving its groups, and joins no more.
pub(super) fn is_due<P: Platform>(hca: &mut Hca<P>) -> bool {
    hca.eq.required > 0 && hca.phase() == Phase::Running
}

/// Fetches one request, carries it out, and tells the firmware how that went.
pub(super) async fn serve<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    cx.with(|hca| hca.eq.required -= 1);
    let fetch = Command::new(Opcode::GetOpReq, 0).with_outbox();
    if cx.attempt(fetch).await?.is_err() {
        return Ok(());
    }
    let request: SteeringRequest = cx.with(|hca| parse(&hca.hcr.reply()));
    let mut members = request.members();
    while let Some(member) = members.as_mut().and_then(Iterator::next) {
        // As in Linux, a card that cannot steer by address needs nothing done.
        let can_steer = cx.with(|hca| hca.capabilities.has(Feature::AddressSteering));
        let verdict = match request.is_removal() {
            _ if member.ethernet && !can_steer => Ok(()),
            true => detach(cx, member).await?,
            false => attach(cx, member).await?,
        };
        members.take_if(|_| verdict.is_err());
    }
    let answer = u32::from(request.token.get()) << 16 | members.map_or(NOT_DONE, |_| 0);
    let acknowledge = Command::new(Opcode::GetOpReq, answer).op_modifier(ACKNOWLEDGE);
    cx.attempt(acknowledge).await.map(drop)
}
