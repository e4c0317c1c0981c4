//! What the event loop tells a shard about its sockets, apart from their bytes: opened, moved here, writable, closed.

use std::net::SocketAddr;

use super::Shard;
use crate::base::ConnectionId;
use crate::bridge::Dial;
use crate::client::{
    accept, client_hung_up, close_client, close_unauthorised, evict_unconnected, is_awaiting_login,
    receive_before_hang_up,
};
use crate::connection::{CloseReason, MovedConnection, Pause, Peer};
use crate::memory::Tier;

impl Shard {
    /// Reports that a socket which was full accepts bytes again.
    #[inline]
    pub fn writable(&mut self, id: ConnectionId) {
        let Some(connection) = self.clients.connections.get_mut(id) else { return };
        if !connection.unblock_output(&mut self.cx.out.buffers) {
            if let Some(session) = connection.session()
                && let Some(publish) = &mut connection.output.zero_copy
            {
                self.clients.sessions[session].fetch_partly_written(publish, &mut self.cx);
            }
        } else if let Some(mut bridge) = self.bridges.by_connection(connection) {
            bridge.handle_writable(self.cx.env.now);
        }
    }

    /// Reports that the peer has closed the connection, or that reading from it has failed with `error`.
    pub fn hang_up(&mut self, id: ConnectionId, error: Option<&std::io::Error>) {
        if let Some(mut bridge) = self.clients.connections.get(id).and_then(|it| self.bridges.by_connection(it)) {
            bridge.handle_hang_up(error, &mut self.router, &mut self.clients, &mut self.cx)
        } else {
            client_hung_up(id, error, &mut self.router, &mut self.clients, &mut self.cx)
        }
    }

    /// Closes a client's or a bridge's connection. The socket closes at the next flush.
    pub(super) fn close(&mut self, id: ConnectionId, close_reason: &CloseReason) {
        if let Some(mut bridge) = self.clients.connections.get(id).and_then(|it| self.bridges.by_connection(it)) {
            bridge.close(close_reason, &mut self.router, &mut self.clients, &mut self.cx)
        } else {
            close_client(id, close_reason, &mut self.router, &mut self.clients, &mut self.cx)
        }
    }

    /// Adds a connection that has moved here from another shard, and goes on with its CONNECT.
    pub fn adopt(&mut self, moved: MovedConnection) -> ConnectionId {
        let id = self.clients.connections.add_moved(moved, &self.cx);
        self.process_waiting(id);
        id
    }

    /// Reports the result of [`super::Io::dial`]: the peer's address, or the reason for a failure. Returns the
    /// connection that the socket is to serve, or `None` to have it closed.
    pub fn take_dialled(&mut self, dial: &Dial, result: Result<SocketAddr, String>) -> Option<ConnectionId> {
        self.bridges.handle_dial_result(dial, result, &mut self.router, &mut self.clients, &mut self.cx)
    }

    /// Reports the bytes that a dial has used before it failed.
    pub fn count_failed_dial(&mut self, dial: &Dial, bytes: u64, wall_millis: u64) {
        if let Ok(mut bridge) = self.bridges.by_name(&dial.bridge.name) {
            bridge.count_bytes(bytes, wall_millis, &mut self.clients, &mut self.cx);
        }
    }

    /// Whether the connection's CONNECT waits for a login check that has no answer yet.
    pub fn is_awaiting_login(&self, id: ConnectionId) -> bool {
        self.clients.connections.get(id).is_some_and(is_awaiting_login)
    }

    /// Takes the last bytes of a client that has closed its connection while [`Self::is_awaiting_login`]. If they are
    /// all that it sent (`is_all`), and it published nothing, its login check is cancelled. A device that sends CONNECT
    /// and PUBLISH and hangs up without waiting is still served.
    pub fn receive_before_hang_up(&mut self, id: ConnectionId, bytes: &[u8], is_all: bool) {
        receive_before_hang_up(id, bytes, is_all, &mut self.router, &mut self.clients, &mut self.cx)
    }

    /// Disconnects a client whose certificate or pre-shared key a reload has made invalid.
    pub fn close_unauthorised(&mut self, id: ConnectionId, cause: &str) {
        close_unauthorised(id, cause, &mut self.router, &mut self.clients, &mut self.cx)
    }

    /// Adds the connection of a socket that has just been accepted, or returns `None` to have the socket closed.
    pub fn open(&mut self, peer: Peer) -> Option<ConnectionId> {
        accept(peer, &mut self.router, &mut self.clients, &mut self.cx)
    }

    /// Gives a connection that has just been opened the name in its certificate or pre-shared key.
    pub fn set_tls_identity(&mut self, id: ConnectionId, name: Box<str>) {
        self.clients.connections[id].set_tls_identity(name, &self.cx.memory.account)
    }

    /// Says that a connection has TLS, and is charged for the buffer of a record only while it has one.
    pub fn set_reads_records(&mut self, id: ConnectionId) {
        if let Some(connection) = self.clients.connections.get_mut(id) {
            connection.set_reads_records();
        }
    }

    /// Whether the connection may decrypt a record that is longer than its [`Self::read_buffer`], however short memory is.
    #[inline]
    pub fn has_record_reservation(&self, id: ConnectionId) -> bool {
        self.clients.connections.get(id).is_some_and(|connection| connection.has_record_reservation())
    }

    /// Makes that reservation, and says whether it could. If not, the connection waits for [`super::Io::resume`].
    pub fn reserve_for_record(&mut self, id: ConnectionId) -> bool {
        let is_reserved = self.clients.connections[id].reserve_for_record(Tier::Reserve, &mut self.cx);
        if !is_reserved {
            self.cx.env.broker.record_memory_shortage(self.cx.env.now);
            self.clients.connections.pause(id, Pause::InputMemory, &mut self.cx);
        }
        is_reserved
    }

    /// Reports that a connection with that reservation holds no part of a record.
    pub fn release_record_reservation(&mut self, id: ConnectionId) {
        self.clients.connections[id].release_record_reservation();
    }

    /// Frees a file descriptor by closing the oldest client that has no CONNACK yet, unless that has only just been
    /// accepted. Returns whether one was closed.
    pub fn evict_unconnected(&mut self, cause: &'static str) -> bool {
        evict_unconnected(cause, &mut self.router, &mut self.clients, &mut self.cx)
    }
}
