//! The subcommands for a card's owner, as far as they go without a card.

use std::fs;
use std::process::Command;

use serde_json::Value;

/// Whether it succeeded, its output, and its errors.
fn bareverbs(arguments: &[&str]) -> (bool, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_bareverbs"))
        .args(arguments)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.success(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn selftest_prints_json_and_writes_a_report_that_names_the_card() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("report");
    let (succeeded, output, errors) = bareverbs(&[
        "selftest",
        "-d",
        "sim",
        "--card",
        "cx3pro",
        "--json",
        "--report",
        path.to_str().unwrap(),
    ]);
    assert!(succeeded, "{errors}");
    let printed: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(
        (&printed["passed"], &printed["steps"][1]["result"]),
        (&true.into(), &"ok".into())
    );
    let report = fs::read_to_string(path).unwrap();
    assert!(
        report.contains("ConnectX-3 Pro") && report.contains("self-test passed"),
        "{report}"
    );
}

#[test]
fn the_port_and_the_link_can_be_chosen_and_a_report_gives_the_same_card() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
    let [first, second] = [first.to_str().unwrap(), second.to_str().unwrap()];
    let on_port_2 = |words: &[&str]| {
        let arguments = [words, &["-d", "sim", "--card-port", "2"]].concat();
        let (succeeded, output, errors) = bareverbs(&arguments);
        assert!(succeeded, "{arguments:?}: {output}{errors}");
        output
    };
    for output in [
        on_port_2(&["selftest", "--link", "roce2", "--report", first]),
        on_port_2(&["selftest", "--like", first, "--report", second]),
    ] {
        assert!(output.contains("ConnectX-3 Pro"), "{output}");
        assert!(output.contains("port 2: Ethernet, active"), "{output}");
    }
    let (_, output, _) = bareverbs(&["selftest", "-d", "sim", "--like", first, "--report", second]);
    assert!(output.contains("port 2: Ethernet, active"), "{output}");
    let before = fs::read(first).unwrap();
    let (succeeded, _, errors) =
        bareverbs(&["selftest", "-d", "sim", "--like", first, "--report", first]);
    assert!(!succeeded && errors.contains("would overwrite"), "{errors}");
    assert_eq!(fs::read(first).unwrap(), before);
    let sensed = on_port_2(&[
        "selftest",
        "--auto-sense",
        "--link",
        "roce1",
        "--report",
        second,
    ]);
    assert!(sensed.contains("port 2: Ethernet, active"), "{sensed}");
    assert!(fs::read_to_string(second).unwrap().contains("SENSE_PORT"));
    let facts = on_port_2(&["info", "--link", "roce1", "--json"]);
    let ports = &serde_json::from_str::<Value>(&facts).unwrap()["ports"];
    assert_eq!(ports.as_array().unwrap().len(), 1);
    assert!(ports[0]["port"] == 2 && ports[0]["link_layer"] == "Ethernet");
}

#[test]
fn info_gives_the_same_facts_as_text_and_as_json() {
    let facts: Value =
        serde_json::from_str(&bareverbs(&["info", "-d", "sim", "--json"]).1).unwrap();
    let (_, text, _) = bareverbs(&["info", "-d", "sim"]);
    for fact in [
        &facts["firmware"],
        &facts["node_guid"],
        &facts["ports"][0]["state"],
    ] {
        assert!(
            text.contains(fact.as_str().unwrap()),
            "{fact} is not in:\n{text}"
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn bad_input_is_refused_with_its_cause() {
    const NOWHERE: &str = "fffe:ff:1f.7";
    for (arguments, cause) in [
        (&["info", "-d", "mlx4_0"][..], "as lspci prints it"),
        (&["info", "-d", NOWHERE], "no PCI device at fffe:ff:1f.7"),
        (&["doctor", "-d", NOWHERE], "no PCI device at fffe:ff:1f.7"),
        (
            &["selftest", "-d", NOWHERE, "--card", "cx2"],
            "only with --device sim",
        ),
        (
            &["selftest", "-d", "sim", "--report", "/dev/null/report"],
            "cannot create /dev/null/report",
        ),
        (
            &["ping", "-d", NOWHERE, "server"],
            "no IP address, GID or port GUID",
        ),
        (
            &["ping", "-d", NOWHERE, "10.0.0.2", "-s", "1M"],
            "not from 26 to 65535",
        ),
    ] {
        let (succeeded, output, errors) = bareverbs(arguments);
        assert!(
            !succeeded && (output + &errors).contains(cause),
            "{arguments:?}: {errors}"
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn what_cannot_work_is_refused_before_a_card_is_looked_for() {
    for (arguments, cause) in [
        ("ping -l --pkey 0x8000", "other than 0 and 0x8000"),
        (
            "ping -l --pkey 8001 --mtu 9000",
            "--pkey is for InfiniBand, and --mtu for Ethernet",
        ),
        (
            "recv --subnet-manager --link roce2",
            "--subnet-manager is for InfiniBand",
        ),
        (
            "recv --subnet-manager --no-subnet-manager",
            "cannot be used with",
        ),
        ("perf write-bw -l --link ib --pfc 3,4", "--pfc for Ethernet"),
        ("ping -l --pfc 3,8", "8 is not in 0..=7"),
        ("ping -l --dscp 64", "64 is not in 0..=63"),
        ("ping -l --priority 3", "no effect without --vlan"),
        ("ping -l --mtu 100", "100 is not in 576"),
        ("ping -l --port 0", "from 1 to 65535"),
        (
            "ping -l --ip 10.0.0.1/24 --gateway fd00::1",
            "needs an --ip of its version",
        ),
        (
            "ping -l --ip 10.0.0.1/24 --gateway 10.0.0.9 --link roce1",
            "crosses no router",
        ),
        ("ping 10.0.0.2", "with --ip"),
        ("ping 127.0.0.1", "only with --device sim"),
        ("ping localhost", "names are not looked up"),
        ("perf send-lat [fd00::2]:9 --ip 10.0.0.1/24", "with --ip"),
        ("ping 224.0.0.1 --ip 10.0.0.1/24", "no other host's address"),
        ("send - fe80::1 --mode 4755", "up to 777"),
        ("send - fe80::1 --name a/b", "path separator"),
        ("send missing fe80::1", "cannot read missing"),
        ("recv --dir /dev/null", "cannot write in /dev/null"),
        ("recv --out /proc/none/file", "cannot write /proc/none/file"),
        // These pass.
        (
            "ping fe80::1 --pkey 0x8001 --dscp 26 --subnet-manager",
            "no PCI device",
        ),
        (
            "recv --out - --ip 10.0.0.1/24 --vlan 7 --priority 3 --pfc 3 --mtu 9000",
            "no PCI device",
        ),
    ] {
        let words: Vec<_> = arguments.split(' ').chain(["-d", "fffe:ff:1f.7"]).collect();
        let output = Command::new(env!("CARGO_BIN_EXE_bareverbs"))
            .args(words)
            .output()
            .unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        // Only what depends on the machine is no mistake on the command line.
        let is_mistake = !["cannot read", "cannot write", "no PCI"]
            .iter()
            .any(|it| cause.starts_with(it));
        assert!(
            output.status.code() == Some(1 + i32::from(is_mistake)) && errors.contains(cause),
            "{arguments}: {errors}"
        );
    }
}
