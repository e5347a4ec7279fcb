//! rdma-core's own tests on our library. They are the guest's, run on the host with its C library.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::scenarios::pyverbs::{RUNNER, judge};
use crate::{Build, Lab, output_of, provision};

/// The required tests that need sysfs, and what they read there.
const EXCEPTIONS: [(&str, &str); 1] = [(
    "test_device.DeviceTest.test_get_pkey_index",
    "ports/1/pkeys/0",
)];

/// The suite asks the kernel, through `rdma link`, which interface has the device's address.
const RDMA_TOOL: &str = r#"#!/bin/sh
echo '[{"ifname": "mlx4_0", "port": 1, "netdev": "lo"}]'
"#;

/// `run` has put its folder in the variable, which an explicit path would otherwise override.
const SCRIPT: &str = r#"set -e
cp -r "$ROOT/usr/share/doc/rdma-core/tests" .
gunzip tests/*.gz
libraries=$ROOT/usr/lib/x86_64-linux-gnu
PATH=$PWD:$PATH PYTHONHOME=$ROOT/usr exec "$libraries/ld-linux-x86-64.so.2" \
    --library-path "$LD_LIBRARY_PATH:$libraries" "$ROOT/usr/bin/python3" run_pyverbs.py . --dev mlx4_0 2>&1
"#;

pub(super) fn run(lab: &Lab) -> Result<()> {
    let ([command, _], home) = (lab.install_verbs(Build::Quick)?, tempfile::tempdir()?);
    fs::write(home.path().join("run_pyverbs.py"), RUNNER)?;
    fs::write(home.path().join("rdma"), RDMA_TOOL)?;
    fs::set_permissions(home.path().join("rdma"), Permissions::from_mode(0o755))?;
    lab.step("rdma-core's own suite");
    let output = output_of(
        Command::new(command)
            .args(["run", "--fabric", "fabric", "--", "sh", "-c", SCRIPT])
            .env("ROOT", provision::guest()?.root())
            .current_dir(&home),
    )?;
    fs::write(lab.dir().join("suite.log"), &output)?;
    for (name, file) in EXCEPTIONS {
        lab.step(format!("excepted: {name}, which reads {file} in sysfs"));
    }
    let broken: Vec<_> = output
        .lines()
        .filter(|it| it.contains("rule broken"))
        .collect();
    ensure!(broken.is_empty(), "{}", broken.join("\n"));
    judge(lab, &output, |name| {
        EXCEPTIONS.iter().all(|&(excepted, _)| excepted != name)
    })
}
