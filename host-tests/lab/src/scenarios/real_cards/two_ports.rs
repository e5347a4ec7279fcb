//! Linux on both ports of two unlike cards. One has four virtual lanes and the other eight, so
//! opensm changes the links' lanes, for which it takes them through Down.

use anyhow::{Result, ensure};

use super::super::linux::{IP, expect_text, serve};
use crate::{Card, Lab};

const ROUNDS: u64 = 20;
const MESSAGE: u64 = 10_000;
const FILE_BYTES: u64 = 300_000;

pub(super) fn run(lab: &Lab) -> Result<()> {
    let sim = lab.sim_of(&[Card::Cx3pro, Card::Cx2]);
    let sim = sim.args(["--ports=2"]).start()?;
    let guest = lab.guest("two-ports").card(sim.card(0)).card(sim.card(1));
    let guest = guest.boot()?;
    guest.run("load_mlx4; until_true test -e /sys/class/infiniband/mlx4_1")?;

    for port in [1, 2] {
        lab.step(format!(
            "Linux on port {port} of two: opensm and ibv_rc_pingpong"
        ));
        let lanes = guest.run(format!(
            "start_opensm --guid $(ibstat -p mlx4_0 | sed -n {port}p)
             wait_active mlx4_0 {port}; wait_active mlx4_1 {port}
             smpquery -C mlx4_0 -P {port} -D portinfo 0 {port} | grep VL"
        ))?;
        expect_text(&lanes, "VLCap:...........................VL0-7")?;
        expect_text(&lanes, "OperVLs:.........................VL0-3")?;
        let pingpong = format!("ibv_rc_pingpong --chk -e -n {ROUNDS} -s {MESSAGE} -i {port} -d");
        sim.expect_payload([ROUNDS * MESSAGE; 2], || {
            let server = serve(&guest, &format!("{pingpong} mlx4_0"), "tcp_listening 18515")?;
            let client = guest.spawn(format!("{pingpong} mlx4_1 127.0.0.1"))?;
            client.finish_beside(&server)?;
            server.finish()
        })?;
    }

    lab.step("TCP over IPoIB, which the card cuts into segments");
    let [near, far] = IP;
    // A namespace keeps Linux from short-cutting the cable, and one large write from sending each
    // packet by itself.
    guest.run(format!(
        "ipoib_up {near}/24; ip netns add far; ip link set ib2 netns far
         ip -n far address add {far}/24 dev ib2; ip -n far link set ib2 up
         until_true ping -q -c 1 -W 1 {far}
         head -c {FILE_BYTES} /dev/urandom > /tmp/sent
         ip netns exec far busybox nc -l -p 7 -e dd of=/tmp/received &
         until_true ip netns exec far grep -q ':0007 ' /proc/net/tcp6 /proc/net/tcp
         busybox nc {far} 7 -e dd if=/tmp/sent bs={FILE_BYTES}
         wait $!; cmp /tmp/sent /tmp/received"
    ))?;
    let segmented = sim.counters()?.get(0, "segmented_sends")?;
    ensure!(segmented > 0, "Linux had the card segment nothing");
    Ok(())
}
