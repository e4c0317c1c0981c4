//! Puts messages in the journal, and acts on what the scribe reports.

use std::cell::LazyCell;
use std::time::Duration;

use weir_codec::{PacketId, QoS};
use weir_store::{Addressee, Record, Seq, SessionKey};

use super::admission::{is_stubbed, lingers, may_be_acknowledged};
use super::{Io, Shard};
use crate::budget::Tier;
use crate::connection::Pause;
use crate::context::Context;
use crate::drops::DropReason;
use crate::journal::{Journal, Purpose, Report, Share, Verdict, Wanted, lane_of};
use crate::mail::Errand;
use crate::message::{Content, MAX_COPIED_LEN, Message, Parcel};
use crate::routes::{Address, Routes, Storage, Subscriber};
use crate::session::{Session, SessionId, outgoing_qos};
use crate::time::Timer;

/// How long a retained value at QoS 0 may wait for a newer one before it is written.
const COALESCING: Duration = Duration::from_secs(5);
/// How soon one that waits for the scribe is tried again.
const RETRY_RETAINED: Duration = Duration::from_millis(50);

/// A client with no more messages than this waiting is keeping up.
pub(super) const SHORT_BACKLOG: u64 = 64;

/// What a message changes in the journal.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    /// `Some(false)` removes the topic's retained message.
    pub keeps: Option<bool>,
    pub origin: Option<(SessionKey, PacketId)>,
    pub share: Share,
}

/// Whether a message is recorded for a session in the journal, whose subscription was granted this QoS.
#[inline]
pub(crate) fn is_recorded_for(content: &Content<'_>, granted: QoS, is_lasting: bool, cx: &Context) -> bool {
    outgoing_qos(content.envelope.qos, granted, cx) != QoS::AtMostOnce
        || (is_lasting && cx.settings().queue_qos0_messages)
}

impl Shard {
    /// Whether a message that memory has room for may also be recorded, if it has to be.
    pub(super) fn admit_to_disk(
        &mut self,
        journal: &Journal,
        content: &Content<'_>,
        routes: &Routes,
        publisher: Address,
        is_recorded_anyway: bool,
    ) -> Result<bool, Pause> {
        let (cx, is_kept) = (&self.cx, content.envelope.retain && !content.payload.is_empty());
        let is_acknowledged = may_be_acknowledged(content, cx);
        if !(is_acknowledged || is_kept || cx.settings().queue_qos0_messages) {
            return Ok(true);
        }
        let is_addressee = |subscriber: &Subscriber| {
            let (key, is_lasting) = subscriber.gauge.key();
            key != 0 && is_recorded_for(content, subscriber.recipient.qos, is_lasting, cx)
        };
        let is_recorded =
            || is_kept || is_recorded_anyway || routes.any_subscriber(content.topic, publisher, is_addressee);
        let lingers = || {
            is_kept
                || lingers(content, routes, Some(publisher), cx)
                || routes.any_subscriber(content.topic, publisher, |it| it.gauge.recorded() > SHORT_BACKLOG)
        };
        if !journal.is_at_ease(content.len()) && !is_recorded() {
            return Ok(true);
        }
        // The open group holds a copy until it is written.
        let is_cramped = content.len() > MAX_COPIED_LEN && !cx.account.has_room(content.len(), Tier::Client);
        match journal.judge(content.len(), self.reach_of(cx.broker.priority_of(content.topic)), cx.now, lingers) {
            Verdict::Room if !is_cramped || !is_recorded() => Ok(true),
            Verdict::Wait => {
                self.cx.pen.await_scribe(journal, self.cx.shard);
                Err(Pause::Shard)
            }
            _ => {
                cx.broker.status.note_overflow(cx.now);
                Ok(false)
            }
        }
    }

    /// Marks the recipients that the message is recorded for, and lists them.
    fn list_addressees(&mut self, content: &Content<'_>, list: &mut Vec<u8>) {
        let (cx, settings) = (&self.cx, self.cx.settings());
        let lane = LazyCell::new(|| lane_of(cx.broker.priority_of(content.topic)));
        self.audience.for_each_stored(|copy, gauge| {
            let (key, is_lasting) = gauge.key();
            let storage = if key == 0 || !is_recorded_for(content, copy[0].qos, is_lasting, cx) {
                Storage::Memory
            } else if gauge.note_recorded(content.payload.len(), settings) {
                Storage::Disk(*lane)
            } else {
                Storage::OverLimit
            };
            for recipient in copy {
                (recipient.storage, recipient.key) = (storage, key);
                if matches!(storage, Storage::Disk(_)) {
                    Addressee::from(*recipient).encode(list);
                }
            }
        });
        // A queue on disk counts messages, however many copies of them it is owed.
        self.audience.mark_followed(|gauge| gauge.note_taken(1, content.payload.len() as u64));
    }

    /// Records, retains and dispatches a message whose audience has been gathered.
    pub(super) fn route_through_journal(&mut self, journal: &Journal, parcel: &mut Parcel<'_>, entry: Entry) {
        let (content, mut list) = (parcel.content, std::mem::take(&mut self.addressees));
        list.clear();
        self.list_addressees(&content, &mut list);
        if list.is_empty() && entry.keeps.is_none() && entry.origin.is_none() {
            self.addressees = list;
            return self.dispatch_stored(parcel);
        }

        let mut open = journal.open();
        // Whatever has a lower number is in the mail by now, and must be delivered first.
        self.collect_mail();
        let old = entry.keeps.and_then(|_| self.cx.broker.retained().on_disk(content.topic));
        let may_wait = content.envelope.qos == QoS::AtMostOnce && list.is_empty() && old.is_some();
        if entry.keeps == Some(false) && old.is_none() && list.is_empty() && entry.origin.is_none() {
            // The journal has nothing to forget.
            self.cx.broker.edit_retained(|retained| _ = retained.remove(content.topic));
        } else if entry.keeps == Some(true) && may_wait && !is_stubbed(&content, &self.cx) {
            let message = parcel.store(&mut self.cx).clone();
            self.cx.broker.edit_retained(|retained| retained.insert_unwritten(message, &self.cx.account));
            self.cx.timers.set(Timer::Retained, &mut self.retained_alarm, self.cx.now + COALESCING);
        } else {
            open.last_seq += 1;
            parcel.content.envelope.seq = open.last_seq;
            parcel.stored = None;
            let is_needed = !list.is_empty() || entry.keeps == Some(true);
            let record = weir_store::Message {
                is_kept: entry.keeps == Some(true),
                displaces: old.unwrap_or(0),
                origin: entry.origin.map(|(key, id)| (key, id.get())),
                addressees: &list,
                payload: if is_needed { content.payload } else { &[] },
                ..parcel.content.to_record(lane_of(self.cx.broker.priority_of(content.topic)))
            };
            self.cx.pen.hand_in(journal, &mut open, Some((&Record::Message(record), entry.share)));
            self.cx.buffers.spend(content.len());
            match entry.keeps {
                Some(true) => self.keep_written(parcel),
                Some(false) => self.cx.broker.edit_retained(|retained| _ = retained.remove(content.topic)),
                None => {}
            }
        }
        if entry.keeps.is_some() {
            self.cx.sweep_after(content.envelope.expires());
        }
        self.dispatch_stored(parcel);
        self.post_batches();
        drop(open);
        self.addressees = list;
    }

    pub(super) fn keep_written(&mut self, parcel: &mut Parcel<'_>) {
        let message = match is_stubbed(&parcel.content, &self.cx) {
            true => Message::new(&parcel.content.stub(), &mut self.cx),
            false => parcel.store(&mut self.cx).clone(),
        };
        self.cx.broker.edit_retained(|retained| retained.insert(message, &self.cx.account));
    }

    /// Routes a will through the journal or, if that has no room, through memory. A retained one is then written
    /// once there is room.
    pub(super) fn route_will(&mut self, journal: &Journal, parcel: &mut Parcel<'_>, keeps: Option<bool>) {
        let (entry, len) = (Entry { keeps, origin: None, share: Share::Bookkeeping }, parcel.content.len());
        if self.cx.broker.cluster.is_some() {
            return self.route_through_cluster(journal, &parcel.content, entry);
        } else if journal.is_too_large(len) {
            return self.route(parcel, entry, None);
        } else if self.cx.pen.has_room(journal) && self.cx.pen.fits(journal, len, Purpose::Sequel) {
            return self.route_through_journal(journal, parcel, entry);
        } else if keeps != Some(true) {
            return self.route(parcel, entry, None);
        }
        let (message, mut open) = (parcel.store(&mut self.cx).clone(), journal.open());
        let cx = &mut self.cx;
        // The old value is no longer true, so it must not come back after a restart.
        let old = cx.broker.edit_retained(|retained| {
            let old = retained.displace(parcel.content.topic, &cx.account);
            retained.insert_unwritten(message, &cx.account);
            old
        });
        if old != 0 {
            cx.pen.hand_in(journal, &mut open, Some((&Record::Retained { seq: old, len: 0 }, Share::Bookkeeping)));
        }
        drop(open);
        cx.timers.set(Timer::Retained, &mut self.retained_alarm, cx.now + RETRY_RETAINED);
        cx.sweep_after(parcel.content.envelope.expires());
        self.dispatch_stored(parcel);
    }

    /// Writes the retained values that have been waiting for a newer one, or for room.
    pub(super) fn write_retained(&mut self, is_last_chance: bool) {
        self.cx.timers.clear(Timer::Retained, &mut self.retained_alarm);
        let Some(journal) = self.cx.broker.journal.clone() else { return };
        loop {
            let mut open = journal.open();
            let Some((message, displaces)) = self.cx.broker.retained().next_unwritten() else { return };
            let content = message.content();
            if is_last_chance && !self.cx.pen.fits(&journal, content.len(), Purpose::Sequel) {
                let seq = self.cx.broker.edit_retained(|retained| retained.remove(content.topic));
                (seq != 0).then(|| self.cx.pen.write(&Record::Retained { seq, len: 0 }));
                self.count_drop(None, DropReason::RetainedRefused);
                continue;
            } else if !is_last_chance && !journal.takes_at_once(content.len()) {
                drop(open);
                // This asks for room to be made.
                let verdict = journal.judge(content.len(), self.reach_of(message.priority()), self.cx.now, || false);
                let is_full = matches!(verdict, Verdict::Full);
                self.cx.pen.must_wake |= !is_full;
                let due = self.cx.now + if is_full { COALESCING } else { RETRY_RETAINED };
                return self.cx.timers.set(Timer::Retained, &mut self.retained_alarm, due);
            }
            open.last_seq += 1;
            let seq = open.last_seq;
            let record =
                weir_store::Message { seq, is_kept: true, displaces, ..content.to_record(lane_of(message.priority())) };
            self.cx.pen.hand_in(&journal, &mut open, Some((&Record::Message(record), Share::Admitted)));
            self.cx.broker.edit_retained(|retained| retained.note_written(&message, seq));
        }
    }

    pub(super) fn take_report(&mut self, report: Report) {
        match report {
            Report::Fetched(fetched) => {
                let (id, is_age) = (fetched.address.session, matches!(fetched.wanted, Wanted::Earliest(_)));
                self.tell(Some(id), |session, cx| session.take_fetched(fetched, cx));
                if is_age && !self.errands.contains(&Errand::ShowBridges) {
                    self.errands.push(Errand::ShowBridges);
                }
            }
            Report::Shed(client_id, shed, reason) => {
                self.tell(self.session_of(&client_id), |session, cx| session.take_shed(shed, reason, cx))
            }
            Report::Damaged(client_id, loss) => {
                self.tell(self.session_of(&client_id), |session, cx| session.take_loss(loss, cx))
            }
            Report::DamagedRetained(seqs) => self.take_damaged_retained(seqs),
        }
    }

    fn tell(&mut self, id: Option<SessionId>, news: impl FnOnce(&mut Session, &mut Context)) {
        let Some(session) = id.and_then(|id| self.sessions.get_mut(id)) else { return };
        news(session, &mut self.cx);
        if let Some(connection) = session.connection {
            session.pump(&mut self.connections[connection], &mut self.cx);
        }
    }

    fn take_damaged_retained(&mut self, mut seqs: Vec<Seq>) {
        seqs.sort_unstable();
        let lost = self.cx.broker.edit_retained(|retained| retained.note_damaged(&seqs));
        lost.iter().for_each(|seq| self.cx.pen.write(&Record::Retained { seq: *seq, len: 0 }));
        self.drops.count(None, DropReason::Damaged, lost.len(), &mut self.cx);
        self.cx.timers.set(Timer::Retained, &mut self.retained_alarm, self.cx.now);
    }

    /// Has the connections whose records have become safe written to.
    #[inline]
    pub(super) fn release_held(&mut self) {
        let cx = &mut self.cx;
        if cx.pen.is_waiting() && cx.broker.journal.as_ref().is_some_and(|journal| cx.pen.catch_up(journal, cx.shard)) {
            let safe_epoch = cx.pen.safe_epoch;
            cx.pen.held.retain(|id| {
                let Some(connection) = self.connections.get_mut(*id) else { return false };
                if connection.output.release(safe_epoch) {
                    cx.buffers.mark_dirty(connection);
                }
                connection.output.is_held()
            });
        }
    }

    /// Goes on with what has been waiting for room in the journal.
    #[cold]
    fn use_room(&mut self) {
        let cx = &mut self.cx;
        let Some(journal) = cx.broker.journal.clone() else { return };
        // Before looking, so that a write just after the look wakes it.
        cx.pen.watch_scribe(&journal, cx.shard);
        while let Some(id) = cx.pen.next_postponed(&journal) {
            self.sessions.get_mut(id).into_iter().for_each(|session| session.record_postponed(cx));
        }
        let stalled = cx.pen.has_room_to_deliver(&journal).then(|| std::mem::take(&mut cx.pen.stalled));
        let narrowed = cx.pen.fits(&journal, 0, Purpose::Exchange).then(|| std::mem::take(&mut cx.pen.narrowed));
        for id in stalled.into_iter().chain(narrowed).flatten() {
            cx.buffers.mark_dirty(&mut self.connections[id]);
        }
    }

    /// Gives the scribe this turn's records and requests.
    #[inline]
    pub(super) fn end_epoch(&mut self, io: &mut impl Io) {
        if self.cx.pen.awaits_room() {
            self.use_room();
        }
        for id in std::mem::take(&mut self.cx.lagging) {
            if let Some(session) = self.sessions.get_mut(id).filter(|_| self.cx.may_enter_journal()) {
                session.enter_journal(&mut self.cx);
            }
        }
        let cx = &mut self.cx;
        if let Some(journal) = cx.broker.journal.as_ref().filter(|_| cx.pen.has_business()) {
            cx.pen.end_epoch(journal, cx.shard);
            cx.pen.must_wake = false;
            io.wake_scribe();
        }
    }
}
