//! Gives the linker this architecture's memory map, its run-time crate's script and defmt's.

use std::env::var;

fn main() -> Result<(), std::env::VarError> {
    let arch = var("CARGO_CFG_TARGET_ARCH")?;
    let scripts: &[&str] = match arch.as_str() {
        "aarch64" => &["memory.x", "image.ld"],
        "riscv64" => &["memory.x", "link.x"],
        _ => &["link.x"],
    };
    println!(
        "cargo::rustc-link-search={}/memory/{arch}",
        var("CARGO_MANIFEST_DIR")?
    );
    for script in scripts.iter().chain(&["defmt.x"]) {
        println!("cargo::rustc-link-arg=-T{script}");
    }
    println!("cargo::rustc-link-arg=--icf=all");
    println!("cargo::rerun-if-changed=memory");
    Ok(())
}
