//! Takes messages out of their lanes unread: those that give way when the disk is full, and those that have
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
    /// About what they take on disk.
    pub bytes: u64,
}

impl Shed {
    pub fn record(&self) -> Record<'static> {
        Record::Taken { session: self.session, lane: self.lane, seq: self.through }
    }
}

impl<D: Disk> Store<D> {
    /// The oldest `low` messages, or else, if allowed, the oldest `normal` ones of the largest backlog. They
    /// leave their lane at once, and for good when [`Shed::record`] has been appended.
    pub fn shed(&mut self, may_shed_normal: bool) -> io::Result<Option<Shed>> {
        let state = &self.state;
        let taken = |queue: Queue| state.taken(queue.session(), queue.lane());
        let waiting = |lane: Lane| {
            let extents =
                self.segments.iter().enumerate().flat_map(|(at, segment)| segment.extents().map(move |it| (at, it)));
            extents.filter(move |(_, extent)| extent.queue.lane() == lane && extent.last > taken(extent.queue))
        };
        let mut victim = waiting(Lane::Low).min_by_key(|(at, extent)| (*at, extent.first));
        if victim.is_none() && may_shed_normal {
            let mut sizes = BTreeMap::<Queue, u64>::new();
            for (_, extent) in waiting(Lane::Normal) {
                let weight = extent.payload_bytes.saturating_add(extent.count.saturating_mul(64));
                *sizes.entry(extent.queue).or_default() += extent.part_after(taken(extent.queue), weight);
            }
            let largest = sizes.into_iter().max_by_key(|(_, size)| *size).map(|(queue, _)| queue);
            victim = waiting(Lane::Normal).find(|(_, extent)| Some(extent.queue) == largest);
        }
        victim.map(|(at, extent)| (at, *extent)).map(|(at, extent)| self.take_out(at, &extent)).transpose()
    }

    /// Does the same with offline sessions' oldest extents, where all of one has expired. Also says when that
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
        let shed = Shed { session, lane, through: extent.last, count, bytes: extent.part_after(after, extent.share) };
        self.state.apply(&shed.record(), 0);
        Ok(shed)
    }
}
