//! From a card fresh from reset to a running one.

use core::time::Duration;

use bareverbs_hal::{DmaBlock, Instant, Platform};

use super::Cx;
use crate::cmd::{Command, Reply};
use crate::event::event_mask;
use crate::firmware::{self, Firmware, InitHca, usable};
use crate::hca::{Hca, IcmMemory, Phase, allocate_pages};
use crate::hw::Opcode::{self, QueryDevCap};
use crate::hw::{DOORBELL_BAR, MAILBOX_BYTES, PAGE, Page, Status};
use crate::icm::{IcmLayout, Mapping, PIECES_PER_COMMAND, REGIONS};
use crate::port::{self, Port, Query};
use crate::{Error, Feature, LinkLayer, Model, PortNumber, Stage};

/// Queries sometimes fail just after the firmware starts, and work when repeated.
const QUERY_ATTEMPTS: u8 = 5;
/// An Ethernet link has been seen to take 2 s. Linux looks again after 3 s, and iPXE every 50 ms.
const SENSE_TIMEOUT: Duration = Duration::from_secs(3);
const SENSE_INTERVAL: Duration = Duration::from_millis(50);
/// SET_PORT offers this many virtual lanes, and half as many each time that is too much.
const MOST_VIRTUAL_LANES: u8 = 8;
/// The firmware writes its own MTT entries, so ours start on another cache line.
const MTT_ENTRIES_PER_LINE: u32 = 32;
/// No card on record asks for a tenth of this.
const MAX_AUXILIARY_PAGES: u64 = 1 << 18;

pub(super) async fn bring_up<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    let enter = |stage| cx.with(|hca| hca.stage = stage);
    cx.with(|hca| {
        (hca.card_is_live, hca.tolerated) = (true, None);
        hca.pci.allow_dma(&mut hca.platform, true)
    })?;

    enter(Stage::Firmware);
    start_firmware(cx).await?;

    enter(Stage::Capabilities);
    query_patiently(cx, query(QueryDevCap, 0), take_in_capabilities).await?;
    let count = cx.with(|hca| hca.capabilities.port_count);
    for port in PortNumber::ALL.into_iter().take(count.into()) {
        let chosen = cx.with(|hca| hca.profile.link_layers[port.index()]);
        describe_port(cx, port, chosen).await?;
    }
    let ports = cx.with(list_usable_ports)?;

    enter(Stage::ContextMemory);
    map_icm(cx).await?;

    enter(Stage::Initialisation);
    init_hca(cx).await?;
    if cx.with(|hca| hca.capabilities.has(Feature::MadDemux)) {
        configure_mad_demux(cx).await?;
    }
    create_eq(cx).await?;
    let base = cx.with(|hca| hca.icm.limits.tables.special_qp_base());
    cx.command(Command::new(Opcode::ConfSpecialQp, base))
        .await?;

    enter(Stage::Ports);
    cx.command(Query::node_info().command(ports[0])).await?;
    cx.with(|hca| port::read_node_info(&hca.hcr.reply(), &mut hca.capabilities))?;
    let deadline = cx.now() + SENSE_TIMEOUT;
    for &port in ports {
        if cfg!(feature = "roce")
            && let Some(sensed) = sense(cx, port, deadline).await?
        {
            describe_port(cx, port, Some(sensed)).await?;
        }
        if cx.with(|hca| hca.ports[port.index()].status.link_layer) == LinkLayer::InfiniBand {
            set_up_infiniband_port(cx, port).await?;
        }
    }

    enter(Stage::Running);
    cx.with(|hca| hca.enter(Phase::Running));
    Ok(())
}

fn query(opcode: Opcode, in_modifier: u32) -> Command<'static> {
    Command::new(opcode, in_modifier).with_outbox()
}

/// Repeats `command` if the firmware refuses it, or `take_in` its reply.
async fn query_patiently<P: Platform>(
    cx: &Cx<P>,
    command: Command<'_>,
    take_in: impl Fn(&mut Hca<P>, &Reply) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut outcome = Ok(());
    for _ in 0..QUERY_ATTEMPTS {
        let verdict = cx.attempt(command).await?;
        outcome = verdict.and_then(|()| cx.with(|hca| take_in(hca, &hca.hcr.reply())));
        let Err(error) = outcome else { break };
        cx.with(|hca| _ = hca.tolerated.get_or_insert(error));
    }
    outcome
}

async fn start_firmware<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    cx.command(query(Opcode::QueryFw, 0)).await?;
    let firmware_area = cx.with(|hca| -> Result<_, Error> {
        let firmware = Firmware::parse(&hca.hcr.reply())?;
        log!(info, "firmware {}", firmware.version);
        hca.capabilities.firmware = firmware.version;
        let (bar, offset) = firmware.error_buffer;
        // The page may hold registers that must not be read, so the buffer never wraps.
        let start = offset as usize % PAGE;
        let buffer = start..PAGE.min(start + firmware.error_buffer_bytes);
        hca.error_buffer = Some((Page::map(&mut *hca.platform, bar, offset)?, buffer));
        let block = allocate_pages(&mut *hca.platform, firmware.area_bytes)?;
        Ok(area(
            hca.icm.firmware_area.insert(block),
            firmware.area_bytes,
        ))
    })?;
    map(cx, Opcode::MapFa, firmware_area).await?;
    cx.command(Command::new(Opcode::RunFw, 0)).await?;
    // Linux carries on without it too.
    let configure = Command::new(Opcode::ModStatCfg, 0).inbox(&firmware::USE_4K_PAGES);
    cx.tolerate(configure).await.map(drop)
}

fn take_in_capabilities<P: Platform>(hca: &mut Hca<P>, reply: &Reply) -> Result<(), Error> {
    let limits = firmware::parse_capabilities(reply, &mut hca.capabilities)?;
    let is_same = hca.icm.eq_mtt.is_none() || limits == hca.icm.limits;
    usable(
        is_same,
        QueryDevCap,
        "change of limits since the last start",
    )?;
    hca.home.set_static_rates(limits.static_rates);
    (hca.eq.number, hca.icm.limits) = (limits.first_eq, limits);
    Ok(())
}

fn describe_port<P: Platform>(
    cx: &Cx<P>,
    port: PortNumber,
    chosen: Option<LinkLayer>,
) -> impl Future<Output = Result<(), Error>> {
    let command = query(Opcode::QueryPort, port.get().into());
    query_patiently(cx, command, move |hca, reply| {
        hca.ports[port.index()] = Port::describe(port, reply, &hca.profile, chosen)?;
        Ok(())
    })
}

/// As in Linux, a port with no link layer is passed over.
fn list_usable_ports<P: Platform>(hca: &mut Hca<P>) -> Result<&'static [PortNumber], Error> {
    let ([first, second], card) = (&hca.ports, &mut hca.capabilities);
    card.usable_ports = match (first.is_usable, second.is_usable) {
        (true, true) => {
            if first.status.link_layer != second.status.link_layer {
                card.require(Feature::MixedPorts)?;
            }
            &PortNumber::ALL
        }
        (true, false) => &[PortNumber::One],
        (false, true) => &[PortNumber::Two],
        (false, false) => return Err(Error::NoLinkLayer(PortNumber::One)),
    };
    Ok(card.usable_ports)
}

/// What the port's cable leads to, if Linux would ask and the firmware finds out in time.
async fn sense<P: Platform>(
    cx: &Cx<P>,
    port: PortNumber,
    deadline: Instant,
) -> Result<Option<LinkLayer>, Error> {
    let is_wanted = cx.with(|hca| {
        let card = &hca.capabilities;
        let can_sense = card.has(Feature::LinkSensing) || card.model == Model::ConnectX2;
        can_sense && card.has(Feature::MixedPorts) && hca.ports[port.index()].wants_sensing
    });
    while is_wanted && (cx.tolerate(Command::new(Opcode::SensePort, port.get().into()))).await? {
        match cx.with(|hca| hca.hcr.out_param()) {
            1 => return Ok(Some(LinkLayer::InfiniBand)),
            2 => return Ok(Some(LinkLayer::Ethernet)),
            0 if cx.now() < deadline => cx.sleep_until(cx.now() + SENSE_INTERVAL).await,
            _ => break,
        }
    }
    Ok(None)
}

/// Leaves to the firmware the SMPs that it would refuse from the host, as "secure host" firmware does.
async fn configure_mad_demux<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    const SUBNET_MANAGEMENT: u32 = 1;
    const RESTRICTIONS: u8 = 2;
    let command = || Command::new(Opcode::MadDemux, SUBNET_MANAGEMENT);
    if (cx.tolerate(command().op_modifier(RESTRICTIONS).with_outbox())).await? {
        cx.with(|hca| {
            let reply = hca.hcr.reply();
            hca.hcr.inbox(reply.len()).write(0, &reply);
        });
        cx.tolerate(command().with_filled_inbox()).await?;
    }
    Ok(())
}

/// All of it is mapped at once, so that creating an object never maps anything.
async fn map_icm<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    let span = cx.with(lay_out_icm)?;
    cx.command(Command::new(Opcode::SetIcmSize, 0).in_param(span))
        .await?;
    let (contexts, auxiliary) = cx.with(|hca| -> Result<_, Error> {
        let pages = hca.hcr.out_param();
        let is_sane = (1..=MAX_AUXILIARY_PAGES).contains(&pages);
        usable(is_sane, Opcode::SetIcmSize, "page count")?;
        let block = allocate_pages(&mut *hca.platform, hca.icm.layout.host_bytes())?;
        let contexts = hca.icm.contexts.insert(block).bus();
        let len = pages as usize * PAGE;
        let block = allocate_pages(&mut *hca.platform, len)?;
        Ok((contexts, area(hca.icm.auxiliary.insert(block), len)))
    })?;
    map(cx, Opcode::MapIcmAux, auxiliary).await?;
    for region in 0..REGIONS {
        let mapping = cx.with(|hca| {
            let (address, len) = hca.icm.layout.region(region);
            Mapping {
                context_address: Some(address),
                bus_address: contexts.offset(hca.icm.layout.host_offset(region)).0,
                len,
            }
        });
        map(cx, Opcode::MapIcm, mapping).await?;
    }
    Ok(())
}

/// Lays the tables out, now that everything that they depend on is known, and gives their span.
fn lay_out_icm<P: Platform>(hca: &mut Hca<P>) -> Result<u64, Error> {
    let (card, limits) = (&mut hca.capabilities, &hca.icm.limits);
    let bar_bytes = hca.platform.bar_size(DOORBELL_BAR)?;
    let fits = bar_bytes >= card.doorbell_area_bytes.into();
    usable(fits, QueryDevCap, "doorbell area")?;
    if bar_bytes < 2 * u64::from(card.doorbell_area_bytes) {
        card.features &= !(1 << Feature::BlueFlame as u32);
        card.blue_flame_bytes = 0;
    }
    let depth = hca.profile.responder_depth.next_power_of_two() as u8;
    card.max_responder_depth = card.max_responder_depth.min(depth);

    let layout = IcmLayout::new(&hca.profile, &limits.tables)?;
    let fits = layout.span() <= limits.max_context_bytes;
    usable(fits, QueryDevCap, "context memory size for this profile")?;
    hca.icm.layout = layout;
    if hca.icm.eq_mtt.is_none() {
        hca.tables.place(limits, &layout, card);
        // The lowest range comes first, and is never freed.
        let mtt = &mut hca.tables.mtt;
        let reserved = mtt.allocate(limits.tables.reserved_mtts.max(MTT_ENTRIES_PER_LINE))?;
        let eq = mtt.allocate(hca.eq.pages().len() as u32);
        hca.icm.eq_mtt = Some(eq.inspect_err(|_| mtt.free(reserved))?);
    }
    Ok(layout.span())
}

/// Memory that has no ICM address.
fn area(block: &DmaBlock, len: usize) -> Mapping {
    Mapping {
        context_address: None,
        bus_address: block.bus().0,
        len,
    }
}

/// Gives the card memory, a mailbox of pieces at a time.
async fn map<P: Platform>(cx: &Cx<P>, opcode: Opcode, mut mapping: Mapping) -> Result<(), Error> {
    while mapping.len > 0 {
        let count = cx.with(|hca| {
            let inbox = hca.hcr.inbox(MAILBOX_BYTES);
            let pieces = mapping.by_ref().take(PIECES_PER_COMMAND).enumerate();
            pieces
                .map(|(index, piece)| inbox.write(index * size_of_val(&piece), &piece))
                .count()
        });
        cx.command(Command::new(opcode, count as u32).with_filled_inbox())
            .await?;
    }
    Ok(())
}

async fn init_hca<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    cx.with(|hca| {
        let IcmMemory { limits, layout, .. } = &hca.icm;
        let parameters = InitHca::new(&hca.capabilities, limits, layout);
        hca.hcr
            .inbox(size_of_val(&parameters))
            .write(0, &parameters);
    });
    cx.command(Command::new(Opcode::InitHca, 0).with_filled_inbox())
        .await?;
    if cx.with(|hca| hca.icm.limits.system_eqs > 0) {
        cx.command(query(Opcode::QueryFunc, 0)).await?;
        let first_eq =
            cx.with(|hca| firmware::parse_first_eq(&hca.hcr.reply(), &hca.icm.limits))?;
        cx.with(|hca| hca.eq.number = first_eq);
    }
    cx.command(query(Opcode::QueryAdapter, 0)).await?;
    cx.with(|hca| hca.capabilities.board_id = firmware::parse_board_id(&hca.hcr.reply()));
    Ok(())
}

/// One EQ takes all events, and exists before any port opens.
async fn create_eq<P: Platform>(cx: &Cx<P>) -> Result<(), Error> {
    let context = cx.with(|hca| -> Result<_, Error> {
        let vector = hca.enable_interrupts()?.then_some(0);
        let mtt = hca.icm.eq_mtt.as_ref().ok_or(Error::NotRunning)?;
        hca.write_mtt(mtt, hca.eq.pages())?;
        hca.eq.prepare(&mut hca.platform, mtt, vector)
    })?;
    let (eqn, events) = cx.with(|hca| (hca.eq.number, event_mask(&hca.capabilities)));
    cx.command(Command::new(Opcode::Sw2HwEq, eqn).inbox(&context))
        .await?;
    cx.with(|hca| hca.eq.clear());
    cx.command(Command::new(Opcode::MapEq, eqn).in_param(events))
        .await?;
    cx.with(|hca| hca.eq.acknowledge());
    Ok(())
}

async fn set_up_infiniband_port<P: Platform>(cx: &Cx<P>, port: PortNumber) -> Result<(), Error> {
    let index = port.index();
    cx.command(Query::guids().command(port)).await?;
    cx.with(|hca| hca.ports[index].read_guid(&hca.hcr.reply()))?;
    let take_in = |hca: &mut Hca<P>, reply: &Reply| hca.ports[index].read_first_port_info(reply);
    query_patiently(cx, Query::port_info(port).command(port), take_in).await?;

    let mut lanes = MOST_VIRTUAL_LANES;
    loop {
        let settings = cx.with(|hca| hca.ports[index].settings(hca.profile.max_mtu, lanes));
        let set = Command::new(Opcode::SetPort, port.get().into()).inbox(&settings);
        match cx.attempt(set).await? {
            Err(Error::Command {
                status: Status::EXCEEDS_LIMIT | Status::BAD_SIZE,
                ..
            }) if lanes > 1 => lanes /= 2,
            verdict => return verdict,
        }
    }
}
