//! Replaces the server crate in a simulation: it runs the shards' turns, and provides their sockets, the hand-over of
//! connections between shards, and wakes.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::time::Duration;

use weir_core::{
    BackendIo, ConnectionId, Dial, Instant, Io, JournalWriter, LogKind, MovedConnection, Peer, SessionView, Shard,
    ShardId, Traffic,
};
use weir_store::Disk;

/// One simulated TCP connection.
#[derive(Default)]
pub struct Link {
    /// Bytes on their way to the broker.
    input: VecDeque<u8>,
    /// Bytes from the broker that the device has not read.
    output: VecDeque<u8>,
    output_capacity: usize,
    /// The shard that has the connection, and its id there. `None` while it moves between shards, and once it is
    /// closed.
    place: Option<(usize, ConnectionId)>,
    is_closed: bool,
    /// The device has gone, and the broker's next read or write fails.
    is_reset: bool,
    /// A write filled the output, and the shard has not been told that it is writable again.
    is_blocked: bool,
    /// The shard's read limit was zero, and it has not called [`Io::resume`] since.
    is_read_paused: bool,
    traffic: Traffic,
    /// How many more bytes are written before those that are [`scrambled`]. `None` if there will be none.
    plain_output: Option<usize>,
    is_input_scrambled: bool,
}

/// Stands in for compression and decompression, so that a byte on the wrong side of their start damages its packet.
fn scrambled(byte: u8) -> u8 {
    byte ^ 0x55
}

impl Link {
    pub fn send(&mut self, bytes: impl IntoIterator<Item = u8>) {
        self.input.extend(bytes);
    }

    pub fn take_output(&mut self, most: usize) -> Vec<u8> {
        self.output.drain(..most.min(self.output.len())).collect()
    }

    /// Drops the broker's output without allocating, and returns its length.
    pub fn discard_output(&mut self) -> usize {
        self.output.drain(..).len()
    }
}

/// The [`Io`] of all shards and the [`BackendIo`] of the journal writer. It records what they ask for.
#[derive(Default)]
struct SimulatedIo {
    /// The shard whose turn it is.
    shard: usize,
    turn_start: Instant,
    /// How long the thread is paused between the start of a turn and its writes.
    pause: Duration,
    /// Every connection that ever existed.
    links: Vec<Link>,
    /// Connections that are moving: the destination shard, the index in `links`, and the core's state.
    moving: Vec<(usize, usize, MovedConnection)>,
    /// Bridges' attempts to connect, which [`Network::answer_dial`] completes.
    dials: VecDeque<Dial>,
    /// Indexed by shard.
    is_woken: Vec<bool>,
    is_journal_writer_woken: bool,
    log: Vec<String>,
}

impl SimulatedIo {
    fn find(&self, connection: ConnectionId) -> usize {
        let is_it = |link: &Link| link.place == Some((self.shard, connection));
        self.links.iter().rposition(is_it).expect("a shard names only connections that it has")
    }

    fn link(&mut self, connection: ConnectionId) -> &mut Link {
        let index = self.find(connection);
        &mut self.links[index]
    }
}

impl Io for SimulatedIo {
    fn now(&self) -> Instant {
        self.turn_start + self.pause
    }

    fn write(&mut self, connection: ConnectionId, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        let link = self.link(connection);
        assert!(!link.is_blocked, "a full socket is not written to again before it is writable");
        if link.is_reset {
            return Err(ErrorKind::ConnectionReset.into());
        }
        let before = link.output.len();
        for slice in bytes {
            let room = link.output_capacity - link.output.len();
            link.output.extend(&slice[..room.min(slice.len())]);
            link.is_blocked |= room < slice.len();
        }
        let count = link.output.len() - before;
        link.traffic.sent += count as u64;
        if let Some(plain) = &mut link.plain_output {
            link.output.iter_mut().skip(before + *plain).for_each(|byte| *byte = scrambled(*byte));
            *plain = plain.saturating_sub(count);
        }
        if count > 0 { Ok(count) } else { Err(ErrorKind::WouldBlock.into()) }
    }

    fn close(&mut self, connection: ConnectionId) {
        *self.link(connection) = Link { is_closed: true, ..Link::default() };
    }

    fn resume(&mut self, connection: ConnectionId) {
        self.link(connection).is_read_paused = false;
    }

    fn hand_over(&mut self, connection: ConnectionId, shard: ShardId, moved: MovedConnection) {
        let index = self.find(connection);
        self.links[index].place = None;
        self.links[index].is_read_paused = false;
        self.moving.push((shard.index(), index, moved));
        Io::wake(self, shard);
    }

    fn wake(&mut self, shard: ShardId) {
        self.is_woken[shard.index()] = true;
    }

    fn check_login(&mut self, _: weir_core::LoginJob) {
        unreachable!("no simulated listener has passwords");
    }

    fn dial(&mut self, dial: Dial) {
        self.dials.push_back(dial);
    }

    fn compress_output(&mut self, connection: ConnectionId, plain_bytes: usize) {
        self.link(connection).plain_output = Some(plain_bytes);
    }

    fn decompress_input(&mut self, connection: ConnectionId, early: Vec<u8>) {
        let link = self.link(connection);
        early.into_iter().rev().for_each(|byte| link.input.push_front(byte));
        link.is_input_scrambled = true;
    }

    fn traffic(&mut self, connection: ConnectionId) -> Traffic {
        // With this round trip, a bridge gathers messages by default.
        Traffic {
            round_trip: Duration::from_millis(20 * (connection.index() % 2) as u64),
            ..self.link(connection).traffic
        }
    }

    fn wall_millis(&self) -> u64 {
        0
    }

    fn wake_backend(&mut self) {
        self.is_journal_writer_woken = true;
    }

    fn log(&mut self, _: LogKind, line: String) {
        self.log.push(line);
    }
}

impl BackendIo for SimulatedIo {
    fn wake(&mut self, shard: ShardId) {
        Io::wake(self, shard);
    }

    fn log(&mut self, kind: LogKind, line: String) {
        Io::log(self, kind, line);
    }
}

/// The shards of one broker, and its connections.
pub struct Network {
    /// Ties the wall clock to the broker's clock: one moment in Unix milliseconds and as an `Instant`. `None` for a
    /// machine that does not know the date.
    pub date: Option<(u64, Instant)>,
    shards: Vec<Shard>,
    io: SimulatedIo,
    /// The index in `links` of each device's connection, or `None` once the device has given it up. The last two slots
    /// are for bridges.
    current: Vec<Option<usize>>,
    devices: usize,
}

impl Network {
    pub fn new(shards: Vec<Shard>, devices: usize) -> Self {
        let io = SimulatedIo { is_woken: vec![false; shards.len()], ..SimulatedIo::default() };
        Self { date: None, shards, io, current: vec![None; devices + 2], devices }
    }

    pub fn wall_millis(&self, now: Instant) -> u64 {
        self.date.map_or(0, |(millis, then)| millis + (now - then).as_millis() as u64)
    }

    /// Replaces the shards after a crash. Every connection is lost, and the log is kept.
    pub fn restart(&mut self, shards: Vec<Shard>) {
        let log = std::mem::take(&mut self.io.log);
        *self = Self::new(shards, self.devices);
        self.io.log = log;
    }

    /// Gives the journal writer a round, but only if it was woken or is due, so that a lost wake shows. Returns whether
    /// it ran.
    pub fn run_journal_writer(
        &mut self,
        journal_writer: &mut JournalWriter<impl Disk>,
        due: &mut Option<Instant>,
        now: Instant,
    ) -> bool {
        let runs = std::mem::take(&mut self.io.is_journal_writer_woken) || due.is_some_and(|due| due <= now);
        if runs {
            *due = journal_writer.work(now, self.wall_millis(now), &mut self.io);
        }
        runs
    }

    pub fn wake(&mut self, shard: ShardId) {
        Io::wake(&mut self.io, shard);
    }

    /// From now on, this much time passes between the start of each turn and its writes.
    pub fn pause_within_turns(&mut self, pause: Duration) {
        self.io.pause = pause;
    }

    /// Gives a device's connection a large send buffer, so that a backlog drains in few steps.
    pub fn enlarge_send_buffer(&mut self, device: usize) {
        if let Some(link) = self.current[device] {
            self.io.links[link].output_capacity = 256 << 10;
        }
    }

    pub fn is_up(&self, device: usize) -> bool {
        self.current[device].is_some_and(|link| !self.io.links[link].is_closed)
    }

    pub fn link(&mut self, device: usize) -> &mut Link {
        &mut self.io.links[self.current[device].expect("the device has dialled")]
    }

    /// Opens a new connection for a device.
    pub fn dial(&mut self, device: usize, output_capacity: usize) {
        let id = self.shards[0].open(Peer::new(Some(([127, 0, 0, 1], device as u16).into()), 0));
        let place = id.map(|id| (0, id));
        self.current[device] = Some(self.io.links.len());
        self.io.links.push(Link { output_capacity, place, is_closed: id.is_none(), ..Link::default() });
    }

    /// Completes a bridge's attempt to connect, if one is pending. `output_capacity` is `None` to make it fail. Returns
    /// whether there is now a connection in `slot`.
    pub fn answer_dial(&mut self, slot: usize, output_capacity: Option<usize>, now: Instant) -> bool {
        let Some(dial) = self.io.dials.pop_front() else { return false };
        let (index, result) = (dial.shard.index(), output_capacity.ok_or_else(|| "refused".to_owned()));
        self.shards[index].begin_turn(now);
        self.io.is_woken[index] = true;
        let id = self.shards[index].take_dialled(&dial, result.map(|_| ([127, 0, 0, 1], 1883).into()));
        let Some((id, output_capacity)) = id.zip(output_capacity) else { return false };
        self.current[slot] = Some(self.io.links.len());
        self.io.links.push(Link { output_capacity, place: Some((index, id)), ..Link::default() });
        true
    }

    /// Breaks a connection, and loses the bytes in transit. The broker notices only with `is_reset`.
    pub fn cut(&mut self, device: usize, is_reset: bool) {
        if let Some(link) = self.current[device].take() {
            let link = &mut self.io.links[link];
            link.input.clear();
            link.is_reset = is_reset;
        }
    }

    /// How many messages the session with this client id has lost.
    pub fn losses(&self, client_id: &str) -> u64 {
        self.sessions().filter(|session| session.client_id == client_id).map(|session| session.losses).sum()
    }

    /// How many messages wait for any session or bridge.
    pub fn backlog(&self) -> u64 {
        let bridges = self.shards.iter().flat_map(Shard::bridge_views).map(|bridge| bridge.backlog_messages);
        bridges.chain(self.sessions().map(|session| session.backlog_messages)).sum()
    }

    /// The sessions of all shards, as an operator sees them.
    pub fn sessions(&self) -> impl Iterator<Item = SessionView<'_>> {
        self.shards.iter().flat_map(|shard| shard.sessions_in(0..shard.session_slots())).map(|(_, session)| session)
    }

    /// Brings each shard's part of the broker's overview up to date.
    pub fn update_stats(&mut self) {
        self.shards.iter_mut().for_each(Shard::update_stats);
    }

    /// The steps of work that each shard has done.
    pub fn steps_done(&self) -> Vec<u64> {
        self.shards.iter().map(Shard::steps_done).collect()
    }

    pub fn log(&self) -> &[String] {
        &self.io.log
    }

    pub fn last_log_lines(&self) -> &[String] {
        &self.io.log[self.io.log.len().saturating_sub(20)..]
    }

    pub fn is_idle(&self) -> bool {
        let is_idle = |link: &Link| link.input.is_empty() && link.output.is_empty() && !link.is_read_paused;
        self.current[..self.devices].iter().all(Option::is_some)
            && self.current.iter().flatten().all(|link| is_idle(&self.io.links[*link]))
            && !self.io.is_woken.contains(&true)
            && !self.io.is_journal_writer_woken
    }

    /// Gives the shard that `choice` picks a turn, but only if a real event loop would have run, so that a lost wake
    /// shows. `max_read` limits each read.
    pub fn turn(&mut self, choice: usize, now: Instant, mut max_read: impl FnMut() -> usize) {
        let index = choice % self.shards.len();
        let (shard, io) = (&mut self.shards[index], &mut self.io);
        io.shard = index;
        io.turn_start = now;
        let is_writable = |link: &Link| link.is_blocked && (link.is_reset || link.output.len() < link.output_capacity);
        let is_readable = |link: &Link| !link.is_read_paused && (link.is_reset || !link.input.is_empty());
        let is_ready =
            |link: &Link| link.place.is_some_and(|(at, _)| at == index) && (is_writable(link) || is_readable(link));
        let is_due = shard.next_deadline().is_some_and(|deadline| deadline <= now);
        if !(std::mem::take(&mut io.is_woken[index]) || is_due || io.links.iter().any(is_ready)) {
            return;
        }

        shard.begin_turn(now);
        for at in 0..io.links.len() {
            if shard.wants_flush() {
                shard.flush(io);
            }
            let link = &mut io.links[at];
            let Some((_, id)) = link.place.filter(|_| is_ready(link)) else { continue };
            if is_writable(link) {
                link.is_blocked = false;
                shard.writable(id);
            }
            if is_readable(link) {
                read(link, id, shard, max_read());
            }
        }
        while let Some(at) = io.moving.iter().position(|(shard, ..)| *shard == index) {
            let (_, link, moved) = io.moving.remove(at);
            io.links[link].place = Some((index, shard.adopt(moved)));
        }
        shard.finish_turn(io);
    }

    /// Has every shard publish the wills of a shutdown that there is room for. Returns whether none is left.
    pub fn publish_wills_while_room(&mut self) -> bool {
        let mut is_done = true;
        for (index, shard) in self.shards.iter_mut().enumerate() {
            self.io.shard = index;
            shard.begin_turn(self.io.turn_start);
            is_done &= shard.publish_wills_while_room(&mut self.io);
        }
        is_done
    }

    /// Shuts every shard down, and returns the log.
    pub fn shut_down(mut self, now: Instant) -> Vec<String> {
        for stage in [Shard::begin_shutdown, Shard::finish_shutdown] {
            for (index, shard) in self.shards.iter_mut().enumerate() {
                self.io.shard = index;
                shard.begin_turn(now + Duration::from_secs(1));
                stage(shard, &mut self.io);
            }
        }
        self.io.log
    }
}

/// Reads once from a readable link. One that has no input is readable only because it was reset.
fn read(link: &mut Link, id: ConnectionId, shard: &mut Shard, most: usize) {
    let buffer = shard.read_buffer(id);
    let count = buffer.len().min(most);
    if count == 0 {
        link.is_read_paused = true;
    } else if link.input.is_empty() {
        shard.hang_up(id, None);
    } else {
        let count = count.min(link.input.len());
        let bytes = &mut link.input.make_contiguous()[..count];
        if link.is_input_scrambled {
            bytes.iter_mut().for_each(|byte| *byte = scrambled(*byte));
        }
        link.traffic.received += count as u64;
        buffer[..count].copy_from_slice(bytes);
        shard.receive(id, count);
        link.input.drain(..count);
    }
}
