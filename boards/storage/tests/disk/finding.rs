//! Discovery, names and logins.

use std::ops::ControlFlow;

use bareverbs::{Closed, RejectReason};
use bareverbs_mock_targets::{Storage, Target, Unit};
use bareverbs_storage::{Chap, Disk, Error, Listing, Options, Protocol, Url, list};

use crate::rig::{PROTOCOLS, Rig, seconds, url};

fn listed(rig: &mut Rig, url: &Url, options: &Options) -> Result<Vec<Url>, Error> {
    let (mut listing, mut found) = (Listing::start(&mut rig.node, url, options)?, Vec::new());
    rig.step_until(|node, _| match listing.poll(node, |url| found.push(url)) {
        ControlFlow::Break(outcome) => (Some(outcome), node.now()),
        ControlFlow::Continue(next) => (None, next),
    })?;
    Ok(found)
}

#[test]
fn a_long_list_of_targets_is_read_whole_and_their_names_stay_text() {
    let mut rig = Rig::new();
    let names = (0..20).map(|number| format!("iqn.{number}:\x1b[2J/é"));
    let target = |name: String| Target {
        name: name.into(),
        units: [(1, Unit::new(1, 512))].into(),
    };
    rig.server.storage.targets = names.map(target).collect();
    rig.server.storage.model = b"\x1b]0;x\x07".into();
    // Which cuts keys in two.
    rig.server.storage.text_limit = 150;
    for protocol in PROTOCOLS {
        let found = listed(&mut rig, &url(protocol, ""), &Options::new()).unwrap();
        let expected =
            (0..20).map(|number| url(protocol, &format!("/iqn.{number}:%1B%5B2J%2F%C3%A9")));
        assert_eq!(found, Vec::from_iter(expected));

        let shown = format!("{}/1", found[19]);
        assert!(shown.ends_with("/iqn.19:%1B%5B2J%2F%C3%A9/1"), "{shown}");
        let disk = rig
            .try_open(&shown.parse().unwrap(), &Options::new())
            .unwrap();
        assert_eq!(disk.info().unwrap().model.to_string(), r"\x1b]0;x\x07");
        rig.close(disk);
    }
}

#[test]
fn any_namespace_or_lun_is_listed_and_opened() {
    let mut rig = Rig::new();
    for (protocol, numbers, id) in [
        (
            Protocol::Nvme,
            Vec::from_iter((1..1030).chain([u32::MAX - 1])),
            "uuid.60616263-6465-6667-6869-6a6b6c6d6e6f",
        ),
        (
            Protocol::Iser,
            vec![1, 44, 300, 16_383],
            "naa.606162636465666768696a6b6c6d6e6f",
        ),
    ] {
        let units = numbers.iter().map(|&it| (it, Unit::new(it.into(), 512)));
        rig.server.storage.targets[0].units = units.collect();
        let mut found = Vec::new();
        let target = url(protocol, "/NAME");
        rig.block(|node| list(node, &target, &Options::new(), |url| found.push(url)))
            .unwrap();
        assert_eq!(Vec::from_iter(found.iter().filter_map(Url::unit)), numbers);
        for url in &found[found.len() - 2..] {
            let disk = rig.try_open(url, &Options::new()).unwrap();
            let info = disk.info().unwrap();
            assert_eq!(Some(info.blocks as u32), url.unit());
            assert_eq!([info.id.to_string(), info.serial.to_string()], [id, "S1"]);
            rig.close(disk);
        }
    }
}

#[test]
fn a_first_connection_that_is_refused_fails_at_once_with_the_cause() {
    let mut rig = Rig::new();
    rig.server.storage.targets[0]
        .units
        .insert(3, Unit::new(8, 1 << 17));
    let unsupported =
        Error::Unsupported("a block size other than a power of two from 512 to 65,536");
    for protocol in PROTOCOLS {
        rig.open_and_close(protocol);
        for (path, cause) in [
            ("/other/1", Error::NoSuchTarget),
            ("/NAME/2", Error::NoSuchDisk),
            ("/NAME/257", Error::NoSuchDisk),
            ("/NAME/3", unsupported),
            (
                ":1/NAME/1",
                Closed::Rejected(RejectReason::NO_LISTENER).into(),
            ),
        ] {
            let start = rig.sim.now();
            assert_eq!(
                rig.try_open(&url(protocol, path), &Options::new()).err(),
                Some(cause)
            );
            assert!(rig.sim.now().since(start) < seconds(1));
        }
        let opened = Disk::open(&mut rig.node, &url(protocol, "/NAME"), &Options::new());
        assert!(matches!(opened, Err(Error::Invalid(_))));
    }
    let controller = rig.try_open(&url(Protocol::Iser, "/NAME/0"), &Options::new());
    assert_eq!(controller.err(), Some(Error::NotADisk(0x0c)));
}

#[test]
fn a_target_that_says_nothing_times_out() {
    let mut rig = Rig::new();
    rig.server.holds = true;
    for (protocol, what) in PROTOCOLS
        .into_iter()
        .zip(["the answer to Connect", "the login"])
    {
        let options = Options::new().timeout(seconds(5));
        assert_eq!(
            listed(&mut rig, &url(protocol, ""), &options),
            Err(Error::TimedOut(what))
        );
    }
}

#[test]
fn chap_lets_only_the_right_secret_in_and_never_shows_it() {
    let mut rig = Rig::new();
    rig.server.storage.chap = Some(("me".into(), b"open sesame".into()));
    let with = |secret: &[u8]| Options::new().chap(Chap::new("me", secret).unwrap());
    let (disk, right) = (url(Protocol::Iser, "/NAME/1"), with(b"open sesame"));
    for options in [Options::new(), with(b"open barley")] {
        let error = rig.try_open(&disk, &options).unwrap_err().to_string();
        assert!(
            error.ends_with("authentication failure (iSCSI status 0x0201)"),
            "{error}"
        );
    }
    let targets = listed(&mut rig, &url(Protocol::Iser, ""), &right).unwrap();
    assert_eq!(targets[0].name(), Some(Storage::NAME.as_bytes()));
    let opened = rig.try_open(&disk, &right).unwrap();
    let shown = format!("{opened:?} {right:?}");
    assert!(
        shown.contains(r#"Chap { user: "me", .. }"#) && !shown.contains("sesame"),
        "{shown}"
    );
    rig.close(opened);
    rig.server.storage.chap = None;
    rig.try_open(&disk, &right).unwrap();
}

#[test]
fn the_host_is_named_after_its_card_unless_told_otherwise() {
    let mut rig = Rig::new();
    for protocol in PROTOCOLS {
        rig.open_and_close(protocol);
        let options = Options::new().host_name("iqn.2024-01.org.example:me".parse().unwrap());
        let disk = rig.try_open(&url(protocol, "/NAME/1"), &options).unwrap();
        rig.close(disk);
    }
    let guid = format!("{:016x}", rig.node.device().capabilities().node_guid.get());
    let (high, low) = guid.split_at(8);
    let nqn = format!("nqn.2014-08.org.nvmexpress:uuid:{high}-0000-8000-8000-0000{low}");
    let given = "iqn.2024-01.org.example:me";
    assert_eq!(
        rig.server.storage.hosts,
        [&nqn, given, &format!("eui.{guid}"), given]
    );
}

#[test]
fn a_wait_that_ends_before_the_address_is_resolved_says_so() {
    for protocol in PROTOCOLS {
        let absent = format!("{}://10.0.0.99/{}/1", protocol.scheme(), Storage::NAME);
        let options = Options::new().timeout(seconds(3));
        let opened = Rig::new().try_open(&absent.parse().unwrap(), &options);
        let cause = Error::TimedOut("the target's address to be found on the network");
        assert_eq!(opened.err(), Some(cause));
    }
}
