//! Which disk to boot from, and how.

use core::time::Duration;

use bareverbs_storage::{Name, Url};
use heapless::String;

use crate::common::port::PortOptions;
use crate::common::words::{Fault, Settings, Words, value, value_by};

/// Where the specification has a disk keep the loader that needs no boot entry.
const DEFAULT_LOADER: &str = r"\EFI\BOOT\BOOTX64.EFI";

type Word = String<255>;

#[derive(Debug)]
pub(crate) struct BootOptions {
    pub(crate) card: PortOptions,
    pub(crate) url: Option<Url>,
    pub(crate) host_name: Option<Name>,
    pub(crate) chap_user: Option<Word>,
    pub(crate) secret_file: Option<Word>,
    /// How long to wait for the target: at first, and whenever it is lost.
    pub(crate) timeout: Duration,
    loader: Option<Word>,
}

impl BootOptions {
    pub(crate) fn new() -> Self {
        Self {
            card: PortOptions::new(),
            url: None,
            host_name: None,
            chap_user: None,
            secret_file: None,
            timeout: Duration::from_secs(120),
            loader: None,
        }
    }

    pub(crate) fn loader(&self) -> &str {
        self.loader.as_deref().unwrap_or(DEFAULT_LOADER)
    }
}

impl Settings for BootOptions {
    fn take<'a>(&mut self, word: &'a str, rest: Words<'a, '_>) -> Result<bool, Fault> {
        match word {
            "--host-name" => self.host_name = Some(value(word, rest, "an IQN or NQN")?),
            "--chap-user" => self.chap_user = Some(value(word, rest, "a user's name")?),
            "--secret-file" => self.secret_file = Some(value_by(word, rest, "a file", path)?),
            "--loader" => self.loader = Some(value_by(word, rest, "a file on the disk", path)?),
            "--timeout" => self.timeout = value_by(word, rest, "a time such as 90s or 5m", time)?,
            _ if word.contains("://") => {
                // The URL is not repeated, in case someone has put a secret in it.
                let refuse = |why| Fault::new(format_args!("the disk's URL: {why}"));
                self.url = Some(word.parse().map_err(refuse)?);
            }
            _ => return self.card.take(word, rest),
        }
        Ok(true)
    }
}

/// With the firmware's separator.
fn path(word: &str) -> Option<Word> {
    word.chars().try_fold(Word::new(), |mut path, it| {
        path.push(if it == '/' { '\\' } else { it }).ok()?;
        Some(path)
    })
}

fn time(word: &str) -> Option<Duration> {
    let (number, unit) = match word.strip_suffix('m') {
        Some(minutes) => (minutes, 60),
        None => (word.strip_suffix('s').unwrap_or(word), 1),
    };
    let count = number.parse::<u16>().ok().filter(|&it| it > 0)?;
    Some(Duration::from_secs(u64::from(count) * unit))
}
