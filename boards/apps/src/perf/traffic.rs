//! The requests that are timed.

use core::time::Duration;

use bareverbs::hal::Platform;
use bareverbs::{Buffer, Connection, Node, RemoteSlice, Request};

use super::{Error, Kind, Report, Side, stack};

/// Requests that are outstanding at once.
pub(super) const DEPTH: usize = 32;
/// Long messages need fewer, and get only as many as fit in this.
const MEMORY: usize = 1 << 20;
/// What a send carries without a buffer.
const INLINE: usize = 44;

impl<P: Platform> Side<'_, P> {
    /// Writes or reads as fast as the card goes, and gives the messages in a second.
    pub(super) async fn stream(
        &mut self,
        data: &mut Connection<P>,
        remote: RemoteSlice,
    ) -> Result<f64, Error> {
        let test = self.test;
        let mut idle = heapless::Vec::<Buffer, DEPTH>::new();
        for _ in 0..(MEMORY / test.size).clamp(2, DEPTH) {
            idle.extend([self.node.buffer(test.size)?]);
            // Zeroing a large one takes a while.
            self.keep_polling().await?;
        }
        let (qp, start) = (data.id().qp(), self.node.now());
        let (mut posted, mut completed) = (0, 0);
        while completed < test.iterations {
            let count = (idle.len() as u64).min(test.iterations - posted);
            let mut batch = data.queues().batch(qp).map_err(stack)?;
            for (left, buffer) in (0..count).rev().zip(core::iter::from_fn(|| idle.pop())) {
                match (test.kind, left) {
                    (Kind::WriteBandwidth, 0) => batch.post(Request::write(buffer, remote)),
                    (Kind::WriteBandwidth, _) => {
                        batch.post(Request::write(buffer, remote).unsignalled())
                    }
                    _ => batch.post(Request::read(buffer, remote)),
                }
                .map_err(stack)?;
            }
            drop(batch);
            posted += count;
            let mut next = Some(
                self.wait(test.timeout, "a completion", true, |node| data.check(node))
                    .await?,
            );
            while let Some(completion) = next {
                idle.extend(completion.into_buffer());
                completed += 1;
                next = data.check(self.node)?;
            }
        }
        Ok(test.iterations as f64 / self.node.now().since(start).as_secs_f64())
    }

    /// Sends a message back and forth. One receive is posted.
    pub(super) async fn bounce(&mut self, data: &mut Connection<P>) -> Result<Report, Error> {
        let (test, head_start) = (self.test, u64::from(self.is_client()));
        let message = self.node.buffer(test.size)?.freeze();
        let (mut sent, mut acknowledged, mut received) = (0, 0, 0);
        let (mut least, mut most, mut total, mut last) =
            (Duration::MAX, Duration::ZERO, Duration::ZERO, None);
        while acknowledged < test.iterations || received < test.iterations {
            if sent < test.iterations.min(received + head_start) {
                let now = self.node.now();
                if let Some(time) = last.replace(now).map(|last| now.since(last) / 2) {
                    (least, most, total) = (least.min(time), most.max(time), total + time);
                }
                match test.size {
                    ..=INLINE => data.send(&message[..]).map_err(stack),
                    _ => data.send(message.clone()).map_err(stack),
                }?;
                sent += 1;
            }
            let next = |node: &mut Node<P>| data.check(node);
            match self
                .wait(test.timeout, "a message", true, next)
                .await?
                .into_buffer()
            {
                Some(buffer) => {
                    received += 1;
                    data.receive(buffer).map_err(stack)?;
                }
                None => acknowledged += 1,
            }
        }
        Ok(Report::Latency {
            least,
            mean: total.div_f64((test.iterations - 1) as f64),
            most,
        })
    }
}
