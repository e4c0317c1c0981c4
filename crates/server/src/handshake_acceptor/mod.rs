//! The thread that accepts on listeners with TLS, WebSockets or a PROXY header, runs each connection's handshake, and
//! passes the finished connections to the first event loop. It runs at a lower priority than the event loops, so a
//! storm of handshakes delays no connected client.
//!
//! One step of a TLS handshake can take hundreds of KiB. That much is reserved only while the step runs. Between steps a
//! connection is charged what it holds, so one that has sent little costs little however long it stays.

mod client_hello;
mod handshake;
mod limited_log;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use weir_core::{LogKind, Settings, TransportBudget, TransportCharge};

pub use handshake::open_within;
use handshake::{Finished, Handshake, Step};
use limited_log::LimitedLog;

use crate::listen::{Listener, RELOAD_POLL_INTERVAL};
use crate::remote_call::{self, CallReceiver};
use crate::threads::{IncomingConnection, ThreadHandles};
use crate::transport::{BufferedSocket, LayerMemory, MaybeTls, Stream};
use crate::{platform, process, tls};

/// The poll tokens that are not connections. Any other token is a key of `pending_connections`.
const LISTENERS: Token = Token(usize::MAX);
const WAKER: Token = Token(usize::MAX - 1);
const ACCEPTS_PER_TURN: usize = 64;
/// Handshakes may together hold `memory_limit` divided by this, and more while half of the memory is free.
const MEMORY_LIMIT_DIVISOR: usize = 8;
/// The memory charged for a connection, apart from what its handshake holds.
const IDLE_CONNECTION_BYTES: usize = 512;
/// A step that may take no more than this need not wait for the handshakes' share of memory.
const SMALL_STEP_BYTES: usize = 32 << 10;
/// A handshake that holds less than this is not worth closing for its memory.
const WORTH_CLOSING_BYTES: usize = 4 << 10;
/// An ordinary TLS handshake holds less than this. One that holds more has announced a very long message.
const OVERSIZED_BYTES: usize = 112 << 10;
/// How many waiting handshakes are started before those under way get their turn.
const STARTS_PER_TURN: usize = 16;
/// After this long, a slow connection may be closed to make room for one that waits.
const GRACE: Duration = Duration::from_secs(5);
/// How soon to try again when memory or file descriptors have run out.
const BACK_OFF: Duration = Duration::from_millis(50);

/// A connection that has been accepted, and has not finished its handshake.
struct PendingConnection {
    handshake: Handshake,
    accepted: Instant,
    /// Since when the handshake has held [`WORTH_CLOSING_BYTES`].
    started: Option<Instant>,
    has_hung_up: bool,
    charge: TransportCharge,
}

/// The state of the handshake thread.
pub struct HandshakeAcceptor {
    poll: Poll,
    listeners: Vec<Listener>,
    threads: Arc<ThreadHandles>,
    transport_budget: TransportBudget,
    settings: Arc<Settings>,
    /// Connections are numbered as they are accepted, so the oldest comes first. The sets below hold these numbers.
    pending_connections: BTreeMap<usize, PendingConnection>,
    next_number: usize,
    /// Connections whose sockets are ready.
    ready: BTreeSet<usize>,
    /// Connections that wait for their turn to begin TLS, or for memory for their next step.
    waiting: BTreeSet<usize>,
    /// When `waiting` is next looked at, if no event comes first.
    start_due: Instant,
    /// Handshakes that hold [`WORTH_CLOSING_BYTES`], by the time since which they have.
    in_progress: BTreeSet<(Instant, usize)>,
    /// The sum of the pending connections' charges.
    charged_bytes: usize,
    /// When to call `accept` next. `None` until the poll reports a listener as ready.
    accept_due: Option<Instant>,
    log: LimitedLog,
}

impl HandshakeAcceptor {
    pub fn start(listeners: Vec<Listener>, threads: &Arc<ThreadHandles>) -> Result<(), String> {
        let open = || {
            let poll = Poll::new()?;
            listeners.iter().try_for_each(|listener| listener.register(poll.registry(), LISTENERS))?;
            Waker::new(poll.registry(), WAKER).map(|waker| (poll, waker))
        };
        let (poll, waker) = open().map_err(|error| format!("cannot poll the listeners: {error}"))?;
        let (call_sender, calls) = remote_call::channel("the handshake thread".into(), move || _ = waker.wake());
        _ = threads.handshake_acceptor.set(call_sender);
        let threads = Arc::clone(threads);
        let run = move || {
            platform::lower_thread_priority();
            let acceptor = Self {
                poll,
                listeners,
                transport_budget: TransportBudget::new(&threads.broker),
                settings: threads.broker.settings(),
                log: LimitedLog::new(Arc::clone(&threads)),
                threads,
                pending_connections: BTreeMap::new(),
                next_number: 0,
                ready: BTreeSet::new(),
                waiting: BTreeSet::new(),
                in_progress: BTreeSet::new(),
                charged_bytes: 0,
                start_due: Instant::now(),
                accept_due: None,
            };
            let has_tls = |listener: &Listener| acceptor.threads.listener_setup(listener.index).tls.is_some();
            let library_bytes = tls::library_bytes(acceptor.threads.broker.settings().memory_limit);
            let _library_charge =
                acceptor.listeners.iter().any(has_tls).then(|| acceptor.transport_budget.grant(library_bytes));
            acceptor.run(&calls);
        };
        process::spawn("handshakes".into(), run).map(drop)
    }

    fn run(mut self, calls: &CallReceiver<()>) {
        let mut events = Events::with_capacity(256);
        while !self.threads.is_stopping() {
            match self.poll.poll(&mut events, self.timeout()) {
                Err(error) if error.kind() != ErrorKind::Interrupted => {
                    panic!("the handshake thread cannot poll: {error}")
                }
                _ => self.settings = self.threads.broker.settings(),
            }
            for event in &events {
                self.handle_event(event);
            }
            let answer_calls = || {
                for call in calls.take() {
                    call(&mut ());
                }
            };
            answer_calls();
            for number in std::mem::take(&mut self.ready) {
                self.advance(number);
                // In a storm, one pass over the ready handshakes can take a small machine many seconds. The watchdog
                // must get its answer sooner.
                answer_calls();
            }
            self.expire();
            self.log.report_omitted();
            self.start_waiting_handshakes();
            if self.accept_due.take_if(|due| *due <= Instant::now()).is_some() {
                self.accept();
            }
        }
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        if event.token() == LISTENERS {
            self.accept_due.get_or_insert_with(Instant::now);
            return;
        }
        let number = event.token().0;
        let Some(pending) = self.pending_connections.get_mut(&number) else { return };
        pending.has_hung_up |= event.is_read_closed() || event.is_error();
        if !self.waiting.contains(&number) {
            self.ready.insert(number);
        }
    }

    /// How long the poll may wait. `None` means until an event comes.
    fn timeout(&self) -> Option<Duration> {
        let now = Instant::now();
        let expiry =
            self.pending_connections.values().next().map(|oldest| oldest.accepted + self.settings.connect_timeout);
        let work = [(!self.ready.is_empty()).then_some(now), (!self.waiting.is_empty()).then_some(self.start_due)];
        work.into_iter()
            .chain([expiry, self.accept_due, self.log.omission_due()])
            .flatten()
            .min()
            .map(|due| due.saturating_duration_since(now))
    }

    fn accept(&mut self) {
        for at in 0..self.listeners.len() {
            let mut accepted = (0..ACCEPTS_PER_TURN).map(|_| self.accept_one(at));
            match accepted.find_map(Result::err) {
                None => self.accept_due = Some(Instant::now()),
                Some(error) if error.kind() == ErrorKind::WouldBlock => {}
                Some(error) if error.kind() == ErrorKind::Interrupted => {
                    self.accept_due = Some(Instant::now() + RELOAD_POLL_INTERVAL);
                }
                Some(error) => {
                    self.log.line(
                        LogKind::Error,
                        format_args!("Error: cannot accept a connection: {error}. New clients must wait."),
                    );
                    let oldest = self.pending_connections.first_key_value();
                    if let Some((&number, _)) = oldest.filter(|(_, pending)| pending.accepted.elapsed() >= GRACE) {
                        self.close(number, "no room for a newer connection");
                        self.accept_due = Some(Instant::now());
                    } else {
                        self.accept_due = Some(Instant::now() + BACK_OFF);
                    }
                    return;
                }
            }
        }
    }

    fn accept_one(&mut self, at: usize) -> io::Result<()> {
        let charge = self
            .transport_budget
            .grant(IDLE_CONNECTION_BYTES)
            .ok_or(io::Error::other("no room within memory_limit"))?;
        let Some((socket, peer)) = self.listeners[at].accept(&self.threads)? else { return Ok(()) };
        if self.pending_connections.len() >= self.settings.max_pending_connections
            && let Some(oldest) = self.pending_connections.keys().next()
        {
            self.close(*oldest, "too many connections have not finished their handshake (max_pending_connections)");
        }
        // Numbering restarts whenever no connection is pending, so that it does not wrap around on 32 bits. The
        // remainder keeps a number below the two tokens that are not connections.
        let number = if self.pending_connections.is_empty() { 0 } else { self.next_number % WAKER.0 };
        self.next_number = number + 1;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(number), interest)?;
        let handshake = Handshake::new(
            MaybeTls::Plain(BufferedSocket::new(socket)),
            peer,
            self.threads.listener_setup(peer.listener),
        );
        self.charged_bytes += charge.bytes();
        self.pending_connections.insert(
            number,
            PendingConnection { handshake, accepted: Instant::now(), started: None, has_hung_up: false, charge },
        );
        Ok(())
    }

    /// Picks the waiting connection to start next: the oldest, or the newest once the oldest has waited long. Otherwise
    /// a flood of clients that stall in their handshakes would each delay everyone behind them.
    fn next_waiting(&self) -> Option<usize> {
        let is_overdue = self.pending_connections[self.waiting.first()?].accepted.elapsed() >= GRACE / 2;
        if is_overdue { self.waiting.last() } else { self.waiting.first() }.copied()
    }

    /// Whether the handshakes may hold `bytes` more.
    fn is_within_share(&self, bytes: usize) -> bool {
        self.in_progress.is_empty()
            || self.charged_bytes + bytes <= self.settings.memory_limit / MEMORY_LIMIT_DIVISOR
            || self.transport_budget.is_plentiful(bytes)
    }

    /// Changes a connection's charge to cover `bytes` for its handshake, and says whether there was room.
    fn charge(&mut self, number: usize, bytes: usize) -> bool {
        let charge = &mut self.pending_connections.get_mut(&number).expect("the connection is pending").charge;
        let before = charge.bytes();
        let fits = self.transport_budget.resize(charge, IDLE_CONNECTION_BYTES + bytes);
        self.charged_bytes = self.charged_bytes - before + charge.bytes();
        fits
    }

    /// Steps the waiting handshakes while there is memory for them. When there is none, a handshake that has held memory
    /// for [`GRACE`] is closed to make room.
    fn start_waiting_handshakes(&mut self) {
        for _ in 0..STARTS_PER_TURN {
            let Some(number) = self.next_waiting() else { break };
            let (bytes, now) = (self.pending_connections[&number].handshake.peak_bytes(), Instant::now());
            if self.is_within_share(bytes) && self.charge(number, bytes) {
                self.waiting.remove(&number);
                self.step(number);
            } else if let Some((_, slowest)) = self.in_progress.first().filter(|(started, _)| now - *started >= GRACE) {
                self.close(*slowest, "its handshake is too slow while others wait");
            } else {
                self.start_due = now + BACK_OFF;
                break;
            }
        }
    }

    /// Closes the connections that have not finished their handshake within the connect timeout.
    fn expire(&mut self) {
        while let Some((number, oldest)) = self.pending_connections.first_key_value()
            && oldest.accepted.elapsed() >= self.settings.connect_timeout
        {
            self.close(*number, "exceeded timeout (its handshake did not finish)");
        }
    }

    /// Takes the next step for a connection whose socket is ready, or has it wait for that.
    fn advance(&mut self, number: usize) {
        let Some(PendingConnection { handshake, has_hung_up, .. }) = self.pending_connections.get_mut(&number) else {
            return;
        };
        if handshake.awaits_client_hello() {
            if *has_hung_up {
                self.handle_hang_up(number);
            }
            return;
        }
        // TLS that is under way does not wait for the share, because finishing it is what frees its memory.
        let (bytes, is_new, has_tls) = (
            handshake.peak_bytes(),
            handshake.is_about_to_begin_tls(),
            matches!(handshake.channel(), MaybeTls::Tls(_)),
        );
        let may_step = !is_new && (has_tls || bytes <= SMALL_STEP_BYTES || self.is_within_share(bytes));
        if may_step && self.charge(number, bytes) {
            self.step(number);
        } else {
            self.waiting.insert(number);
        }
    }

    /// Takes a step whose peak has been charged.
    fn step(&mut self, number: usize) {
        match self.pending_connections.get_mut(&number).expect("the connection is pending").handshake.advance() {
            Ok(Step::Waiting) => self.settle(number),
            Ok(Step::Again) => {
                self.ready.insert(number);
                self.settle(number);
            }
            Ok(Step::Complete) => self.hand_over(number),
            Ok(Step::ServedWithoutMqtt) => self.remove(number).handshake.channel().shut_down(),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                self.close(number, &format!("protocol error ({error})"))
            }
            Err(_) => self.handle_hang_up(number),
        }
    }

    /// Charges an unfinished handshake what it holds after a step.
    fn settle(&mut self, number: usize) {
        let pending = self.pending_connections.get_mut(&number).expect("the connection is pending");
        let held = pending.handshake.held_bytes();
        if held >= WORTH_CLOSING_BYTES && pending.started.is_none() {
            self.in_progress.insert((*pending.started.insert(Instant::now()), number));
        }
        let is_charged = self.charge(number, held);
        if !is_charged || (held >= OVERSIZED_BYTES && self.in_progress.len() > 1 && !self.is_within_share(0)) {
            self.close(number, "out of memory (no room for its handshake)");
        }
    }

    fn handle_hang_up(&mut self, number: usize) {
        if self.settings.connection_messages {
            self.close(number, "connection closed by client");
        } else {
            self.remove(number);
        }
    }

    fn remove(&mut self, number: usize) -> PendingConnection {
        let pending = self.pending_connections.remove(&number).expect("the connection is pending");
        self.waiting.remove(&number);
        self.ready.remove(&number);
        if let Some(started) = pending.started {
            self.in_progress.remove(&(started, number));
        }
        self.charged_bytes -= pending.charge.bytes();
        pending
    }

    /// Sends a connection that has finished its handshake to the first event loop.
    fn hand_over(&mut self, number: usize) {
        let PendingConnection { mut handshake, mut charge, .. } = self.remove(number);
        let (peer, name) = (handshake.peer, handshake.tls_identity.take());
        let listener_setup = Arc::clone(&handshake.listener_setup);
        let Finished { channel, early_frames, credential, sizes } = handshake.finish();
        let credential = Arc::new(credential);
        // The credential is registered before the setup is read again. So a concurrent reload either finds the
        // credential, or has replaced the setup already and the credential is rechecked here.
        self.threads.credentials.add(&credential);
        let current = self.threads.listener_setup(peer.listener);
        if !Arc::ptr_eq(&listener_setup, &current) {
            credential.recheck(&current);
        }
        // If deregistering fails, this thread only gets spurious events.
        _ = self.poll.registry().deregister(&mut SourceFd(&channel.buffered().socket.as_raw_fd()));
        if self.transport_budget.resize(&mut charge, sizes.total(channel.buffered().heap_bytes())) {
            let memory = LayerMemory::new(TransportBudget::new(&self.threads.broker), charge, sizes);
            let stream = Stream::wrap(channel, early_frames, memory).with_credential(credential);
            self.threads.send(0, IncomingConnection::New(stream, peer, name));
        } else {
            self.log.disconnect(peer, "out of memory (no room for its certificates)");
        }
    }

    fn close(&mut self, number: usize, cause: &str) {
        let mut pending = self.remove(number);
        pending.handshake.channel().shut_down();
        self.log.disconnect(pending.handshake.peer, cause);
    }
}
