//! A shard's part in a cluster. Every message goes to the log, and reaches its subscribers from there, even those
//! on this very shard. So all of them see one order.

use std::sync::Arc;

use weir_codec::QoS;
use weir_store::{Addressee, Record};

use super::admission::{Admission, lingers, must_be_stored};
use super::record::{Entry, SHORT_BACKLOG, is_recorded_for};
use super::room::Room;
use super::{Io, Shard};
use crate::budget::Tier;
use crate::cluster::{Cluster, Event, QUEUED_OVERHEAD};
use crate::connection::{ConnectionId, Flow, Pause};
use crate::drops::DropReason;
use crate::journal::{Journal, Purpose, lane_of};
use crate::mail::Batch;
use crate::message::{Content, MAX_COPIED_LEN};
use crate::retained::Cursor;
use crate::routes::{Address, Recipient, Routes, Storage, Subscriber};
use crate::session::Class;
use crate::{Instant, Priority};

impl Shard {
    /// Whether the log takes a message that memory has room for.
    pub(super) fn judge_for_cluster(
        &mut self,
        (cluster, journal): (&Cluster, &Journal),
        content: &Content<'_>,
        (routes, publisher): (&Routes, Address),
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

    /// Records a message whose audience has been gathered from the cluster's routes.
    pub(super) fn route_through_cluster(&mut self, journal: &Journal, content: &Content<'_>, entry: Entry) {
        let (list, cx) = (&mut self.addressees, &mut self.cx);
        list.clear();
        for recipient in self.audience.recipients() {
            Addressee::from(Recipient { key: recipient.address.key(), ..*recipient }).encode(list);
        }
        if list.is_empty() && entry.keeps.is_none() && entry.origin.is_none() {
            return;
        }
        let record = weir_store::Message {
            is_kept: entry.keeps == Some(true),
            // Each node knows which message that is.
            displaces: entry.keeps.is_some().into(),
            origin: entry.origin.map(|(key, id)| (key, id.get())),
            addressees: list,
            ..content.to_record(lane_of(cx.broker.priority_of(content.topic)))
        };
        let may_be_queued = |it: &&Recipient| is_recorded_for(content, it.qos, true, cx);
        let copies = self.audience.recipients().iter().filter(may_be_queued).count();
        let mut open = journal.open();
        cx.pen.hand_in(journal, &mut open, Some((&Record::Message(record), entry.share)));
        let further = copies.saturating_sub(1).saturating_mul(content.len() + QUEUED_OVERHEAD);
        journal.claim_copies(&mut open, further.min(journal.most_backlog()));
        cx.buffers.spend(content.len() + list.len());
    }

    /// Nothing is read from the connection, or written to it, until every node knows of its subscriptions.
    pub(super) fn await_settling(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        self.cx.buffers.separate(&mut connection.output, &self.cx.account);
        connection.pause = Some(Pause::Cluster);
        if connection.output.flow == Flow::Open {
            connection.output.flow = Flow::Blocked;
        }
        self.cx.pen.dispatch.askers.push((self.cx.shard, id));
    }

    fn settle(&mut self, id: ConnectionId, cursor: &Cursor, io: &mut impl Io) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        connection.pause = None;
        self.cx.buffers.mark_dirty(connection);
        if let Some(session) = connection.session() {
            self.sessions[session].restart_early_replays(cursor);
            self.writable(id);
            self.resume(id, io);
        }
    }

    /// Without its lease, the node may have lost its sessions without knowing, so their clients are told nothing.
    #[cold]
    pub(super) fn fence(&mut self, connections: &[ConnectionId]) {
        let cx = &mut self.cx;
        for id in connections {
            let Some(connection) = self.connections.get_mut(*id) else { continue };
            let is_seated = connection.session().is_some_and(|session| self.sessions[session].key().is_some());
            if is_seated && connection.output.flow == Flow::Open {
                cx.buffers.separate(&mut connection.output, &cx.account);
                connection.output.flow = Flow::Blocked;
                self.fenced.push(*id);
            }
        }
        cx.broker.journal.iter().for_each(|journal| cx.pen.watch_scribe(journal, cx.shard));
    }

    #[inline]
    pub(super) fn lacks_lease(&self, now: Instant) -> bool {
        self.cx.broker.cluster.as_ref().is_some_and(|cluster| !cluster.has_lease(now))
    }

    pub(super) fn follow_cluster(&mut self, io: &mut impl Io) {
        let broker = Arc::clone(&self.cx.broker);
        let (Some(cluster), Some(journal)) = (&broker.cluster, &broker.journal) else { return };
        for event in cluster.take_events(self.cx.shard) {
            match event {
                Event::Messages(batch) => {
                    let weight = batch.weight();
                    self.deliver_batch(batch);
                    self.cx.pen.must_wake |= cluster.note_delivered(self.cx.shard, weight);
                }
                Event::Seated(client_id, past) => self.take_seat(&client_id, &past, io),
                Event::Wanted(client_id, is_clean) => self.yield_seat(&client_id, is_clean),
                Event::Settled(id, cursor) => self.settle(id, &cursor, io),
                Event::Expiring(at) => self.cx.sweep_after(at),
                Event::Expelled => {
                    self.give_up_seats(io);
                    std::mem::take(&mut self.fenced).into_iter().for_each(|id| self.writable(id));
                    cluster.note_cleared();
                }
            }
            if self.wants_flush() {
                self.flush(io);
            }
        }
        if !self.fenced.is_empty() {
            self.cx.pen.watch_scribe(journal, self.cx.shard);
            if cluster.has_lease(self.cx.now) {
                std::mem::take(&mut self.fenced).into_iter().for_each(|id| self.writable(id));
            }
        }
    }

    fn deliver_batch(&mut self, mut batch: Batch) {
        // Their publishers have been acknowledged, so there is nobody to refuse.
        self.find_room(batch.weight(), Tier::Backlog, Class::Normal);
        let (cx, mut orphans) = (&mut self.cx, 0);
        batch.drain(|mut parcel, recipients| {
            for copy in Recipient::copies(recipients) {
                let is_recorded = matches!(copy[0].storage, Storage::Disk(_));
                let Some(session) = self.seats.by_key.get(&copy[0].key).map(|id| &mut self.sessions[*id]) else {
                    orphans += usize::from(!is_recorded);
                    continue;
                };
                if is_recorded && !copy[0].is_followed {
                    session.expect_recorded(parcel.content.payload.len());
                } else if !is_recorded && must_be_stored(&parcel.content, cx) {
                    parcel.store(cx);
                }
                let connection = session.connection.map(|id| &mut self.connections[id]);
                // The publisher's node may have other rules. Waiting makes it be checked again.
                if session.may_read(parcel.content.topic) {
                    session.deliver(&mut parcel, copy, connection, cx);
                } else {
                    session.deliver(&mut parcel, copy, None, cx);
                    connection.into_iter().for_each(|connection| cx.buffers.mark_dirty(connection));
                }
            }
        });
        self.drops.count(None, DropReason::Disconnected, orphans, &mut self.cx);
    }
}
