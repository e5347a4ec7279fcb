//! The switches of `bareverbs sim --switch`.

use anyhow::Result;
use bareverbs_sim::{CableId, Fabric, LinkLayer, Plug};

use crate::mistake::require;

const SPINES: usize = 2;
const PORTS_ON_A_LEAF: usize = 24;

/// Cables `plugs` to a new switch, which has `spare` more ports, and returns the cables and those.
fn switch(
    fabric: &mut Fabric,
    layer: LinkLayer,
    plugs: &[Plug],
    spare: usize,
) -> Result<(Vec<CableId>, Vec<Plug>)> {
    let (ports, most) = (plugs.len() + spare, Fabric::MOST_SWITCH_PORTS);
    require!(
        ports <= most.into(),
        "a switch has at most {most} ports, not {ports}"
    );
    let switch = fabric.add_switch(layer, ports as u8);
    let mut ports = (1..=ports as u8).map(|port| switch.port(port));
    let cables = plugs.iter().zip(&mut ports);
    let cables = cables.map(|(&plug, port)| fabric.connect(plug, port));
    Ok((cables.collect(), ports.collect()))
}

/// Cables `plugs` to one switch, and returns their cables.
pub(super) fn single(
    fabric: &mut Fabric,
    layer: LinkLayer,
    plugs: &[Plug],
) -> Result<Vec<CableId>> {
    Ok(switch(fabric, layer, plugs, 0)?.0)
}

/// Cables `near`, then `end_ports` new end ports, then `far` to the leaves of an InfiniBand fat
/// tree, and returns the cables of `near` and `far`.
pub(super) fn fat_tree(
    fabric: &mut Fabric,
    near: &[Plug],
    end_ports: usize,
    far: &[Plug],
) -> Result<Vec<CableId>> {
    let between: Vec<_> = (0..end_ports).map(|_| fabric.add_end_port()).collect();
    let (mut cables, mut uplinks) = (Vec::new(), [const { Vec::new() }; SPINES]);
    for plugs in [near, &between, far].concat().chunks(PORTS_ON_A_LEAF) {
        let (down, up) = switch(fabric, LinkLayer::InfiniBand, plugs, SPINES)?;
        cables.extend(down);
        for (spine, port) in uplinks.iter_mut().zip(up) {
            spine.push(port);
        }
    }
    for spine in &uplinks {
        single(fabric, LinkLayer::InfiniBand, spine)?;
    }
    cables.drain(near.len()..near.len() + end_ports);
    Ok(cables)
}
