//! Wrapping any text into lines that survive mail.

use core::fmt::{self, Display, Write};

/// With the `# ` before it, a line has 76 characters at most.
const WIDTH: usize = 74;
const INDENT: &str = "  ";

struct Wrapper<'a> {
    line: heapless::String<{ WIDTH + 1 }>,
    emit: &'a mut dyn FnMut(&str),
}

pub(super) fn wrap(text: &dyn Display, emit: &mut dyn FnMut(&str)) {
    let line = heapless::String::new();
    let mut wrapper = Wrapper { line, emit };
    // Only `text` can fail, and what it has written by then is still worth having.
    _ = writeln!(wrapper, "{text}");
}

impl Wrapper<'_> {
    fn break_line(&mut self) -> fmt::Result {
        let full = core::mem::take(&mut self.line);
        let blank = full.rfind(' ').filter(|&at| at > INDENT.len());
        let (first, rest) = full.split_at(blank.unwrap_or(WIDTH));
        (self.emit)(first.trim_end());
        write!(self.line, "{INDENT}{}", rest.trim_start())
    }
}

impl Write for Wrapper<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for letter in text.chars() {
            match letter {
                '\n' => (self.emit)(core::mem::take(&mut self.line).trim_end()),
                ' '..='~' => self.line.write_char(letter)?,
                _ => self.line.write_char('?')?,
            }
            if self.line.len() > WIDTH {
                self.break_line()?;
            }
        }
        Ok(())
    }
}
