//! Drives a shard from its sockets and the clock. There is one loop for each shard, and the first accepts.

mod acceptor;
mod kernel_buffers;
mod sockets;

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Barrier, OnceLock};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Events, Poll, Token, Waker};
use weir_core::{Broker, Instant, Newcomer, READ_CHUNK, Shard};

pub use acceptor::Acceptor;
use sockets::Sockets;

use crate::logger::Logger;
use crate::process::{self, Signals};

/// Any other token is the index of a connection.
const WAKER: Token = Token(usize::MAX);
const LISTENERS: Token = Token(usize::MAX - 1);
const SIGNALS: Token = Token(usize::MAX - 2);
const EVENTS_PER_TURN: usize = 1024;

type Arrival = (TcpStream, Newcomer);

/// How the loops reach each other.
pub struct Fleet {
    broker: Arc<Broker>,
    pub logger: Arc<Logger>,
    pub scribe: OnceLock<std::thread::Thread>,
    /// By shard. A channel is bounded by the budget, which each arrival is charged to.
    doors: Vec<(Waker, Sender<Arrival>)>,
    started: std::time::Instant,
    is_stopping: AtomicBool,
    wills_published: Barrier,
}

/// The first loop gets the listeners and the signals.
pub fn prepare(
    broker: Arc<Broker>,
    shards: Vec<Shard>,
    mut acceptor: Acceptor,
    signals: Signals,
    logger: &Arc<Logger>,
) -> io::Result<(Arc<Fleet>, Vec<EventLoop>)> {
    let (mut doors, mut ends) = (Vec::new(), Vec::new());
    for _ in &shards {
        let (poll, (sender, receiver)) = (Poll::new()?, mpsc::channel());
        doors.push((Waker::new(poll.registry(), WAKER)?, sender));
        ends.push((poll, receiver));
    }
    acceptor.register(ends[0].0.registry(), LISTENERS)?;
    signals.register(ends[0].0.registry(), SIGNALS)?;
    let (logger, started, wills_published) =
        (Arc::clone(logger), std::time::Instant::now(), Barrier::new(shards.len()));
    let fleet = Arc::new(Fleet {
        broker,
        logger,
        scribe: OnceLock::new(),
        doors,
        started,
        is_stopping: false.into(),
        wills_published,
    });
    let (mut acceptor, mut signals) = (Some(acceptor), Some(signals));
    let event_loop = |(shard, (poll, arrivals))| EventLoop {
        shard,
        sockets: Sockets::new(poll, Arc::clone(&fleet)),
        acceptor: acceptor.take(),
        signals: signals.take(),
        arrivals,
        fleet: Arc::clone(&fleet),
    };
    let loops = shards.into_iter().zip(ends).map(event_loop).collect();
    Ok((fleet, loops))
}

impl Fleet {
    pub fn stop(&self) {
        self.is_stopping.store(true, Release);
        (0..self.doors.len()).for_each(|shard| self.wake(shard));
    }

    pub fn wake(&self, shard: usize) {
        self.doors[shard].0.wake().expect("an eventfd takes any number of wakes");
    }

    pub fn now(&self) -> Instant {
        self.broker.started + self.started.elapsed()
    }
}

/// Runs the first loop on this thread, and returns when all have stopped.
pub fn run_all(mut loops: Vec<EventLoop>) -> Result<(), String> {
    let start = |other: EventLoop| process::spawn(format!("shard {}", other.shard.id().index()), || other.run());
    let threads = loops.drain(1..).map(start).collect::<Result<Vec<_>, _>>()?;
    loops.into_iter().for_each(EventLoop::run);
    threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a shard failed".to_owned()))
}

pub struct EventLoop {
    shard: Shard,
    sockets: Sockets,
    acceptor: Option<Acceptor>,
    signals: Option<Signals>,
    arrivals: Receiver<Arrival>,
    fleet: Arc<Fleet>,
}

impl EventLoop {
    fn run(mut self) {
        let (mut events, mut buffer) = (Events::with_capacity(EVENTS_PER_TURN), vec![0; READ_CHUNK]);
        let mut now = self.fleet.now();
        while !self.fleet.is_stopping.load(Acquire) {
            // Newcomers wait until what was sent before they came has been read, such as the DISCONNECT of
            // the connection that one replaces.
            let arrivals: Vec<Arrival> = self.arrivals.try_iter().collect();
            let timeout = if arrivals.is_empty() { self.timeout(now) } else { Some(Duration::ZERO) };
            match self.sockets.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != ErrorKind::Interrupted => panic!("a loop cannot poll: {error}"),
                _ => now = self.fleet.now(),
            }
            self.shard.begin_turn(now);
            self.note(&events);
            self.sockets.read_ready(&mut self.shard, &mut buffer);
            self.welcome(arrivals, now);
            self.shard.finish_turn(&mut self.sockets);
            self.sockets.publish_log(&mut self.shard);
        }
        self.acceptor = None;
        self.shard.begin_shutdown(&mut self.sockets);
        self.fleet.wills_published.wait();
        self.shard.finish_shutdown(&mut self.sockets);
    }

    fn timeout(&self, now: Instant) -> Option<Duration> {
        let own = self.sockets.has_ready().then_some(now);
        let accepting = self.acceptor.as_ref().and_then(Acceptor::next_deadline);
        [own, accepting, self.shard.next_deadline()].into_iter().flatten().min().map(|deadline| deadline - now)
    }

    fn note(&mut self, events: &Events) {
        for event in events {
            match event.token() {
                WAKER => {}
                SIGNALS => self.signals.iter().for_each(|signals| signals.obey(&self.fleet)),
                LISTENERS => self.acceptor.iter_mut().for_each(Acceptor::note_ready),
                _ => self.sockets.note(event, &mut self.shard),
            }
        }
    }

    fn welcome(&mut self, arrivals: Vec<Arrival>, now: Instant) {
        for (stream, newcomer) in arrivals {
            let id = self.shard.adopt(newcomer);
            self.sockets.insert(id, stream, &mut self.shard);
            if self.shard.wants_flush() {
                self.shard.flush(&mut self.sockets);
            }
        }
        if let Some(acceptor) = &mut self.acceptor {
            acceptor.accept(&mut self.shard, &mut self.sockets, now);
        }
    }
}
