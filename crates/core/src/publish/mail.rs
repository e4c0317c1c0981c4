//! A shard's mail: the batches of messages that it sends to other shards, and the handling of its own mailbox.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::Router;
use super::reports::handle_report;
use super::shed::shed_for_other_shard;
use crate::base::{ShardId, steps};
use crate::broker::{Batch, Env, Mailed, ShedRequest};
use crate::context::Context;
use crate::memory::Account;
use crate::message::{RoutedMessage, Verbatim};
use crate::routing::Recipient;
use crate::session::Clients;

/// Once incoming mail has taken this many slices of a turn, the mailbox counts as full for the rest of it.
const MAIL_SLICES: u64 = 3;

/// The messages that are on their way to or from other shards.
pub(super) struct Mail {
    /// One batch for each destination.
    outgoing: Box<[Batch]>,
    /// The total of [`Batch::weight`] over `outgoing`.
    weight: usize,
    incoming: Batch,
    /// The shards that have a recipient of the message that is being added.
    destinations: Vec<ShardId>,
    mailbox_capacity: usize,
    /// The shards whose mailboxes were full when mail was last posted to them.
    full: Vec<ShardId>,
    /// The steps that incoming mail has taken in this turn.
    steps_in_turn: u64,
    /// Some batch has allocated since the buffers were last freed.
    pub has_buffers: bool,
}

impl Mail {
    pub fn new(env: &Env) -> Self {
        Self {
            outgoing: env.broker.shard_ids().map(|_| Batch::default()).collect(),
            weight: 0,
            incoming: Batch::default(),
            destinations: Vec::new(),
            mailbox_capacity: env.broker.shard_handle(env.shard).mailbox.capacity(),
            full: Vec::new(),
            steps_in_turn: 0,
            has_buffers: false,
        }
    }

    /// Adds the recipients that are not on the shard `own`, and says whether there were any. If so,
    /// [`Self::add_message`] must follow.
    #[inline]
    pub fn add_recipients(&mut self, recipients: &[Recipient], own: ShardId) -> bool {
        if self.outgoing.len() == 1 {
            return false;
        }
        for copy in recipients {
            let shard = copy.address.shard;
            if shard != own && self.outgoing[shard.index()].add_recipient(copy) {
                self.destinations.push(shard);
            }
        }
        !self.destinations.is_empty()
    }

    #[inline]
    pub fn add_message(&mut self, routed: &RoutedMessage<'_>, account: &Account) {
        while let Some(shard) = self.destinations.pop() {
            self.weight += self.outgoing[shard.index()].push(routed, account);
        }
    }

    /// Like [`Self::add_message`], for one or more packets.
    #[inline]
    pub fn add_verbatim(&mut self, verbatim: &Verbatim<'_>, cx: &Context) {
        while let Some(shard) = self.destinations.pop() {
            self.weight += self.outgoing[shard.index()].push_verbatim(verbatim, cx.env.now, &cx.memory.account);
        }
    }

    /// Whether so much is outgoing that it should be posted before more is routed.
    #[inline]
    pub fn is_heavy(&self) -> bool {
        self.weight >= self.mailbox_capacity / 2
    }

    /// Whether publishers must wait for another shard to empty its mailbox. If so, that shard will resume this one.
    /// With `has_fan_outs` this shard has deliveries queued too, and its own mailbox counts those.
    #[inline]
    pub fn awaits_mailbox(&mut self, has_fan_outs: bool, cx: &mut Context) -> bool {
        if has_fan_outs && !self.full.contains(&cx.env.shard) {
            self.full.push(cx.env.shard);
        }
        while let Some(shard) = self.full.last().copied() {
            if cx.env.broker.shard_handle(shard).mailbox.is_full() {
                wait_for(shard, None, cx);
                return true;
            }
            self.full.pop();
        }
        false
    }

    /// Whether one of the full mailboxes has no room even for small shares.
    pub fn has_overfull_mailbox(&self, env: &Env) -> bool {
        self.full.iter().any(|shard| env.broker.shard_handle(*shard).mailbox.is_overfull())
    }

    /// Lets other shards send mail again, if the last turn had as much as it may.
    #[inline]
    pub fn begin_turn(&mut self, cx: &Context) {
        if std::mem::take(&mut self.steps_in_turn) > 0 {
            cx.env.broker.shard_handle(cx.env.shard).mailbox.set_closed(false);
        }
    }

    pub fn release_buffers(&mut self, env: &Env) {
        for batch in self.outgoing.iter_mut().chain([&mut self.incoming]) {
            batch.release_if_empty();
        }
        env.broker.shard_handle(env.shard).mailbox.release_if_empty();
        self.has_buffers = false;
    }
}

impl Router {
    /// Moves the outgoing batches to their shards' mailboxes.
    #[inline]
    pub fn post_mail(&mut self, cx: &mut Context) {
        let mail = &mut self.mail;
        if std::mem::take(&mut mail.weight) == 0 {
            return;
        }
        mail.has_buffers = true;
        for shard in cx.env.broker.shard_ids() {
            let (batch, mailbox) = (&mut mail.outgoing[shard.index()], &cx.env.broker.shard_handle(shard).mailbox);
            if batch.is_empty() {
                continue;
            }
            if mailbox.post(batch, &cx.memory.account) {
                cx.out.wake(shard);
            }
            if mailbox.is_full() && !mail.full.contains(&shard) {
                mail.full.push(shard);
            }
        }
    }

    /// Handles everything in this shard's mailbox.
    #[inline]
    pub fn read_mail(&mut self, clients: &mut Clients, cx: &mut Context) {
        self.read_mail_after(clients, cx, |_, _| {});
    }

    /// Takes what is in this shard's mailbox now, calls `first`, and then handles what it took. The caller may hold the
    /// lock of the routes, so work that needs a lock is left for the end of the turn.
    #[inline]
    pub(super) fn read_mail_after(
        &mut self,
        clients: &mut Clients,
        cx: &mut Context,
        first: impl FnOnce(&mut Self, &mut Context),
    ) {
        let mailbox = &cx.env.broker.shard_handle(cx.env.shard).mailbox;
        let requests = mailbox.has_mail().then(|| mailbox.collect(&mut self.mail.incoming));
        first(self, cx);
        let Some(requests) = requests else { return };
        self.mail.has_buffers = true;
        let before = cx.out.work.done();
        self.mail.incoming.drain(|mailed, recipients| match mailed {
            Mailed::Message(mut routed) => self.fan_outs.deliver_or_queue(&mut routed, recipients, clients, cx),
            Mailed::Verbatim(verbatim, received) => {
                self.fan_outs.deliver_verbatim(verbatim, received, recipients, clients, cx)
            }
        });
        cx.out.work.count(requests.reports.len() * steps::EVENT);
        let steps = cx.out.work.done() - before;
        cx.out.work.exempt(steps);
        self.mail.steps_in_turn += steps;
        // Mail is read before each socket, so shards that kept sending could otherwise make this turn endless.
        if self.mail.steps_in_turn > MAIL_SLICES * cx.out.work.slice() as u64 {
            cx.env.broker.shard_handle(cx.env.shard).mailbox.set_closed(true);
        }
        cx.out.records.must_wake |= requests.has_many_reports();
        for report in requests.reports {
            handle_report(report, self, clients, cx);
        }
        self.commands.extend(requests.commands);
        for request in requests.shed_requests {
            shed_for_other_shard(request, clients, cx);
        }
        for shard in requests.waiting {
            cx.env.broker.shard_handle(shard).may_resume.store(true, Release);
            cx.out.wake(shard);
        }
    }
}

/// Has `shard` resume this one once it has read its mail and has shed for `request`.
pub(super) fn wait_for(shard: ShardId, request: Option<ShedRequest>, cx: &mut Context) {
    if cx.env.broker.shard_handle(shard).mailbox.wait_for(cx.env.shard, request) {
        cx.out.wake(shard);
    }
}

/// Whether a fan-out of more than a slice must wait, because some shard has not finished the last. If so, that shard
/// will resume this one.
pub(super) fn awaits_large_fan_out(cx: &mut Context) -> bool {
    let busy = cx.env.broker.shard_ids().find(|shard| cx.env.broker.shard_handle(*shard).mailbox.has_large_fan_out());
    busy.inspect(|shard| wait_for(*shard, None, cx)).is_some()
}

/// Says whether a shard or the backend that this shard waited for has done its part, and clears that.
#[inline]
pub fn take_resume_flag(env: &Env) -> bool {
    let flag = &env.broker.shard_handle(env.shard).may_resume;
    flag.load(Acquire) && flag.swap(false, AcqRel)
}
