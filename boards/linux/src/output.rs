//! Standard output that fails with an error, where `println!` would panic.

/// Prints a line.
macro_rules! say {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        anyhow::Context::context(writeln!(std::io::stdout(), $($text)*), "cannot write to standard output")
    }};
}
pub(crate) use say;
