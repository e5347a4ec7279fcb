//! A queue pair's states and attributes.

use core::ffi::c_int;

use bareverbs::driver::queue::{Path, QpState, QpStatus, Route};
use bareverbs::driver::verbs::{QpAttributes, QpMask};
use bareverbs::driver::{Lid, LinkLayer, Psn, QKey, Qpn};
use bareverbs::{Mtu, PortNumber};

use super::object::Object;
use super::{Qp, from_access, port_number, to_access, to_path};
use crate::abi::*;
use crate::call;
use crate::error::{Error, Result, ensure};

/// In the order of C's codes.
const STATES: [QpState; 7] = {
    use QpState::*;
    [
        Reset,
        Init,
        ReadyToReceive,
        ReadyToSend,
        Paused,
        SendError,
        Error,
    ]
};

/// Each attribute: C's bit, the driver's, and the field.
macro_rules! attributes {
    ($($bit:ident, $mask:ident, $field:ident;)*) => {
        fn driver_mask(mask: c_int) -> QpMask {
            let all = [$(($bit, QpMask::$mask)),*];
            all.into_iter().filter(|(bit, _)| mask & bit != 0).map(|(_, mask)| mask).collect()
        }

        fn merge(into: &mut ibv_qp_attr, from: &ibv_qp_attr, mask: c_int) {
            $(if mask & $bit != 0 { into.$field = from.$field; })*
        }
    };
}

attributes! {
    IBV_QP_STATE, STATE, qp_state;
    IBV_QP_PORT, PORT, port_num;
    IBV_QP_PKEY_INDEX, PKEY_INDEX, pkey_index;
    IBV_QP_QKEY, QKEY, qkey;
    IBV_QP_ACCESS_FLAGS, ACCESS_FLAGS, qp_access_flags;
    IBV_QP_AV, AV, ah_attr;
    IBV_QP_PATH_MTU, PATH_MTU, path_mtu;
    IBV_QP_DEST_QPN, DEST_QPN, dest_qp_num;
    IBV_QP_RQ_PSN, RQ_PSN, rq_psn;
    IBV_QP_MAX_DEST_RD_ATOMIC, MAX_DEST_RD_ATOMIC, max_dest_rd_atomic;
    IBV_QP_MIN_RNR_TIMER, MIN_RNR_TIMER, min_rnr_timer;
    IBV_QP_SQ_PSN, SQ_PSN, sq_psn;
    IBV_QP_TIMEOUT, TIMEOUT, timeout;
    IBV_QP_RETRY_CNT, RETRY_CNT, retry_cnt;
    IBV_QP_RNR_RETRY, RNR_RETRY, rnr_retry;
    IBV_QP_MAX_QP_RD_ATOMIC, MAX_QP_RD_ATOMIC, max_rd_atomic;
}

/// What is left of `mask` for the card, on a queue pair of this `kind`.
fn sift(mask: c_int, attr: &ibv_qp_attr, kind: u32) -> Result<c_int> {
    let migrates = mask & IBV_QP_PATH_MIG_STATE != 0 && attr.path_mig_state != IBV_MIG_MIGRATED;
    ensure(
        mask & IBV_QP_ALT_PATH == 0 && !migrates,
        EOPNOTSUPP,
        "alternate paths are not offered",
    )?;
    ensure(
        mask & IBV_QP_CAP == 0,
        EINVAL,
        "the card cannot resize a queue pair",
    )?;
    ensure(
        mask & !(IBV_QP_DEST_QPN * 2 - 1) == 0,
        EOPNOTSUPP,
        "the card has no such attribute",
    )?;
    // Linux lets a program set up either end of XRC as it would RC.
    Ok(match kind {
        IBV_QPT_XRC_SEND => mask & !(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
        IBV_QPT_XRC_RECV => mask & !(IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY),
        _ => mask,
    })
}

fn driver_attributes(new: &ibv_qp_attr, mask: c_int, path: Option<Path>) -> Result<QpAttributes> {
    let state = STATES
        .get(new.qp_state as usize)
        .ok_or(Error::invalid("there is no such state"))?;
    let mut attributes = QpAttributes::new(*state);
    if mask & IBV_QP_PORT != 0 {
        attributes.port = port_number(new.port_num.into())?;
    }
    let mtu = match mask & IBV_QP_PATH_MTU {
        0 => Some(Mtu::Bytes256),
        _ => u8::try_from(new.path_mtu).ok().and_then(Mtu::from_code),
    };
    let path = path.unwrap_or(Path::infiniband(PortNumber::One, Lid::UNASSIGNED));
    attributes.route = Route::new(
        path,
        Qpn::new(new.dest_qp_num),
        mtu.ok_or(Error::invalid("there is no such MTU"))?,
    )
    .psns(Psn::new(new.sq_psn), Psn::new(new.rq_psn))
    .read_depths(new.max_rd_atomic, new.max_dest_rd_atomic)
    .ack_timeout_code(new.timeout)
    .retries(new.retry_cnt)
    .rnr_retries(new.rnr_retry)
    .rnr_code(new.min_rnr_timer % 32);
    attributes.pkey_index = new.pkey_index.try_into().unwrap_or(u8::MAX);
    (attributes.qkey, attributes.access) = (QKey::new(new.qkey), to_access(new.qp_access_flags));
    Ok(attributes)
}

fn modify(qp: &Object<Qp>, attr: &ibv_qp_attr, mask: c_int) -> Result<()> {
    qp.context.device.ensure_own()?;
    let mask = sift(mask, attr, qp.queues.work.lock().kind)?;
    let has = |bit| mask & bit != 0;
    // This may take seconds, so it comes before the lock.
    let path = has(IBV_QP_AV)
        .then(|| to_path(qp.context.device, &attr.ah_attr))
        .transpose()?;
    let core = &mut *qp.lock_device()?;
    let old = *qp.settings();
    let mut new = old;
    merge(&mut new, attr, mask);
    let starts = (old.qp_state, new.qp_state) == (IBV_QPS_RESET, IBV_QPS_INIT);
    ensure(
        !starts || has(IBV_QP_PORT),
        EINVAL,
        "this transition of the queue pair needs PORT",
    )?;
    let is_its_port = path.is_none_or(|path| path.port.get() == new.port_num);
    ensure(
        is_its_port,
        EINVAL,
        "the address vector is for another port than the queue pair's",
    )?;
    let attributes = driver_attributes(&new, mask, path)?;
    if new.qp_state == IBV_QPS_SQD && old.qp_state != IBV_QPS_SQD {
        // The event may come before the command has ended.
        new.en_sqd_async_notify =
            attr.en_sqd_async_notify * u8::from(has(IBV_QP_EN_SQD_ASYNC_NOTIFY));
        qp.settings().en_sqd_async_notify = new.en_sqd_async_notify;
    }
    let stays_reset = (old.qp_state, new.qp_state) == (IBV_QPS_RESET, IBV_QPS_RESET);
    let changes = driver_mask(mask | (IBV_QP_STATE * c_int::from(stays_reset)));
    let fails = changes == QpMask::STATE && new.qp_state == IBV_QPS_ERR;
    core.run(|device| match fails && old.qp_state != IBV_QPS_RESET {
        // This also does for one that the driver has taken back from the card.
        true => device.flush_qp(qp.queues.name),
        false => device.modify_qp(qp.queues.name, &attributes, changes),
    })?;

    if new.qp_state == IBV_QPS_RESET {
        qp.purge();
        qp.queues.work.lock().qp.restart();
        new = ibv_qp_attr {
            cap: old.cap,
            ..Default::default()
        };
    } else if has(IBV_QP_PORT) {
        qp.queues.work.lock().is_ethernet =
            core.node.port(attributes.port)?.link_layer == LinkLayer::Ethernet;
    }
    *qp.settings() = new;
    if has(IBV_QP_STATE) {
        // SAFETY: only the holder of the device's lock writes it.
        unsafe { (*qp.c()).state = new.qp_state };
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the program's promise.
    call::errno("ibv_modify_qp", || unsafe {
        modify(Object::get(qp)?, call::input(attr)?, mask)
    })
}

/// What has been set, with what the card has made of it since.
fn describe(set: ibv_qp_attr, card: &QpStatus) -> ibv_qp_attr {
    let state = STATES.iter().position(|&state| state == card.state);
    let qp_state = match state.map_or(IBV_QPS_SQD, |code| code as u32) {
        IBV_QPS_RESET if set.qp_state == IBV_QPS_RESET => return set,
        // The driver has taken it back, since its CQ or the card has failed.
        IBV_QPS_RESET => IBV_QPS_ERR,
        state => state,
    };
    ibv_qp_attr {
        qp_state,
        cur_qp_state: qp_state,
        sq_draining: (card.state == QpState::Pausing).into(),
        path_mtu: card.mtu.map_or(set.path_mtu, |mtu| mtu.code().into()),
        rq_psn: card.receive_psn.get(),
        sq_psn: card.send_psn.get(),
        qp_access_flags: from_access(card.access),
        ..set
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    _mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the program's promise. Only the holder of the device's lock writes the state.
    call::errno("ibv_query_qp", || unsafe {
        let own = Object::<Qp>::get(qp)?;
        let mut core = own.lock_device()?;
        let status = core.run(|device| device.query_qp(own.queues.name))?;
        let now = describe(*own.settings(), &status);
        (*qp).state = now.qp_state;
        call::output(attr, now)?;
        let made_with = ibv_qp_init_attr {
            qp_context: (*qp).qp_context,
            send_cq: (*qp).send_cq,
            recv_cq: (*qp).recv_cq,
            srq: (*qp).srq,
            cap: now.cap,
            qp_type: (*qp).qp_type,
            sq_sig_all: (own.queues.work.lock().send_flags != 0).into(),
        };
        call::output(init, made_with)
    })
}
