//! Finds trouble in a guest's console, where each message starts with its level: `<4>[1.2] text`.

/// What the guest's agent logs when it takes commands. Earlier messages are not about a card.
pub(crate) const READY: &str = "lab: ready";
const WARNING_LEVEL: u8 = 4;

/// The first message after boot that is a warning or worse, and contains nothing in `expected`.
pub(crate) fn first_warning<'a>(console: &'a str, expected: &[String]) -> Option<&'a str> {
    let (_, after_boot) = console.split_once(READY)?;
    let mut whole_lines = after_boot
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    let warning = whole_lines.find(|line| {
        level(line).is_some_and(|level| level <= WARNING_LEVEL)
            && !expected.iter().any(|text| line.contains(text))
    });
    warning.map(str::trim_end)
}

fn level(line: &str) -> Option<u8> {
    line.strip_prefix('<')?.split_once('>')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::first_warning;

    const CONSOLE: &str = "<4>[0.1] no microcode\n<14>[2.0] lab: ready\n<6>[3.0] mlx4_core: up\n\
                           <3>[4.0] DMAR: [DMA Write] fault\r\n<4>[5.0] half a li";

    #[test]
    fn an_error_after_boot_is_found() {
        let found = first_warning(CONSOLE, &[]);
        assert_eq!(found, Some("<3>[4.0] DMAR: [DMA Write] fault"));
    }

    #[test]
    fn an_expected_message_is_passed_over() {
        assert_eq!(first_warning(CONSOLE, &["DMAR".into()]), None);
    }
}
