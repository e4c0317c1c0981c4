//! Cuts the bytes that arrive into packets, and hands each packet to its handler. Also pauses and resumes reading.
//!
//! Packets are handled in place, in the shard's read buffer. Only bytes that are left over, because their packet
//! is unfinished or must wait, are copied into the connection's [`Input`].

use std::collections::VecDeque;
use std::sync::Arc;

use weir_codec::PacketKind;

use super::{Io, Shard};
use crate::base::{ConnectionId, Stat, steps};
use crate::client::{handle_acks, handle_connect, handle_request, read_limit_mid_packet, resume_connect};
use crate::connection::{Input, Pause, PausedLists, SMALL_READ, Stop, next_header, read_size};
use crate::context::Context;
use crate::publish::Router;
use crate::session::Clients;

/// Resuming a connection that is [streaming](crate::connection::Connection::is_streaming) counts as one part in this
/// many of a slice, so that not many more are resumed than the next turn can read.
const STREAMS_PER_SLICE: usize = 8;

/// Hands each whole packet that `rest` starts with to its handler, and moves `rest` past those that were handled.
#[inline]
fn handle_client_input(
    id: ConnectionId,
    rest: &mut &[u8],
    router: &mut Router,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<(), Stop> {
    if clients.connections[id].session().is_none() {
        handle_connect(id, rest, router, clients, cx)?;
    }
    let Some(session) = clients.connections[id].session() else { return Ok(()) };
    let mut has_request = false;
    while !clients.connections[id].is_paused()
        && let Some(header) = next_header(rest, &cx.env)?
        && let Some(body) = header.body(rest)
    {
        // A client that may be waiting for a reply is written to ahead of the writes that have been deferred.
        if cx.out.buffers.has_deferred()
            && header.kind != PacketKind::PubAck
            && !std::mem::replace(&mut has_request, true)
            && clients.connections[id].output.is_dirty
        {
            cx.out.buffers.dirty.push(id);
        }
        if header.kind == PacketKind::Publish {
            router.handle_publishes(id, session, rest, None, clients, cx)?;
        } else if header.kind.ack_kind().is_some() {
            handle_acks(id, session, rest, clients, cx)?;
        } else {
            handle_request(id, session, header, body, router, clients, cx)?;
            cx.out.stats[Stat::PacketsReceived] += 1;
            *rest = &rest[header.packet_len()..];
        }
    }
    Ok(())
}

impl Shard {
    /// The room that a connection's next bytes are to be read into, for [`Self::receive`]. If it is empty, the caller must
    /// wait for [`Io::resume`].
    #[inline]
    pub fn read_buffer(&mut self, id: ConnectionId) -> &mut [u8] {
        let limit = self.read_limit(id);
        let input = self.clients.connections.get(id).and_then(|connection| connection.input());
        let gap = input.filter(|input| input.lacks_of_small_packet().is_some()).map_or(0, |input| input.bytes().len());
        self.cx.out.buffers.shared.room_to_read(gap, limit)
    }

    /// Handles the `len` bytes that have just been read from a connection's socket into [`Self::read_buffer`].
    #[inline]
    pub fn receive(&mut self, id: ConnectionId, len: usize) {
        // These bytes must not overtake a message that another shard routed before they were sent.
        self.router.read_mail(&mut self.clients, &mut self.cx);
        let Some(connection) = self.clients.connections.get_mut(id).filter(|it| it.is_reading()) else { return };
        self.cx.out.work.begin_share();
        self.cx.out.buffers.set_read_len(len);
        if len > 0 {
            connection.count_received(len, &mut self.cx);
        }
        match connection.take_input() {
            None => self.process_and_keep_rest(id, &self.cx.out.buffers.shared.read(len)),
            Some(input) => self.receive_behind(id, input, len),
        }
    }

    #[inline]
    fn process_and_keep_rest(&mut self, id: ConnectionId, bytes: &[u8]) {
        let used = self.process_bytes(id, bytes);
        self.keep_rest(id, &bytes[used..]);
    }

    #[inline]
    fn keep_rest(&mut self, id: ConnectionId, rest: &[u8]) {
        if !rest.is_empty() {
            self.clients.connections[id].keep_input(Input::new(&[rest], &self.cx), &mut self.cx);
        }
    }

    /// Handles the bytes that were left over, and then the `len` that have been read.
    fn receive_behind(&mut self, id: ConnectionId, mut input: Box<Input>, len: usize) {
        // The start of a small packet joins its end in the read buffer, so that all the packets are in one piece.
        if input.lacks_of_small_packet().is_some_and(|lacking| lacking <= len)
            && let Some(joined) = self.cx.out.buffers.shared.read_behind(input.bytes(), len)
        {
            let used = self.process_bytes(id, &joined);
            if used > 0 {
                return self.keep_rest(id, &joined[used..]);
            }
            input.append(&joined[input.bytes().len()..], &self.cx.memory);
            return self.clients.connections[id].keep_input(input, &mut self.cx);
        }
        let read = self.cx.out.buffers.shared.read(len);
        let bytes = input.complete_packet(&read, &self.cx.memory);
        let used = self.process_input(id, &mut input);
        if used == input.bytes().len() {
            drop(input);
            return self.process_and_keep_rest(id, bytes);
        } else if used == 0 {
            input.append(bytes, &self.cx.memory);
        } else {
            input = Input::new(&[&input.bytes()[used..], bytes], &self.cx);
        }
        self.clients.connections[id].keep_input(input, &mut self.cx);
    }

    /// Like [`Self::process_bytes`]. If the input is one large packet, its message may keep the input's buffer.
    fn process_input(&mut self, id: ConnectionId, input: &mut Input) -> usize {
        let Some(packet) = input.lend_large_packet() else { return self.process_bytes(id, input.bytes()) };
        self.cx.memory.large_packet = Some(Arc::clone(&packet));
        let used = self.process_bytes(id, &packet);
        self.cx.memory.large_packet = None;
        if used == 0 {
            input.take_back(packet);
        }
        // An input whose packet has been used is empty now.
        used.min(input.bytes().len())
    }

    /// Handles the whole packets in `bytes` until the connection pauses or closes. Returns how many bytes it has used.
    #[inline]
    fn process_bytes(&mut self, id: ConnectionId, bytes: &[u8]) -> usize {
        let connection = &mut self.clients.connections[id];
        let mut rest = connection.strip_skipped(bytes);
        if connection.take_compressed(rest, &mut self.cx) {
            return bytes.len();
        }
        if connection.is_reading() {
            let mut result = match self.bridges.by_connection(connection) {
                Some(mut bridge) => bridge.handle_input(&mut rest, &mut self.router, &mut self.clients, &mut self.cx),
                None => handle_client_input(id, &mut rest, &mut self.router, &mut self.clients, &mut self.cx),
            };
            if !rest.is_empty() && self.clients.connections[id].take_compressed(rest, &mut self.cx) {
                // The handler has taken the marker for a packet of a reserved type.
                result = result.or_else(|stop| if matches!(stop, Stop::Close(_)) { Ok(()) } else { Err(stop) });
                rest = &[];
            }
            match result {
                // Others have filled the turn's buffers, which is no reason to wait behind those that had their share.
                Err(Stop::Pause(Pause::NextTurn))
                    if rest.len() == bytes.len() && self.router.is_turn_spent(&self.cx.out) =>
                {
                    self.clients.connections.pause_for_flush(id)
                }
                Err(stop) => self.close_or_pause(id, stop),
                Ok(()) => {}
            }
        }
        bytes.len() - rest.len()
    }

    /// Closes or pauses a connection, as the handler of its packet has asked.
    fn close_or_pause(&mut self, id: ConnectionId, stop: Stop) {
        match stop {
            Stop::Close(close_reason) => self.close(id, &close_reason),
            Stop::Pause(pause) => self.clients.connections.pause(id, pause, &mut self.cx),
        }
    }

    /// Resumes the connections in one queue of paused ones, in order, until the slice is spent. Each pauses again if it
    /// still has to wait, and is not resumed twice.
    #[inline]
    pub(super) fn resume_paused(
        &mut self,
        queue: fn(&mut PausedLists) -> &mut VecDeque<(ConnectionId, Pause)>,
        io: &mut impl Io,
    ) {
        let count = queue(&mut self.clients.connections.paused).len();
        if count > 0 && self.wants_flush() {
            self.flush(io);
        }
        self.cx.out.work.begin_phase();
        for _ in 0..count {
            if self.cx.out.work.is_slice_spent() {
                return;
            }
            let Some((id, pause)) = queue(&mut self.clients.connections.paused).pop_front() else { return };
            let (now, mut steps) = (self.cx.env.now, steps::EVENT);
            if self.clients.connections.get_mut(id).is_some_and(|it| it.end_pause(pause, now)) {
                self.resume(id, io);
                if pause == Pause::NextTurn && self.clients.connections.get(id).is_some_and(|it| it.is_streaming(now)) {
                    steps += self.cx.out.work.slice() / STREAMS_PER_SLICE;
                }
            }
            self.cx.out.work.count(steps);
            if self.wants_flush() {
                self.flush(io);
            }
        }
    }

    /// Goes on with a connection whose pause has ended, or whose CONNECT may have finished waiting.
    pub(super) fn resume(&mut self, id: ConnectionId, io: &mut impl Io) {
        self.clients.connections[id].prepare_to_resume(self.cx.env.now);
        self.process_waiting(id);
        if self.room_to_read(id) > 0 {
            self.clients.connections[id].restart_keepalive(self.cx.env.now);
            io.resume(id);
        }
    }

    /// Processes what a connection has kept: its waiting CONNECT, if it has one, and then its input.
    pub(super) fn process_waiting(&mut self, id: ConnectionId) {
        if self.clients.connections[id].connect_wait().is_some() {
            // Messages that were routed before the CONNECT must reach the session as it was before.
            self.router.read_mail(&mut self.clients, &mut self.cx);
            self.cx.out.work.begin_share();
            if let Err(refusal) = resume_connect(id, &mut self.router, &mut self.clients, &mut self.cx) {
                self.close(id, &refusal);
            }
        }
        self.receive(id, 0);
    }

    /// How many bytes may be read from a connection now.
    #[inline]
    fn read_limit(&mut self, id: ConnectionId) -> usize {
        if !self.cx.out.work.is_slice_spent() {
            return self.room_to_read(id);
        }
        // The turn has done its work. It still reads a little from each client, unless that has had much already.
        if self.clients.connections.get(id).is_some_and(|it| it.is_reading() && it.is_streaming(self.cx.env.now)) {
            self.close_or_pause(id, Stop::Pause(Pause::NextTurn));
        }
        self.room_to_read(id).min(SMALL_READ)
    }

    /// How many bytes there is memory to read. With none, the connection is paused or closed.
    #[inline]
    fn room_to_read(&mut self, id: ConnectionId) -> usize {
        let Some(connection) = self.clients.connections.get(id).filter(|connection| connection.is_reading()) else {
            return 0;
        };
        let size = read_size(&self.cx);
        let result = match connection.input().and_then(|input| input.unfinished()) {
            _ if connection.has_too_many_unread_replies(&self.cx) => Err(Stop::Pause(Pause::UnreadReplies)),
            Some(header) => read_limit_mid_packet(id, header, size, &mut self.clients, &mut self.cx),
            None => Ok(size),
        };
        result.unwrap_or_else(|stop| {
            self.close_or_pause(id, stop);
            0
        })
    }
}
