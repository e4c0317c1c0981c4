//! The event loops, each of which drives one [`Shard`] on its own thread. The first loop also accepts connections.
//!
//! A turn is one pass of the loop: wait for events, read once from each ready socket into the shard, add new
//! connections, and let the shard write its output.

mod acceptor;

mod sockets;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use mio::{Events, Poll, Token, Waker};
use weir_core::{Broker, Instant, LogKind, Shard};

pub use acceptor::Acceptor;

use sockets::Sockets;

use crate::clock::WakeTimer;
use crate::logger::Logger;
use crate::process;
use crate::remote_call::{self, CallReceiver};
use crate::threads::{IncomingConnection, ThreadHandles};

/// The poll tokens that are not connections. Any other token is a [`weir_core::ConnectionId::index`].
const WAKER: Token = Token(usize::MAX);
const LISTENERS: Token = Token(usize::MAX - 1);
const TIMER: Token = Token(usize::MAX - 2);
const EVENTS_PER_TURN: usize = 1024;
/// How long a shutdown waits for outstanding acknowledgements. It covers the round trip of a geostationary link.
const SHUTDOWN_ACK_WAIT: Duration = Duration::from_secs(1);
/// How long the wills of a shutdown wait for room in all. The rest are then published without it.
const SHUTDOWN_WILL_WAIT: Duration = Duration::from_secs(5);

/// Creates a loop for each shard, and the handles by which other threads reach them. The first loop gets `acceptor`.
pub fn prepare(
    broker: Arc<Broker>,
    shards: Vec<Shard>,
    acceptor: Acceptor,
    logger: &Arc<Logger>,
    tcp_nodelay: bool,
) -> io::Result<(Arc<ThreadHandles>, Vec<EventLoop>)> {
    let (mut inboxes, mut parts) = (Vec::new(), Vec::new());
    for shard in &shards {
        let poll = Poll::new()?;
        let (sender, receiver) = mpsc::channel();
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let inbox = (Arc::clone(&waker), sender);
        let (call_sender, calls) =
            remote_call::channel(format!("shard {}", shard.id().index()), move || _ = waker.wake());
        inboxes.push((inbox, call_sender));
        let timer = WakeTimer::new(poll.registry(), TIMER)?;
        parts.push((poll, receiver, calls, timer));
    }
    acceptor.register(parts[0].0.registry(), LISTENERS)?;
    let threads = Arc::new(ThreadHandles::new(broker, Arc::clone(logger), inboxes, tcp_nodelay));
    let mut acceptor = Some(acceptor);
    let event_loop = |(shard, (poll, incoming_connections, calls, timer))| EventLoop {
        shard,
        timer,
        calls,
        sockets: Sockets::new(poll, Arc::clone(&threads)),
        acceptor: acceptor.take(),
        incoming_connections,
        threads: Arc::clone(&threads),
    };
    let loops = shards.into_iter().zip(parts).map(event_loop).collect();
    Ok((threads, loops))
}

/// Runs the first loop on this thread and each other on a new one. Returns when all have stopped.
pub fn run_all(mut loops: Vec<EventLoop>) -> Result<(), String> {
    let start = |other: EventLoop| process::spawn(format!("shard {}", other.shard.id().index()), || other.run());
    let threads = loops.drain(1..).map(start).collect::<Result<Vec<_>, _>>()?;
    loops.remove(0).run();
    threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a shard failed".to_owned()))
}

/// A shard, with everything that gives it events.
pub struct EventLoop {
    shard: Shard,
    sockets: Sockets,
    timer: WakeTimer,
    /// Only the first loop has one, and only until the shutdown begins.
    acceptor: Option<Acceptor>,
    incoming_connections: Receiver<IncomingConnection>,
    /// Calls from other threads, such as the HTTP API's.
    calls: CallReceiver<Shard>,
    threads: Arc<ThreadHandles>,
}

impl EventLoop {
    /// Serves until the broker is stopped, and then shuts the shard down.
    fn run(mut self) {
        self.turn_while(None, |this| !this.threads.is_stopping());
        self.acceptor = None;
        if self.shard.awaits_acknowledgements() {
            self.threads.logger.log(LogKind::Notice, "Waiting a moment for acknowledgements before stopping.");
            self.turn_while(Some(self.threads.now() + SHUTDOWN_ACK_WAIT), |this| this.shard.awaits_acknowledgements());
        }
        self.publish_wills();
        self.shard.begin_shutdown(&mut self.sockets);
        self.threads.wills_published.wait();
        self.shard.finish_shutdown(&mut self.sockets);
    }

    /// Publishes the wills of the shutdown as fast as the journal takes them. A loop that has none left goes on reading
    /// its mail, because the other loops' wills may be waiting for room there.
    fn publish_wills(&mut self) {
        let (end, mut has_wills) = (self.threads.now() + SHUTDOWN_WILL_WAIT, true);
        while self.threads.now() < end {
            self.shard.begin_turn(self.threads.now());
            if self.shard.publish_wills_while_room(&mut self.sockets) && std::mem::take(&mut has_wills) {
                self.threads.loops_with_wills.fetch_sub(1, Relaxed);
            }
            if self.threads.loops_with_wills.load(Relaxed) == 0 {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Runs turns while `should_continue` holds and `end` has not passed.
    fn turn_while(&mut self, end: Option<Instant>, should_continue: fn(&Self) -> bool) {
        let mut events = Events::with_capacity(EVENTS_PER_TURN);
        let mut now = self.threads.now();
        while should_continue(self) && end.is_none_or(|end| now < end) {
            // New connections are collected before the poll and added after the reads. So whatever was sent before they
            // arrived is handled first, such as the DISCONNECT of a connection that one of them takes over.
            let incoming_connections: Vec<_> = self.incoming_connections.try_iter().collect();
            let timeout = if incoming_connections.is_empty() { self.timeout(now, end) } else { Some(Duration::ZERO) };
            match self.sockets.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != ErrorKind::Interrupted => panic!("a loop cannot poll: {error}"),
                _ => now = self.threads.now(),
            }
            self.shard.begin_turn(now);
            self.handle_events(&events);
            // Most hang-ups wait for later turns. Taking them all now keeps other clients from waiting behind them.
            while events.iter().filter(|event| event.is_read_closed()).count() > EVENTS_PER_TURN / 2
                && self.sockets.poll.poll(&mut events, Some(Duration::ZERO)).is_ok()
            {
                self.handle_events(&events);
            }
            self.sockets.read_ready(&mut self.shard);
            self.add_connections(incoming_connections, now);
            self.shard.finish_turn(&mut self.sockets);
            self.sockets.publish_log(&mut self.shard);
        }
    }

    /// Returns the poll's timeout: zero if there is work to do, and otherwise none. A later deadline is left to
    /// [`WakeTimer`], because the poll's own timeout stops counting during a suspend.
    fn timeout(&mut self, now: Instant, end: Option<Instant>) -> Option<Duration> {
        let reading = self.sockets.has_ready().then_some(now);
        let accepting = self.acceptor.as_ref().and_then(Acceptor::next_deadline);
        let deadline = [reading, accepting, end, self.shard.next_deadline()].into_iter().flatten().min()?;
        if deadline <= now {
            return Some(Duration::ZERO);
        }
        self.timer.set(deadline, now);
        None
    }

    fn handle_events(&mut self, events: &Events) {
        for event in events {
            match event.token() {
                WAKER => {
                    self.sockets.close_unauthorised(&mut self.shard);
                    for call in self.calls.take() {
                        call(&mut self.shard);
                    }
                }
                TIMER => self.timer.mark_fired(),
                LISTENERS => {
                    if let Some(acceptor) = &mut self.acceptor {
                        acceptor.mark_ready();
                    }
                }
                _ => self.sockets.handle_event(event, &mut self.shard),
            }
        }
    }

    /// Adds the connections that other threads have sent, and then those that wait at the listeners.
    fn add_connections(&mut self, incoming_connections: Vec<IncomingConnection>, now: Instant) {
        for incoming in incoming_connections {
            let is_bridge = matches!(incoming, IncomingConnection::Dialled(..));
            let (id, stream) = match incoming {
                IncomingConnection::Moved(stream, moved) => (self.shard.adopt(moved), stream),
                IncomingConnection::New(stream, peer, tls_identity) => {
                    let Some(id) = self.shard.open(peer) else { continue };
                    if let Some(name) = tls_identity {
                        self.shard.set_tls_identity(id, name.into());
                    }
                    (id, stream)
                }
                IncomingConnection::Dialled(dial, result) => {
                    if let Err(failure) = &result {
                        self.shard.count_failed_dial(&dial, failure.wire_bytes, crate::storage::wall_millis());
                    }
                    let address = result.as_ref().map(|(_, address)| *address).map_err(|failure| failure.cause.clone());
                    let (Some(id), Ok((stream, _))) = (self.shard.take_dialled(&dial, address), result) else {
                        continue;
                    };
                    (id, stream)
                }
            };
            self.sockets.insert(id, stream, &mut self.shard);
            if is_bridge {
                self.sockets.keep_own_send_cap(id);
            }
            if self.shard.wants_flush() {
                self.shard.flush(&mut self.sockets);
            }
        }
        if let Some(acceptor) = &mut self.acceptor {
            acceptor.accept(&mut self.shard, &mut self.sockets, now);
        }
    }
}
