//! Adds a routed message to the journal.
//!
//! Each session must get its recorded messages in the order of their sequence numbers, because one number then says how
//! far its queue on disk has been sent. So a message is numbered, appended and mailed to other shards under the journal's
//! lock. Deliveries on this shard follow after the lock, once the mail with lower numbers has been handled.

use std::cell::LazyCell;

use weir_codec::QoS;
use weir_store::{Record, StoredRecipient};

use super::Router;
use super::memory_check::is_kept_as_stub;
use super::offline_sets::{recorded_sets, serve_unrecorded_sets};
use super::retain::{COALESCING, retain_recorded};
use crate::base::steps;
use crate::broker::Env;
use crate::context::Context;
use crate::journal::{DiskTier, Journal, MessageEffects, OpenGroup, RecordClass};
use crate::message::{Content, RoutedMessage, lane_of};
use crate::routing::{CopyStorage, Recording, is_recorded_for, may_be_acknowledged};
use crate::session::Clients;

impl Router {
    /// Records, retains and fans out a message whose recipients have been found.
    pub fn route_through_journal(
        &mut self,
        journal: &Journal,
        routed: &mut RoutedMessage<'_>,
        effects: MessageEffects,
        clients: &mut Clients,
        cx: &mut Context,
    ) {
        if cx.env.backend.delivers_messages {
            let recipients = self.recipients.as_slice();
            let bytes =
                cx.env.broker.backend.submit(&routed.content, recipients, effects, &cx.env, &mut cx.out.records);
            return cx.out.buffers.count_work(bytes);
        }
        let mut list = std::mem::take(&mut cx.out.records.recipient_list);
        list.clear();
        let has_placeholder = self.list_stored_recipients(&routed.content, &mut list, &cx.env);
        if list.is_empty() && effects.retain_change.is_none() && effects.inbound_qos2.is_none() {
            self.fan_out(routed, clients, cx);
        } else {
            serve_unrecorded_sets(&mut self.recipients, &routed.content, true, cx);
            let mut open = journal.lock();
            // Every message with a lower number is in the mailbox by now, and none with a higher one.
            self.read_mail_after(clients, cx, |router, cx| {
                router.append(journal, &mut open, routed, (&list, has_placeholder), effects, cx);
                router.fan_out_by_mail(routed, cx);
                router.post_mail(cx);
                drop(open);
            });
            // A fan-out of more than a slice counts its copies as it delivers them.
            cx.out.work.count(self.recipients.as_slice().len().min(cx.out.work.slice()) * steps::SLOW_COPY);
            self.fan_out_locally(routed, clients, cx);
        }
        cx.out.records.recipient_list = list;
    }

    /// Numbers and appends the message's record, and changes the retained messages to match. `list` has the encoded
    /// [`StoredRecipient`]s.
    fn append(
        &mut self,
        journal: &Journal,
        open: &mut OpenGroup,
        routed: &mut RoutedMessage<'_>,
        (list, has_placeholder): (&[u8], bool),
        effects: MessageEffects,
        cx: &mut Context,
    ) {
        let (content, is_retained) = (routed.content, effects.retain_change == Some(true));
        let mut replaced_seq = None;
        if effects.retain_change.is_some() {
            replaced_seq = cx.env.broker.retained().journal_seq(content.topic);
            cx.schedule_expiry(content.envelope.expires());
        }
        // A QoS 0 value that replaces a recorded one may wait for the next value, which spares the flash. A will
        // (`is_internal`) may not, because its own record is removed from the journal as it is published.
        let may_wait = content.envelope.qos == QoS::AtMostOnce && !content.envelope.is_internal && list.is_empty();
        if is_retained && may_wait && replaced_seq.is_some() && !is_kept_as_stub(&content, &cx.env) {
            return self.retain_unwritten(routed, COALESCING, cx);
        }
        // A clear needs no record if the journal has no value to forget, and nobody to queue it for.
        if is_retained || replaced_seq.is_some() || !list.is_empty() || effects.inbound_qos2.is_some() {
            open.last_seq += 1;
            routed.content.envelope.seq = open.last_seq;
            // The publisher's packet and an owned copy from before would lack the number.
            (routed.verbatim, routed.owned) = (None, None);
            let record = weir_store::Message {
                is_retained_value: is_retained,
                replaces_retained: replaced_seq.unwrap_or(0),
                inbound_qos2: effects.inbound_qos2.map(|(key, id)| (key, id.get())),
                stored_recipients: list,
                // A record that only clears a value or notes a packet identifier needs no payload.
                payload: if is_retained || !list.is_empty() { content.payload } else { &[] },
                ..routed.content.to_record(lane_of(cx.env.broker.priority_of(content.topic)))
            };
            let before = open.group.len();
            // The placeholder's messages are read back with all their recipients, so each needs a list of its own.
            if has_placeholder {
                cx.out.records.submit(journal, open, Some((&Record::Message(record), effects.class)));
            } else {
                cx.out.records.submit_broadcast(journal, open, (&Record::Message(record), effects.class));
            }
            // A list that is only compared with the last takes a fraction of the time of one that is written.
            cx.out.buffers.count_work(content.len() + list.len().min(open.group.len() - before + list.len() / 16));
            for set in recorded_sets(&self.recipients, &content, &cx.env.settings) {
                set.count_recorded(routed.content.envelope.seq, record.lane, content.payload.len());
            }
        }
        match effects.retain_change {
            Some(true) => retain_recorded(routed, cx),
            Some(false) => _ = cx.env.broker.edit_retained(|retained| retained.remove(content.topic)),
            None => {}
        }
    }

    /// Decides for each recipient whether its copy is recorded, and encodes those that are into `list`. Returns whether
    /// the placeholder is among them.
    fn list_stored_recipients(&mut self, content: &Content<'_>, list: &mut Vec<u8>, env: &Env) -> bool {
        let settings = &env.settings;
        let lane = LazyCell::new(|| lane_of(env.broker.priority_of(content.topic)));
        // A clear at QoS 0 has not passed the disk check, so it is recorded only if there is room or it frees some.
        let may_record_clear = content.is_clear()
            && (env.broker.journal.as_ref().is_some_and(|journal| journal.has_ample_room(content.len()))
                || env.broker.retained().journal_seq(content.topic).is_some());
        recorded_sets(&self.recipients, content, settings).for_each(|set| set.encode(list));
        self.recipients.for_each_stored(|copy, status| {
            let Recording { key, is_persistent } = status.recording();
            // Key 0 means that the session's own messages are not recorded. But a share group with a persistent member
            // has given its copy a key, even for a clean member.
            let key = if key == 0 && copy.share_group != 0 { copy.key } else { key };
            let is_recorded = is_recorded_for(content, copy.qos, is_persistent, &env.settings)
                || (may_record_clear && status.queues_retained_clears());
            let storage = if key == 0 || !is_recorded {
                CopyStorage::Memory
            } else if status.try_add_recorded(content.payload.len(), settings) {
                CopyStorage::Journal(*lane)
            } else {
                CopyStorage::OverLimit
            };
            (copy.storage, copy.key, copy.has_more_copies) = (storage, key, false);
            if matches!(storage, CopyStorage::Journal(_)) {
                StoredRecipient::from(*copy).encode(list);
            }
        });
        // While the sessions of an unopened store are missing, the placeholder collects the messages that they may be
        // owed.
        let placeholder = env.broker.journal.as_ref().and_then(|journal| journal.placeholder_session());
        let placeholder =
            placeholder.filter(|_| may_be_acknowledged(content, settings) && self.recipients.has_all_subscribers);
        if let Some(session) = placeholder {
            StoredRecipient { session, qos: 2, retain_as_published: false, subscription_id: 0, share_group: 0 }
                .encode(list);
        }
        // A queue on disk counts each message once, however many copies of it the session gets.
        self.recipients.mark_multiple_copies(|status| status.subtract_recorded(1, content.payload.len() as u64));
        placeholder.is_some()
    }

    /// Routes a message that cannot be refused: a will, or one that an ended member of a share group held. It goes
    /// through the journal or, if that has no room, through memory. A retained one is then written once there is room.
    ///
    /// With `has_waited`, the caller has just found a working journal not to be behind. That is not checked again, because
    /// another shard may have added a record since.
    pub(super) fn route_without_admission(
        &mut self,
        journal: &Journal,
        routed: &mut RoutedMessage<'_>,
        retain_change: Option<bool>,
        has_waited: bool,
        clients: &mut Clients,
        cx: &mut Context,
    ) {
        let effects = MessageEffects { retain_change, inbound_qos2: None, class: RecordClass::Bookkeeping };
        let (len, records) = (routed.content.len(), &cx.out.records);
        let has_room = (has_waited || cx.env.is_stopping || records.has_room(journal))
            && records.fits(journal, len, DiskTier::SessionUpdate);
        let is_too_large = journal.is_too_large(len);
        if cx.env.backend.delivers_messages || (has_room && !is_too_large) {
            self.route_through_journal(journal, routed, effects, clients, cx);
        } else if retain_change == Some(true) && !is_too_large {
            self.replace_until_stored(journal, routed, cx);
            self.fan_out(routed, clients, cx);
        } else {
            self.route(routed, effects, None, clients, cx);
        }
    }
}
