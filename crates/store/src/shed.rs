//! Lets go of messages unread: those that give way when the disk is full, and those that have
//! expired.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use crate::index::{Extent, Queue};
use crate::{Disk, Lane, Record, Seq, SessionKey, Store};

/// The oldest messages of a lane, all in one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shed {
    pub session: SessionKey,
    pub lane: Lane,
    pub through: Seq,
    pub count: usize,
    /// About what they take on disk, and about the size of their payloads.
    pub bytes: u64,
    pub payload_bytes: u64,
}

impl Shed {
    pub fn record(&self) -> Record<'static> {
        Record::Taken { session: self.session, lane: self.lane, seq: self.through }
    }
}

/// What gave way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freed {
    Waiting(Shed),
    /// Messages that have been sent, of about this many bytes. Their exchanges go on, and they are lost only
    /// if they have to be sent again.
    InFlight(u64),
}

/// What one queue holds of one segment, either waiting or in flight.
#[derive(Clone, Copy)]
struct Holding {
    segment: usize,
    queue: Queue,
    first: Seq,
    last: Seq,
    weight: u64,
    /// `None` for messages in flight.
    extent: Option<Extent>,
}

impl<D: Disk> Store<D> {
    /// The oldest `low` messages, or else, if allowed, the oldest `normal` ones of the largest backlog. Those
    /// that wait leave their lane at once, and for good when [`Shed::record`] has been appended.
    pub fn shed(&mut self, may_shed_normal: bool) -> io::Result<Option<Freed>> {
        self.learn_lanes()?;
        let age = |holding: &Holding| (holding.segment, holding.first, holding.extent.is_some());
        let mut victim = self.holdings(Lane::Low).min_by_key(age);
        if victim.is_none() && may_shed_normal {
            let mut sizes = BTreeMap::<Queue, u64>::new();
            self.holdings(Lane::Normal).for_each(|holding| *sizes.entry(holding.queue).or_default() += holding.weight);
            let largest = sizes.into_iter().max_by_key(|(_, size)| *size).map(|(queue, _)| queue);
            victim = self.holdings(Lane::Normal).filter(|holding| Some(holding.queue) == largest).min_by_key(age);
        }
        let Some(Holding { segment, queue, first, last, weight, extent }) = victim else { return Ok(None) };
        if let Some(extent) = extent {
            return Ok(Some(Freed::Waiting(self.take_out(segment, &extent)?)));
        }
        let session = self.state.sessions.get_mut(&queue.session()).expect("it has exchanges");
        for exchange in session.exchanges.values_mut() {
            exchange.is_shed |= exchange.lane == Some(queue.lane()) && (first..=last).contains(&exchange.seq);
        }
        Ok(Some(Freed::InFlight(weight)))
    }

    fn holdings(&self, lane: Lane) -> impl Iterator<Item = Holding> {
        let weight = |extent: &Extent| extent.payload_bytes.saturating_add(extent.count.saturating_mul(64));
        let segments = || self.segments.iter().enumerate();
        let extents = segments().flat_map(|(at, segment)| segment.extents().map(move |extent| (at, extent)));
        let waiting =
            extents.filter(move |(_, extent)| extent.queue.lane() == lane).filter_map(move |(segment, it)| {
                let (Extent { queue, first, last, .. }, taken) = (*it, self.state.taken(it.queue.session(), lane));
                let (first, weight) = (first.max(taken.saturating_add(1)), it.part_after(taken, weight(it)));
                (last > taken).then_some(Holding { segment, queue, first, last, weight, extent: Some(*it) })
            });

        let spans: Vec<_> = segments().filter_map(|(at, segment)| Some((at, segment.extent(Queue::ALL)?))).collect();
        let mut in_flight = BTreeMap::new();
        for (key, session) in &self.state.sessions {
            for exchange in session.exchanges.values().filter(|it| it.needs_message() && it.lane == Some(lane)) {
                let (queue, seq) = (Queue::new(*key, lane), exchange.seq);
                let span = spans.get(spans.partition_point(|(_, all)| all.last < seq));
                let Some(&(segment, all)) = span.filter(|(_, all)| all.first <= seq) else { continue };
                let empty = Holding { segment, queue, first: seq, last: seq, weight: 0, extent: None };
                let holding = in_flight.entry((segment, queue)).or_insert(empty);
                (holding.first, holding.last) = (holding.first.min(seq), holding.last.max(seq));
                holding.weight += u64::from(weight(all) / all.count);
            }
        }
        waiting.chain(in_flight.into_values())
    }

    /// Reads the messages of exchanges whose lane is not known.
    fn learn_lanes(&mut self) -> io::Result<()> {
        let mut unknown = Vec::new();
        for (key, session) in &self.state.sessions {
            let exchanges = session.exchanges.iter().filter(|(_, it)| it.needs_message() && it.lane.is_none());
            unknown.extend(exchanges.map(|(id, exchange)| (*key, *id, exchange.seq)));
        }
        for (key, id, seq) in unknown {
            let (batch, mut lane) = (self.find(seq)?, None);
            self.load(&batch, |message| lane = Some(message.lane))?;
            if let Some(exchange) = self.state.sessions.get_mut(&key).and_then(|it| it.exchanges.get_mut(&id)) {
                (exchange.lane, exchange.is_shed) = (lane, lane.is_none());
            }
        }
        Ok(())
    }

    /// Takes out offline sessions' oldest extents, where all of one has expired. Also says when that
    /// may next be so.
    pub fn expire(&mut self) -> io::Result<(Vec<Shed>, u64)> {
        let (mut expired, mut next, mut blocked) = (Vec::new(), u64::MAX, BTreeSet::new());
        for (at, segment) in self.segments.iter().enumerate() {
            for extent in segment.extents().filter(|it| it.last > self.state.taken(it.queue.session(), it.queue.lane()))
            {
                let is_offline = self.state.sessions[&extent.queue.session()].disconnected.is_some();
                if is_offline && extent.expires <= self.time.own && !blocked.contains(&extent.queue) {
                    expired.push((at, *extent));
                } else if is_offline && blocked.insert(extent.queue) {
                    next = next.min(extent.expires);
                }
            }
        }
        Ok((expired.iter().map(|(at, extent)| self.take_out(*at, extent)).collect::<io::Result<_>>()?, next))
    }

    fn take_out(&mut self, at: usize, extent: &Extent) -> io::Result<Shed> {
        let (session, lane) = (extent.queue.session(), extent.queue.lane());
        let after = self.state.taken(session, lane);
        let count = self.entries(at, extent.queue, after, usize::MAX)?.len();
        let [bytes, payload_bytes] = [extent.share, extent.payload_bytes].map(|whole| extent.part_after(after, whole));
        let shed = Shed { session, lane, through: extent.last, count, bytes, payload_bytes };
        self.state.apply(&shed.record(), 0);
        Ok(shed)
    }
}
