//! Captures for Wireshark.
//!
//! The pcap link type is ERF, the only one for native InfiniBand that Wireshark decodes unaided.
//! ERF records carry Ethernet too, so one file serves a fabric with both.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use pcap_file::pcap::PcapHeader;
use pcap_file::{DataLink, Endianness, PcapError, TsResolution};
use zerocopy::{Immutable, IntoBytes, big_endian, little_endian};

use super::Direction;
use crate::LinkLayer;
use crate::wire::{Frame, vcrc};

const ERF_ETHERNET: u8 = 2;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 1 << 2;
const ERF_ETHERNET_PADDING: [u8; 2] = [0; 2];
const SNAPSHOT_LENGTH: u32 = u16::MAX as u32;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct ErfHeader {
    /// Seconds, with 32 bits of fraction.
    timestamp: little_endian::U64,
    kind: u8,
    /// The low two bits name the interface.
    flags: u8,
    record_length: big_endian::U16,
    lost: big_endian::U16,
    wire_length: big_endian::U16,
}

pub(crate) struct Capture {
    /// Each record is one write, so that the file is whole however the program ends, and whoever
    /// else adds to it.
    file: File,
    failure: Option<io::Error>,
}

fn io_error(error: PcapError) -> io::Error {
    match error {
        PcapError::IoError(error) => error,
        other => io::Error::other(other),
    }
}

/// Not by the C library, where a thread that holds the cards could be cancelled.
fn write_all(file: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::retry_on_intr(|| rustix::io::write(file, bytes))?..];
    }
    Ok(())
}

impl Capture {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let capture = Self::in_file(File::create(path)?);
        capture.write_header().map(|()| capture)
    }

    fn in_file(file: File) -> Self {
        Self {
            file,
            failure: None,
        }
    }

    /// Opens a capture that processes share, each holding a shared lock. If nobody does yet, an
    /// old one is emptied unless it is to be `kept`.
    #[cfg(target_os = "linux")]
    fn open_shared(path: &Path, kept: bool) -> io::Result<Self> {
        let capture = Self::in_file(File::options().append(true).create(true).open(path)?);
        let file = &capture.file;
        if file.try_lock().is_ok() {
            if !kept && file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            if file.metadata()?.len() == 0 {
                capture.write_header()?;
            }
        }
        file.lock_shared().map(|()| capture)
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn begin_sharing(path: &Path) -> io::Result<File> {
        Self::open_shared(path, false).map(|capture| capture.file)
    }

    /// Adds to a shared capture, and says which file that is.
    #[cfg(target_os = "linux")]
    pub(crate) fn share(path: &Path) -> io::Result<(Self, [u64; 2])> {
        use std::os::unix::fs::MetadataExt;
        let capture = Self::open_shared(path, true)?;
        let file = capture.file.metadata()?;
        Ok((capture, [file.dev(), file.ino()]))
    }

    fn write_header(&self) -> io::Result<()> {
        let header = PcapHeader {
            datalink: DataLink::ERF,
            snaplen: SNAPSHOT_LENGTH,
            ts_resolution: TsResolution::NanoSecond,
            endianness: Endianness::Little,
            ..PcapHeader::default()
        };
        header.write_to(&mut &self.file).map(drop).map_err(io_error)
    }

    pub(crate) fn record(&mut self, at: Duration, direction: Direction, frame: &Frame) {
        if self.failure.is_some() {
            return;
        }
        let bytes = &frame.bytes[..];
        let (kind, padding, checksum): (_, &[u8], &[u8]) = match frame.layer {
            LinkLayer::InfiniBand => (ERF_INFINIBAND, &[], &vcrc(bytes)),
            LinkLayer::Ethernet => (
                ERF_ETHERNET,
                &ERF_ETHERNET_PADDING,
                &crc32fast::hash(bytes).to_le_bytes(),
            ),
        };
        let wire_length = bytes.len() + checksum.len();
        let header = ErfHeader {
            timestamp: (((at.as_nanos() << u32::BITS) / Duration::from_secs(1).as_nanos()) as u64)
                .into(),
            kind,
            flags: ERF_VARYING_LENGTH | direction as u8,
            record_length: ((size_of::<ErfHeader>() + padding.len() + wire_length) as u16).into(),
            lost: 0.into(),
            wire_length: (wire_length as u16).into(),
        };
        let length = u32::from(header.record_length.get());
        let prefix = [at.as_secs() as u32, at.subsec_nanos(), length, length];
        let prefix = prefix.map(little_endian::U32::new);
        let record = [
            prefix.as_bytes(),
            header.as_bytes(),
            padding,
            bytes,
            checksum,
        ]
        .concat();
        self.failure = write_all(&self.file, &record).err();
    }

    pub(super) fn finish(self) -> io::Result<()> {
        self.failure.map_or(Ok(()), Err)
    }
}
