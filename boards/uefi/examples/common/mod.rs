//! What the images share: their start and end, their card and their options.

pub(crate) mod port;
pub(crate) mod words;

use core::fmt::Display;
use core::time::Duration;

use bareverbs::driver::Model;
use bareverbs::hal::PciAddress;
use bareverbs_uefi::Stick;
use uefi::proto::loaded_image::LoadedImage;
use uefi::{Handle, Status, boot, println};

use self::words::{MOST_BYTES, Settings, Text};

const FILE: &str = "bareverbs.txt";
/// Codes below this are the firmware's own.
const WATCHDOG_CODE: u64 = 0x1_0000;
/// The boot manager clears the screen as soon as the image ends.
const READING_TIME: Duration = Duration::from_secs(30);

/// Runs an image, which has printed the cause if it fails.
pub(crate) fn main(run: fn() -> Result<Status, Reported>) -> Status {
    // Otherwise the firmware resets the machine after five minutes.
    boot::set_watchdog_timer(0, WATCHDOG_CODE, None).ok();
    run().unwrap_or_else(|Reported| {
        boot::stall(READING_TIME);
        Status::DEVICE_ERROR
    })
}

/// An error that has been shown on the console.
pub(crate) struct Reported;

pub(crate) fn complain(error: impl Display) -> Reported {
    println!("bareverbs: {error}");
    Reported
}

pub(crate) fn find_card() -> Result<(PciAddress, Handle), Reported> {
    bareverbs_uefi::find(|vendor, device| Model::from_pci_id(vendor, device).is_some())
        .ok_or("this machine has no ConnectX-2 or ConnectX-3 card")
        .map_err(complain)
}

/// The text of a file beside the image, if there is one.
pub(crate) fn read_text(stick: Option<&mut Stick>, name: &str) -> Result<Option<Text>, Reported> {
    let mut buffer = [0; MOST_BYTES + 1];
    match stick.map(|stick| stick.read(name, &mut buffer).map_err(|it| it.status())) {
        None | Some(Err(Status::NOT_FOUND)) => Ok(None),
        Some(Err(status)) => Err(complain(format_args!("cannot read {name}: {status}"))),
        Some(Ok(bytes)) => words::decode(bytes)
            .map(Some)
            .map_err(|why| complain(format_args!("{name}: {why}"))),
    }
}

/// Takes the words of the file, and then those of the command line.
pub(crate) fn read_options(
    stick: Option<&mut Stick>,
    into: &mut dyn Settings,
) -> Result<(), Reported> {
    let text = read_text(stick, FILE)?.unwrap_or_default();
    words::take_file(&text, into).map_err(|why| complain(format_args!("{FILE}: {why}")))?;
    let image = boot::open_protocol_exclusive::<LoadedImage>(boot::image_handle());
    let line = image
        .as_ref()
        .ok()
        .and_then(|it| it.load_options_as_bytes());
    words::take_command_line(line.unwrap_or_default(), into).map_err(complain)
}
