//! From bytes to packets: how much to read, what to keep, and when a connection must wait.

use std::sync::Arc;
use std::time::Duration;

use weir_codec::{Header, PacketKind, Reason};

use super::room::Room;
use super::{Io, Shard};
use crate::Instant;
use crate::budget::Tier;
use crate::connection::{ConnectionId, Ending, Flow, Input, MIN_READ, PROGRESS_INTERVAL, Pause, Phase, READ_CHUNK};
use crate::context::Context;
use crate::session::Class;
use crate::stats::Stat;
use crate::time::{Alarm, Timer};

/// The limit for any packet but PUBLISH. Its reply and its work are not spread over turns.
const MAX_CONTROL_PACKET: usize = 1 << 20;
/// A packet up to this size may use the reserve, so that it flows when the rest is taken.
const SMALL_PACKET: usize = 16 << 10;
/// How often a connection that waits for a reader or for memory looks again.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// Within this time, a socket with more bytes is read again.
const READ_DELAY: Duration = Duration::from_millis(10);

/// Why a connection's packets stop being dealt with.
pub(super) enum Stop {
    Pause(Pause),
    End(Box<Ending>),
    /// Its session is on another shard.
    Leave,
}

impl From<Box<Ending>> for Stop {
    fn from(ending: Box<Ending>) -> Self {
        Self::End(ending)
    }
}

/// The connections that wait, by [`Pause`]. One that is not reading its replies is resumed by its write, and one that
/// is logging in by its verdict, and one that waits for the cluster by an event.
#[derive(Default)]
pub(super) struct Paused([(Vec<ConnectionId>, Alarm); Pause::Replies as usize]);

impl Paused {
    pub fn has_any(&self, pause: Pause) -> bool {
        !self.0[pause as usize].0.is_empty()
    }
}

/// The header of the packet that `bytes` starts with, once it has arrived.
#[inline(always)]
pub(super) fn next_header(bytes: &[u8], cx: &Context) -> Result<Option<Header>, Box<Ending>> {
    match Header::decode(bytes) {
        Ok(Some(header)) if header.packet_len() > size_limit(header.kind, cx) => Err(oversize(header, cx)),
        Ok(header) => Ok(header),
        Err(error) => Err(Ending::invalid(None, error)),
    }
}

#[inline]
fn size_limit(kind: PacketKind, cx: &Context) -> usize {
    let limit = cx.packet_limit;
    if kind == PacketKind::Publish { limit } else { limit.min(MAX_CONTROL_PACKET) }
}

#[cold]
fn oversize(header: Header, cx: &Context) -> Box<Ending> {
    let (kind, len, limit) = (header.kind, header.packet_len(), size_limit(header.kind, cx));
    Ending::new(Reason::PACKET_TOO_LARGE, format!("oversize packet ({kind} of {len} bytes; the limit is {limit})"))
}

/// Names the usual mix-ups of a client and a listener.
fn check_protocol(bytes: &[u8]) -> Result<(), Box<Ending>> {
    let starts: [(&[u8], &str); 4] =
        [(b"\x16\x03\x01", "TLS"), (b"GET /", "HTTP or WebSocket"), (b"PROXY ", "PROXY"), (b"\r\n\r\n", "PROXY")];
    match starts.into_iter().find(|(start, _)| bytes.starts_with(start)) {
        Some((_, name)) => {
            Err(Ending::silent(format!("protocol error (it speaks {name}, and this listener does not)")))
        }
        None => Ok(()),
    }
}

/// The same, of a bridge and what it has reached.
fn check_answer(bytes: &[u8]) -> Result<(), Box<Ending>> {
    match bytes {
        [] | [0x20, ..] => Ok(()),
        [0x15 | 0x16, ..] => Err(Ending::silent("it speaks TLS, so the bridge needs bridge_cafile")),
        _ => Err(Ending::silent("what answers there does not speak MQTT")),
    }
}

impl Shard {
    /// How many bytes may be read for [`Self::receive`]. After 0, wait for [`Io::resume`].
    #[inline]
    pub fn appetite(&mut self, id: ConnectionId) -> usize {
        let Some(connection) = self.connections.get(id).filter(|connection| connection.is_reading()) else {
            return 0;
        };
        let size = self.cx.read_size();
        let result = match connection.input.as_ref().and_then(|input| input.unfinished()) {
            _ if connection.is_clogged(&self.cx) => Err(Stop::Pause(Pause::Replies)),
            Some(header) => self.appetite_within(id, header, size),
            None => Ok(size),
        };
        result.unwrap_or_else(|stop| {
            self.stop(id, stop);
            0
        })
    }

    /// For a connection that is part of the way through a packet.
    fn appetite_within(&mut self, id: ConnectionId, header: Header, size: usize) -> Result<usize, Stop> {
        let broker = Arc::clone(&self.cx.broker);
        let Some(input) = &self.connections[id].input else { return Ok(size) };
        let (len, missing) = (header.packet_len(), header.packet_len() - input.bytes().len());
        let within_packet = size.max(missing.min(READ_CHUNK));
        if input.growth_for(missing, header) == 0 {
            return Ok(within_packet);
        }
        let growth = input.growth_for(missing.min(size), header);
        if growth == 0 || (broker.loose_input.has_room(growth) && self.cx.account.has_room(growth, Tier::Lasting)) {
            return Ok(size);
        }

        let growth = input.growth_for(missing, header);
        let reach = input.topic().map_or(Class::Low, |topic| self.reach_of(broker.priority_of(topic)));
        let is_large = len > SMALL_PACKET;
        let is_made = if is_large {
            self.reserve_large(id, header, growth, reach)?
        } else {
            self.find_room(growth, Tier::Reserve, reach)
        };
        match &mut self.connections[id].input {
            Some(input) if is_made => input.reserve(header, is_large, &self.cx),
            None => return Ok(size),
            _ => {
                broker.note_contention(self.cx.now);
                return Err(Stop::Pause(Pause::Intake));
            }
        }
        Ok(within_packet)
    }

    /// Takes the packet's length from the quota for large ones, or refuses it, unless it must wait.
    fn reserve_large(&mut self, id: ConnectionId, header: Header, growth: usize, reach: Class) -> Result<bool, Stop> {
        let (budget, len) = (Arc::clone(&self.cx.broker.budget), header.packet_len());
        if !budget.seniority.claim(self.connections[id].heard, self.cx.now) || !budget.reserved.has_room(len) {
            return Ok(false);
        }
        let result = match self.make_room(growth, Tier::Passing, reach) {
            Room::Made if budget.reserved.try_take(len) => Ok(true),
            Room::Pending => Err(Stop::Pause(Pause::Shard)),
            // Nobody is about to give memory back, so waiting would not help.
            Room::Lacking if budget.reserved.used() == 0 => {
                self.refuse_unread(id, header).map(|()| true).map_err(Stop::End)
            }
            _ => return Ok(false),
        };
        budget.seniority.release();
        result
    }

    /// Deals with bytes from the peer, no more than [`Self::appetite`] allowed.
    #[inline]
    pub fn receive(&mut self, id: ConnectionId, mut bytes: &[u8]) {
        // What another shard routed before these bytes were sent must not be overtaken.
        self.collect_mail();
        let Some(connection) = self.connections.get_mut(id).filter(|it| it.is_reading()) else { return };
        if !bytes.is_empty() {
            connection.heard = self.cx.now;
            connection.backed_up_until = if bytes.len() < MIN_READ { Instant::START } else { self.cx.now + READ_DELAY };
            self.cx.stats[Stat::BytesReceived] += bytes.len() as u64;
        }
        if let Some(mut input) = connection.input.take() {
            bytes = input.top_up(bytes, &self.cx);
            match self.process(id, input.bytes()) {
                0 => {
                    input.append(bytes, &self.cx);
                    return self.keep(id, input);
                }
                used if used < input.bytes().len() => {
                    return self.keep(id, Input::new([&input.bytes()[used..], bytes], &self.cx));
                }
                _ => {}
            }
        }
        let used = self.process(id, bytes);
        if used < bytes.len() {
            self.keep(id, Input::new([&bytes[used..], &[]], &self.cx));
        }
    }

    fn keep(&mut self, id: ConnectionId, input: Box<Input>) {
        let connection = &mut self.connections[id];
        if connection.phase != Phase::Closed {
            connection.input = Some(input);
            connection.review_by(self.cx.now + PROGRESS_INTERVAL, &mut self.cx);
        }
    }

    /// Deals with the whole packets in `bytes`, and says how many bytes that took.
    #[inline]
    fn process(&mut self, id: ConnectionId, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        loop {
            let connection = &mut self.connections[id];
            let skipped = rest.len().min(connection.unwanted as usize);
            (rest, connection.unwanted) = (&rest[skipped..], connection.unwanted - skipped as u32);
            let is_uplink = connection.uplink.is_some();
            match connection.is_reading().then(|| self.take_packets(id, &mut rest)) {
                Some(Err(Stop::End(ending))) if is_uplink && self.skip_inbound(id, &ending, rest) => continue,
                Some(Err(stop)) => self.stop(id, stop),
                _ => {}
            }
            break;
        }
        bytes.len() - rest.len()
    }

    /// Moves `rest` past each packet that has been dealt with.
    #[inline]
    fn take_packets(&mut self, id: ConnectionId, rest: &mut &[u8]) -> Result<(), Stop> {
        let is_uplink = self.connections[id].uplink.is_some();
        if self.connections[id].session().is_none() {
            if is_uplink { check_answer(rest)? } else { check_protocol(rest)? }
        }
        while let Some(header) = next_header(rest, &self.cx)? {
            let session = self.connections[id].session();
            if session.is_none() && header.kind != PacketKind::Connect && !is_uplink {
                let cause = format!("protocol error (the first packet is {}, not CONNECT)", header.kind);
                return Err(Ending::silent(cause).into()); // [MQTT-3.1.0-1]
            }
            let Some(body) = header.body(rest) else { break };
            match (session, header.kind) {
                (Some(session), PacketKind::Publish) => self.take_publishes(id, session, rest)?,
                (Some(session), kind) if kind.ack_kind().is_some() => match is_uplink {
                    true => self.take_uplink_acks(id, session, rest)?,
                    false => self.take_acks(id, session, rest)?,
                },
                (session, _) => {
                    match (session, is_uplink) {
                        (Some(session), false) => self.take_request(id, session, header, body)?,
                        (None, false) => self.take_connect(id, header, body)?,
                        (Some(session), true) => self.take_reply(id, session, header, body)?,
                        (None, true) => self.take_connack(id, header, body)?,
                    }
                    self.cx.stats[Stat::PacketsReceived] += 1;
                    *rest = &rest[header.packet_len()..];
                    if self.connections[id].pause.is_some() {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn stop(&mut self, id: ConnectionId, stop: Stop) {
        match stop {
            Stop::End(ending) => self.close(id, &ending),
            Stop::Leave => {}
            Stop::Pause(pause) => {
                self.connections[id].pause = Some(pause);
                let Some((waiting, alarm)) = self.paused.0.get_mut(pause as usize) else { return };
                waiting.push(id);
                if matches!(pause, Pause::Reader | Pause::Intake) {
                    // The more that wait, the less often they look.
                    let interval = RETRY_INTERVAL * (1 + waiting.len() as u32 / 100);
                    self.cx.timers.set(Timer::Retry(pause), alarm, self.cx.now + interval);
                }
            }
        }
    }

    /// Gives each connection that waits for this reason another go.
    pub(super) fn retry(&mut self, pause: Pause, io: &mut impl Io) {
        let (waiting, alarm) = &mut self.paused.0[pause as usize];
        self.cx.timers.clear(Timer::Retry(pause), alarm);
        for id in std::mem::take(waiting) {
            if self.wants_flush() {
                self.flush(io);
            }
            let Some(connection) = self.connections.get_mut(id) else { continue };
            if connection.pause.take_if(|own| *own == pause).is_none() {
                continue;
            }
            if pause == Pause::Reader {
                connection.stall_debt.add(connection.heard, self.cx.now);
            }
            // The silence was ours, except that the wait for memory has a limit.
            if pause != Pause::Intake {
                connection.heard = self.cx.now;
            }
            self.resume(id, io);
        }
    }

    /// Goes on with a connection whose pause has been lifted.
    pub(super) fn resume(&mut self, id: ConnectionId, io: &mut impl Io) {
        let connection = &mut self.connections[id];
        connection.backed_up_until = self.cx.now + READ_DELAY;
        if let Some(input) = &mut connection.input {
            input.checkpoint = (self.cx.now, input.bytes().len());
        }
        self.receive(id, &[]);
        if self.appetite(id) > 0 {
            self.connections[id].heard = self.cx.now;
            io.resume(id);
        }
    }

    /// The socket takes bytes again.
    #[inline]
    pub fn writable(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(id)
            && connection.output.flow == Flow::Blocked
            && connection.pause != Some(Pause::Cluster)
        {
            connection.output.flow = Flow::Open;
            connection.uplink.iter_mut().for_each(|uplink| uplink.watchdog.note_drained(self.cx.now));
            self.cx.buffers.mark_dirty(connection);
        }
    }
}
