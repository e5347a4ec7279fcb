//! One connection attempt, printing the private data of each message that arrives.

use std::io::Write;

use anyhow::Result;
use bareverbs::{Closed, Connection, Error, Options, Stage, Transport};
use bareverbs_hal::vfio::Vfio;
use clap::{Args, ValueEnum};

use crate::{Endpoint, Node, Role, TIMEOUT, print_hex};

#[derive(Args)]
pub(crate) struct Probe {
    #[command(flatten)]
    endpoint: Endpoint,
    kind: Kind,
    /// What a listener does
    verdict: Verdict,
    /// For the request, reply or rejection
    #[arg(value_parser = bytes)]
    data: Bytes,
    /// For a listener's MRA or a client's RTU
    #[arg(long, value_parser = bytes, requires = "closing")]
    progress: Option<Bytes>,
    /// For a client's DREQ or a listener's DREP
    #[arg(long, value_parser = bytes, requires = "progress")]
    closing: Option<Bytes>,
}

type Bytes = Box<[u8]>;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Kind {
    Rc,
    Ud,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Verdict {
    Accept,
    Reject,
}

fn bytes(text: &str) -> Result<Bytes, &'static str> {
    crate::hex::decode(text)
        .map(Into::into)
        .ok_or("not hexadecimal")
}

impl Probe {
    pub(crate) fn run(&self, node: &mut Node, out: &mut impl Write) -> Result<()> {
        let (options, transport) = match self.kind {
            Kind::Rc => (Options::new(), Transport::Rc),
            Kind::Ud => (Options::datagram(), Transport::Ud),
        };
        let connection = node.open(&options.manual_replies(self.progress.is_some()))?;
        let accepted = match self.endpoint.role {
            Role::Listen => self.listen(node, &connection, transport, out)?,
            Role::Connect => self.connect(node, &connection, out)?,
        };
        if !accepted || self.kind == Kind::Ud {
            return Ok(());
        }
        let Some(closing) = &self.closing else {
            return self.endpoint.hang_up(node, &connection);
        };
        print_hex(
            out,
            "progress",
            node.private_data(&connection, Stage::Progress),
        )?;
        if self.endpoint.role == Role::Listen {
            node.wait_for(TIMEOUT, "the DREQ", |node| {
                Ok(node
                    .private_data(&connection, Stage::Closing)
                    .first()
                    .copied())
            })?;
        }
        node.disconnect(&connection, closing)?;
        node.wait_closed(&connection, TIMEOUT)?;
        Ok(print_hex(
            out,
            "closing",
            node.private_data(&connection, Stage::Closing),
        )?)
    }

    fn listen(
        &self,
        node: &mut Node,
        connection: &Connection<Vfio>,
        transport: Transport,
        out: &mut impl Write,
    ) -> Result<bool> {
        let request = self
            .endpoint
            .answer(node, transport, out, |node, request| {
                if let Some(progress) = &self.progress {
                    node.postpone(request, TIMEOUT, progress)?;
                }
                match self.verdict {
                    Verdict::Accept => node.accept(request, connection, &self.data)?,
                    Verdict::Reject => node.reject(request, &self.data)?,
                }
                Ok(request.private_data().to_vec())
            })?;
        print_hex(out, "request", &request)?;
        if self.verdict == Verdict::Accept {
            node.wait_connected(connection, TIMEOUT)?;
        }
        Ok(self.verdict == Verdict::Accept)
    }

    fn connect(
        &self,
        node: &mut Node,
        connection: &Connection<Vfio>,
        out: &mut impl Write,
    ) -> Result<bool> {
        node.connect(connection, self.endpoint.address, &self.data)?;
        match node.wait_connected(connection, TIMEOUT) {
            Err(Error::Closed(Closed::Rejected(reason))) => {
                writeln!(out, "reason: {}", reason.code())?;
                print_hex(
                    out,
                    "rejection",
                    node.private_data(connection, Stage::Closing),
                )?;
                return Ok(false);
            }
            other => other?,
        }
        print_hex(out, "reply", node.private_data(connection, Stage::Opening))?;
        if let Some(progress) = &self.progress {
            node.confirm(connection, progress)?;
        }
        Ok(true)
    }
}
