//! Whether a cluster's log takes a message that memory has room for.

use weir_codec::QoS;

use super::disk::SHORT_BACKLOG;
use super::{Admission, lingers};
use crate::Priority;
use crate::budget::Tier;
use crate::cluster::{Cluster, QUEUED_OVERHEAD};
use crate::connection::Pause;
use crate::drops::DropReason;
use crate::journal::{Journal, Purpose};
use crate::message::{Content, MAX_COPIED_LEN};
use crate::routes::Subscriber;
use crate::shard::publish::Run;
use crate::shard::room::Room;
use crate::shard::{Shard, is_recorded_for};

impl Shard {
    pub(super) fn judge_for_cluster(
        &mut self,
        (cluster, journal): (&Cluster, &Journal),
        &Run { routes, publisher, .. }: &Run<'_>,
        content: &Content<'_>,
        admission: Admission,
    ) -> Result<Admission, Pause> {
        let (cx, len) = (&self.cx, content.len());
        let is_qos0 = content.envelope.qos == QoS::AtMostOnce;
        let refusal = Admission::Refused(if is_qos0 { DropReason::NoRoom } else { DropReason::Refused });
        let is_recorded = |it: &Subscriber| it.gauge.key().1 && is_recorded_for(content, it.recipient.qos, true, cx);
        let would_stay = || {
            cx.broker.priority_of(content.topic) != Priority::Critical
                && (lingers(content, routes, Some(publisher), cx)
                    || routes.any_subscriber(content.topic, publisher, |it| it.gauge.recorded() > SHORT_BACKLOG))
        };
        // A message counts for each queue. They are counted only if they might matter.
        let (each, most) = (len + QUEUED_OVERHEAD, (usize::MAX / 4) as u64);
        let bytes_for = |copies: usize| (copies as u64 * each as u64).min(most) as usize;
        let is_at_ease = cx.pen.fits(journal, bytes_for(cluster.session_count()), Purpose::Backlog);
        let queued = if is_at_ease { 0 } else { bytes_for(routes.count_copies(content.topic, publisher, is_recorded)) };
        let is_full = queued > 0
            && !cx.pen.fits(journal, queued, Purpose::Backlog)
            && (!cx.pen.fits(journal, queued, Purpose::Passing) || would_stay());
        let must_wait = || journal.is_backed_up(len.max(queued)) || cluster.is_ahead();
        if journal.is_impaired() {
            return Ok(refusal);
        } else if must_wait() || (is_full && !journal.is_too_large(len) && cluster.ask_for_room(queued as u64)) {
            self.cx.pen.await_scribe(journal, self.cx.shard);
            // The round that it waits for may have ended just before it asked.
            return Err(if is_full || must_wait() { Pause::Shard } else { Pause::Turn });
        } else if is_full {
            cx.broker.status.note_overflow(cx.now);
            return Ok(refusal);
        } else if len <= MAX_COPIED_LEN {
            return Ok(admission);
        }
        // It is copied as a record, into a part, and if it is retained into the round's head.
        let (copies, reach) =
            (2 + usize::from(content.envelope.retain), self.reach_of(cx.broker.priority_of(content.topic)));
        match self.make_room(copies * len, Tier::Passing, reach) {
            Room::Made => Ok(admission),
            Room::Pending => Err(Pause::Shard),
            Room::Lacking => Ok(refusal),
        }
    }
}
