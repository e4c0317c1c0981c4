//! A loop's sockets: reads from those that are ready, and does what its shard asks of them.
//!
//! Readiness is edge-triggered and registered once, so a socket stays listed until it has been read dry.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::sync::Arc;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Poll, Token};
use weir_core::{Broker, ConnectionId, Io, LogKind, Newcomer, Shard, ShardId};

use super::Fleet;
use super::kernel_buffers::Crowd;

/// Closing a socket with unread bytes resets it, which may cost the peer the reason that it was just sent.
const READS_BEFORE_CLOSE: usize = 16;

struct Socket {
    stream: TcpStream,
    id: ConnectionId,
    /// It is in `Sockets::ready`.
    is_listed: bool,
    /// No further event will come, so a short read does not mean that it is dry.
    is_ending: bool,
    crowd: Crowd,
}

pub struct Sockets {
    pub poll: Poll,
    /// By [`ConnectionId::index`].
    table: Vec<Option<Socket>>,
    ready: Vec<usize>,
    /// Takes turns with `ready`.
    reading: Vec<usize>,
    crowd: Crowd,
    fleet: Arc<Fleet>,
    /// This turn's lines for `log_dest topic`.
    unpublished: Vec<(LogKind, String)>,
}

impl Sockets {
    pub fn new(poll: Poll, fleet: Arc<Fleet>) -> Self {
        let (table, ready, reading, unpublished) = Default::default();
        Self { poll, table, ready, reading, crowd: Crowd::default(), fleet, unpublished }
    }

    pub fn insert(&mut self, id: ConnectionId, mut stream: TcpStream, shard: &mut Shard) {
        let interest = Interest::READABLE | Interest::WRITABLE;
        if let Err(error) = self.poll.registry().register(&mut stream, Token(id.index()), interest) {
            shard.hang_up(id, Some(&error));
        }
        if self.table.len() <= id.index() {
            self.table.resize_with(id.index() + 1, || None);
        }
        self.table[id.index()] =
            Some(Socket { stream, id, is_listed: false, is_ending: false, crowd: Crowd::default() });
    }

    pub fn broker(&self) -> &Broker {
        &self.fleet.broker
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    #[inline]
    pub fn note(&mut self, event: &Event, shard: &mut Shard) {
        let Some(Some(socket)) = self.table.get_mut(event.token().0) else { return };
        socket.is_ending |= event.is_read_closed() || event.is_error();
        if event.is_writable() || socket.is_ending {
            shard.writable(socket.id);
        }
        if event.is_readable() || socket.is_ending {
            self.list(event.token().0);
        }
    }

    #[inline]
    fn list(&mut self, index: usize) {
        if let Some(socket) = &mut self.table[index]
            && !std::mem::replace(&mut socket.is_listed, true)
        {
            self.ready.push(index);
        }
    }

    /// Reads once from each socket that is ready.
    #[inline]
    pub fn read_ready(&mut self, shard: &mut Shard, buffer: &mut [u8]) {
        self.crowd = Crowd::of(&self.fleet.broker);
        let mut reading = std::mem::replace(&mut self.ready, std::mem::take(&mut self.reading));
        for index in reading.drain(..) {
            if shard.wants_flush() {
                shard.flush(self);
            }
            if let Some(socket) = &mut self.table[index]
                && std::mem::take(&mut socket.is_listed)
                && socket.read(shard, buffer)
            {
                self.list(index);
            }
        }
        self.reading = reading;
    }

    #[inline]
    pub fn publish_log(&mut self, shard: &mut Shard) {
        if !self.unpublished.is_empty() {
            std::mem::take(&mut self.unpublished).iter().for_each(|(kind, line)| shard.publish_log(*kind, line));
            shard.flush(self);
        }
    }
}

impl Socket {
    /// Says whether there may be more.
    #[inline]
    fn read(&mut self, shard: &mut Shard, buffer: &mut [u8]) -> bool {
        let appetite = shard.appetite(self.id);
        if appetite == 0 {
            return false;
        }
        match self.stream.read(&mut buffer[..appetite]) {
            Ok(0) => shard.hang_up(self.id, None),
            Ok(count) => {
                shard.receive(self.id, &buffer[..count]);
                return count == appetite || self.is_ending;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => shard.hang_up(self.id, Some(&error)),
        }
        false
    }
}

impl Io for Sockets {
    #[inline]
    fn write(&mut self, connection: ConnectionId, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket = self.table[connection.index()].as_mut().ok_or(ErrorKind::NotConnected)?;
        socket.crowd.adjust(self.crowd, &socket.stream, &self.fleet.broker);
        match bytes {
            [only] => socket.stream.write(only),
            several => socket.stream.write_vectored(several),
        }
    }

    fn close(&mut self, connection: ConnectionId) {
        let Some(mut socket) = self.table[connection.index()].take() else { return };
        let mut unwanted = [0; 4096];
        for _ in 0..READS_BEFORE_CLOSE {
            if !socket.stream.read(&mut unwanted).is_ok_and(|count| count == unwanted.len()) {
                break;
            }
        }
    }

    fn resume(&mut self, connection: ConnectionId) {
        self.list(connection.index());
    }

    fn hand_over(&mut self, connection: ConnectionId, shard: ShardId, newcomer: Newcomer) {
        let Some(mut socket) = self.table[connection.index()].take() else { return };
        // At worst, this loop hears events that are no longer its own.
        _ = self.poll.registry().deregister(&mut socket.stream);
        // A loop that has stopped needs no newcomers.
        _ = self.fleet.doors[shard.index()].1.send((socket.stream, newcomer));
        self.wake(shard);
    }

    fn wake(&mut self, shard: ShardId) {
        self.fleet.wake(shard.index());
    }

    fn wake_scribe(&mut self) {
        self.fleet.scribe.get().inspect(|scribe| scribe.unpark());
    }

    fn log(&mut self, kind: LogKind, line: String) {
        self.fleet.logger.log(kind, &line);
        if self.fleet.logger.has_topic && kind != LogKind::Debug {
            self.unpublished.push((kind, line));
        }
    }
}
