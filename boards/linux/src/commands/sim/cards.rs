//! The options of `bareverbs sim` that describe its cards.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use bareverbs_sim::{CardType, LinkLayer, Model};

use crate::link::Link;
use crate::mistake::require;
use crate::parse;
use crate::target::read_report;

/// Linux counts on a link's taking a while: `mlx4_ib` opens the port early in its probe, and misses
/// what a subnet manager does to it before the end.
const LINK_TIME: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(super) struct Cards {
    /// cx2, cx3, cx3pro, cx2-2.6, cx2-2.8 or cx3-2.11; give it once, or once for each socket
    /// [default: cx3, or cx3pro for RoCE v2]
    #[arg(long, value_name = "TYPE")]
    card: Vec<CardType>,
    /// Make each card like the one in a self-test's report, with its capabilities and refusals
    #[arg(long, value_name = "REPORT", conflicts_with_all = ["card", "link", "ports", "auto_sense"])]
    like: Option<PathBuf>,
    /// What the ports speak
    #[arg(long, default_value = "ib")]
    link: Link,
    /// Leave it to the driver to sense what a port's cable carries: --link is then the switch's
    #[arg(long)]
    auto_sense: bool,
    /// Ports on each card; each is cabled to its like on the other card
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    ports: u8,
    /// How long an InfiniBand link trains [default: 3s, or as in the report]
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    link_time: Option<Duration>,
    /// Model a card whose ports loop nothing back until they are active
    #[arg(long)]
    loopback_needs_link: bool,
    /// Model a card whose ownership word stays taken across a reset
    #[arg(long)]
    reset_keeps_ownership: bool,
}

impl Cards {
    /// `count` cards, and what a switch between them speaks.
    pub(super) fn models(&self, count: usize) -> Result<(Vec<Model>, LinkLayer)> {
        require!(
            [0, 1, count].contains(&self.card.len()),
            "--card is given {} times for {count} of --socket; give it once, or once for each",
            self.card.len()
        );
        let report = self.like.as_deref().map(read_report).transpose()?;
        let model = |(serial, index): (u16, usize)| {
            let mut model = match &report {
                Some(report) => report.model(serial),
                None => self.chosen(serial, self.card.get(index).or(self.card.first()))?,
            };
            model.unknowns.reset_frees_ownership &= !self.reset_keeps_ownership;
            model.unknowns.loopback_needs_link |= self.loopback_needs_link;
            if let Some(time) = self.link_time {
                model.unknowns.link_training_time = time;
            }
            Ok(model)
        };
        let models: Vec<_> = (1..).zip(0..count).map(model).collect::<Result<_>>()?;
        let layer = match report {
            Some(report) => report.cable(1).unwrap_or(models[0].links[0]),
            None => self.link.simulated_layer(),
        };
        Ok((models, layer))
    }

    fn chosen(&self, serial: u16, card_type: Option<&CardType>) -> Result<Model> {
        let mut model = Model::new(self.link.simulated_card(card_type.copied())?, serial);
        model.dual_port = self.ports == 2;
        model.unknowns.link_training_time = LINK_TIME;
        Ok(if self.auto_sense {
            model.with_auto_sensing()
        } else {
            model.with_link(self.link.simulated_layer())
        })
    }
}

#[test]
fn a_link_takes_seconds_unless_told_otherwise() {
    use clap::{Args, FromArgMatches};
    for (options, millis) in [(&[][..], 3000), (&["--link-time=2ms"], 2)] {
        let command = Cards::augment_args(clap::Command::new("sim").no_binary_name(true));
        let cards = Cards::from_arg_matches(&command.get_matches_from(options)).unwrap();
        let (models, _) = cards.models(2).unwrap();
        let times = models.iter().map(|it| it.unknowns.link_training_time);
        assert!(times.eq([Duration::from_millis(millis); 2]));
    }
}
