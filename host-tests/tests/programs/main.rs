//! The programs that every board runs.

mod ping;
mod selftest;
mod selftest_platforms;
