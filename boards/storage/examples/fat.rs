//! Reads a file from a FAT volume on a remote disk.
//!
//! `read_file` needs no heap, and runs unchanged in firmware. The rest puts a volume on a mock
//! target, at the other end of a simulated cable.

use std::error::Error;
use std::io::{Cursor, Write};

use bareverbs::{Config, Node, Platform};
use bareverbs_mock_targets::{HOST, Server, Storage};
use bareverbs_sim::{CardType, Simulation};
use bareverbs_storage::{BlockDevice, Disk, Options, Url};
use embedded_sdmmc::{Mode, TimeSource, Timestamp, VolumeIdx, VolumeManager};

type FatError = embedded_sdmmc::Error<bareverbs_storage::Error>;

const MESSAGE: &str = "Hello from a remote disk\n";

/// Only files that are written need the time.
struct NoClock;

impl TimeSource for NoClock {
    fn get_timestamp(&self) -> Timestamp {
        Timestamp::from_fat(0, 0)
    }
}

/// Reads the start of a file in the first partition's root folder.
fn read_file<P: Platform>(
    node: &mut Node<P>,
    url: &Url,
    name: &str,
    into: &mut [u8],
) -> Result<usize, FatError> {
    let mut disk = Disk::open(node, url, &Options::new().staging(4096))?;
    let len = {
        let volumes = VolumeManager::new(BlockDevice::new(&mut disk, node), NoClock);
        let volume = volumes.open_volume(VolumeIdx(0))?;
        let root = volume.open_root_dir()?;
        root.open_file_in_dir(name, Mode::ReadOnly)?.read(into)?
    };
    disk.close(node)?;
    Ok(len)
}

/// A partition table, and one FAT16 volume from the second block on.
fn image() -> std::io::Result<Vec<u8>> {
    const BLOCKS: u32 = 8192;
    let mut image = vec![0; (1 + BLOCKS as usize) * 512];
    let entry = [
        [0; 4],
        [0x0e, 0, 0, 0],
        1u32.to_le_bytes(),
        BLOCKS.to_le_bytes(),
    ];
    image[446..462].copy_from_slice(entry.as_flattened());
    image[510..512].copy_from_slice(&[0x55, 0xaa]);
    let format = fatfs::FormatVolumeOptions::new().bytes_per_cluster(512);
    fatfs::format_volume(Cursor::new(&mut image[512..]), format)?;
    let volume = fatfs::FileSystem::new(Cursor::new(&mut image[512..]), fatfs::FsOptions::new())?;
    volume
        .root_dir()
        .create_file("HELLO.TXT")?
        .write_all(MESSAGE.as_bytes())?;
    volume.unmount()?;
    Ok(image)
}

fn fetch() -> Result<String, Box<dyn Error>> {
    let sim = Simulation::new(1);
    let [near, far] = [(); 2].map(|()| sim.add_card(CardType::ConnectX3));
    sim.connect(&near, &far);
    let mut server = Server::start(&far, Storage::default());
    server.storage.unit().write(0, &image()?);

    let url = format!("nvme+rdma://10.0.0.1/{}/1", Storage::NAME).parse()?;
    let (address, mut text) = (HOST.parse()?, [0; 100]);
    let len = server.beside(&sim, || {
        let mut node = Node::start(near.platform(), &Config::minimal())?;
        node.wait_active(std::time::Duration::from_secs(30))?;
        node.add_address(address)?;
        Ok::<_, bareverbs::Error>(read_file(&mut node, &url, "HELLO.TXT", &mut text))
    })??;
    Ok(str::from_utf8(&text[..len])?.into())
}

fn main() -> Result<(), Box<dyn Error>> {
    print!("{}", fetch()?);
    Ok(())
}

#[test]
fn the_file_is_read_as_it_was_written() {
    assert_eq!(fetch().unwrap(), MESSAGE);
}
