//! Operations that the firmware requires of the driver: steering frames to queue pairs of its own.

use bareverbs_hal::Platform;

use super::Cx;
use super::run::{attach, detach};
use crate::cmd::Command;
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
    let request = cx.with(|hca| SteeringRequest::parse(&hca.hcr.reply()));
    let mut is_done = request.is_understood();
    let mut index = 0;
    while is_done && let Some(member) = request.member(index) {
        // As in Linux, a card that cannot steer by address needs nothing done.
        if !member.ethernet || cx.with(|hca| hca.capabilities.has(Feature::AddressSteering)) {
            let verdict = match request.is_removal() {
                true => detach(cx, member).await?,
                false => attach(cx, member).await?,
            };
            is_done = verdict.is_ok();
        }
        index += 1;
    }
    let answer = u32::from(request.token()) << 16 | if is_done { 0 } else { NOT_DONE };
    let acknowledge = Command::new(Opcode::GetOpReq, answer).op_modifier(ACKNOWLEDGE);
    cx.attempt(acknowledge).await.map(drop)
}
