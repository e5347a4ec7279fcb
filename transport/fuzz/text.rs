//! Addresses and numbers as people write them: what parses is shown so that it reads back.

extern crate std;

use core::fmt::{Debug, Display};
use core::str::FromStr;
use std::string::{String, ToString};
use std::vec::Vec;

use bareverbs_hal::PciAddress;
use bareverbs_mlx4::{Gid, Guid, Lid, MacAddress, Mtu, PKey, PortNumber, Qpn, RemoteKey};

use crate::{Address, IpAddress};

fn reads_back<T: FromStr<Err: Display> + Display + Debug + PartialEq>(text: &str) -> usize {
    match text.parse::<T>() {
        Ok(value) => {
            assert_eq!(value.to_string().parse().ok(), Some(value), "{text:?}");
            1
        }
        Err(error) => {
            let error = error.to_string();
            assert!(!error.is_empty() && !error.contains(char::is_control));
            0
        }
    }
}

pub(super) fn run(input: &[u8]) -> usize {
    let readers = [
        reads_back::<Address>,
        reads_back::<IpAddress>,
        reads_back::<Gid>,
        reads_back::<Guid>,
        reads_back::<MacAddress>,
        reads_back::<Lid>,
        reads_back::<Qpn>,
        reads_back::<PKey>,
        reads_back::<RemoteKey>,
        reads_back::<Mtu>,
        reads_back::<PortNumber>,
        reads_back::<PciAddress>,
    ];
    let text = String::from_utf8_lossy(input);
    readers.iter().map(|read| read(&text)).sum()
}

pub(super) fn seeds() -> Vec<Vec<u8>> {
    [
        "10.0.0.2:7471/tcp",
        "[fe80::2:c903:1b:9f11]:7/ipoib",
        "ip:[fe80::1]:7471/udp",
        "[::ffff:10.0.0.2]:1",
        "gid:[fec0::1]:0x7/ib",
        "fe80:0000:0000:0000:0002:c903:001b:9f11:7",
        "0xfe800000000000000002c903001b9f11:7",
        "service:0x1234@fe80::2:c903:1b:9f11",
        "10.0.0.1/24",
        "fd00::1/64",
        "0002:c903:001b:9f11",
        "02:00:00:00:00:01",
        "0000:03:00.0",
        "0x1234",
        "4096",
        "2",
    ]
    .map(Vec::from)
    .into()
}
