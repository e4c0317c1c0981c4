//! Flow control: what happens when a connected client falls behind its publishers.
//!
//! A queue is measured by its *weight*: the bytes that its messages take, each counted in full even if other sessions
//! share it. See [`crate::routing::Delivery::weight`].
//!
//! The client's queue may grow to [`backlog_allowance`]. Past that, its publishers are stalled, a moment at a time, for
//! as long as it reads fast enough and its [`StallDebt`] allows. After that it counts as lagging: no publisher waits
//! for it, and new QoS 0 messages are dropped while those that it has queued fill the allowance, or memory is short.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use weir_store::SessionKey;

use super::outgoing::Outgoing;
use super::subscriptions::Subscriptions;
use crate::base::Instant;
use crate::broker::Announcement;
use crate::connection::StallDebt;
use crate::context::Context;
use crate::message::Allocator;
use crate::routing::{FlowState, SessionStatus};

/// The longest that publishers wait for a subscriber to read one [`drain_step`].
const LONGEST_STALL: Duration = Duration::from_millis(250);

/// Whether a queue makes its publishers wait. It is kept in the queue, so that an idle session has none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backpressure {
    Off,
    /// Publishers wait until the queue's weight is down to `until_weight`.
    Stalling {
        since: Instant,
        until_weight: usize,
    },
    /// The client is too slow to be waited for.
    Lagging,
}

/// The weight above which a session's queue counts as far behind.
#[inline]
pub fn backlog_allowance(memory: &Allocator) -> usize {
    let budget = memory.budget();
    let (used, limit) = (budget.used(), budget.limit());
    // It shrinks as memory fills, because queues within it draw on the room that is kept for live traffic.
    let allowance = if used <= limit / 2 {
        limit / 8
    } else if used <= limit / 4 * 3 {
        limit / 64
    } else {
        limit / 256
    };
    allowance.min(64 << 20)
}

/// How much a subscriber must read to end a stall.
fn drain_step(allowance: usize) -> usize {
    (allowance / 2).min(256 << 10)
}

/// Works out a session's flow state, and shows it to publishers.
pub struct FlowControl {
    status: Arc<SessionStatus>,
    /// A copy of the state in `status`, so that other cores' caches are disturbed only when it changes.
    state: FlowState,
    stall_debt: StallDebt,
}

impl FlowControl {
    pub fn new() -> Self {
        Self::offline(Arc::new(SessionStatus::new(FlowState::Offline)), StallDebt::default())
    }

    pub fn offline(status: Arc<SessionStatus>, stall_debt: StallDebt) -> Self {
        Self { status, state: FlowState::Offline, stall_debt }
    }

    pub fn stall_debt(&self) -> StallDebt {
        self.stall_debt
    }

    #[inline]
    pub fn status(&self) -> &Arc<SessionStatus> {
        &self.status
    }

    #[inline]
    pub fn state(&self) -> FlowState {
        self.state
    }

    /// Works out the flow state from the queues and the window. It starts and ends stalls, and frees an empty queue.
    #[inline]
    pub fn assess(&mut self, outgoing: &mut Outgoing, is_online: bool, cx: &Context) -> FlowState {
        let state = if outgoing.queue().is_some()
            && let Some(state) = self.assess_queue(outgoing, is_online, cx)
        {
            state
        } else if !is_online {
            FlowState::Offline
        } else if outgoing.window.free_slots() > 0 && !outgoing.has_stored() {
            FlowState::Ready
        } else {
            FlowState::Busy
        };
        // A client that reads, but does not acknowledge, holds its backlog in the window, if that keeps messages.
        if state <= FlowState::Busy && outgoing.window.unrecorded_weight() > backlog_allowance(&cx.memory) {
            FlowState::Lagging
        } else {
            state
        }
    }

    /// Returns `None` if the queue was empty, and has been freed.
    fn assess_queue(&mut self, outgoing: &mut Outgoing, is_online: bool, cx: &Context) -> Option<FlowState> {
        let queue = outgoing.queue_mut()?;
        let (weight, allowance, now) = (queue.weight(), backlog_allowance(&cx.memory), cx.env.now);
        if let Backpressure::Stalling { since, until_weight } = queue.backpressure {
            let is_relieved = weight <= until_weight || !is_online;
            if is_relieved || now >= since + LONGEST_STALL {
                self.stall_debt.add(since, now);
                queue.backpressure = if is_relieved { Backpressure::Off } else { Backpressure::Lagging };
            }
        }
        if queue.backpressure == Backpressure::Off && weight > allowance {
            queue.backpressure = if is_online && self.stall_debt.has_credit(now) {
                Backpressure::Stalling { since: now, until_weight: weight - drain_step(allowance) }
            } else {
                Backpressure::Lagging
            };
        }
        // A lagging client keeps its queue even if shedding has emptied it, so that it stays lagging until it reads.
        if queue.is_empty() && !(is_online && queue.backpressure == Backpressure::Lagging) {
            outgoing.free_queue();
            return None;
        }
        Some(match queue.backpressure {
            _ if !is_online => FlowState::Offline,
            Backpressure::Off => FlowState::Busy,
            Backpressure::Stalling { .. } => FlowState::Congested,
            Backpressure::Lagging => FlowState::Lagging,
        })
    }

    /// Shows a flow state to publishers. `key` is the session's key in the journal.
    #[inline]
    pub fn set_state(
        &mut self,
        state: FlowState,
        key: Option<SessionKey>,
        subscriptions: &Subscriptions,
        cx: &mut Context,
    ) {
        if state == self.state {
            return;
        }
        if cx.env.backend.delivers_messages
            && let Some(key) = key
        {
            self.announce(state, key, subscriptions.may_have_shared(), cx);
        }
        if state == FlowState::Congested {
            cx.env.broker.congested.fetch_add(1, Relaxed);
        } else if self.state == FlowState::Congested {
            cx.env.broker.congested.fetch_sub(1, Relaxed);
        }
        self.state = state;
        self.status.set_flow_state(state);
    }

    /// Tells the other nodes of a cluster of a change, if they need it. They learn from the session's record whether it
    /// is connected, and care whether it is busy only when they choose a member of a share group.
    #[cold]
    fn announce(&self, state: FlowState, key: SessionKey, is_member: bool, cx: &mut Context) {
        let is_behind = |state| matches!(state, FlowState::Congested | FlowState::Lagging);
        // A reconnect is announced too, since an announcement from before it may come after the session's record.
        let is_needed = is_member || is_behind(state) || is_behind(self.state) || self.state == FlowState::Offline;
        if is_needed && state != FlowState::Offline {
            let state = if state == FlowState::Busy && !is_member { FlowState::Ready } else { state };
            cx.announce(Announcement::FlowState(key, state));
        }
    }
}

/// When the current stall of a session's publishers must end, if there is one.
pub fn stall_deadline(outgoing: &Outgoing) -> Option<Instant> {
    let Backpressure::Stalling { since, .. } = outgoing.queue()?.backpressure else { return None };
    Some(since + LONGEST_STALL)
}

/// Lets the publishers of a session go on that waits for a plugin's verdict, since no other client may wait for that.
#[cold]
pub fn end_stall(outgoing: &mut Outgoing) {
    if let Some(queue) = outgoing.queue_mut().filter(|it| matches!(it.backpressure, Backpressure::Stalling { .. })) {
        queue.backpressure = Backpressure::Lagging;
    }
}

/// Ends a client's lag if its queue has become short by reading, from `weight_before`. Being shed does not end a lag.
pub fn end_lag_if_caught_up(outgoing: &mut Outgoing, weight_before: usize, memory: &Allocator) {
    let Some(queue) = outgoing.queue_mut() else { return };
    let weight = queue.weight();
    if queue.backpressure == Backpressure::Lagging
        && (weight < weight_before || weight == 0)
        && weight <= backlog_allowance(memory) / 2
    {
        queue.backpressure = Backpressure::Off;
    }
}
