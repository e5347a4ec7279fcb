//! `cargo lab`. It is an example so that `bareverbs` stays the repository's only binary.

fn main() -> std::process::ExitCode {
    bareverbs_lab::main()
}
