//! The PCI Express settings that vfio-pci keeps virtual, so that only the kernel can restore them.

use crate::{Error, find_express};

const DEVICE_CONTROL: u16 = 0x08;

/// The sizes in Device Control, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sizes {
    pub(super) payload: u16,
    read_request: u16,
}

impl Sizes {
    /// What PCI Express has every function start from.
    pub(super) const AFTER_RESET: Self = Self {
        payload: 128,
        read_request: 512,
    };

    /// What the host has chosen, through `read` of configuration space.
    pub(super) fn read(mut read: impl FnMut(u16) -> Result<u32, Error>) -> Result<Self, Error> {
        let Some(express) = find_express(&mut read)? else {
            return Ok(Self::AFTER_RESET);
        };
        let control = read(express + DEVICE_CONTROL)?;
        let size = |shift: u32| 128 << (control >> shift & 0b111);
        Ok(Self {
            payload: size(5),
            read_request: size(12),
        })
    }
}

#[test]
fn the_sizes_are_found_along_the_chain_of_capabilities() {
    let sizes = |last: u32, control: u32| {
        Sizes::read(|offset| {
            Ok(match offset {
                0x34 => 0x40,
                0x40 => 0x0003_9c01,
                0x9c => 0x007f_6011,
                0x60 => last,
                0x68 => control,
                _ => panic!("{offset:#x} was read"),
            })
        })
    };
    let large = Sizes {
        payload: 256,
        read_request: 4096,
    };
    assert_eq!(sizes(0x0002_0010, 0x0009_502e), Ok(large));
    assert_eq!(sizes(0x0002_0010, 0x2000), Ok(Sizes::AFTER_RESET));
    for without_express in [0x0009, 0x4009] {
        assert_eq!(sizes(without_express, 0x5020), Ok(Sizes::AFTER_RESET));
    }
}
