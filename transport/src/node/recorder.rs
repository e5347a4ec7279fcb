//! The flight recorder, for a bug report.

use core::fmt;

use bareverbs_hal::Platform;

use super::Node;
use crate::report::Ring;
use crate::{Error, Record, Report};

impl<P: Platform> Node<P> {
    /// Keeps the card's last commands and events, for [`write_report`](Self::write_report).
    ///
    /// A command takes about ten of the `records`, and each takes the size of a
    /// [`Record`] in table memory, beyond the configuration's. To see bring-up, call it before
    /// the first poll.
    pub fn start_recorder(&mut self, records: usize) -> Result<(), Error> {
        let ring = Ring::new(self.device.table_memory(), records)?;
        Ok(self.device.observe(ring)?)
    }

    /// Takes the oldest record that the recorder holds, for a [`Report`] of the program's own.
    pub fn next_record(&mut self) -> Option<Record> {
        self.device.observer::<Ring>()?.pop()
    }

    /// Writes what the recorder holds as a report, and empties it. No payload or key is in that.
    pub fn write_report(&mut self, out: &mut dyn fmt::Write) -> fmt::Result {
        let (mut report, card) = (Report::new(out), self.device.capabilities());
        let (model, board, firmware) = (card.model, card.board_id(), card.firmware);
        let version = env!("CARGO_PKG_VERSION");
        report.comment(format_args!(
            "bareverbs {version}: {model}, board {board}, firmware {firmware}"
        ));
        while let Some(record) = self.next_record() {
            report.record(&record);
        }
        report.finish()
    }
}
