//! Chooses what gives way when the disk is full.

use std::collections::BTreeMap;
use std::io;

use crate::index::Queue;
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
        let Some((at, &extent)) = victim else { return Ok(None) };
        let after = taken(extent.queue);
        let count = self.entries(at, extent.queue, after, usize::MAX)?.len();
        let (session, lane, bytes) =
            (extent.queue.session(), extent.queue.lane(), extent.part_after(after, extent.share));
        let shed = Shed { session, lane, through: extent.last, count, bytes };
        self.state.apply(&shed.record(), 0);
        Ok(Some(shed))
    }
}
