//! Finds trouble in opensm's log.

/// The first error that contains nothing in `expected`.
pub(crate) fn first_error<'a>(log: &'a str, expected: &[String]) -> Option<&'a str> {
    let mut whole_lines = log.split_inclusive('\n').filter(|it| it.ends_with('\n'));
    let error = whole_lines.find(|line| {
        (line.contains("ERR ") || line.contains("Errors during initialization"))
            && !expected.iter().any(|text| line.contains(text))
    });
    error.map(str::trim_end)
}

#[cfg(test)]
mod tests {
    use super::first_error;

    const LOG: &str = "0x02 -> SUBNET UP\n0x01 -> log_send_error: ERR 5411: timeout\n\
                       0x80 -> Errors during initialization\n0x01 -> ERR 31";

    #[test]
    fn each_error_is_found_until_it_is_expected() {
        let expected = ["ERR 5411", "Errors during"].map(String::from);
        assert_eq!(
            [0, 1, 2].map(|count| first_error(LOG, &expected[..count])),
            [
                Some("0x01 -> log_send_error: ERR 5411: timeout"),
                Some("0x80 -> Errors during initialization"),
                None
            ]
        );
    }
}
