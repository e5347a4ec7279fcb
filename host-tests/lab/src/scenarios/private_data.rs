//! What becomes of private data, for each way of addressing, with Linux and between our nodes.

use anyhow::{Result, ensure};

use super::linux::{expect_text, labelled};
use super::ours::{By, Host, Program, Starting, beside_linux};
use crate::{Card, Lab, Sim, hex};

const PROBE: Program = Program {
    linux: "cm_probe",
    ours: "probe",
};
/// The payload of the report on linux-rdma, 2014-12-16. Its second byte, 0x48, reads as IPv4.
const REPORTED: &[u8] = b"WHAZ UP SERVER?";

// The private data of each message, in bytes.
const REQ: usize = 92;
const MRA: usize = 222;
const REJ: usize = 148;
const REP: usize = 196;
const RTU: usize = 224;
const DREQ: usize = 220;
const DREP: usize = 224;
const SIDR_REQ: usize = 216;
const SIDR_REP: usize = 136;
const IP_HEADER: usize = 36;

const CONSUMER_REJECT: &str = "28";

pub(super) fn run(lab: &Lab) -> Result<()> {
    lab.install_c("host-tests/lab/guest/cm_probe.c")?;
    let (sim, [ours, linux]) = beside_linux(lab, Card::Cx3)?;
    for by in [By::Ipv4, By::Gid] {
        for (server, client) in [(&linux, &ours), (&ours, &linux)] {
            lab.step(format!(
                "full messages by {by:?}, {} listening",
                server.name()
            ));
            full_messages(server, client, by)?;
        }
    }
    lab.step("by GID, Linux zeroes byte 0");
    linux_zeroes_the_first_byte(&ours, &linux)?;
    lab.step("by GID, Linux refuses the reported payload");
    linux_refuses(&ours, &linux)?;

    lab.step("between our nodes, both arrive whole");
    linux.guest.expect_opensm_to_stop();
    linux
        .guest
        .run("stop_opensm; rmmod ib_ipoib; unload_mlx4")?;
    ours.stop()?;
    let second = Starting::new(linux.guest, 1, "--subnet-manager")?;
    let first = Starting::new(ours.guest, 0, "")?.until_active()?;
    let second = second.until_active()?;
    full_messages(&first, &second, By::ServiceId)?;
    let [request, _] = probe(&first, &second, By::ServiceId, "rc accept", REPORTED, b"")?;
    expect_bytes(&request, "request", REPORTED, REQ)?;
    lab.step("MRA, RTU, DREQ and DREP, read by tshark");
    later_messages(&first, &second)?;
    first.stop()?;
    second.stop()?;
    lab.shut_down()?;
    later_messages_on_the_cable(&sim)
}

/// `len` bytes, none of them zero, that differ with `len`.
fn filler(len: usize) -> Vec<u8> {
    (len..2 * len)
        .map(|index| (index % 255) as u8 + 1)
        .collect()
}

/// Returns the output of the server and of the client.
fn probe(
    server: &Host,
    client: &Host,
    by: By,
    how: &str,
    request: &[u8],
    answer: &[u8],
) -> Result<[String; 2]> {
    let listening = server.listen(PROBE, by, &format!("{how} '{}'", hex::encode(answer)))?;
    let asking = client.connect(
        PROBE,
        server,
        by,
        &format!("{how} '{}'", hex::encode(request)),
    )?;
    let asked = asking.finish_beside(&listening)?;
    Ok([listening.finish()?, asked])
}

/// The wire carries no length, so a receiver sees the whole field.
fn expect_bytes(output: &str, label: &str, bytes: &[u8], field: usize) -> Result<()> {
    let mut expected = bytes.to_vec();
    expected.resize(field, 0);
    let (seen, expected) = (labelled(output, label)?, hex::encode(&expected));
    ensure!(
        seen == expected,
        "the {label} carried\n{seen}\nin place of\n{expected}"
    );
    Ok(())
}

fn full_messages(server: &Host, client: &Host, by: By) -> Result<()> {
    for (how, request, label, answer) in [
        ("rc accept", REQ, "reply", REP),
        ("rc reject", REQ, "rejection", REJ),
        ("ud accept", SIDR_REQ, "reply", SIDR_REP),
        ("ud reject", SIDR_REQ, "rejection", SIDR_REP),
    ] {
        let request = match by {
            By::Ipv4 | By::Ipv6 => filler(request - IP_HEADER),
            By::Gid => [vec![0, 0], filler(request - 2)].concat(),
            By::ServiceId => filler(request),
        };
        let [heard, answered] = probe(server, client, by, how, &request, &filler(answer))?;
        expect_bytes(&heard, "request", &request, request.len())?;
        expect_bytes(&answered, label, &filler(answer), answer)?;
        if how == "rc reject" {
            ensure!(
                labelled(&answered, "reason")? == CONSUMER_REJECT,
                "wrong reason:\n{answered}"
            );
        }
    }
    Ok(())
}

fn zeroed(payload: &[u8]) -> Vec<u8> {
    [&[0], &payload[1..]].concat()
}

fn linux_zeroes_the_first_byte(ours: &Host, linux: &Host) -> Result<()> {
    let [heard, _] = probe(ours, linux, By::Gid, "rc accept", REPORTED, b"")?;
    expect_bytes(&heard, "request", &zeroed(REPORTED), REQ)
}

fn linux_refuses(ours: &Host, linux: &Host) -> Result<()> {
    let listening = linux.listen(PROBE, By::Gid, "rc accept ''")?;
    let ask = |client: &Host, by, data: &[u8]| {
        client
            .connect(
                PROBE,
                linux,
                by,
                &format!("rc accept {}", hex::encode(data)),
            )?
            .outcome()
    };
    // From Linux itself, and from us by the plain service ID, which hides nothing.
    for (client, by, data) in [
        (linux, By::Gid, REPORTED),
        (ours, By::ServiceId, REPORTED),
        (ours, By::ServiceId, &zeroed(REPORTED)),
    ] {
        expect_text(&ask(client, by, data)?.output, "rejection: ")?;
    }
    // By GID, our side says so before it sends anything.
    for data in [REPORTED, &zeroed(REPORTED)] {
        let refusal = ask(ours, By::Gid, data)?;
        ensure!(
            refusal.status != 0,
            "we sent data that Linux would not take"
        );
        expect_text(&refusal.output, "connect by IP or service ID")?;
    }
    // The same listener takes the text behind two zeros, so the payload was the cause.
    let harmless = [&[0, 0], REPORTED].concat();
    expect_text(&ask(ours, By::ServiceId, &harmless)?.output, "reply: ")?;
    expect_bytes(&listening.finish()?, "request", &harmless, REQ)
}

/// RTU and DREP are equally long, so the second is told apart by being reversed.
fn drep_filler() -> Vec<u8> {
    filler(DREP).into_iter().rev().collect()
}

/// librdmacm cannot fill these four.
fn later_messages(server: &Host, client: &Host) -> Result<()> {
    let options = |progress: &[u8], closing: &[u8]| {
        let [progress, closing] = [progress, closing].map(hex::encode);
        format!("rc accept '' --progress {progress} --closing {closing}")
    };
    let listening = server.listen(PROBE, By::ServiceId, &options(&filler(MRA), &drep_filler()))?;
    let asking = client.connect(
        PROBE,
        server,
        By::ServiceId,
        &options(&filler(RTU), &filler(DREQ)),
    )?;
    let (asked, heard) = (asking.finish_beside(&listening)?, listening.finish()?);
    expect_bytes(&asked, "progress", &filler(MRA), MRA)?;
    expect_bytes(&heard, "progress", &filler(RTU), RTU)?;
    expect_bytes(&heard, "closing", &filler(DREQ), DREQ)?;
    expect_bytes(&asked, "closing", &drep_filler(), DREP)
}

fn later_messages_on_the_cable(sim: &Sim) -> Result<()> {
    // tshark names no field of an MRA, whose private data ends the datagram.
    for (attribute, field, data) in [
        (0x11, "infiniband.mad.data", filler(MRA)),
        (0x14, "infiniband.cm.rtu.private", filler(RTU)),
        (0x15, "infiniband.cm.dreq.private", filler(DREQ)),
        (0x16, "infiniband.cm.drsp.private", drep_filler()),
    ] {
        let filter =
            format!("infiniband.mad.mgmtclass == 7 && infiniband.mad.attributeid == {attribute}");
        let values = sim.capture().fields(&[&filter], &[field])?;
        let found = values
            .iter()
            .any(|value| value.ends_with(&hex::encode(&data)));
        ensure!(
            found,
            "tshark found no {field} with the bytes that were sent, only {values:#?}"
        );
    }
    Ok(())
}
