//! A file's name, which is never a path.

use core::fmt;

/// Why some bytes are no [`Name`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BadName {
    /// It is empty, `.` or `..`.
    #[error("it names no file")]
    NoFile,
    /// It is longer than [`Name::MAX_LEN`].
    #[error("it is longer than {} bytes", Name::MAX_LEN)]
    TooLong,
    /// It has a slash or a backslash.
    #[error("it contains a path separator")]
    Separator,
    /// It has an ASCII control character.
    #[error("it contains a control character")]
    Control,
}

/// A plain file name: joined to a folder, it stays in that folder. It is displayed escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(heapless::Vec<u8, { Name::MAX_LEN }>);

impl Name {
    /// The longest name, in bytes.
    pub const MAX_LEN: usize = 255;

    /// Checks `bytes`, which need not be UTF-8.
    pub fn new(bytes: &[u8]) -> Result<Self, BadName> {
        if matches!(bytes, b"" | b"." | b"..") {
            Err(BadName::NoFile)
        } else if bytes.iter().any(|byte| matches!(byte, b'/' | b'\\')) {
            Err(BadName::Separator)
        } else if bytes.iter().any(u8::is_ascii_control) {
            Err(BadName::Control)
        } else {
            heapless::Vec::from_slice(bytes)
                .map(Self)
                .map_err(|_| BadName::TooLong)
        }
    }

    /// The name itself.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(&self.0).fmt(f)
    }
}

/// Displays any bytes without anything that a terminal would act on.
#[derive(Clone, Copy, Debug)]
pub struct Escaped<'a>(pub &'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const QUOTES: [char; 2] = ['\'', '"'];
        for chunk in self.0.utf8_chunks() {
            for piece in chunk.valid().split_inclusive(QUOTES) {
                let (text, quote) = piece.split_at(piece.trim_end_matches(QUOTES).len());
                write!(f, "{}{quote}", text.escape_debug())?;
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_no_name() {
        for (bytes, reason) in [
            (&b""[..], BadName::NoFile),
            (b".", BadName::NoFile),
            (b"..", BadName::NoFile),
            (b"../x", BadName::Separator),
            (b"/etc/passwd", BadName::Separator),
            (b"a\\b", BadName::Separator),
            (b"a\0b", BadName::Control),
            (b"\x1b[2J", BadName::Control),
            (&[b'a'; 256], BadName::TooLong),
        ] {
            assert_eq!(Name::new(bytes), Err(reason));
        }
    }

    #[test]
    fn a_name_is_shown_without_anything_a_terminal_would_act_on() {
        let name = Name::new(b"it's \xc3\xa9\xc2\x9b\xe2\x80\xae\xff").unwrap();
        let shown: heapless::String<64> = heapless::format!("{name}").unwrap();
        assert_eq!(shown, "it's é\\u{9b}\\u{202e}\\xff");
        let accented: heapless::String<64> =
            heapless::format!("{}", Escaped("e\u{301}\n".as_bytes())).unwrap();
        assert_eq!(accented, "e\u{301}\\n");
    }
}
