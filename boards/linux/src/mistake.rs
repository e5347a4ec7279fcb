//! Mistakes on the command line that clap cannot see. They end with the same status as its own.

/// Arguments that can never work, whatever the card and the files.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Mistake(pub(crate) String);

/// Like `anyhow::bail`, for a [`Mistake`].
macro_rules! refuse {
    ($($message:tt)+) => {
        anyhow::bail!($crate::mistake::Mistake(format!($($message)+)))
    };
}

/// Like `anyhow::ensure`, for a [`Mistake`].
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        anyhow::ensure!($condition, $crate::mistake::Mistake(format!($($message)+)))
    };
}

pub(crate) use {refuse, require};
