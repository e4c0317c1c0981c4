//! The connections of one shard, and the lists of those that wait for something.
//!
//! A connection's phase and pause decide which lists it is in, so they are changed here, together with the lists.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use super::pause::PausedLists;
use super::phase::Phase;
use super::{ConnectWait, Connection, Input, Negotiated, PartialRequest, Pause, Peer, WaitingConnect};
use crate::base::{ConnectionId, HashMap, Instant, SessionId, ShardId, Slab};
use crate::context::{Context, TurnOutput};
use crate::memory::Charge;
use crate::output::SocketState;

#[derive(Default)]
pub struct Connections {
    slab: Slab<ConnectionId, Connection>,
    /// Clients without a CONNACK that count towards `max_pending_connections`, oldest first.
    pending: BTreeSet<(Instant, ConnectionId)>,
    /// Clients in [`ConnectWait::Login`], oldest first. They do not count as pending.
    awaiting_login: BTreeSet<(Instant, ConnectionId)>,
    /// Clients in [`ConnectWait::Move`]. Some may have been closed since.
    moving: Vec<ConnectionId>,
    pub paused: PausedLists,
    /// These are rare, so they are kept here and take no room in each connection.
    pub partial_requests: HashMap<ConnectionId, PartialRequest>,
    /// Connections that are not written to until this node of a cluster has its lease again.
    fenced: Vec<ConnectionId>,
    /// Pays [`Connection::COST`] for each connection.
    charge: Option<Charge>,
}

/// A client's connection on its way to the shard that owns its client id.
pub struct MovedConnection {
    peer: Peer,
    phase: Phase,
    negotiated: Negotiated,
    /// The bytes that the client sent behind its CONNECT.
    input: Option<Box<Input>>,
    _charge: Charge,
}

impl Connections {
    /// Adds a client's connection that has just been accepted. It has `connect_timeout` to send its CONNECT.
    pub fn add_accepted(&mut self, peer: Peer, cx: &mut Context) -> ConnectionId {
        let since = cx.env.now;
        let id = self.add(peer, Phase::AwaitingConnect { since, tls_identity: None }, cx);
        self.pending.insert((since, id));
        self[id].set_timer(since + cx.env.settings.connect_timeout, &mut cx.out);
        id
    }

    /// Adds a connection that this broker has made, and on which it is about to send CONNECT.
    pub fn add_outgoing(&mut self, peer: Peer, cx: &Context) -> ConnectionId {
        self.add(peer, Phase::AwaitingConnAck, cx)
    }

    fn add(&mut self, peer: Peer, phase: Phase, cx: &Context) -> ConnectionId {
        self.charge.get_or_insert_with(|| cx.memory.charge(0)).grow(Connection::COST, &cx.memory.account);
        self.slab.insert(|id| Connection::new(id, peer, phase, cx.env.now))
    }

    /// Adds a connection from another shard. It is in no list yet, so the caller must go on with its CONNECT at once.
    pub fn add_moved(&mut self, moved: MovedConnection, cx: &Context) -> ConnectionId {
        let MovedConnection { peer, phase, negotiated, input, .. } = moved;
        let id = self.add(peer, phase, cx);
        (self[id].negotiated, self[id].input) = (negotiated, input);
        id
    }

    /// Removes the connections in [`ConnectWait::Move`], and gives each to `send` with the shard that it moves to.
    pub fn remove_moving(&mut self, mut send: impl FnMut(ConnectionId, ShardId, MovedConnection), cx: &mut Context) {
        for id in std::mem::take(&mut self.moving) {
            let Some(connect) = self.get(id).and_then(Connection::waiting_connect) else { continue };
            let shard = cx.env.broker.shard_of(connect.request.client_id());
            let Some(connection) = self.remove(id, &mut cx.out) else { continue };
            let Connection { peer, phase, negotiated, input, .. } = *connection;
            let _charge = cx.memory.charge(Connection::COST);
            send(id, shard, MovedConnection { peer, phase, negotiated, input, _charge });
        }
    }

    /// Removes a connection that is closed or moving, and cancels its timer.
    pub fn remove(&mut self, id: ConnectionId, out: &mut TurnOutput) -> Option<Box<Connection>> {
        let connection = self.slab.remove(id)?;
        out.timers.clear_for_connection(id);
        self.charge.as_mut()?.shrink(Connection::COST);
        Some(connection)
    }

    /// Makes a client's CONNECT wait. Nothing more is read from the client until the CONNECT has been answered.
    pub fn begin_wait(
        &mut self,
        id: ConnectionId,
        wait: ConnectWait,
        mut connect: Box<WaitingConnect>,
        cx: &mut Context,
    ) {
        let listed_since = self.unlist(id).expect("only a client without a CONNACK has a CONNECT to wait");
        let since = if self[id].connect_wait() == Some(ConnectWait::Login) { cx.env.now } else { listed_since };
        match wait {
            ConnectWait::Move => self.moving.push(id),
            ConnectWait::Login => _ = self.awaiting_login.insert((since, id)),
            _ => _ = self.pending.insert((since, id)),
        }
        if let Some(pause) = wait.retried_as() {
            self.pause(id, pause, cx);
        }
        connect.request.begin_wait(wait, cx.env.now);
        let connection = &mut self[id];
        connection.phase = Phase::Connecting { wait, since, connect: Some(connect) };
        connection.set_timer(connection.connect_wait_deadline(&cx.env), &mut cx.out);
    }

    pub fn set_connected(&mut self, id: ConnectionId, session: SessionId) {
        self.unlist(id);
        self[id].phase = Phase::Connected { session, recheck: None };
    }

    /// Stops all reading, and drops the unprocessed input. The next flush closes the socket.
    pub fn set_closed(&mut self, id: ConnectionId, out: &mut TurnOutput) {
        self.unlist(id);
        self.partial_requests.remove(&id);
        let connection = &mut self[id];
        connection.phase = Phase::Closed;
        connection.pause = None;
        connection.input = None;
        connection.mark_dirty(&mut out.buffers);
    }

    /// Takes a client without a CONNACK out of the lists for eviction. Returns the time that it was listed under.
    fn unlist(&mut self, id: ConnectionId) -> Option<Instant> {
        let (Phase::AwaitingConnect { since, .. } | Phase::Connecting { since, .. }) = self[id].phase else {
            return None;
        };
        self.pending.remove(&(since, id));
        self.awaiting_login.remove(&(since, id));
        Some(since)
    }

    /// How many clients count towards `max_pending_connections`.
    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    /// The oldest of the clients that count towards `max_pending_connections`, and since when it has.
    pub fn oldest_pending(&self) -> Option<(Instant, ConnectionId)> {
        self.pending.first().copied()
    }

    /// The oldest of the clients that wait for a login check, and when it was accepted.
    pub fn oldest_awaiting_login(&self) -> Option<(Instant, ConnectionId)> {
        self.awaiting_login.first().copied()
    }

    /// Stops processing a connection's packets, and lists it for a retry if this kind of pause has retries.
    pub fn pause(&mut self, id: ConnectionId, pause: Pause, cx: &mut Context) {
        self[id].pause = Some(pause);
        self.paused.push(id, pause, cx);
    }

    /// Pauses a connection only until the next flush has made room for its output.
    pub fn pause_for_flush(&mut self, id: ConnectionId) {
        self[id].pause = Some(Pause::NextTurn);
        self.paused.due.push_back((id, Pause::NextTurn));
    }

    /// Leaves the writes after the first `kept` that the next flush would make for later turns.
    #[cold]
    pub fn defer_writes(&mut self, kept: usize, cx: &mut Context) {
        for id in cx.out.buffers.dirty.split_off(kept) {
            if let Some(connection) = self.get_mut(id) {
                cx.out.buffers.defer(id, &mut connection.output, &cx.memory.account);
            }
        }
    }

    /// Stops writing to a connection, until it is returned by [`Self::take_fenced`] and declared writable.
    pub fn fence(&mut self, id: ConnectionId, cx: &mut Context) {
        if self[id].output.socket == SocketState::Open {
            self[id].block_output(cx);
            self.fenced.push(id);
        }
    }

    #[inline]
    pub fn has_fenced(&self) -> bool {
        !self.fenced.is_empty()
    }

    pub fn take_fenced(&mut self) -> Vec<ConnectionId> {
        std::mem::take(&mut self.fenced)
    }

    #[inline]
    pub fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.slab.get(id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.slab.get_mut(id)
    }

    /// The id of the connection in this slot.
    pub fn id_at(&self, slot: usize) -> ConnectionId {
        self.slab.id_at(slot)
    }

    pub fn values(&self) -> impl Iterator<Item = &Connection> {
        self.slab.values()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.slab.values_mut()
    }
}

impl Index<ConnectionId> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, id: ConnectionId) -> &Connection {
        &self.slab[id]
    }
}

impl IndexMut<ConnectionId> for Connections {
    #[inline]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.slab[id]
    }
}
