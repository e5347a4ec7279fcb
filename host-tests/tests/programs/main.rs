//! The programs that every board runs.

mod ping;
mod report;
mod selftest;
mod selftest_platforms;
