//! An event loop's sockets. [`Sockets`] reads from those that are ready into the shard, and implements [`Io`], through
//! which the shard writes, closes and reaches other threads.
//!
//! Each socket is registered once, edge-triggered. It therefore stays in the ready list until all its input is read.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Interest, Poll, Token};
use weir_core::{ConnectionId, Dial, Instant, Io, LogKind, LoginJob, MovedConnection, Shard, ShardId, Traffic};

use crate::bridge_connector;
use crate::kernel_buffers::ConnectionScale;
use crate::threads::{IncomingConnection, ThreadHandles};
use crate::transport::{Received, Stream};

/// A turn handles this many connections that their peers have closed, and leaves the rest for the next.
const HANG_UPS_PER_TURN: usize = 128;
/// The most bytes read after CONNECT from a client that hangs up while it waits for its password to be verified.
const LAST_BYTES: usize = 256;

/// One connection's stream, and what the poll has reported about it.
struct Socket {
    stream: Stream,
    id: ConnectionId,
    /// Whether the socket is in [`Sockets::ready`], [`Sockets::unfinished`] or [`Sockets::hung_up`].
    is_in_ready_list: bool,
    /// The peer has closed, or the socket has failed. No further event will come, so reading must go on to the end even
    /// after a short read.
    is_peer_closed: bool,
    /// [`Socket::read_last_bytes`] has run. It may run only once.
    has_read_last_bytes: bool,
    /// The scale that the socket's unsent bytes were last capped for. `None` for a bridge, which has a fixed cap.
    scale: Option<ConnectionScale>,
}

/// All the sockets of one event loop.
pub struct Sockets {
    pub poll: Poll,
    /// Indexed by [`ConnectionId::index`].
    table: Vec<Option<Socket>>,
    /// The indexes of the sockets that may have input.
    ready: Vec<usize>,
    /// The indexes of the sockets that had more input than one read took. They come after `ready` in the next turn, so
    /// that they cannot use up every turn before the others are read.
    unfinished: Vec<usize>,
    /// Sockets that have nothing left to read but their end, and wait for a later turn.
    hung_up: VecDeque<usize>,
    /// An empty list that is swapped with `ready` for each pass, so that neither is allocated again.
    reading: Vec<usize>,
    scale: ConnectionScale,
    pub threads: Arc<ThreadHandles>,
    /// A buffer for output on its way into WebSocket frames or TLS records.
    scratch: Vec<u8>,
    /// This turn's log lines, which are still to be published for `log_dest topic`.
    unpublished: Vec<(LogKind, String)>,
    /// [`ThreadHandles::credential_checks`] when the refused connections were last closed.
    credential_checks: usize,
}

impl Sockets {
    pub fn new(poll: Poll, threads: Arc<ThreadHandles>) -> Self {
        Self {
            poll,
            table: Vec::new(),
            ready: Vec::new(),
            unfinished: Vec::new(),
            hung_up: VecDeque::new(),
            reading: Vec::new(),
            scale: ConnectionScale::default(),
            threads,
            scratch: Vec::new(),
            unpublished: Vec::new(),
            credential_checks: 0,
        }
    }

    /// Starts polling the stream of a connection that `shard` has just opened.
    pub fn insert(&mut self, id: ConnectionId, stream: Stream, shard: &mut Shard) {
        let interest = Interest::READABLE | Interest::WRITABLE;
        let is_wrapped = matches!(stream, Stream::Wrapped(_));
        if let Err(error) =
            self.poll.registry().register(&mut SourceFd(&stream.socket().as_raw_fd()), Token(id.index()), interest)
        {
            shard.hang_up(id, Some(&error));
        }
        // A reload may have refused the client's credential while the connection was between threads.
        if let Some(why) = stream.refusal() {
            shard.close_unauthorised(id, why);
        }
        if stream.is_charged_for_records() {
            shard.set_reads_records(id);
        }
        if self.table.len() <= id.index() {
            self.table.resize_with(id.index() + 1, || None);
        }
        self.table[id.index()] = Some(Socket {
            stream,
            id,
            is_in_ready_list: false,
            is_peer_closed: false,
            has_read_last_bytes: false,
            scale: Some(ConnectionScale::default()),
        });
        // The TLS or WebSocket layer may have buffered input already, for which the poll will report nothing.
        if is_wrapped {
            self.mark_ready(id.index());
        }
    }

    /// Closes the connections whose certificate or pre-shared key a reload has just refused.
    pub fn close_unauthorised(&mut self, shard: &mut Shard) {
        let checks = self.threads.credential_checks.load(Acquire);
        if std::mem::replace(&mut self.credential_checks, checks) == checks {
            return;
        }
        for index in 0..self.table.len() {
            if let Some(socket) = &self.table[index]
                && let Some(why) = socket.stream.refusal()
            {
                shard.close_unauthorised(socket.id, why);
            }
            if shard.wants_flush() {
                shard.flush(self);
            }
        }
    }

    /// Exempts a bridge's socket from the cap on unsent bytes that follows the number of connections.
    pub fn keep_own_send_cap(&mut self, id: ConnectionId) {
        if let Some(socket) = &mut self.table[id.index()] {
            socket.scale = None;
        }
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty() || !self.unfinished.is_empty() || !self.hung_up.is_empty()
    }

    #[inline]
    pub fn handle_event(&mut self, event: &Event, shard: &mut Shard) {
        let Some(Some(socket)) = self.table.get_mut(event.token().0) else { return };
        socket.is_peer_closed |= event.is_read_closed() || event.is_error();
        if event.is_writable() || socket.is_peer_closed {
            socket.stream.flush_pending();
            shard.writable(socket.id);
        }
        if event.is_readable() || socket.is_peer_closed {
            self.mark_ready(event.token().0);
        }
    }

    #[inline]
    fn mark_ready(&mut self, index: usize) {
        if let Some(socket) = &mut self.table[index]
            && !std::mem::replace(&mut socket.is_in_ready_list, true)
        {
            self.ready.push(index);
        }
    }

    /// Reads once from each socket that is ready.
    #[inline]
    pub fn read_ready(&mut self, shard: &mut Shard) {
        self.scale = ConnectionScale::of(&self.threads.broker);
        let mut reading = std::mem::replace(&mut self.ready, std::mem::take(&mut self.reading));
        reading.append(&mut self.unfinished);
        reading.extend(self.hung_up.drain(..self.hung_up.len().min(HANG_UPS_PER_TURN)));
        let mut hang_ups = 0;
        for index in reading.drain(..) {
            if let Some(id) = shard.take_busy_subscriber() {
                self.read_early(id, shard);
                shard.flush(self);
            } else if shard.wants_flush() {
                shard.flush(self);
            }
            let Some(socket) = self.table[index].as_mut().filter(|socket| socket.is_in_ready_list) else { continue };
            // Closing thousands of connections takes long, and the clients whose events come behind them would wait for it.
            hang_ups += usize::from(socket.is_peer_closed);
            if socket.is_peer_closed && hang_ups > HANG_UPS_PER_TURN && !socket.has_unread_bytes() {
                self.hung_up.push_back(index);
                continue;
            }
            socket.is_in_ready_list = false;
            let may_have_more = socket.read(shard);
            if socket.is_peer_closed && shard.is_awaiting_login(socket.id) {
                socket.read_last_bytes(shard);
            }
            if may_have_more {
                socket.is_in_ready_list = true;
                self.unfinished.push(index);
            }
        }
        self.reading = reading;
    }

    /// Reads from a socket for which the poll may have reported nothing.
    fn read_early(&mut self, id: ConnectionId, shard: &mut Shard) {
        let socket = self.table[id.index()].as_mut().filter(|socket| socket.id == id);
        if socket.is_some_and(|socket| socket.read(shard)) {
            self.mark_ready(id.index());
        }
    }

    /// Publishes this turn's log lines to their `$SYS` topics.
    #[inline]
    pub fn publish_log(&mut self, shard: &mut Shard) {
        if !self.unpublished.is_empty() {
            for (kind, line) in std::mem::take(&mut self.unpublished) {
                shard.publish_log(kind, &line);
            }
            shard.flush(self);
        }
    }
}

impl Socket {
    /// Such bytes are read without delay, because they may be a DISCONNECT that must precede the client's next CONNECT.
    fn has_unread_bytes(&self) -> bool {
        rustix::io::ioctl_fionread(self.stream.socket()) != Ok(0)
    }

    /// Reads what a client sent between its CONNECT and hanging up, although its connection is paused for the password
    /// check. The shard skips the hash if the client published nothing.
    #[cold]
    fn read_last_bytes(&mut self, shard: &mut Shard) {
        if std::mem::replace(&mut self.has_read_last_bytes, true) {
            return;
        }
        let (mut bytes, mut len, mut is_all) = ([0; LAST_BYTES], 0, false);
        // The number of reads is limited, not only the bytes, or empty WebSocket frames could keep this loop going.
        for _ in 0..4 {
            match self.stream.read(&mut bytes[len..]) {
                Ok(Received::Bytes { count, .. }) => len += count,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::OutOfMemory) => {}
                Ok(Received::End) | Err(_) => is_all = true,
            }
            if is_all || len == LAST_BYTES {
                break;
            }
        }
        shard.receive_before_hang_up(self.id, &bytes[..len], is_all);
    }

    /// Reads once, and gives the bytes to the shard. Returns whether the socket may have more.
    #[inline]
    fn read(&mut self, shard: &mut Shard) -> bool {
        if !self.stream.is_charged_for_records() {
            return self.read_once(shard);
        }
        let had_reservation = shard.has_record_reservation(self.id);
        self.stream.set_has_record_reservation(had_reservation);
        let may_have_more = self.read_once(shard);
        // A reservation that has just been made for a record must last until that is read.
        let has_been_used = had_reservation || self.stream.has_read();
        if has_been_used && shard.has_record_reservation(self.id) && self.stream.is_between_records() {
            shard.release_record_reservation(self.id);
        }
        may_have_more
    }

    #[inline]
    fn read_once(&mut self, shard: &mut Shard) -> bool {
        let buffer = shard.read_buffer(self.id);
        if buffer.is_empty() {
            return false;
        }
        match self.stream.read(buffer) {
            Ok(Received::End) => shard.hang_up(self.id, None),
            Ok(Received::Bytes { count, may_have_more }) => {
                shard.receive(self.id, count);
                return may_have_more || self.is_peer_closed;
            }
            // Only part of a TLS record arrived. If the peer has closed, another read is needed to see the end.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return self.is_peer_closed && self.stream.has_read();
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => return shard.reserve_for_record(self.id),
            Err(error) => shard.hang_up(self.id, Some(&error)),
        }
        false
    }
}

impl Io for Sockets {
    fn now(&self) -> Instant {
        self.threads.now()
    }

    #[inline]
    fn write(&mut self, connection: ConnectionId, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = self.table[connection.index()].as_mut().ok_or(ErrorKind::NotConnected)?;
        if let Some(scale) = &mut socket.scale {
            scale.adjust(self.scale, socket.stream.socket(), &self.threads.broker);
        }
        socket.stream.write(bytes, &mut self.scratch)
    }

    fn close(&mut self, connection: ConnectionId) {
        if let Some(socket) = self.table[connection.index()].take() {
            socket.stream.close();
        }
    }

    fn resume(&mut self, connection: ConnectionId) {
        self.mark_ready(connection.index());
    }

    fn hand_over(&mut self, connection: ConnectionId, shard: ShardId, moved: MovedConnection) {
        let Some(socket) = self.table[connection.index()].take() else { return };
        // If deregistering fails, this loop only gets spurious events.
        _ = self.poll.registry().deregister(&mut SourceFd(&socket.stream.socket().as_raw_fd()));
        self.threads.send(shard.index(), IncomingConnection::Moved(socket.stream, moved));
    }

    fn check_login(&mut self, job: LoginJob) {
        self.threads.check_login(job);
    }

    fn dial(&mut self, dial: Dial) {
        bridge_connector::start(dial, &self.threads);
    }

    fn wake(&mut self, shard: ShardId) {
        self.threads.wake(shard.index());
    }

    fn compress_output(&mut self, connection: ConnectionId, plain_bytes: usize) {
        if let Some(socket) = &mut self.table[connection.index()] {
            socket.stream.compress_output(plain_bytes);
        }
    }

    fn decompress_input(&mut self, connection: ConnectionId, early: Vec<u8>) {
        if let Some(socket) = &mut self.table[connection.index()] {
            socket.stream.decompress_input(early);
            self.mark_ready(connection.index());
        }
    }

    fn traffic(&mut self, connection: ConnectionId) -> Traffic {
        self.table[connection.index()].as_ref().map(|socket| socket.stream.traffic()).unwrap_or_default()
    }

    fn wall_millis(&self) -> u64 {
        crate::storage::wall_millis()
    }

    fn wake_backend(&mut self) {
        self.threads.wake_backend();
    }

    fn log(&mut self, kind: LogKind, line: String) {
        self.threads.logger.log(kind, &line);
        if self.threads.logger.has_topic() && kind != LogKind::Debug {
            self.unpublished.push((kind, line));
        }
    }
}
