//! A notifier that the kernel can raise, and `epoll` can watch.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{self, Duration};
use std::{ptr, thread};

use atomic_waker::AtomicWaker;

use super::{Notifier, Notify};
use crate::{Error, Instant};

/// Linux's `eventfd`.
///
/// The kernel wakes no task, so the first [`poll_wait`](Notify::poll_wait) that has to wait starts a
/// thread that does. An executor with a reactor does better to watch the descriptor.
#[derive(Debug)]
pub struct EventFd {
    counter: Arc<Counter>,
    epoch: time::Instant,
    /// Asks the thread to wake the task once.
    watcher: OnceLock<Option<SyncSender<()>>>,
}

#[derive(Debug)]
struct Counter {
    file: File,
    waker: AtomicWaker,
}

impl Counter {
    /// A signal ends the wait early, so that the program can act on it.
    fn await_readable(&self, timeout: Duration) {
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs().min(i32::MAX as u64) as _,
            tv_nsec: timeout.subsec_nanos() as _,
        };
        let mut watched = libc::pollfd {
            fd: self.file.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: one descriptor and a timeout, which outlive the call.
        unsafe { libc::ppoll(&mut watched, 1, &timeout, ptr::null()) };
    }
}

impl EventFd {
    /// A notifier whose clock starts at `epoch`.
    pub fn new(epoch: time::Instant) -> Result<Self, Error> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_NONBLOCK | libc::EFD_CLOEXEC) };
        if fd < 0 {
            let errno = io::Error::last_os_error()
                .raw_os_error()
                .unwrap_or_default();
            return Err(Error::NoDescriptor { errno });
        }
        let counter = Counter {
            // SAFETY: the descriptor is new.
            file: unsafe { File::from_raw_fd(fd) },
            waker: AtomicWaker::new(),
        };
        Ok(Self {
            counter: Arc::new(counter),
            epoch,
            watcher: OnceLock::new(),
        })
    }

    fn start_watcher(&self) -> Option<SyncSender<()>> {
        let (sender, requests) = mpsc::sync_channel(1);
        let counter = Arc::clone(&self.counter);
        let watch = move || {
            for () in requests {
                counter.await_readable(Duration::MAX);
                counter.waker.wake();
            }
        };
        let thread = thread::Builder::new().name("bareverbs-wake".into());
        thread.spawn(watch).ok().map(|_| sender)
    }
}

impl Notify for EventFd {
    fn notify(&self) {
        // Only a counter that is full, and so raised, refuses.
        _ = (&self.counter.file).write(&1u64.to_ne_bytes());
    }

    fn clear(&self) -> bool {
        (&self.counter.file).read(&mut [0; 8]).is_ok()
    }

    fn wait(&self, until: Instant) -> bool {
        let left = until.since(self.now());
        if !left.is_zero() {
            self.counter.await_readable(left);
        }
        self.clear()
    }

    fn poll_wait(&self, context: &mut Context<'_>) -> Poll<()> {
        if self.clear() {
            return Poll::Ready(());
        }
        self.counter.waker.register(context.waker());
        match self.watcher.get_or_init(|| self.start_watcher()) {
            // A request that is already queued does as well.
            Some(watcher) => _ = watcher.try_send(()),
            None => context.waker().wake_by_ref(),
        }
        Poll::Pending
    }

    fn now(&self) -> Instant {
        Instant::ZERO + self.epoch.elapsed()
    }

    fn another(&self) -> Result<Notifier, Error> {
        Ok(Notifier::from_arc(Arc::new(Self::new(self.epoch)?)))
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.counter.file.as_fd()
    }
}

impl Drop for EventFd {
    fn drop(&mut self) {
        if self.watcher.take().is_some() {
            // The thread then finds its channel closed.
            self.notify();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Wake, Waker};

    use super::*;

    struct Tell(mpsc::Sender<()>);

    impl Wake for Tell {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(());
        }
    }

    #[test]
    fn it_stays_raised_until_it_is_cleared() {
        let event = EventFd::new(time::Instant::now()).unwrap();
        let other = event.another().unwrap();
        assert!(!event.wait(event.now() + Duration::from_millis(1)));
        event.notify();
        event.notify();
        assert!(!other.clear());
        assert!(event.wait(Instant::NEVER));
        assert!(!event.clear());
    }

    #[test]
    fn a_write_by_the_kernel_wakes_the_task_and_the_thread_ends_with_the_notifier() {
        let event = EventFd::new(time::Instant::now()).unwrap();
        let mut kernel = File::from(event.as_fd().try_clone_to_owned().unwrap());
        let (tell, woken) = mpsc::channel();
        let waker = Waker::from(Arc::new(Tell(tell)));
        let context = &mut Context::from_waker(&waker);
        for _ in 0..100 {
            assert!(event.poll_wait(context).is_pending());
            kernel.write_all(&1u64.to_ne_bytes()).unwrap();
            woken.recv_timeout(Duration::from_secs(60)).unwrap();
            assert!(event.poll_wait(context).is_ready());
        }
        assert!(event.poll_wait(context).is_pending());
        let counter = Arc::downgrade(&event.counter);
        drop(event);
        let began = time::Instant::now();
        while counter.strong_count() > 0 {
            assert!(began.elapsed().as_secs() < 60, "the thread lives on");
            thread::yield_now();
        }
    }
}
