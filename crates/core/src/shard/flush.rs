//! The flush: the one place where a shard writes to sockets. It also passes on any records, mail and log lines that
//! are still pending.

use std::io::{ErrorKind, IoSlice};

use super::{Io, Shard};
use crate::base::{ConnectionId, DropReason, Stat, steps};
use crate::client::fence;
use crate::connection::{Connection, Pause};
use crate::context::Context;
use crate::output::SocketState;
use crate::publish::{release_committed, store_members, submit_records};

/// Wide fan-outs defer their own writes first. A flush defers the rest once they are this many times what it should make.
const MOST_WRITES_FACTOR: usize = 2;

impl Shard {
    /// Passes on all that the turn has produced so far, with one write to each connection that has output.
    pub fn flush(&mut self, io: &mut impl Io) {
        // Mail goes first. A client that has an acknowledgement may rely on its message being ahead of later ones.
        self.router.post_mail(&mut self.cx);
        if !self.cx.out.members_to_store.is_empty() {
            store_members(&mut self.clients.sessions, &mut self.cx);
        }
        for shard in self.cx.out.shards_to_wake.drain(..) {
            io.wake(shard);
        }
        self.clients.connections.remove_moving(|id, shard, moved| io.hand_over(id, shard, moved), &mut self.cx);
        release_committed(&mut self.clients.connections, &mut self.cx);
        if submit_records(&mut self.clients, &mut self.cx) {
            io.wake_backend();
        }
        if !self.cx.out.compression_starts.is_empty() {
            self.start_compression(io);
        }
        let most = MOST_WRITES_FACTOR * self.cx.out.buffers.most_writes();
        if self.cx.out.buffers.dirty.len() > most {
            self.clients.connections.defer_writes(most, &mut self.cx);
        }
        let (writes, bytes) = (self.cx.out.buffers.dirty.len(), self.cx.out.buffers.added());
        self.cx.out.work.count(writes * steps::WRITE + steps::for_bytes(bytes));
        let mut dirty = self.cx.out.buffers.begin_flush();
        let has_lease_to_check = self.cx.env.backend.grants_client_ids;
        for id in dirty.drain(..) {
            // The process may be paused at any point of a turn, so the clock is read again for each write.
            // A fenced connection is not written to until the lease is back, since another node may serve its client.
            if has_lease_to_check && self.cx.env.broker.lacks_lease(io.now()) {
                fence(id, &mut self.clients, &mut self.cx);
            }
            self.flush_one(id, io);
        }
        self.cx.out.buffers.end_flush(dirty);
        self.cx.out.buffers.release_shared(|buffers, id| {
            if let Some(connection) = self.clients.connections.get_mut(id) {
                buffers.unshare(&mut connection.output, &self.cx.memory.account);
            }
        });
        for job in self.cx.out.login_jobs.drain(..) {
            io.check_login(job);
        }
        for dial in self.bridges.poll_dials() {
            io.dial(dial);
        }
        if !self.cx.out.log.is_empty() {
            for (kind, line) in self.cx.out.log.take() {
                io.log(kind, line);
            }
        }
    }

    /// Flushes, and makes the writes that have been deferred too.
    pub(super) fn flush_all(&mut self, io: &mut impl Io) {
        self.flush(io);
        while self.cx.out.buffers.resume_deferred() {
            self.flush(io);
        }
    }

    /// Writes one connection's output. If that empties its buffer, the session refills it for the next flush.
    #[inline]
    fn flush_one(&mut self, id: ConnectionId, io: &mut impl Io) {
        let Some(connection) = self.clients.connections.get_mut(id) else { return };
        let cx = &mut self.cx;
        connection.output.is_dirty = false;
        if !connection.output.shared_range.is_empty() {
            write_shared(connection, cx, io);
        } else if connection.output.socket == SocketState::Open && connection.output.sendable() > 0 {
            write(connection, cx, io);
        }
        if connection.is_outgoing() {
            self.count_traffic(id, io);
        }
        let (connection, cx) = (&mut self.clients.connections[id], &mut self.cx);
        let is_held = connection.output.socket == SocketState::Open && connection.output.is_held();
        if connection.is_closed() {
            // A closed connection stays for the replies that wait for a commit, or for the backend's confirmation.
            let awaits_confirmation = connection.output.socket == SocketState::Open && connection.is_paused();
            let has_replies_to_come = (is_held || awaits_confirmation) && cx.env.broker.is_journal_working();
            if !has_replies_to_come {
                self.remove_connection(id, io);
            }
            return;
        }
        let lost = match connection.output.socket {
            SocketState::Blocked => return cx.out.buffers.shrink(&mut connection.output, &cx.memory.account),
            SocketState::Broken => connection.output.unwritten_qos0(),
            SocketState::Open => 0,
        };
        if is_held {
            connection.output.discard_written();
        } else {
            cx.out.buffers.recycle(connection.output.reset());
        }
        if !connection.has_too_many_unread_replies(cx) && connection.end_pause(Pause::UnreadReplies, cx.env.now) {
            io.resume(id);
        }
        if let Some(session) = connection.session() {
            let session = &mut self.clients.sessions[session];
            if lost > 0 {
                session.count_drops(DropReason::Disconnected, lost, cx);
            } else if session.has_waiting() {
                session.send_waiting(connection, cx);
            }
        }
    }

    /// Tells the server where the compressed bytes of some connections begin.
    #[cold]
    fn start_compression(&mut self, io: &mut impl Io) {
        for id in self.cx.out.compression_starts.drain(..) {
            let Some(connection) = self.clients.connections.get_mut(id) else { continue };
            let (plain_bytes, early) = connection.take_compression_start();
            if let Some(plain_bytes) = plain_bytes {
                io.compress_output(id, plain_bytes);
            }
            if let Some(early) = early {
                io.decompress_input(id, early);
            }
        }
    }

    /// Tells a bridge what its connection has cost so far.
    #[inline(never)]
    fn count_traffic(&mut self, id: ConnectionId, io: &mut impl Io) {
        if let Some(mut bridge) = self.bridges.by_latest_connection(id) {
            let unwritten = self.clients.connections[id].output.unwritten();
            bridge.count_traffic(io.traffic(id), unwritten, io.wall_millis(), &mut self.clients, &mut self.cx);
        }
    }

    fn remove_connection(&mut self, id: ConnectionId, io: &mut impl Io) {
        let Some(mut connection) = self.clients.connections.remove(id, &mut self.cx.out) else { return };
        self.cx.count_drops(DropReason::Disconnected, connection.output.unwritten_qos0());
        self.cx.out.buffers.recycle(connection.output.reset());
        let records = &mut self.cx.out.records;
        records.waiting_to_record.remove(&id);
        records.limited_to_one.remove(&id);
        // A commit also takes closed connections off this list, but there may be no commit for a long time. Waiting
        // until the list has doubled keeps the cost for each connection constant.
        if records.held.len() > 2 * records.held_after_cleanup + 64 {
            records.held.retain(|id| self.clients.connections.get(*id).is_some());
            records.held_after_cleanup = records.held.len();
        }
        io.close(id);
    }
}

#[inline]
fn write(connection: &mut Connection, cx: &mut Context, io: &mut impl Io) {
    let id = connection.id;
    let result = connection.output.write(|bytes| io.write(id, bytes));
    handle_write_result(result, connection, cx, io);
}

/// Writes packets from the shard's shared output. What the socket does not take is copied to the connection's buffer.
#[inline]
fn write_shared(connection: &mut Connection, cx: &mut Context, io: &mut impl Io) {
    let result = io.write(connection.id, &[IoSlice::new(cx.out.buffers.shared.get(&connection.output.shared_range))]);
    let count = *result.as_ref().unwrap_or(&0);
    if count == connection.output.shared_range.len() {
        connection.output.shared_range = 0..0;
    } else {
        cx.out.buffers.unshare(&mut connection.output, &cx.memory.account);
        connection.output.advance(count);
    }
    handle_write_result(result, connection, cx, io);
}

#[inline]
fn handle_write_result(
    result: std::io::Result<usize>,
    connection: &mut Connection,
    cx: &mut Context,
    io: &mut impl Io,
) {
    match result {
        Ok(count) => cx.out.stats[Stat::BytesSent] += count as u64,
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        Err(_) => {
            // The connection is closed by the next read, which first handles the packets that the client had sent.
            connection.output.socket = SocketState::Broken;
            return io.resume(connection.id);
        }
    }
    if connection.output.sendable() > 0 {
        connection.output.socket = SocketState::Blocked;
        let written = connection.output.written();
        if let Some(publish) = &mut connection.output.zero_copy {
            publish.note_progress(written, cx.env.now);
            let stalled_at = publish.stalled_at();
            connection.set_timer(stalled_at, &mut cx.out);
        }
    }
}
