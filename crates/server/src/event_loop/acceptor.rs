//! Accepts connections, a bounded number each turn.

use std::io::{self, ErrorKind};
use std::time::Duration;

use mio::{Interest, Registry, Token};
use weir_core::{Instant, Io, LogKind, Peer, Shard};

use super::kernel_buffers::cap_received;
use super::sockets::Sockets;
use crate::listen::Listener;

/// For each listener, so that a storm of connections cannot starve connected clients.
const ACCEPTS_PER_TURN: usize = 64;
/// How long to leave connections in the kernel's queue when there is nothing to accept them with.
const BACK_OFF: Duration = Duration::from_millis(100);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

pub struct Acceptor {
    listeners: Vec<Listener>,
    tcp_nodelay: bool,
    /// When to try next. `None` until a listener is ready.
    due: Option<Instant>,
    next_complaint: Instant,
}

impl Acceptor {
    pub fn new(listeners: Vec<Listener>, tcp_nodelay: bool) -> Self {
        Self { listeners, tcp_nodelay, due: None, next_complaint: Instant::START }
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        let mut sockets = self.listeners.iter_mut().map(|listener| &mut listener.socket);
        sockets.try_for_each(|socket| registry.register(socket, token, Interest::READABLE))
    }

    pub fn note_ready(&mut self) {
        self.due.get_or_insert(Instant::START);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.due
    }

    #[inline]
    pub fn accept(&mut self, shard: &mut Shard, sockets: &mut Sockets, now: Instant) {
        if self.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        for listener in &self.listeners {
            match accept_from(listener, self.tcp_nodelay, shard, sockets) {
                Ok(()) => self.due = Some(now),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => {
                    if now >= self.next_complaint {
                        self.next_complaint = now + COMPLAINT_INTERVAL;
                        let line = format!("Error: cannot accept a connection: {error}. New clients must wait.");
                        sockets.log(LogKind::Error, line);
                    }
                    let has_freed_one = shard.evict_silent("out of file descriptors");
                    self.due = Some(if has_freed_one { now } else { now + BACK_OFF });
                    return;
                }
            }
        }
    }
}

/// Returns `Ok` if more may be waiting.
fn accept_from(listener: &Listener, tcp_nodelay: bool, shard: &mut Shard, sockets: &mut Sockets) -> io::Result<()> {
    for _ in 0..ACCEPTS_PER_TURN {
        let (stream, address) = match listener.socket.accept() {
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
            accepted => accepted?,
        };
        if let Some(id) = shard.open(Peer { address, listener: listener.index }) {
            // It fails only on a socket that is already dead, which the first read will find.
            _ = stream.set_nodelay(tcp_nodelay);
            cap_received(&stream, sockets.broker());
            sockets.insert(id, stream, shard);
        }
    }
    Ok(())
}
