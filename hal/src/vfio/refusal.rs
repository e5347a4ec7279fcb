//! Finds the cause of a refused mapping, for which the kernel gives only an error number.

use std::fs;
use std::ops::Range;
use std::vec::Vec;

use super::host::{Host, hex};
use crate::{DmaAccess, Error};

/// A mapping that was asked for.
pub(super) struct Attempt {
    pub(super) range: Range<usize>,
    /// The bytes that it would have locked.
    pub(super) locked: usize,
    pub(super) access: DmaAccess,
    /// How many other mappings exist.
    pub(super) mappings: usize,
}

pub(super) fn explain(host: &Host, attempt: &Attempt, errno: i32) -> Error {
    let cause = match errno {
        libc::ENOSPC => Some(Error::OutOfMappings {
            mappings: attempt.mappings,
        }),
        libc::ENOMEM => host.memlock().and_then(|memlock| {
            let needed = memlock.used + attempt.locked as u64;
            (needed > memlock.limit).then_some(Error::Memlock {
                needed,
                limit: memlock.limit,
            })
        }),
        libc::EFAULT => fs::read_to_string(host.path("proc/self/smaps"))
            .ok()
            .and_then(|maps| fault(&areas(&maps), attempt)),
        _ => None,
    };
    cause.unwrap_or(Error::Unpinnable {
        address: attempt.range.start,
        errno,
    })
}

/// One area of the address space.
struct Area<'a> {
    range: Range<usize>,
    permissions: &'a str,
    path: &'a str,
    /// Mapped by page frame number, with no page structures that could be pinned.
    raw_frames: bool,
}

fn areas(smaps: &str) -> Vec<Area<'_>> {
    let mut areas: Vec<Area> = Vec::new();
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        let first = words.next().unwrap_or_default();
        if let Some((Some(start), Some(end))) = first
            .split_once('-')
            .map(|(start, end)| (hex(start), hex(end)))
        {
            let (permissions, path) = (
                words.next().unwrap_or_default(),
                words.nth(3).unwrap_or_default(),
            );
            areas.push(Area {
                range: start as usize..end as usize,
                permissions,
                path,
                raw_frames: false,
            });
        } else if let ("VmFlags:", Some(area)) = (first, areas.last_mut()) {
            area.raw_frames = words.any(|flag| flag == "pf");
        }
    }
    areas
}

/// What is wrong with the range, certain causes before likely ones.
fn fault(areas: &[Area], attempt: &Attempt) -> Option<Error> {
    let writes = attempt.access == DmaAccess::ReadWrite;
    let (mut address, mut likely) = (attempt.range.start, None);
    while address < attempt.range.end {
        let readable =
            |area: &&Area| area.range.contains(&address) && area.permissions.starts_with('r');
        let Some(area) = areas.iter().find(readable) else {
            return Some(Error::NotMapped { address });
        };
        if writes && !area.permissions.contains('w') {
            return Some(Error::ReadOnly { address });
        }
        if area.raw_frames {
            likely = likely.or(Some(Error::DriverMemory { address }));
        } else if area.path.starts_with('/') && area.permissions.ends_with('s') {
            likely = likely.or(Some(Error::FileMemory { address }));
        }
        address = area.range.end;
    }
    likely
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    const SMAPS: &str = "\
1000-3000 rw-p 00000000 00:00 0
VmFlags: rd wr mr mw me ac
3000-4000 r--p 00000000 fe:00 12   /usr/bin/program
VmFlags: rd mr mw me
4000-5000 ---p 00000000 00:00 0
8000-9000 rw-s 00000000 00:05 99   /dev/camera
Size:                  4 kB
VmFlags: rd wr sh mr mw me ms pf io de dd
9000-a000 rw-s 00000000 fe:00 13   /var/data
VmFlags: rd wr sh mr mw me ms
";

    fn explained(range: Range<usize>, access: DmaAccess, errno: i32) -> Error {
        let root = tempfile::tempdir().unwrap();
        let own = root.path().join("proc/self");
        fs::create_dir_all(&own).unwrap();
        fs::write(own.join("smaps"), SMAPS).unwrap();
        fs::write(
            own.join("status"),
            "VmLck:\t   16384 kB\nCapEff:\t0000000000000000\n",
        )
        .unwrap();
        fs::write(
            own.join("limits"),
            "Max locked memory  20971520  20971520  bytes\n",
        )
        .unwrap();
        explain(
            &Host::at(root.path()),
            &Attempt {
                locked: range.len(),
                range,
                access,
                mappings: 65535,
            },
            errno,
        )
    }

    #[test]
    fn a_bad_address_is_traced_to_the_first_page_at_fault() {
        use DmaAccess::{Read, ReadWrite};
        for (range, access, cause) in [
            (
                0x1001..0x4000,
                ReadWrite,
                Error::ReadOnly { address: 0x3000 },
            ),
            (0x1001..0x5000, Read, Error::NotMapped { address: 0x4000 }),
            (0x7fff..0x9000, Read, Error::NotMapped { address: 0x7fff }),
            (0x8000..0xb000, Read, Error::NotMapped { address: 0xa000 }),
            (
                0x8010..0x9000,
                ReadWrite,
                Error::DriverMemory { address: 0x8010 },
            ),
            (
                0x9000..0xa000,
                ReadWrite,
                Error::FileMemory { address: 0x9000 },
            ),
            (
                0x1000..0x2000,
                Read,
                Error::Unpinnable {
                    address: 0x1000,
                    errno: libc::EFAULT,
                },
            ),
        ] {
            assert_eq!(explained(range, access, libc::EFAULT), cause);
        }
    }

    #[test]
    fn a_driver_s_memory_is_refused_with_both_cures() {
        let message = explained(0x8000..0x9000, DmaAccess::Read, libc::EFAULT).to_string();
        assert!(
            message.contains("vm_insert_page") && message.contains("allocate"),
            "{message}"
        );
    }

    #[test]
    fn the_memlock_limit_and_the_mapping_limit_are_different_errors() {
        let refusal = |bytes, errno| explained(0..bytes, DmaAccess::Read, errno);
        assert_eq!(
            refusal(8 << 20, libc::ENOMEM),
            Error::Memlock {
                needed: 24 << 20,
                limit: 20 << 20
            }
        );
        assert_eq!(
            refusal(8 << 20, libc::ENOSPC),
            Error::OutOfMappings { mappings: 65535 }
        );
        assert_eq!(
            refusal(4096, libc::ENOMEM),
            Error::Unpinnable {
                address: 0,
                errno: libc::ENOMEM
            }
        );
    }
}
