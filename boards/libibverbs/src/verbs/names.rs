//! The names of codes, word for word as programs print them today, and link rates.

use core::ffi::{CStr, c_char, c_int};

fn name(names: &[&'static CStr], code: c_int) -> *const c_char {
    names.get(code as usize).unwrap_or(&c"unknown").as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_node_type_str(code: c_int) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"unknown",
        c"InfiniBand channel adapter",
        c"InfiniBand switch",
        c"InfiniBand router",
        c"iWARP NIC",
        c"usNIC",
        c"usNIC UDP",
        c"unspecified",
    ];
    name(NAMES, code)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_port_state_str(code: c_int) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"no state change (NOP)",
        c"down",
        c"init",
        c"armed",
        c"active",
        c"active defer",
    ];
    name(NAMES, code)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_event_type_str(code: c_int) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"CQ error",
        c"local work queue catastrophic error",
        c"invalid request local work queue error",
        c"local access violation work queue error",
        c"communication established",
        c"send queue drained",
        c"path migrated",
        c"path migration request error",
        c"local catastrophic error",
        c"port active",
        c"port error",
        c"LID change",
        c"P_Key change",
        c"SM change",
        c"SRQ catastrophic error",
        c"SRQ limit reached",
        c"last WQE reached",
        c"client reregistration",
        c"GID table change",
        c"WQ fatal",
    ];
    name(NAMES, code)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_wc_status_str(code: c_int) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"success",
        c"local length error",
        c"local QP operation error",
        c"local EE context operation error",
        c"local protection error",
        c"Work Request Flushed Error",
        c"memory management operation error",
        c"bad response error",
        c"local access error",
        c"remote invalid request error",
        c"remote access error",
        c"remote operation error",
        c"transport retry counter exceeded",
        c"RNR retry counter exceeded",
        c"local RDD violation error",
        c"remote invalid RD request",
        c"aborted error",
        c"invalid EE context number",
        c"invalid EE context state",
        c"fatal error",
        c"response timeout error",
        c"general error",
        c"TM error",
        c"TM software rendezvous",
    ];
    name(NAMES, code)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_wr_opcode_str(code: c_int) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"rdma-write",
        c"rdma-write-with-imm",
        c"send",
        c"send-with-imm",
        c"rdma-read",
        c"atomic-cmp-and-swp",
        c"atomic-fetch-and-add",
        c"local-inv",
        c"bind-mw",
        c"send-with-inv",
        c"tso",
        c"driver1",
        c"unknown",
        c"unknown",
        c"flush",
        c"atomic-write",
    ];
    name(NAMES, code)
}

/// For each `ibv_rate`, its Mbit/s and its multiple of 2.5 Gbit/s; -1 where it has none.
const MBPS: [c_int; 25] = [
    -1, -1, 2500, 10000, 30000, 5000, 20000, 40000, 60000, 80000, 120000, 14062, 56250, 112500,
    168750, 25781, 103125, 206250, 309375, 28125, 53125, 425000, 637500, 850000, 1275000,
];
const MULTIPLES: [c_int; 25] = [
    -1, -1, 1, 4, 12, 2, 8, 16, 24, 32, 48, -1, -1, -1, -1, -1, -1, -1, -1, 11, 20, 160, 240, 320,
    480,
];

/// The rate that has `value` in `table`, or else 0, which is the port's own.
fn rate(table: &[c_int], value: c_int) -> c_int {
    table.iter().position(|&each| each == value).unwrap_or(0) as c_int
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_rate_to_mbps(rate: c_int) -> c_int {
    *MBPS.get(rate as usize).unwrap_or(&-1)
}

#[unsafe(no_mangle)]
pub extern "C" fn mbps_to_ibv_rate(value: c_int) -> c_int {
    rate(&MBPS, value)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_rate_to_mult(rate: c_int) -> c_int {
    *MULTIPLES.get(rate as usize).unwrap_or(&-1)
}

#[unsafe(no_mangle)]
pub extern "C" fn mult_to_ibv_rate(value: c_int) -> c_int {
    rate(&MULTIPLES, value)
}
