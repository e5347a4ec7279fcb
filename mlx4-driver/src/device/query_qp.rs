//! Asking the card about a queue pair.

use bareverbs_hal::Platform;

use crate::cmd::{Command, Reply, parse};
use crate::hca::{Notice, Step};
use crate::hw::{Opcode, QpState};
use crate::queue::context::QpContext;
use crate::queue::status::decode;
use crate::queue::{Qp, QpStatus};
use crate::{Device, Error, Pending, Psn};

impl<P: Platform> Device<P> {
    /// Asks the card about a queue pair.
    #[doc(alias = "ibv_query_qp")]
    pub fn query_qp(&mut self, qp: Qp) -> Result<Pending<QpStatus>, Error> {
        self.query(qp, decode)
    }

    /// As much of [`query_qp`](Self::query_qp) as a node needs.
    pub fn query_receive_psn(&mut self, qp: Qp) -> Result<Pending<Psn>, Error> {
        self.query(qp, |reply| {
            Ok(Psn::new(parse::<QpContext>(reply).rnr_nextrecvpsn.number()))
        })
    }

    pub(super) fn query<T>(
        &mut self,
        qp: Qp,
        decode: fn(&Reply) -> Result<T, Error>,
    ) -> Result<Pending<T>, Error> {
        let record = self.hca.record(qp)?;
        let notice = Notice::new(&record.signals, Step::Use).needing(qp.place(), None);
        if record.state() == QpState::Reset {
            // The card holds no context for it.
            return decode(&[0; size_of::<Reply>()]).map(Pending::ready);
        }
        Ok(self
            .hca
            .submit(
                &Command::new(Opcode::QueryQp, qp.number().get()).with_outbox(),
                notice.into(),
            )?
            .decode(decode))
    }
}
