//! The freestanding header describes the library's own types.

use std::fmt::Write;
use std::fs;
use std::process::Command;

/// What only Linux's header, with its inline calls and extensions, needs.
const LEFT_OUT: [&str; 7] = [
    "ibv_context_ops",
    "verbs_context",
    "ibv_cq_ex",
    "ibv_cq_init_attr_ex",
    "ibv_device_attr_ex",
    "ibv_cq_moderation_caps",
    "ibv_gid_entry",
];

/// Parts of the names of calls that need Linux or a newer card.
const ABSENT: [&str; 8] = [
    "import",
    "dmabuf",
    "qp_ex",
    "sysfs",
    "fork_",
    "in_order",
    "query_ece",
    "set_ece",
];

/// The calls that the shared library exports, and for which it has no mere stand-in.
fn calls() -> Vec<String> {
    let list = include_str!("../../shared/symbols.txt").replace("\n ", " ");
    let lines = list
        .lines()
        .filter(|it| !it.contains(['#', '=']) && !it.contains("PRIVATE"));
    (lines.flat_map(str::split_whitespace))
        .filter(|name| name.starts_with("ibv_") || name.starts_with("rdma_"))
        .filter(|name| !ABSENT.iter().any(|part| name.contains(part)))
        .map(String::from)
        .collect()
}

#[test]
fn the_header_for_firmware_has_every_call_size_offset_and_constant() {
    let holding = |name, bytes| {
        format!(
            "#define BAREVERBS_{} long {name}[{bytes} / sizeof(long)];\n",
            str::to_uppercase(name)
        )
    };
    let mut source = holding("mutex", size_of::<libc::pthread_mutex_t>())
        + &holding("cond", size_of::<libc::pthread_cond_t>())
        + "#define MIN(a, b) ((a) < (b) ? (a) : (b))\n"
        + "#include <bareverbs.h>\n#include <rdma/rdma_verbs.h>\n";
    for fact in bareverbs_ibverbs::abi::facts() {
        if !LEFT_OUT
            .iter()
            .any(|name| fact.contains(&format!("struct {name}")))
        {
            writeln!(source, "_Static_assert({fact}, \"\");").unwrap();
        }
    }
    for call in calls() {
        writeln!(source, "_Static_assert(sizeof &{call}, \"\");").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("facts.c");
    fs::write(&file, source).unwrap();
    let include = concat!(env!("CARGO_MANIFEST_DIR"), "/static/include");
    let mut compiler = Command::new("cc");
    compiler.args([
        "-ffreestanding",
        "-fsyntax-only",
        "-Wall",
        "-Werror",
        "-I",
        include,
    ]);
    let output = compiler.arg(file).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
