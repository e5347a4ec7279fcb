//! The options of the UEFI images, which are read without any help from the firmware.

#[path = "../../../../boards/uefi/examples/common"]
#[expect(dead_code, reason = "the images use the rest")]
mod common {
    pub(crate) mod port;
    pub(crate) mod words;
}
#[path = "../../../../boards/uefi/examples/boot/options.rs"]
mod options;

use bareverbs::{IpAddress, PKey, PortNumber};
use bareverbs_storage::{Chap, Error};

use self::common::words::{self, Fault};
use self::options::BootOptions;

const URL: &str = "iser://10.0.0.1:3260/iqn.2026-01.org.example:disk/1";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

fn read(file: &[u8], line: &[u8]) -> Result<BootOptions, Fault> {
    let mut options = BootOptions::new();
    words::take_file(&words::decode(file)?, &mut options)?;
    words::take_command_line(line, &mut options)?;
    _ = options.card.address(None)?;
    Ok(options)
}

#[test]
fn each_option_has_its_effect() {
    let text = format!(
        "{URL} --ip 10.0.0.2/24 --card-port 2 --pkey 0x8001 --timeout 5m --loader /EFI/debian/shimx64.efi \
         --chap-user lab --secret-file keys/lab.txt --host-name iqn.2026-01.org.example:host"
    );
    let options = read(text.as_bytes(), &[]).unwrap();
    assert_eq!(options.url, Some(URL.parse().unwrap()));
    let address: IpAddress = "10.0.0.2/24".parse().unwrap();
    assert_eq!(
        options.card.address(None).unwrap(),
        address.port(PortNumber::Two).partition(PKey::new(0x8001))
    );
    assert_eq!(options.timeout.as_secs(), 300);
    assert_eq!(options.loader(), r"\EFI\debian\shimx64.efi");
    assert_eq!(options.chap_user.as_deref(), Some("lab"));
    assert_eq!(options.secret_file.as_deref(), Some(r"keys\lab.txt"));
    assert_eq!(
        options.host_name,
        "iqn.2026-01.org.example:host".parse().ok()
    );
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = format!("{URL} 10.0.0.2/24 --timeout 9");
    let windows =
        format!("\u{feff}# Grüße\r\n\"{URL}\" \r\n\t10.0.0.2/24 # ours\r\n--timeout=9s\r\n\x1a");
    let expected = format!("{:?}", read(clean.as_bytes(), &[]).unwrap());
    for file in [
        windows.clone().into_bytes(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        [b"# Gr\xfc\xdfe\r", clean.as_bytes()].concat(),
        clean.replace(' ', " \\\n").into_bytes(),
    ] {
        assert_eq!(format!("{:?}", read(&file, &[]).unwrap()), expected);
    }
}

#[test]
fn arguments_win_and_the_firmwares_own_words_are_passed_over() {
    let file = b"10.0.0.2/24 --timeout 9";
    for (line, seconds) in [
        (
            utf16("FS0:\\EFI\\boot.efi --timeout 7\0junk", u16::to_le_bytes),
            7,
        ),
        (utf16("EFI/tools/boot --timeout 7", u16::to_le_bytes), 7),
        (
            vec![0x4e, 0xac, 0x08, 0x81, 0x11, 0xd8, 0x59, 0x4d, 0x85],
            9,
        ),
    ] {
        assert_eq!(read(file, &line).unwrap().timeout.as_secs(), seconds);
    }
}

#[test]
fn a_secret_is_the_only_line_of_its_file() {
    for (file, secret) in [
        (&b"\xef\xbb\xbf\r\n open sesame \r\n"[..], Ok("open sesame")),
        (b"lab\nsesame\n", Err("it has more than one line")),
        (b"s\xe9same", Err("it is not text: save it as UTF-8")),
        (b"\n", Err("it is empty")),
    ] {
        let secret = secret.map(str::as_bytes).map_err(Error::Invalid);
        assert_eq!(Chap::secret_in(&words::decode(file).unwrap()), secret);
    }
}

#[test]
fn a_mistake_is_named() {
    for (file, message) in [
        (&b"--link"[..], "--link: give ib, roce1 or roce2"),
        (b"--chap-user --link ib", "--chap-user: give a user's name"),
        (b"--timeout 0", "--timeout: give a time"),
        (b"10.0.0.2", "10.0.0.2: no prefix length"),
        (b"10.0.0.256/24", "10.0.0.256/24: not an IP address"),
        (b"http://10.0.0.1/", "the disk's URL: "),
        (b"link=\x1b[2Jib", "this image has no option link=?[2Jib"),
        (b"1\x000\x00", "it is not text: save it as UTF-8"),
        (&[b' '; 4097], "it is longer than 4096 bytes"),
        (b"", "give this machine's address"),
    ] {
        let fault = read(file, &[]).unwrap_err().to_string();
        assert!(fault.starts_with(message), "{fault}");
    }
}
