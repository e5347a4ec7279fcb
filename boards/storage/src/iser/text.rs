//! iSCSI's text: pairs of the form `key=value`, each ended by a zero.

use core::fmt;

use crate::session::Context;
use crate::{Error, Name, Protocol};

/// The most text in one PDU of a login or of a discovery session.
pub(super) const LONGEST_TEXT: usize = 8192;

pub(super) fn pairs(text: &[u8]) -> impl Iterator<Item = Result<(&[u8], &[u8]), Error>> {
    let pairs = text.split(|&byte| byte == 0).filter(|it| !it.is_empty());
    pairs.map(|pair| {
        let equals = pair.iter().position(|&byte| byte == b'=');
        let equals = equals.ok_or(Error::Protocol("a text key without a value"))?;
        Ok((&pair[..equals], &pair[equals + 1..]))
    })
}

/// Writes pairs to the start of a slice.
pub(super) struct Writer<'a> {
    bytes: &'a mut [u8],
    pub(super) len: usize,
}

impl<'a> Writer<'a> {
    pub(super) fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, len: 0 }
    }

    pub(super) fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let room = self.bytes.get_mut(self.len..self.len + bytes.len());
        room.ok_or(TOO_MUCH_TEXT)?.copy_from_slice(bytes);
        self.len += bytes.len();
        Ok(())
    }

    pub(super) fn pair(
        &mut self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<(), Error> {
        let parts = [key.as_ref(), b"=", value.as_ref(), b"\0"];
        parts.into_iter().try_for_each(|part| self.append(part))
    }

    pub(super) fn formatted(&mut self, key: &str, value: fmt::Arguments<'_>) -> Result<(), Error> {
        fmt::write(self, format_args!("{key}={value}\0")).map_err(|_| TOO_MUCH_TEXT)
    }
}

pub(super) const TOO_MUCH_TEXT: Error = Error::Protocol("more text than was agreed");

impl fmt::Write for Writer<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.append(text.as_bytes()).map_err(|_| fmt::Error)
    }
}

/// Reads the answer to `SendTargets`: each name, followed by its addresses if it has others.
#[derive(Default)]
pub(super) struct Targets {
    current: Option<Name>,
    has_address: bool,
}

impl Targets {
    /// Takes the whole pairs among `len` bytes of the scratch memory. Moves the rest to its start,
    /// and says how long that is.
    pub(super) fn read(
        &mut self,
        cx: &mut Context<'_>,
        len: usize,
        is_last: bool,
    ) -> Result<usize, Error> {
        let Context {
            scratch,
            nexus,
            found,
            ..
        } = cx;
        let last_zero = scratch[..len].iter().rposition(|&byte| byte == 0);
        let whole = if is_last { len } else { last_zero.unwrap_or(0) };
        let mut report = |name: Option<Name>, address| {
            name.into_iter()
                .for_each(|name| found(nexus.url.with_target(name, address)));
        };
        for pair in pairs(&scratch[..whole]) {
            match pair? {
                (b"TargetName", name) => {
                    let name = Name::new(name).map_err(|_| Error::Protocol("a malformed name"))?;
                    let last = self.current.replace(name).filter(|_| !self.has_address);
                    report(last, nexus.url.address);
                    self.has_address = false;
                }
                (b"TargetAddress", portal) => {
                    // The portal group follows a comma. A host name cannot be looked up here.
                    let address = str::from_utf8(portal)
                        .ok()
                        .and_then(|it| it.split(',').next());
                    if let Some(address) = address.and_then(|it| Protocol::Iser.address(it)) {
                        report(self.current.clone(), address);
                        self.has_address = true;
                    }
                }
                _ => {}
            }
        }
        if is_last && !self.has_address {
            report(self.current.take(), nexus.url.address);
        }
        scratch.copy_within(whole..len, 0);
        Ok(len - whole)
    }
}
