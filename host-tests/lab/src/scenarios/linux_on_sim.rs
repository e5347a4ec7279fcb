//! Stock Linux on both cards: its driver, opensm and rdma-core's tools referee the simulator.

use anyhow::{Result, ensure};

use super::linux::{IP, exchange, expect_text, in_both, labelled, serve, start_subnet};
use crate::{Card, Guest, Lab, Sim};

/// What `ibv_devinfo -v` printed on real cards of all three types, in public reports.
const LIMITS: [(&str, &str); 14] = [
    ("vendor_id", "0x02c9"),
    ("page_size_cap", "0xfffffe00"),
    ("max_qp_wr", "16351"),
    ("max_sge", "32"),
    ("max_cq", "65408"),
    ("max_cqe", "4194303"),
    ("max_pd", "32764"),
    ("max_qp_rd_atom", "16"),
    ("max_qp_init_rd_atom", "128"),
    ("max_srq", "65472"),
    ("max_srq_wr", "16383"),
    ("max_srq_sge", "31"),
    ("max_msg_sz", "0x40000000"),
    ("gid_tbl_len", "128"),
];

const ROUNDS: u64 = 50;
/// Several packets at any MTU, and not a whole number of them.
const MESSAGE: u64 = 10_000;
const DATAGRAM: u64 = 1000;
const ATOMIC: u64 = 8;
const PINGPONG_READY: &str = "tcp_listening 18515";

/// A program that is the server, and the client when given the server's address.
struct Tool {
    command: &'static str,
    /// Bytes that the server and the client each send in a round.
    sends: [u64; 2],
}

const fn tool(command: &'static str, sends: [u64; 2]) -> Tool {
    Tool { command, sends }
}

const RC_PINGPONG: Tool = tool("ibv_rc_pingpong --chk", [MESSAGE; 2]);
const TOOLS: [Tool; 10] = [
    tool("ibv_rc_pingpong --chk -e", [MESSAGE; 2]),
    tool("ibv_uc_pingpong --chk -e", [MESSAGE; 2]),
    tool("ibv_ud_pingpong --chk -e", [DATAGRAM; 2]),
    tool("ibv_srq_pingpong --chk -e -q 4", [MESSAGE; 2]),
    tool("ibv_xsrq_pingpong -e", [MESSAGE; 2]),
    tool("ib_send_bw -F", [0, MESSAGE]),
    tool("ib_write_bw -F", [0, MESSAGE]),
    tool("ib_read_bw -F", [MESSAGE, 0]),
    tool("ib_write_lat -F", [ATOMIC; 2]),
    tool("ib_atomic_bw -F", [0, 0]),
];

/// Arguments, if any, choose the card types.
pub(super) fn run(lab: &Lab) -> Result<()> {
    for card in Card::named(lab.arguments(), &Card::ALL)? {
        let sim = lab.sim(card).start()?;
        let guests = lab.guests(&sim, ["server", "client"])?;
        lab.step(format!("{card}: load, unload and load the driver"));
        in_both(&guests, |_| "load_mlx4; unload_mlx4; load_mlx4".into())?;
        check_limits(card, &guests[0].run("ibv_devinfo -v")?)?;
        lab.step(format!("{card}: opensm and IPoIB"));
        start_subnet(&guests)?;
        ping(&sim, &guests)?;
        run_tool(lab, &sim, &guests, &RC_PINGPONG)?;
        lab.step(format!("{card}: fabric diagnostics"));
        query_agents(&guests)?;
        if card == Card::Cx3 {
            for tool in &TOOLS {
                run_tool(lab, &sim, &guests, tool)?;
            }
            run_rdma_cm_tools(lab, &sim, &guests)?;
        }
        lab.step(format!("{card}: unload with the link up"));
        guests[0].expect_opensm_to_stop();
        guests[0].run("stop_opensm")?;
        in_both(&guests, |_| "rmmod ib_ipoib; unload_mlx4".into())?;
        lab.shut_down()?;
    }
    Ok(())
}

fn check_limits(card: Card, devinfo: &str) -> Result<()> {
    let of_this_type: &[_] = match card {
        Card::Cx2Firmware2_8 => &[("vendor_part_id", "26438"), ("max_mr", "524272")],
        Card::Cx2 | Card::Cx2Firmware2_6 => &[("vendor_part_id", "26428"), ("max_mr", "524272")],
        Card::Cx3 | Card::Cx3Firmware2_11 => &[("vendor_part_id", "4099"), ("max_mr", "524032")],
        Card::Cx3pro => &[("vendor_part_id", "4103"), ("max_mr", "524032")],
    };
    for (name, real) in LIMITS.iter().chain(of_this_type) {
        let shown = labelled(devinfo, name)?;
        ensure!(
            shown == *real,
            "{card}: {name} is {shown}, but {real} on a real card"
        );
    }
    Ok(())
}

fn ping(sim: &Sim, [_, client]: &[Guest; 2]) -> Result<()> {
    const PINGS: u64 = 3;
    let command = format!("ping -c {PINGS} -i 0.2 -w 60 -s {MESSAGE} {}", IP[0]);
    sim.expect_payload([PINGS * MESSAGE; 2], || client.run(command).map(drop))
}

/// Reads the client's subnet and performance agents from across the cable.
fn query_agents([server, client]: &[Guest; 2]) -> Result<()> {
    let lid = client.run("echo $(($(port lid)))")?;
    let lid = lid.trim();
    expect_text(&server.run("ibnetdiscover")?, &format!("lid {lid} lmc 0"))?;
    expect_text(&server.run("iblinkinfo")?, "Active/  LinkUp")?;
    let query = |attribute| format!("smpquery {attribute} {lid}");
    let attributes = server.run(
        ["portinfo", "pkeys", "sl2vl", "vlarb"]
            .map(query)
            .join(" && "),
    )?;
    expect_text(&attributes, "LinkState:.......................Active")?;
    expect_text(&attributes, "0: 0xffff")?;
    for options in ["", "--extended"] {
        let counters = server.run(format!("perfquery {options} {lid} 1"))?;
        let words: u64 = labelled(&counters, "PortXmitData")?
            .trim_start_matches('.')
            .parse()?;
        ensure!(
            words * 4 >= ROUNDS * MESSAGE,
            "the port counted too little:\n{counters}"
        );
    }
    Ok(())
}

fn run_tool(lab: &Lab, sim: &Sim, [server, client]: &[Guest; 2], tool: &Tool) -> Result<()> {
    lab.step(tool.command);
    let size = match tool.sends[0].max(tool.sends[1]) {
        0 => String::new(),
        size => format!("-s {size}"),
    };
    let command = format!("{} -n {ROUNDS} {size}", tool.command);
    let outputs = exchange(
        sim,
        || serve(server, &command, PINGPONG_READY),
        || client.spawn(format!("{command} {}", IP[0])),
        tool.sends.map(|bytes| bytes * ROUNDS),
    )?;
    // The pingpong programs report bad data but still succeed.
    let spoiled = outputs.iter().find(|it| it.contains("invalid data"));
    ensure!(spoiled.is_none(), "data was spoiled: {spoiled:?}");
    Ok(())
}

fn run_rdma_cm_tools(lab: &Lab, sim: &Sim, [server, client]: &[Guest; 2]) -> Result<()> {
    let options = format!("-C {ROUNDS} -S {MESSAGE}");
    let address = IP[0];
    lab.step("rping -V");
    let [_, output] = exchange(
        sim,
        || serve(server, &format!("rping -s -V {options}"), "cm_listening"),
        || client.spawn(format!("rping -c -V -d -a {address} {options}")),
        [ROUNDS * MESSAGE; 2],
    )?;
    expect_text(&output, "RDMA_CM_EVENT_ESTABLISHED")?;
    lab.step("ucmatose");
    let outputs = exchange(
        sim,
        || serve(server, &format!("ucmatose -c 2 {options}"), "cm_listening"),
        || client.spawn(format!("ucmatose -c 2 {options} -s {address}")),
        [2 * ROUNDS * MESSAGE; 2],
    )?;
    let passed = |output: &String| expect_text(output, "return status 0");
    outputs.iter().try_for_each(passed)
}
