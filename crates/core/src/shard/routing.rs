//! What becomes of a message once it has been taken, whoever published it.

use std::sync::Arc;

use weir_codec::TopicName;

use super::Shard;
use super::admission::{fits_retained, lingers};
use crate::budget::Tier;
use crate::drops::DropReason;
use crate::message::{Content, Message, Parcel};
use crate::routes::{Address, Routes};
use crate::session::{ENTRY_COST, SessionId};

impl Shard {
    #[inline]
    pub(super) fn gather(&mut self, routes: &Routes, topic: TopicName<'_>, publisher: Option<Address>) {
        self.audience.gather(routes, topic, publisher, !self.cx.settings().allow_duplicate_messages);
    }

    /// One that does not fit still removes the old value, which is no longer true [MQTT-3.3.1-5].
    pub(super) fn retain(&mut self, parcel: &mut Parcel<'_>, fits: bool, publisher: Option<SessionId>) {
        let content = parcel.content;
        if content.payload.is_empty() || !fits {
            self.cx.broker.edit_retained(|retained| retained.remove(content.topic));
        } else {
            let message = parcel.store(&mut self.cx).clone();
            self.cx.broker.edit_retained(|retained| retained.insert(message, &self.cx.account));
            self.cx.sweep_after(content.envelope.expires());
        }
        if !fits && !content.payload.is_empty() {
            self.count_drop(publisher, DropReason::RetainedRefused);
        }
    }

    /// Publishes a will, or a message of the broker's own. There is nobody to refuse or to keep waiting.
    pub(super) fn publish_unbidden(&mut self, content: &Content<'_>, publisher: Option<SessionId>) {
        let broker = Arc::clone(&self.cx.broker);
        let message = Message::new(content, &mut self.cx);
        let (mut parcel, routes) = (Parcel::from_stored(&message), broker.routes());
        if content.envelope.retain {
            self.retain(&mut parcel, publisher.is_none() || fits_retained(content, &self.cx), publisher);
        }
        let address = publisher.map(|session| Address { shard: self.cx.shard, session });
        if !self.cx.account.has_room(0, Tier::Backlog) && lingers(content, &routes, address, &self.cx) {
            self.find_room(0, Tier::Backlog, self.reach_of(message.priority()));
        }
        self.gather(&routes, content.topic, address);
        let cost = self.audience.recipients().len() * 2 * ENTRY_COST;
        if cost == 0 || self.find_room(cost, Tier::Reserve, self.reach_of(message.priority())) {
            self.dispatch(&mut parcel);
        } else {
            self.count_drop(publisher, DropReason::NoRoom);
        }
        self.audience.forget();
    }

    pub(super) fn count_drop(&mut self, session: Option<SessionId>, reason: DropReason) {
        match session {
            Some(session) => self.sessions[session].count_drops(reason, 1, &mut self.cx),
            None => self.drops.count(None, reason, 1, &mut self.cx),
        }
    }
}
