//! Captures for Wireshark.
//!
//! The pcap link type is ERF, the only one for native InfiniBand that Wireshark decodes unaided.
//! ERF records carry Ethernet too, so one file serves a fabric with both.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::Duration;

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::{DataLink, PcapError, TsResolution};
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

pub(super) struct Capture {
    /// Unbuffered, so that the file is whole however the program ends.
    writer: PcapWriter<File>,
    failure: Option<io::Error>,
}

fn io_error(error: PcapError) -> io::Error {
    match error {
        PcapError::IoError(error) => error,
        other => io::Error::other(other),
    }
}

impl Capture {
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let header = PcapHeader {
            datalink: DataLink::ERF,
            snaplen: SNAPSHOT_LENGTH,
            ts_resolution: TsResolution::NanoSecond,
            ..PcapHeader::default()
        };
        let writer = PcapWriter::with_header(File::create(path)?, header).map_err(io_error)?;
        Ok(Self {
            writer,
            failure: None,
        })
    }

    pub(super) fn record(&mut self, at: Duration, direction: Direction, frame: &Frame) {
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
        let record = [header.as_bytes(), padding, bytes, checksum].concat();
        let packet = PcapPacket::new(at, record.len() as u32, &record);
        self.failure = self.writer.write_packet(&packet).err().map(io_error);
    }

    pub(super) fn finish(self) -> io::Result<()> {
        self.failure.map_or(Ok(()), Err)
    }
}
