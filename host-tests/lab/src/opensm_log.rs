//! Finds trouble in opensm's log.

use std::collections::HashSet;

/// What the callers of a failed send log next.
const ECHOES: [&str; 2] = ["ERR 4C04", "ERR 3E03"];

/// The first error that contains nothing in `expected`.
pub(crate) fn first_error<'a>(log: &'a str, expected: &[String]) -> Option<&'a str> {
    let mut whole_lines = log.split_inclusive('\n').filter(|it| it.ends_with('\n'));
    let mut threads_to_echo = HashSet::new();
    let error = whole_lines.find(|line| {
        let thread = line.split(['[', ']']).nth(1);
        if is_second_answer(line) {
            threads_to_echo.insert(thread);
            return false;
        }
        let is_echo = threads_to_echo.remove(&thread) && ECHOES.iter().any(|it| line.contains(it));
        (line.contains("ERR ") || line.contains("Errors during initialization"))
            && !is_echo
            && !expected.iter().any(|text| line.contains(text))
    });
    error.map(str::trim_end)
}

/// A slow opensm finds a query and its repeat waiting, Linux's as well as ours, and answers both.
/// `ib_umad` refuses an answer, with EINVAL, while it is still sending one with that transaction ID.
fn is_second_answer(line: &str) -> bool {
    let parts = ["ERR 5430", "Method 0x81", "(Invalid argument)"];
    parts.iter().all(|it| line.contains(it))
}

#[cfg(test)]
mod tests {
    use super::first_error;

    const LOG: &str = "0x02 -> SUBNET UP\n0x01 -> log_send_error: ERR 5411: timeout\n\
                       0x80 -> Errors during initialization\n0x01 -> ERR 31";
    const SECOND: &str = "ERR 5430: Send p_madw = 0x7f of size 120, Class 0x3, Method 0x81, \
                          Attr 0x35, TID 0x3f5f2212d failed -5 (Invalid argument)\n";

    #[test]
    fn only_a_second_answer_may_fail_to_be_sent() {
        assert_eq!(first_error(SECOND, &[]), None);
        for other in [("0x81,", "0x1,"), ("Invalid argument", "No such device")] {
            assert!(first_error(&SECOND.replace(other.0, other.1), &[]).is_some());
        }
    }

    #[test]
    fn an_echo_is_passed_over_only_as_the_next_line_of_a_second_answers_thread() {
        let line = |thread, text| format!("Jan 01 00:00:07 250113 [{thread}] 0x01 -> {text}");
        let [a, b] = ["F6FFD6C0", "F77FE6C0"];
        for echo in ["ERR 4C04: send failed\n", "ERR 3E03: MAD send failed\n"] {
            for (lines, passes) in [
                (&[(a, SECOND), (a, echo)][..], true),
                (&[(a, SECOND), (b, SECOND), (a, echo), (b, echo)], true),
                (&[(a, echo)], false),
                (&[(a, SECOND), (b, echo)], false),
                (&[(a, SECOND), (a, echo), (a, echo)], false),
                (&[(a, SECOND), (a, "SUBNET UP\n"), (a, echo)], false),
                (&[(a, SECOND), (a, "ERR 5411: timeout\n")], false),
            ] {
                let log: String = lines.iter().map(|it| line(it.0, it.1)).collect();
                let last = log.lines().last().filter(|_| !passes);
                assert_eq!(first_error(&log, &[]), last, "{log}");
            }
        }
    }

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
