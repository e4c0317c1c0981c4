//! Fan-out: gives a routed message to each of its recipients, on this shard directly and on the others by mail.

use weir_codec::QoS;

use super::Router;
use super::offline_sets::serve_unrecorded_sets;
use super::shed::try_make_room;
use crate::base::{DropReason, Priority, SessionId};
use crate::broker::{Batch, Mailed};
use crate::context::Context;
use crate::memory::Tier;
use crate::message::{RoutedMessage, Verbatim};
use crate::routing::{CopyStorage, Recipient, needs_owned_copy};
use crate::session::{Clients, try_send_directly};

/// A message with no more recipients than this is always written by the next flush.
const FEW_RECIPIENTS: usize = 64;

impl Router {
    /// Sends a message to all the recipients that have been found for it.
    #[inline]
    pub(super) fn fan_out(&mut self, routed: &mut RoutedMessage<'_>, clients: &mut Clients, cx: &mut Context) {
        serve_unrecorded_sets(&mut self.recipients, &routed.content, false, cx);
        self.fan_out_locally(routed, clients, cx);
        self.fan_out_by_mail(routed, cx);
    }

    #[inline]
    pub(super) fn fan_out_locally(&mut self, routed: &mut RoutedMessage<'_>, clients: &mut Clients, cx: &mut Context) {
        let recipients = self.recipients.as_slice();
        if recipients.is_empty() {
            return;
        }
        if self.recipients.may_be_outdated || recipients.len() > cx.out.work.slice() || !self.fan_outs.is_empty() {
            share_if_needed(routed, cx);
            return self.fan_outs.deliver_or_queue(routed, recipients, clients, cx);
        }
        if let Some(verbatim) = &mut routed.verbatim {
            cx.out.buffers.share(verbatim, recipients.len(), &cx.memory.account);
        }
        let dirty_before = cx.out.buffers.dirty.len();
        for copy in recipients {
            if copy.address.shard != cx.env.shard {
                continue;
            }
            if let Some(session) = clients.sessions.get_mut(copy.address.session) {
                let mut connection = session.connection.map(|id| &mut clients.connections[id]);
                if !connection.as_mut().is_some_and(|it| try_send_directly(session, routed, copy, it, cx)) {
                    share_if_needed(routed, cx);
                    session.deliver(routed, copy, connection, cx);
                }
            } else {
                share_if_needed(routed, cx);
                clients.sessions.deliver_to_dormant(routed, copy, cx);
            }
        }
        count_fan_out(recipients.len(), dirty_before, clients, cx);
    }

    /// Adds the message to the outgoing batch of each other shard that has a recipient.
    #[inline]
    pub(super) fn fan_out_by_mail(&mut self, routed: &mut RoutedMessage<'_>, cx: &mut Context) {
        if !self.mail.add_recipients(self.recipients.as_slice(), cx.env.shard) {
            return;
        }
        match &routed.verbatim {
            Some(verbatim) if Self::may_mail_verbatim(verbatim, self.recipients.as_slice()) => {
                self.mail.add_verbatim(verbatim, cx)
            }
            _ => {
                share_if_needed(routed, cx);
                self.mail.add_message(routed, &cx.memory.account);
            }
        }
    }

    /// Whether other shards are sent the packets themselves. Several recipients at QoS 1 or 2 get an owned copy instead,
    /// so that their queues share it whichever shards they are on.
    #[inline]
    pub(super) fn may_mail_verbatim(verbatim: &Verbatim<'_>, recipients: &[Recipient]) -> bool {
        verbatim.qos == QoS::AtMostOnce || recipients.len() == 1
    }
}

/// Counts the work of delivering `copies`, before which `dirty_before` connections had output. If the turn has more to
/// write than one flush should, the writes of a wide fan-out are put off, so that they hold up no other.
#[inline]
pub(super) fn count_fan_out(copies: usize, dirty_before: usize, clients: &mut Clients, cx: &mut Context) {
    cx.out.work.count(copies);
    if copies > FEW_RECIPIENTS && cx.out.buffers.has_too_many_writes() {
        clients.connections.defer_writes(dirty_before, cx);
    }
}

/// Makes the owned copy of a message that recipients cannot simply copy into their output buffers.
#[inline]
pub(super) fn share_if_needed(routed: &mut RoutedMessage<'_>, cx: &mut Context) {
    if needs_owned_copy(&routed.content, &cx.env.settings) {
        routed.ensure_owned(&mut cx.memory);
    }
}

/// Delivers a message that was routed on another shard or broker, where the session's access rules may have differed.
#[inline]
pub(super) fn deliver_from_elsewhere(
    id: SessionId,
    routed: &mut RoutedMessage<'_>,
    copy: &Recipient,
    clients: &mut Clients,
    cx: &mut Context,
) {
    let session = &mut clients.sessions[id];
    let mut connection = session.connection.map(|id| &mut clients.connections[id]);
    if session.may_read(routed.content.topic) {
        if !connection.as_mut().is_some_and(|it| try_send_directly(session, routed, copy, it, cx)) {
            session.deliver(routed, copy, connection, cx);
        }
        return;
    }
    // Without a connection the message is queued. It is checked again as it leaves the queue, and dropped then.
    session.deliver(routed, copy, None, cx);
    if let Some(connection) = connection {
        connection.mark_dirty(&mut cx.out.buffers);
    }
}

/// Delivers the messages of a backend that delivers messages itself. It names the recipients by their session keys.
pub fn deliver_batch(mut batch: Batch, clients: &mut Clients, cx: &mut Context) {
    // The publishers have been acknowledged, so nothing can be refused. A copy that must not be shed is in the journal.
    try_make_room(batch.weight(), Tier::Backlog, cx.env.settings.shed_reach(Priority::Normal), clients, cx);
    let mut lost = 0;
    batch.drain(|mailed, recipients| {
        let Mailed::Message(mut routed) = mailed else { unreachable!("a backend sends no verbatim packets") };
        let dirty_before = cx.out.buffers.dirty.len();
        for copy in recipients {
            let is_recorded = matches!(copy.storage, CopyStorage::Journal(_));
            let Some(id) = clients.owned_ids.session_by_key(copy.key) else {
                lost += usize::from(!is_recorded);
                continue;
            };
            if !is_recorded {
                share_if_needed(&mut routed, cx);
            } else if !copy.has_more_copies {
                clients.sessions[id].count_recorded(routed.content.payload.len());
            }
            deliver_from_elsewhere(id, &mut routed, copy, clients, cx);
        }
        count_fan_out(recipients.len(), dirty_before, clients, cx);
    });
    cx.count_drops(DropReason::Disconnected, lost);
}
