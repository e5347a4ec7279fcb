//! A thread for calls that may block, so that the thread which polls the node never makes one.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::task::Poll;
use std::thread;

type Job<S, T> = Box<dyn FnOnce(&mut S) -> io::Result<T> + Send>;

/// Does jobs on an `S` in order, until one fails. Dropping it waits for nothing: the thread ends
/// after its present job.
pub(crate) struct Worker<S, T = ()> {
    jobs: Sender<Job<S, T>>,
    results: Receiver<io::Result<T>>,
    outstanding: usize,
    /// The job of [`Self::run`] is among them.
    is_running: bool,
}

impl<S, T: Send + 'static> Worker<S, T>
where
    S: 'static,
{
    /// Starts the thread. A failure of `open` takes the place of the first job's result.
    pub(crate) fn start(open: impl FnOnce() -> io::Result<S> + Send + 'static) -> io::Result<Self> {
        let ((jobs, queue), (finished, results)) = (mpsc::channel::<Job<S, T>>(), mpsc::channel());
        let serve = move |finished: &Sender<_>| {
            let mut state = open()?;
            for job in queue {
                if finished.send(Ok(job(&mut state)?)).is_err() {
                    break;
                }
            }
            Ok(())
        };
        thread::Builder::new().spawn(move || {
            serve(&finished)
                .map_err(|error| finished.send(Err(error)))
                .ok()
        })?;
        Ok(Self {
            jobs,
            results,
            outstanding: 0,
            is_running: false,
        })
    }

    pub(crate) fn submit(&mut self, job: impl FnOnce(&mut S) -> io::Result<T> + Send + 'static) {
        // If the thread has ended, the next result says why.
        self.jobs.send(Box::new(job)).ok();
        self.outstanding += 1;
    }

    /// The jobs whose results have not been taken.
    pub(crate) fn outstanding(&self) -> usize {
        self.outstanding
    }

    /// The result of the oldest of them.
    pub(crate) fn next(&mut self) -> Poll<io::Result<T>> {
        Poll::Ready(match self.results.try_recv() {
            Ok(result) => result.inspect(|_| self.outstanding -= 1),
            Err(TryRecvError::Empty) => return Poll::Pending,
            Err(TryRecvError::Disconnected) => Err(io::Error::other("the file's thread has ended")),
        })
    }

    /// Discards the results that there are, and is ready if at most `most` jobs are left.
    pub(crate) fn settle(&mut self, most: usize) -> Poll<io::Result<()>> {
        while self.next()?.is_ready() {}
        match self.outstanding <= most {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    /// Submits `job` at the first call. Call it until it is ready, as it is once all jobs are done.
    pub(crate) fn run(
        &mut self,
        job: impl FnOnce(&mut S) -> io::Result<T> + Send + 'static,
    ) -> Poll<io::Result<()>> {
        if !self.is_running {
            self.submit(job);
        }
        let outcome = self.settle(0);
        self.is_running = outcome.is_pending();
        outcome
    }
}
