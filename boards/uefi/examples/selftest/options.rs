//! The image's options: the words of `bareverbs.txt` on its stick, then those of its command line.

use core::fmt;
use core::net::Ipv4Addr;

use bareverbs::driver::LinkLayer;
use bareverbs::{Config, IpAddress, ManagerScope, PortNumber, Profile, RoceVersion};
use bareverbs_uefi::Stick;
use heapless::String;
use uefi::boot;
use uefi::proto::loaded_image::LoadedImage;

use crate::complain;

const FILE: &str = "bareverbs.txt";
const MOST_BYTES: usize = 256;

pub(crate) struct Options {
    pub(crate) address: IpAddress,
    pub(crate) port: PortNumber,
    pub(crate) scope: ManagerScope,
    link: Option<(LinkLayer, Option<RoceVersion>)>,
}

fn command_line() -> String<MOST_BYTES> {
    let mut line = String::new();
    if let Ok(image) = boot::open_protocol_exclusive::<LoadedImage>(boot::image_handle())
        && let Ok(options) = image.load_options_as_cstr16()
    {
        options.as_str_in_buf(&mut line).ok();
    }
    line
}

impl Options {
    /// Prints what is wrong with them, if anything is.
    pub(crate) fn read(stick: Option<&mut Stick>) -> Result<Self, ()> {
        let mut options = Self {
            address: IpAddress::new(Ipv4Addr::new(10, 0, 0, 2).into(), 24),
            port: PortNumber::One,
            scope: ManagerScope::Cable,
            link: None,
        };
        let mut buffer = [0; MOST_BYTES + 1];
        if let Some(bytes) = stick.and_then(|stick| stick.read(FILE, &mut buffer).ok()) {
            let text = str::from_utf8(bytes).ok();
            let text = text
                .filter(|text| text.len() <= MOST_BYTES)
                .ok_or_else(|| {
                    complain(format_args!(
                        "{FILE} is not UTF-8 text of up to {MOST_BYTES} bytes"
                    ))
                })?;
            options.take(text.trim_start_matches('\u{feff}'))?;
        }
        options.take(&command_line())?;
        Ok(options)
    }

    /// Words that are neither options nor an address are the image's name, or the firmware's.
    fn take(&mut self, text: &str) -> Result<(), ()> {
        let mut words = text.split_whitespace();
        while let Some(word) = words.next() {
            let refuse = |why: &dyn fmt::Display| complain(format_args!("{word}: {why}"));
            match word {
                "--subnet-manager" => self.scope = ManagerScope::Fabric,
                "--card-port" => {
                    let port = words.next().and_then(|port| port.parse().ok());
                    self.port = port.ok_or_else(|| refuse(&"give 1 or 2"))?;
                }
                "--link" => {
                    let link = match words.next() {
                        Some("ib") => Some((LinkLayer::InfiniBand, None)),
                        Some("roce1") => Some((LinkLayer::Ethernet, Some(RoceVersion::V1))),
                        Some("roce2") => Some((LinkLayer::Ethernet, Some(RoceVersion::V2))),
                        _ => None,
                    };
                    self.link = Some(link.ok_or_else(|| refuse(&"give ib, roce1 or roce2"))?);
                }
                _ if word.starts_with('-') => {
                    refuse(&"the options are --card-port, --link and --subnet-manager");
                    return Err(());
                }
                _ if word.contains('/') && !word.ends_with(".efi") => {
                    self.address = word.parse().map_err(|error| refuse(&error))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn config(&self) -> Config {
        let Some((layer, roce)) = self.link else {
            return Config::minimal();
        };
        let config = Config::minimal().profile(Profile::minimal().link_layer(self.port, layer));
        roce.map_or(config, |version| config.roce(version))
    }
}
