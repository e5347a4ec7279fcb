//! The self-test on every card and link, on awkward platforms, and on broken ones.

use std::sync::{Arc, Mutex};

use bareverbs::hal::Platform;
use bareverbs::internals::wire::smp::{PERMISSIVE_LID, PortInfo, Smp, attribute, port_state};
use bareverbs::internals::wire::{Mad, class, method, view, view_mut};
use bareverbs::{Config, PortNumber};
use bareverbs_apps::selftest::{self, Line, Outcome, Step, Summary};
use bareverbs_apps::task;
use bareverbs_sim::wire::Frame;
use bareverbs_sim::{Breach, CardType, Direction, Host, LinkLayer, Model, SimCard, Simulation};
use zerocopy::{FromBytes, IntoBytes};

struct Run {
    summary: Summary,
    steps: Vec<(Step, Outcome)>,
    text: String,
}

fn run(platform: impl Platform, port: PortNumber) -> Run {
    let (mut steps, mut text) = (Vec::new(), String::new());
    let mut print = |line: &Line<'_>| {
        text += &format!("{line}\n");
        if let Line::Step(step, outcome) = *line {
            steps.push((step, outcome));
        }
    };
    let (summary, _) = task::run(selftest::run(
        platform,
        &Config::minimal(),
        port,
        &mut print,
    ));
    assert!(steps.iter().map(|(step, _)| step).eq(Step::ALL), "{text}");
    Run {
        summary,
        steps,
        text,
    }
}

/// One card, with nothing on its cable.
fn lone_card(host: Host, model: impl FnOnce(&mut Model)) -> (Simulation, SimCard) {
    let sim = Simulation::new(1);
    let mut described = sim.next_model(CardType::ConnectX3);
    model(&mut described);
    let card = sim.add_card_with(described, host);
    (sim, card)
}

#[track_caller]
fn assert_passes(card: &SimCard, platform: impl Platform) -> Summary {
    let run = run(platform, PortNumber::One);
    assert!(run.summary.is_pass(), "{}", run.text);
    assert!(
        card.memory_in_use().is_empty(),
        "{:?}",
        card.memory_in_use()
    );
    run.summary
}

#[test]
fn every_firmware_passes_on_the_link_that_it_senses_and_leaves_nothing_behind() {
    for card_type in CardType::PROFILES {
        for link in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
            let sim = Simulation::new(2);
            let model = match (sim.next_model(card_type), card_type) {
                // It has no DPDP, without which Linux senses nothing either.
                (model, CardType::ConnectX2Firmware2_6) => model.with_link(link),
                (model, _) => model.with_auto_sensing(),
            };
            let card = sim.add_card_with(model, Host::default());
            sim.connect(&card, sim.add_tap(link));
            let Run { summary, text, .. } = run(card.platform(), PortNumber::One);
            assert!(summary.is_pass() && summary.tolerated == 0, "{text}");
            assert!(text.contains(&format!("{link:?}, active")), "{text}");
            // Only the last firmware has memory windows.
            let absent = if text.contains("2.42.5000") { 0 } else { 2 };
            assert_eq!(summary.unsupported, absent, "{text}");
            assert!(card.memory_in_use().is_empty());
        }
    }
}

#[test]
fn a_manager_that_comes_at_any_point_finds_no_lid_to_keep() {
    let (sim, card) = lone_card(Host::default(), |_| ());
    let cable = sim.connect(&card, sim.add_tap(LinkLayer::InfiniBand));
    let shown = Arc::new(Mutex::new(Vec::new()));
    let seen = shown.clone();
    cable.drop_when(move |_, frame| {
        let mad = Mad::read_from_bytes(frame.packet().unwrap().payload);
        if let Some(mad) = mad.ok().filter(|mad| mad.is_smp() && mad.is_response()) {
            let info: &PortInfo = view(&mad.body::<Smp>().data);
            let lids = (info.lid.get(), info.manager_lid.get());
            seen.lock().unwrap().push((info.states.logical(), lids));
        }
        false
    });
    let mut probe = Mad::default();
    probe.begin(class::SUBNET_DIRECTED, method::GET, attribute::PORT_INFO, 1);
    (probe.header.hop_count, probe.header.hop_pointer) = (1, 1);
    probe.body_mut::<Smp>().directed_destination_lid = PERMISSIVE_LID.into();
    let mut print = |line: &Line<'_>| {
        let frame = Frame::subnet_management(PERMISSIVE_LID, PERMISSIVE_LID, probe.as_bytes());
        cable.inject(Direction::Backward, frame);
        if let Line::Step(Step::TearDown, _) = line {
            assert_eq!(card.with(|card| card.port_lid(1)), None);
        }
    };
    let config = Config::minimal();
    let test = selftest::run(card.platform(), &config, PortNumber::One, &mut print);
    assert!(task::run(test).0.is_pass());
    let shown = shown.lock().unwrap();
    assert!(shown.iter().any(|&(state, _)| state == port_state::ACTIVE));
    assert!(shown.iter().all(|&(_, lids)| lids == (0, 0)), "{shown:x?}");
}

#[test]
fn a_lid_from_a_slow_manager_is_not_overwritten() {
    let (sim, card) = lone_card(Host::default(), |_| ());
    sim.connect(&card, sim.add_tap(LinkLayer::InfiniBand));
    let mut lid = None;
    let mut print = |line: &Line<'_>| match line {
        Line::Card(_) => {
            let mut data = sim.get_attribute(&card, attribute::PORT_INFO, 0).unwrap();
            let info: &mut PortInfo = view_mut(&mut data);
            (info.lid, info.manager_lid) = (5.into(), 1.into());
            info.states.set_logical(port_state::UNCHANGED);
            info.states.set_physical(port_state::UNCHANGED);
            sim.set_attribute(&card, attribute::PORT_INFO, 0, data)
                .unwrap();
        }
        Line::Port(..) => lid = card.with(|card| card.port_lid(1)),
        _ => {}
    };
    let config = Config::minimal();
    let test = selftest::run(card.platform(), &config, PortNumber::One, &mut print);
    assert!(task::run(test).0.is_pass());
    assert_eq!(lid, Some(5));
}

#[test]
fn it_needs_no_link_where_the_card_loops_back_without_one() {
    let (_sim, card) = lone_card(Host::default(), |model| model.dual_port = true);
    let run = run(card.platform(), PortNumber::Two);
    assert!(
        run.summary.is_pass() && run.text.contains("no link"),
        "{}",
        run.text
    );
}

#[test]
fn without_loopback_the_verbs_are_not_run_and_that_is_no_pass() {
    let (_sim, card) = lone_card(Host::default(), |model| {
        model.unknowns.loopback_needs_link = true
    });
    let Run { summary, text, .. } = run(card.platform(), PortNumber::One);
    assert_eq!(
        (summary.is_pass(), summary.passed, summary.failed),
        (false, 4, 0),
        "{text}"
    );
    assert!(
        text.contains("not run  RDMA write: the port has no link"),
        "{text}"
    );
}

#[test]
fn a_port_that_is_not_there_is_named_and_the_card_still_shut_down() {
    let (_sim, card) = lone_card(Host::default(), |_| ());
    let run = run(card.platform(), PortNumber::Two);
    assert!(
        run.text
            .contains("FAILED   port set-up: this card has no port 2"),
        "{}",
        run.text
    );
    assert_eq!(run.steps.last(), Some(&(Step::TearDown, Outcome::Passed)));
}

#[test]
fn awkward_platforms_that_keep_the_contract_pass() {
    let host = Host::default;
    for host in [
        host().with_32_bit_dma(),
        host().with_bus_addresses(0x80_0000_0000..0x80_4000_0000),
        host().with_32_bit_cpu(),
        host().with_page_size(64 << 10).with_scattered_pages(),
        host().with_dma_budget(16 << 20).without_interrupts(),
    ] {
        let (_sim, card) = lone_card(host, |_| ());
        assert_passes(&card, card.platform());
    }
}

#[test]
fn blue_flame_is_used_uncached_only_if_the_profile_asks() {
    let bursts = |host: Host, asks: bool| {
        let (_sim, card) = lone_card(host, |_| ());
        let profile = bareverbs::Profile::minimal().uncached_blue_flame(asks);
        let (config, mut print) = (Config::minimal().profile(profile), |_: &Line<'_>| ());
        let test = selftest::run(card.platform(), &config, PortNumber::One, &mut print);
        assert!(task::run(test).0.is_pass());
        card.counters().blueflame_bursts
    };
    let uncached = || Host::default().without_write_combining();
    assert_eq!(bursts(uncached(), false), 0);
    assert!(bursts(uncached(), true) > 0 && bursts(Host::default(), false) > 0);
}

#[test]
fn caches_that_are_not_coherent_pass_when_they_are_synced() {
    let (_sim, card) = lone_card(Host::default().with_32_bit_cpu().with_32_bit_dma(), |_| ());
    assert_passes(&card, card.non_coherent_platform());
}

#[test]
fn a_platform_that_breaks_the_contract_fails_with_a_message_that_says_how() {
    for (breach, words) in [
        (Breach::DirtyMemory, "DMA memory is not zeroed"),
        (Breach::ByteWrites, "one 32-bit access"),
        (
            Breach::CachedRings,
            "coherent memory must need no cache maintenance",
        ),
        (Breach::TruncatedAddresses, "bits above 4 GiB"),
        (Breach::UnsyncedCaches, "caches must be synced"),
        (Breach::WrongPayloadAddresses, "bus addresses be right"),
        (Breach::BrokenWideWrites, "64-bit register writes"),
    ] {
        let (sim, card) = lone_card(Host::default().with_breach(breach), |_| ());
        let run = run(card.platform(), PortNumber::One);
        sim.take_violations();
        let first_failure = run.text.lines().find(|line| line.starts_with("FAILED"));
        assert!(
            !run.summary.is_pass() && first_failure.is_some_and(|line| line.contains(words)),
            "{breach:?}:\n{}",
            run.text
        );
    }
}

#[test]
fn dropping_it_at_any_point_shuts_the_card_down() {
    let steps_within = |limit: usize| {
        let (_sim, card) = lone_card(Host::default(), |_| ());
        let (config, mut steps, mut print) = (Config::minimal(), 0, |_: &Line<'_>| ());
        let test = selftest::run(card.platform(), &config, PortNumber::One, &mut print);
        drop(task::run_while(test, || {
            steps += 1;
            if steps < limit { Ok(()) } else { Err(()) }
        }));
        assert!(
            card.memory_in_use().is_empty(),
            "after {steps} steps: {:?}",
            card.memory_in_use()
        );
        steps
    };
    let all = steps_within(usize::MAX);
    for limit in [1, all / 20, all / 2, all * 19 / 20, all - 1] {
        assert_eq!(steps_within(limit), limit);
    }
}
