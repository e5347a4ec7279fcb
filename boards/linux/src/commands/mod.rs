//! One module per subcommand, each with an `Args` and a `run`.

mod demo;
#[cfg(target_os = "linux")]
mod disk;
#[cfg(target_os = "linux")]
mod doctor;
mod info;
#[cfg(target_os = "linux")]
mod list;
#[cfg(target_os = "linux")]
mod perf;
#[cfg(target_os = "linux")]
mod ping;
#[cfg(target_os = "linux")]
mod recv;
#[cfg(target_os = "linux")]
mod run;
mod selftest;
#[cfg(target_os = "linux")]
mod send;
#[cfg(target_os = "linux")]
mod sim;

#[cfg(target_os = "linux")]
pub(crate) use run::NotStarted;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Demo(demo::Args),
    #[cfg(target_os = "linux")]
    Run(run::Args),
    /// List the ConnectX cards in this machine
    #[cfg(target_os = "linux")]
    List(list::Args),
    /// Say what keeps this user from using a card, and how to cure it; changes nothing
    #[cfg(target_os = "linux")]
    Doctor(doctor::Args),
    /// Start a card and show its firmware, GUIDs, ports and limits
    Info(info::Args),
    /// Move and check data in loopback with each verb, and write a report
    Selftest(selftest::Args),
    #[cfg(target_os = "linux")]
    Perf(perf::Args),
    /// Ping a peer by RDMA, or answer pings, as rping does
    #[cfg(target_os = "linux")]
    Ping(ping::Args),
    #[cfg(target_os = "linux")]
    Send(Box<send::Args>),
    #[cfg(target_os = "linux")]
    Recv(recv::Args),
    #[cfg(target_os = "linux")]
    Disk(Box<disk::Args>),
    #[cfg(target_os = "linux")]
    Sim(sim::Args),
}

impl Command {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Demo(args) => demo::run(args),
            #[cfg(target_os = "linux")]
            Self::Run(args) => run::run(args),
            #[cfg(target_os = "linux")]
            Self::List(args) => list::run(args),
            #[cfg(target_os = "linux")]
            Self::Doctor(args) => doctor::run(args),
            Self::Info(args) => info::run(args),
            Self::Selftest(args) => selftest::run(args),
            #[cfg(target_os = "linux")]
            Self::Perf(args) => perf::run(args),
            #[cfg(target_os = "linux")]
            Self::Ping(args) => ping::run(args),
            #[cfg(target_os = "linux")]
            Self::Send(args) => send::run(*args),
            #[cfg(target_os = "linux")]
            Self::Recv(args) => recv::run(args),
            #[cfg(target_os = "linux")]
            Self::Disk(args) => disk::run(*args),
            #[cfg(target_os = "linux")]
            Self::Sim(args) => sim::run(args),
        }
    }
}
