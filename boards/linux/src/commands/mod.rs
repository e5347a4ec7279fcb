//! One module per subcommand, each with an `Args` and a `run`.

#[cfg(target_os = "linux")]
mod sim;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    #[cfg(target_os = "linux")]
    Sim(sim::Args),
}

impl Command {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Sim(args) => sim::run(args),
        }
    }
}
