//! Collects the recipients of one message from the routes, and answers questions about who a message would go to.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use weir_codec::{QoS, TopicName};
use weir_store::SessionKey;

use super::walk::Walk;
use super::{FlowState, MatchRules, OfflineSet, Recipient, Routes, SessionAddress, SessionStatus, Subscriber};
use crate::base::{Work, steps};

/// The recipients of the message that is being routed. It is reused from message to message, so that routing does not
/// allocate.
#[derive(Default)]
pub struct Recipients {
    recipients: Vec<Recipient>,
    /// How many share groups have matched and have yet to choose a member.
    group_count: usize,
    /// The recipients whose sessions are in the journal, sorted by address.
    stored: Vec<InJournal>,
    /// The sets of offline sessions that get the message too. Their members are in none of the other lists.
    pub(super) offline_sets: Vec<Arc<OfflineSet>>,
    /// A reusable list for a caller that serves some recipients apart from the rest.
    pub spare_list: Vec<Recipient>,
    /// Whether any subscription matched, even one that No Local then left out.
    pub is_matched: bool,
    /// The list has every subscriber of the topic, and not only some that a caller has picked.
    pub has_all_subscribers: bool,
    /// The routes were unlocked while the list was made, so a session in it may have ended, or changed its login.
    pub may_be_outdated: bool,
    /// The [`SessionStatus::loop_tag`] of the sessions that lead back to the broker that the message came from, or 0.
    /// Those sessions are left out.
    pub origin_loop_tag: u64,
    /// A session has been left out because of `origin_loop_tag`.
    pub has_skipped_origin: bool,
    /// The steps that earlier searches in the share groups have taken, and that the caller has yet to count.
    pub search_steps: usize,
    /// The topic for which `recipients` is still valid, so that its next message needs no lookup. Empty if there is
    /// none.
    cached_topic: Vec<u8>,
}

/// A recipient whose session is in the journal.
struct InJournal {
    address: SessionAddress,
    status: Arc<SessionStatus>,
    qos: QoS,
}

impl InJournal {
    #[inline]
    fn new(recipient: &Recipient, status: &Arc<SessionStatus>) -> Self {
        Self { address: recipient.address, status: Arc::clone(status), qos: recipient.qos }
    }
}

/// Whether No Local and the ACL let a subscription that is not shared have the message.
#[inline]
pub(super) fn may_receive(subscriber: &Subscriber, topic: TopicName<'_>, publisher: Option<SessionAddress>) -> bool {
    let is_own = subscriber.no_local() && Some(subscriber.address) == publisher; // [MQTT-3.8.3-3]
    !is_own && subscriber.may_read(topic)
}

impl Recipients {
    /// Stops the list being reused for the next message. Call it whenever the routes or the publisher may have changed.
    #[inline]
    pub fn invalidate_cache(&mut self) {
        self.cached_topic.clear();
    }

    /// The topic whose next message can reuse the list.
    #[inline]
    pub fn cached_topic(&self) -> Option<TopicName<'_>> {
        if self.cached_topic.is_empty() { None } else { Some(TopicName::trusted(&self.cached_topic)) }
    }

    #[inline]
    pub fn is_cached_for(&self, topic: TopicName<'_>) -> bool {
        self.cached_topic == topic.as_bytes()
    }

    /// Replaces the list with the recipients of a message, apart from the members of share groups, and subtracts the
    /// work from `steps_left`. Returns false, and leaves the list unusable, if that is not enough.
    ///
    /// With `merge`, a session's overlapping subscriptions without identifiers share one copy at their highest QoS
    /// [MQTT-3.3.4-2]. A subscription with an identifier has a copy of its own [MQTT-3.3.4-5], because libmosquitto
    /// disconnects on a PUBLISH with two identifiers.
    #[inline]
    pub fn gather(
        &mut self,
        routes: &Routes,
        rules: MatchRules<'_>,
        has_journal: bool,
        steps_left: &mut usize,
    ) -> bool {
        let MatchRules { topic, publisher, merge, origin_loop_tag, .. } = rules;
        self.clear();
        self.is_matched = false;
        self.has_all_subscribers = true;
        let (mut matching_filters, mut walk) = (0, Walk::new(*steps_left));
        let is_complete = routes.walk(topic, &mut walk, |subscribers, walk| {
            let steps = subscribers.individual_count()
                + steps::GROUP * (subscribers.group_count() + subscribers.offline_sets().len());
            let Some(steps_left) = walk.steps_left.checked_sub(steps) else { return Break(()) };
            walk.steps_left = steps_left;
            self.is_matched |= !subscribers.is_empty();
            if subscribers.group_count() > 0 {
                self.group_count += subscribers.group_count();
                self.search_steps += subscribers.groups().map(|group| group.take_search_steps()).sum::<usize>();
            }
            self.offline_sets.extend(subscribers.offline_sets().iter().cloned());
            let before = self.recipients.len();
            for subscriber in subscribers.individuals().filter(|it| may_receive(it, topic, publisher)) {
                if origin_loop_tag != 0 && subscriber.status.loop_tag() == origin_loop_tag {
                    self.has_skipped_origin = true;
                    continue;
                }
                if has_journal && subscriber.status.recording().key != 0 {
                    self.stored.push(InJournal::new(&subscriber.recipient(), &subscriber.status));
                }
                self.recipients.push(subscriber.recipient());
            }
            matching_filters += usize::from(self.recipients.len() > before);
            Continue(())
        });
        *steps_left = walk.steps_left;
        if !is_complete {
            return false;
        }
        self.stored.sort_unstable_by_key(|it| it.address);
        if matching_filters > 1 && merge {
            self.merge_overlaps();
        }
        // A share group chooses a member anew for each message, so a list with one is not reused.
        if self.group_count == 0 {
            self.cached_topic.extend_from_slice(topic.as_bytes());
        }
        true
    }

    /// Completes what [`Self::gather`] began, under the same lock of the routes. It is a step of its own because a
    /// choice moves a group's round-robin on, which must not happen for a message that then has to wait.
    ///
    /// Each shared subscription has a copy of its own, which goes to a member for which `can_take` holds, if there is
    /// one. The second argument of `can_take` says that the copy must be recorded in the journal.
    #[inline]
    pub fn choose_members(
        &mut self,
        routes: &Routes,
        topic: TopicName<'_>,
        has_journal: bool,
        can_take: impl Fn(&Subscriber, bool) -> bool,
    ) {
        if std::mem::take(&mut self.group_count) == 0 {
            return;
        }
        routes.visit(topic, |subscribers| {
            for group in subscribers.groups() {
                let Some(member) = group.choose_for(topic, &can_take) else { continue };
                let copy = group.recipient_for(member);
                if has_journal && (copy.key != 0 || member.status.recording().key != 0) {
                    self.stored.push(InJournal::new(&copy, &member.status));
                }
                self.recipients.push(copy);
            }
        });
        self.stored.sort_unstable_by_key(|it| it.address);
    }

    /// How many copies there are, with those that share groups have yet to choose a member for.
    #[inline]
    pub fn copy_count(&self) -> usize {
        self.recipients.len() + self.group_count
    }

    /// Adds the copies of one session, whose address is above all in the list.
    pub(super) fn add_session(&mut self, copies: &[Recipient], status: &Arc<SessionStatus>, has_journal: bool) {
        let is_recording = status.recording().key != 0;
        let stored = copies.iter().filter(|copy| has_journal && (copy.key != 0 || is_recording));
        self.stored.extend(stored.map(|copy| InJournal::new(copy, status)));
        self.recipients.extend_from_slice(copies);
    }

    /// Makes the next eligible member of one share group the only recipient, and returns its flow state. Returns `None`
    /// if no such member may read the topic.
    pub fn gather_member(
        &mut self,
        routes: &Routes,
        (topic, share_group): (TopicName<'_>, u32),
        is_eligible: impl Fn(&Subscriber) -> bool,
        can_take: impl Fn(&Subscriber, bool) -> bool,
        work: &mut Work,
    ) -> Option<FlowState> {
        self.clear();
        let mut state = None;
        let steps = routes.visit(topic, |subscribers| {
            work.count(subscribers.group_count());
            if state.is_none()
                && let Some(group) = subscribers.groups().find(|group| group.id == share_group)
                && let Some(member) = group.choose_able(|it| it.may_read(topic) && is_eligible(it), &can_take)
            {
                self.recipients.push(group.recipient_for(member));
                self.stored.push(InJournal::new(&member.recipient(), &member.status));
                state = Some(member.status.flow_state());
            }
        });
        work.count(steps);
        state
    }

    /// Keeps only the copies that are for sessions in the journal and pass `test`, which also gets the session's key.
    pub fn retain_stored(&mut self, test: impl Fn(&Recipient, SessionKey) -> bool) {
        let (recipients, stored) = (std::mem::take(&mut self.recipients), std::mem::take(&mut self.stored));
        self.clear();
        for recipient in recipients {
            if let Ok(at) = stored.binary_search_by_key(&recipient.address, |it| it.address)
                && test(&recipient, stored[at].status.recording().key)
            {
                self.add_stored(recipient, &stored[at].status);
            }
        }
    }

    /// Adds a copy for a session that is in the journal.
    pub fn add_stored(&mut self, recipient: Recipient, status: &Arc<SessionStatus>) {
        let at = self.stored.partition_point(|it| it.address < recipient.address);
        self.stored.insert(at, InJournal::new(&recipient, status));
        self.recipients.push(recipient);
    }

    /// Makes one copy of those that a session has for subscriptions without identifiers.
    fn merge_overlaps(&mut self) {
        // The id 0, for none, sorts first, so each copy with that id is merged into its session's first.
        self.recipients.sort_unstable_by_key(|recipient| (recipient.address, recipient.subscription_id));
        self.recipients.dedup_by(|other, first| {
            let is_merged = other.address == first.address && other.subscription_id == 0;
            if is_merged {
                first.qos = first.qos.max(other.qos);
                first.retain_as_published |= other.retain_as_published;
            }
            is_merged
        });
    }

    /// Whether `test` holds for the QoS of any recipient that is persistent, or whose share group has a persistent
    /// member.
    #[inline]
    pub fn any_persistent(&self, test: impl Fn(QoS) -> bool) -> bool {
        self.stored.iter().any(|it| it.status.recording().is_persistent && test(it.qos))
            || self.offline_sets.iter().any(|set| test(set.qos()))
            || (!self.stored.is_empty()
                && self.recipients.iter().any(|copy| copy.share_group != 0 && copy.key != 0 && test(copy.qos)))
    }

    /// Whether any recipient's session is in the journal.
    #[inline]
    pub fn has_stored(&self) -> bool {
        !self.stored.is_empty()
    }

    /// Visits each copy for a session that is in the journal.
    #[inline]
    pub fn for_each_stored(&mut self, mut visit: impl FnMut(&mut Recipient, &SessionStatus)) {
        if self.stored.is_empty() {
            return;
        }
        let mut next = 0;
        for copy in &mut self.recipients {
            // A long list is in the order of `stored`, and then needs no search.
            let is_next = self.stored.get(next).is_some_and(|it| it.address == copy.address);
            let found =
                if is_next { Ok(next) } else { self.stored.binary_search_by_key(&copy.address, |it| it.address) };
            if let Ok(at) = found {
                visit(copy, &self.stored[at].status);
                next = at + 1;
            }
        }
    }

    /// Sets [`Recipient::has_more_copies`] on each recorded copy that is not its session's last, and calls `visit` with
    /// that session's status.
    #[inline]
    pub fn mark_multiple_copies(&mut self, mut visit: impl FnMut(&SessionStatus)) {
        if self.stored.windows(2).all(|pair| pair[0].address != pair[1].address) {
            return;
        }
        Recipient::mark_multiple_copies(&mut self.recipients);
        self.for_each_stored(|copy, status| {
            if copy.has_more_copies {
                visit(status);
            }
        });
    }

    #[inline]
    pub fn offline_sets(&self) -> &[Arc<OfflineSet>] {
        &self.offline_sets
    }

    /// Replaces each set for which `test` holds with a recipient for each of its members.
    pub fn list_members_if(&mut self, mut test: impl FnMut(&OfflineSet) -> bool) {
        for set in self.offline_sets.extract_if(.., |set| test(set)) {
            set.list_members(&mut self.recipients);
            self.cached_topic.clear();
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.offline_sets.clear();
        self.group_count = 0;
        self.may_be_outdated = false;
        self.recipients.clear();
        self.stored.clear();
        self.has_all_subscribers = false;
        self.invalidate_cache();
    }

    /// Exchanges the list for the caller's own. The caller must swap them back.
    pub fn swap(&mut self, recipients: &mut Vec<Recipient>) {
        std::mem::swap(&mut self.recipients, recipients);
    }

    #[inline]
    pub fn as_slice(&self) -> &[Recipient] {
        &self.recipients
    }
}

impl Routes {
    /// Whether `test` holds for any subscription that a message to `topic` could go to.
    pub fn any_subscriber(
        &self,
        topic: TopicName<'_>,
        publisher: SessionAddress,
        test: impl Fn(&Subscriber) -> bool,
    ) -> bool {
        let mut found = false;
        self.visit(topic, |subscribers| {
            let individuals = subscribers.individuals().filter(|it| may_receive(it, topic, Some(publisher)));
            found = found
                || subscribers.typical_of_sets().chain(individuals).any(&test)
                || subscribers.groups().any(|group| group.has_member(|it| it.may_read(topic) && test(it)));
        });
        found
    }

    /// How many copies of a message to `topic` could go to subscriptions for which `test` holds.
    pub fn count_copies(
        &self,
        topic: TopicName<'_>,
        publisher: SessionAddress,
        test: impl Fn(&Subscriber) -> bool,
    ) -> usize {
        let mut count = 0;
        self.visit(topic, |subscribers| {
            count += subscribers.individuals().filter(|it| may_receive(it, topic, Some(publisher)) && test(it)).count();
            count += subscribers.groups().filter(|group| group.has_member(&test)).count();
        });
        count
    }

    /// Whether `test` holds for the flow state of any session that a message to `topic` would go to. `test` also gets
    /// the session's address, or `None` for the member that a share group would choose.
    pub fn any_flow_state(
        &self,
        topic: TopicName<'_>,
        publisher: Option<SessionAddress>,
        test: impl Fn(FlowState, Option<SessionAddress>) -> bool,
    ) -> bool {
        let mut found = false;
        self.visit(topic, |subscribers| {
            let individuals = subscribers.individuals().filter(|it| may_receive(it, topic, publisher));
            let mut individuals = subscribers.typical_of_sets().chain(individuals);
            found = found
                || individuals.any(|subscriber| test(subscriber.status.flow_state(), Some(subscriber.address)))
                || subscribers.groups().filter_map(|group| group.best_flow_state(topic)).any(|state| test(state, None));
        });
        found
    }
}
