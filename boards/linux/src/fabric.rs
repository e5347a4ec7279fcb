//! The options for a simulated card on the fabric that processes share.

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;
use bareverbs_sim::{CardType, Member, MemberOptions};

use crate::link::Link;
use crate::mistake::{refuse, require};
use crate::parse;

#[derive(clap::Args)]
#[command(next_help_heading = "Simulated card")]
pub(crate) struct FabricOptions {
    /// The folder that names the fabric [default: one that is private to this user]
    #[arg(long, value_name = "DIR")]
    fabric: Option<PathBuf>,

    /// cx2, cx3 or cx3pro [default: cx3, or cx3pro for RoCE v2]
    #[arg(long = "card", id = "card_type", value_name = "TYPE")]
    card: Option<CardType>,

    /// The share of packets that the cable loses, from 0 to 1 [default: 0]
    #[arg(long, value_name = "FRACTION", value_parser = parse::fraction, allow_negative_numbers = true)]
    loss: Option<f64>,

    /// Write what crosses the cable to a file for Wireshark
    #[arg(long, value_name = "PATH")]
    pcap: Option<PathBuf>,
}

impl FabricOptions {
    /// Refuses these options, for a real card.
    pub(crate) fn ensure_unused(&self) -> Result<()> {
        let options = [
            ("--fabric", self.fabric.is_some()),
            ("--card", self.card.is_some()),
            ("--loss", self.loss.is_some()),
            ("--pcap", self.pcap.is_some()),
        ];
        match options.into_iter().find(|&(_, is_given)| is_given) {
            Some((option, _)) => refuse!("{option} goes only with a simulated card"),
            None => Ok(()),
        }
    }

    /// The card that somebody has asked for. Without one, it follows from the link.
    pub(crate) fn card(&self) -> Option<CardType> {
        (self.card).or_else(|| std::env::var("BAREVERBS_CARD").ok()?.trim().parse().ok())
    }

    /// What was given, and otherwise what an outer `bareverbs run` has set. The file is a new
    /// capture, which later runs add to for as long as it is open. An old one is emptied only if a
    /// member can join, and passes `check`.
    pub(crate) fn resolve<T>(
        &self,
        link: Option<Link>,
        check: impl FnOnce(&Member) -> Result<T>,
    ) -> Result<(MemberOptions, Option<File>)> {
        let mut options = MemberOptions::from_env()?;
        let link = link.or_else(Link::inherited).unwrap_or(Link::Ib);
        options.link = link.simulated_layer();
        options.card = link.simulated_card(self.card())?;
        options.loss = self.loss.unwrap_or(options.loss);
        // The program may change its folder.
        let absolute = |path: &Option<PathBuf>| path.as_ref().map(std::path::absolute).transpose();
        options.fabric = absolute(&self.fabric.clone().or(options.fabric))?;
        require!(
            self.pcap.as_ref().is_none_or(|path| path != "-"),
            "--pcap needs a file here, since several processes may add to it"
        );
        let pcap = absolute(&self.pcap.clone().or(options.pcap.take()))?;
        if self.pcap.is_some() {
            check(&Member::join(&options)?)?;
        }
        options.pcap = pcap;
        let capture = self.pcap.as_deref().map(Member::begin_capture);
        Ok((options, capture.transpose()?))
    }
}
