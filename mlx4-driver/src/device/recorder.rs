//! What is kept for a bug report.

use bareverbs_hal::Platform;

use crate::{Device, Error, Record};

impl<P: Platform> Device<P> {
    /// Keeps the last `records` from now on, in table memory beyond the profile's. A command takes
    /// about ten. To see bring-up, call this before the first [`poll`](Self::poll).
    pub fn start_recorder(&mut self, records: usize) -> Result<(), Error> {
        Ok(self.hca.start_recorder(records.max(1))?)
    }

    /// Takes the oldest record that the recorder holds.
    pub fn next_record(&mut self) -> Option<Record> {
        self.hca.recorder.as_mut()?.ring.pop()
    }

    /// The first refusal that the last bring-up went on after, though no healthy card gives it.
    pub fn tolerated(&self) -> Option<Error> {
        self.hca.tolerated
    }
}
