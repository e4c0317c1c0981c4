//! A faulty link: a TCP relay on a thread of its own, which needs no privilege.

mod relay;
mod schedule;

pub use schedule::{Contacts, Faults, Outage};

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use mio::Waker;

use crate::clock::{Clock, NEVER, Nanos, thread_cpu};
use relay::Relay;

struct Orders {
    /// When the schedule of outages counts from. Until then the link is up.
    origin: AtomicU64,
    stop: AtomicBool,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu: Nanos,
    /// In both directions.
    pub bytes: u64,
    /// Of the connection and direction that carried most, the share of the bandwidth that it used from its opening to
    /// its last byte.
    pub fill: Option<f64>,
}

/// Ends when dropped.
pub struct Link {
    pub address: SocketAddr,
    orders: Arc<Orders>,
    waker: Waker,
    thread: Option<JoinHandle<io::Result<Usage>>>,
}

impl Link {
    pub fn open(listen: SocketAddr, target: SocketAddr, faults: Faults, clock: Clock, seed: u64) -> io::Result<Self> {
        let orders = Arc::new(Orders { origin: AtomicU64::new(NEVER), stop: AtomicBool::new(false) });
        let (mut relay, address, waker) = Relay::new(listen, target, faults, clock, seed)?;
        let shared = Arc::clone(&orders);
        let thread = thread::Builder::new()
            .name("link".into())
            .spawn(move || relay.run(&shared).map(|()| relay.usage(thread_cpu())))?;
        Ok(Self { address, orders, waker, thread: Some(thread) })
    }

    pub fn start_schedule(&self, origin: Nanos) {
        self.orders.origin.store(origin, Relaxed);
        // It fails only if the thread is gone, which `close` reports.
        let _ = self.waker.wake();
    }

    /// Ends all outages. Delay and bandwidth stay.
    pub fn restore(&self) {
        self.start_schedule(NEVER);
    }

    pub fn has_failed(&self) -> bool {
        self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    pub fn close(&mut self) -> io::Result<Usage> {
        self.orders.stop.store(true, Relaxed);
        self.waker.wake()?;
        self.thread.take().map_or(Ok(Usage::default()), |thread| thread.join().expect("the link does not panic"))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
