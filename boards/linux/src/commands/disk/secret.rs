//! Where the CHAP secret comes from. No message quotes it.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bareverbs_storage::Chap;

use crate::mistake::Mistake;
use crate::output::shown;

const VARIABLE: &str = "BAREVERBS_CHAP_SECRET";
const LONGEST_FILE: usize = 4096;

/// The secret in `file`, or else in the environment.
pub(super) fn find(file: Option<&Path>) -> Result<Vec<u8>> {
    let Some(path) = file else {
        let secret = env::var_os(VARIABLE);
        let secret = secret
            .ok_or_else(|| Mistake(format!("--chap-user needs --secret-file or ${VARIABLE}")))?;
        return only_line(secret.as_encoded_bytes())
            .with_context(|| format!("cannot use ${VARIABLE}"));
    };
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(LONGEST_FILE as u64 + 1).read_to_end(&mut bytes));
    (read.map_err(Into::into).and_then(|_| only_line(&bytes)))
        .with_context(|| format!("cannot read a secret from {}", shown(path)))
}

fn only_line(bytes: &[u8]) -> Result<Vec<u8>> {
    ensure!(bytes.len() <= LONGEST_FILE, "it is too long for one");
    Ok(Chap::secret_in(&encoding_rs::UTF_8.decode(bytes).0)?.into())
}

#[test]
fn a_secret_reads_the_same_however_it_was_saved() {
    let utf16 = "\u{feff}sésame 1\r\n".encode_utf16();
    let utf16: Vec<_> = utf16.flat_map(u16::to_le_bytes).collect();
    let saved = ["sésame 1", "sésame 1\n", "\u{feff}sésame 1 \r\n\r\n"].map(str::as_bytes);
    for bytes in saved.into_iter().chain([&utf16[..]]) {
        assert_eq!(only_line(bytes).unwrap(), "sésame 1".as_bytes());
    }
    for (bytes, cause) in [
        (&b" \n"[..], "empty"),
        (b"user\nsecret\n", "more than one line"),
        (b"s\xe9same", "not text"),
        (b"s\0e\0", "not text"),
        (&[b'a'; 5000], "too long"),
    ] {
        assert!(only_line(bytes).unwrap_err().to_string().contains(cause));
    }
}
