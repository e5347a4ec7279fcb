//! Options as people type them, in a file or after an image's name. Nothing here needs firmware.

use core::fmt::{self, Display, Write};
use core::str::FromStr;

use heapless::String;

pub(crate) const MOST_BYTES: usize = 4096;

pub(crate) type Text = String<MOST_BYTES>;
pub(crate) type Words<'a, 'b> = &'b mut dyn Iterator<Item = &'a str>;

/// What is wrong with the options.
#[derive(Debug)]
pub(crate) struct Fault(String<120, u8>);

/// An image's options.
pub(crate) trait Settings {
    /// Takes `word` and the value that follows it. False if the word means nothing here.
    fn take<'a>(&mut self, word: &'a str, rest: Words<'a, '_>) -> Result<bool, Fault>;
}

impl Fault {
    /// A message that is too long is cut short.
    pub(crate) fn new(message: impl Display) -> Self {
        let mut fault = Self(String::new());
        write!(fault, "{message}").ok();
        fault
    }
}

impl Write for Fault {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let mut shown = text
            .chars()
            .map(|it| if it.is_control() { '?' } else { it });
        shown.try_for_each(|it| self.0.push(it).map_err(|_| fmt::Error))
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The value of `option`, as `read` understands it.
pub(crate) fn value_by<'a, T>(
    option: &str,
    rest: Words<'a, '_>,
    wanted: &str,
    read: impl FnOnce(&'a str) -> Option<T>,
) -> Result<T, Fault> {
    let value = rest.next().filter(|word| !word.starts_with("--"));
    value
        .and_then(read)
        .ok_or_else(|| Fault::new(format_args!("{option}: give {wanted}")))
}

pub(crate) fn value<T: FromStr>(
    option: &str,
    rest: Words<'_, '_>,
    wanted: &str,
) -> Result<T, Fault> {
    value_by(option, rest, wanted, |word| word.parse().ok())
}

/// UTF-8, or UTF-16 with a byte order mark. What is neither becomes U+FFFD, which no option has.
pub(crate) fn decode(bytes: &[u8]) -> Result<Text, Fault> {
    match bytes {
        _ if bytes.len() > MOST_BYTES => Err(too_long()),
        [0xff, 0xfe, rest @ ..] => collect(utf16(rest, u16::from_le_bytes)),
        [0xfe, 0xff, rest @ ..] => collect(utf16(rest, u16::from_be_bytes)),
        _ if bytes.contains(&0) => Err(Fault::new("it is not text: save it as UTF-8")),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => collect(rest.utf8_chunks().flat_map(|chunk| {
            let invalid = chunk.invalid().first().map(|_| char::REPLACEMENT_CHARACTER);
            chunk.valid().chars().chain(invalid)
        })),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> impl Iterator<Item = char> {
    let units = bytes.as_chunks().0.iter().copied().map(unit);
    char::decode_utf16(units).map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER))
}

fn collect(mut characters: impl Iterator<Item = char>) -> Result<Text, Fault> {
    characters.try_fold(Text::new(), |mut text, character| {
        text.push(character).map_err(|_| too_long())?;
        Ok(text)
    })
}

fn too_long() -> Fault {
    Fault::new(format_args!("it is longer than {MOST_BYTES} bytes"))
}

/// Leaves out comments, quotes, the backslash that continues a line and DOS's end of file.
fn split(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.split(['\n', '\r', '\x1a']);
    lines
        .flat_map(|line| {
            line.split_whitespace()
                .take_while(|it| !it.starts_with('#'))
        })
        .flat_map(|word| word.splitn(if word.starts_with("--") { 2 } else { 1 }, '='))
        .map(|word| word.trim_matches(['"', '\'', '\u{201c}', '\u{201d}', '\u{feff}']))
        .filter(|&word| !word.is_empty() && word != "\\")
}

fn take(text: &str, into: &mut dyn Settings, is_foreign: fn(&str) -> bool) -> Result<(), Fault> {
    let mut words = split(text);
    while let Some(word) = words.next() {
        if !into.take(word, &mut words)? && !is_foreign(word) {
            return Err(Fault::new(format_args!("this image has no option {word}")));
        }
    }
    Ok(())
}

pub(crate) fn take_file(text: &str, into: &mut dyn Settings) -> Result<(), Fault> {
    take(text, into, |_| false)
}

/// A boot entry's data is UTF-16, and may lack the final zero. Other words than ours are the image's
/// name, or whatever the firmware keeps there.
pub(crate) fn take_command_line(bytes: &[u8], into: &mut dyn Settings) -> Result<(), Fault> {
    let line = collect(utf16(bytes, u16::from_le_bytes).take_while(|&it| it != '\0'))?;
    take(&line, into, |word| !word.starts_with('-'))
}
