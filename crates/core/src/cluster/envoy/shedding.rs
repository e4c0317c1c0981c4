//! Drops queued messages that have expired, or for which there is no room.

use std::collections::{BTreeMap, BinaryHeap};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::Envoy;
use crate::cluster::Note;
use crate::cluster::directory::SPAN_COST;
use crate::cluster::round::Draft;
use crate::routes::Pace;
use crate::{Instant, OverflowPolicy};

/// A survey visits every session, so the next waits this long for each.
const SURVEY_PAUSE: Duration = Duration::from_micros(1);
/// Percentages of the limit: shedding starts at the first, before publishers wait, and goes on to the second.
const SHEDDING_MARKS: (u64, u64) = (78, 75);
const MOST_SHED_QUEUES: usize = 4096;

impl Envoy {
    pub(super) fn span_room(&self) -> u64 {
        self.memory_limit() as u64 / 10
    }

    /// What the spans take of their room in memory, as that share of the limit on the queues.
    fn scaled(&self, span_bytes: usize) -> u64 {
        (span_bytes as u128 * u128::from(self.journal.disk_limit()) / u128::from(self.span_room())) as u64
    }

    pub(super) fn queued_bytes(&self) -> u64 {
        let [others, critical] = self.directory.totals;
        (others.bytes + critical.bytes).max(self.scaled(self.directory.span_bytes()))
    }

    fn mark(&self, percent: u64) -> u64 {
        self.journal.disk_limit() / 100 * percent
    }

    /// The room that there would be once all that may be shed has been.
    pub(super) fn sheddable(&self) -> u64 {
        let [others, critical] = self.directory.totals;
        let kept = critical.bytes.max(self.scaled(critical.spans * SPAN_COST));
        let may_shed = self.cx.settings().overflow_policy == OverflowPolicy::Shed && others.waiting > 0;
        if may_shed { self.mark(SHEDDING_MARKS.1).saturating_sub(kept) } else { 0 }
    }

    /// The janitor sheds ahead of need, and any node for a publisher of its own that waits.
    fn must_shed(&self) -> bool {
        let is_near = self.is_janitor() && self.queued_bytes() > self.mark(SHEDDING_MARKS.0) && self.sheddable() > 0;
        is_near || self.cluster.needed.load(SeqCst) > 0
    }

    /// The oldest messages of the largest queues go first.
    pub(super) fn shed(&mut self, draft: &mut Draft) {
        if !self.must_shed() || self.cx.now < self.next_shedding {
            return;
        }
        let (used, needed) = (self.queued_bytes(), self.cluster.needed.swap(0, SeqCst));
        // A publisher that waits looks again after a round.
        self.outbox.owes_answer |= needed > 0;
        self.next_shedding =
            self.cx.now + Duration::from_millis(5) + SURVEY_PAUSE * self.directory.entries.len() as u32;
        let is_for_memory = used == self.scaled(self.directory.span_bytes());
        let weigh = |spans: usize, bytes: u64| if is_for_memory { self.scaled(spans * SPAN_COST) } else { bytes };
        let queues = self.directory.entries.iter().map(|(key, entry)| (entry.queues[0].totals(), *key));
        let mut largest: BinaryHeap<_> = queues
            .filter(|(totals, _)| totals.waiting > 0)
            .map(|(totals, key)| (weigh(totals.spans, totals.bytes), key, self.directory.taken((key, false))))
            .collect();
        let (mut excess, mut shed) = ((used + needed).saturating_sub(self.mark(SHEDDING_MARKS.1)), BTreeMap::new());
        while excess > 0
            && shed.len() < MOST_SHED_QUEUES
            && let Some((weight, key, taken)) = largest.pop()
        {
            if let Some(span) = self.directory.queue((key, false)).and_then(|queue| queue.after(taken).next()) {
                let freed = weigh(1, span.bytes.into());
                excess = excess.saturating_sub(freed);
                shed.insert(key, span.last);
                largest.push((weight.saturating_sub(freed), key, span.last));
            }
        }
        shed.into_iter().for_each(|(key, through)| {
            draft.body.push(&Note::Shed { queue: (key, false), through, is_expired: false })
        });
    }

    /// When the janitor next has something to drop.
    pub(super) fn dropping_due(&self) -> Instant {
        let expiry = if self.is_janitor() { self.directory.next_expiry.max(self.next_sweep) } else { Instant::NEVER };
        expiry.min(if self.must_shed() { self.next_shedding } else { Instant::NEVER })
    }

    /// Drops the oldest spans of offline sessions, as far as all their messages have expired. Any other is dropped
    /// when its turn comes.
    pub(super) fn expire(&mut self, draft: &mut Draft) {
        let (directory, now) = (&self.directory, self.cx.now);
        if now < directory.next_expiry.max(self.next_sweep) || !self.is_janitor() {
            return;
        }
        let (mut next, mut room) = (Instant::NEVER, MOST_SHED_QUEUES);
        for (key, entry) in &directory.entries {
            for (spans, queue) in
                entry.queues.iter().zip([(*key, false), (*key, true)]).filter(|(it, _)| it.totals().waiting > 0)
            {
                let waiting = || spans.after(directory.taken(queue));
                // It is looked at again after this, and then has another first.
                next = next.min(waiting().next().map_or(Instant::NEVER, |first| first.expires));
                let may_drop = room > 0 && entry.gauge.get() == Pace::Offline;
                if let Some(last) = waiting().take_while(|span| may_drop && span.expires <= now).last() {
                    draft.body.push(&Note::Shed { queue, through: last.last, is_expired: true });
                    room -= 1;
                }
            }
        }
        self.next_sweep = now + Duration::from_secs(1) + SURVEY_PAUSE * 10 * directory.entries.len() as u32;
        self.directory.next_expiry = next;
    }
}
