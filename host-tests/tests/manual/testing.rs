use std::net::Ipv6Addr;

use bareverbs::Config;
use bareverbs_sim::SimPlatform;

use crate::rig::{self, TIMEOUT};

fn server(platform: SimPlatform) -> Vec<u8> {
    rig::receive_one(platform).unwrap()
}

fn client(platform: SimPlatform, server: Ipv6Addr) -> Vec<u8> {
    let mut node = rig::client(platform, &Config::new()).unwrap();
    let mut connection = rig::connect(&mut node, rig::service(server)).unwrap();
    connection.send(b"hello").unwrap();
    connection.wait(&mut node, TIMEOUT).unwrap();
    node.shutdown().unwrap();
    b"hello".to_vec()
}

#[test]
fn two_programs_run_over_a_lossy_cable() {
    bareverbs_manual::block!("docs/testing.md", "Simulation::new(7)");
}

#[test]
#[cfg(target_os = "linux")]
fn a_member_holds_its_port() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    bareverbs_manual::block!("docs/testing.md", "Member::join");
    let holder = Member::join(&options)?.find_port(PortSpace::Tcp as u16, 7174)?;
    assert_eq!(holder, Some(member.address()));
    Ok(())
}
