//! Everything that a session has yet to deliver, and the order in which it is sent.
//!
//! A message that cannot be sent at once waits in the [`Queue`] in memory or, if it is recorded in the journal, in the
//! [`StoredQueue`]. At QoS 1 and 2 it then stays in the [`Window`] until the client acknowledges it.
//!
//! The two queues are merged in the order of arrival, except that `critical` messages go first. For that, each entry in
//! memory notes the last recorded message that arrived before it.

mod chunks;
mod exchanges;
mod handover;
mod queue;
mod read_ahead;
mod restore;
mod shedding;
mod stored_queue;

use weir_codec::PacketId;
use weir_store::{Record, Seq, SessionKey};

pub use exchanges::{Receiver, send_release};
pub use handover::{Ended, HeldMessage, NextHeld};
pub use queue::{Growth, Queue, SubQueue};
pub use read_ahead::ReadPosition;
pub use stored_queue::{QueuePosition, StoredQueue, fetch};

use super::replay::replayed_record;
use super::window::Window;
use crate::base::Priority;
use crate::context::TurnOutput;
use crate::routing::{Delivery, SessionStatus};

/// Where the next thing to send is.
#[derive(Clone, Copy)]
pub enum Head {
    Memory(SubQueue),
    /// A replay of retained messages must find its next message.
    Replay,
    /// In the stored queue. It may have to be read from the journal first.
    Stored {
        is_critical: bool,
    },
}

/// A session's queued messages and its messages in flight.
#[derive(Default)]
pub struct Outgoing {
    /// Freed once it has drained, so that an idle session stays small.
    queue: Option<Box<Queue>>,
    /// Set for as long as the session is in the journal.
    stored: Option<Box<StoredQueue>>,
    pub window: Window,
}

impl Outgoing {
    /// The reverse of [`Self::position`], for a session with this key in the journal or none.
    pub fn at(key: Option<SessionKey>, position: QueuePosition, window: Window) -> Self {
        Self { queue: None, stored: key.map(|key| StoredQueue::at(key, position)), window }
    }

    /// All that must be remembered of the queues. `None` while they have anything in memory.
    pub fn position(&self) -> Option<QueuePosition> {
        self.stored().map_or(Some(QueuePosition::default()), StoredQueue::position).filter(|_| self.queue.is_none())
    }

    #[inline]
    pub fn queue(&self) -> Option<&Queue> {
        self.queue.as_deref()
    }

    #[inline]
    pub fn queue_mut(&mut self) -> Option<&mut Queue> {
        self.queue.as_deref_mut()
    }

    #[inline]
    pub fn queue_or_new(&mut self) -> &mut Queue {
        self.queue.get_or_insert_default()
    }

    /// Frees the queue in memory, which must be empty.
    pub fn free_queue(&mut self) {
        self.queue = None;
    }

    #[inline]
    pub fn stored(&self) -> Option<&StoredQueue> {
        self.stored.as_deref()
    }

    #[inline]
    pub fn stored_mut(&mut self) -> Option<&mut StoredQueue> {
        self.stored.as_deref_mut()
    }

    /// The session's key in the journal.
    #[inline]
    pub fn key(&self) -> Option<SessionKey> {
        self.stored().map(StoredQueue::key)
    }

    /// Starts an empty stored queue under `key`, or removes the stored queue.
    pub fn set_key(&mut self, key: Option<SessionKey>) {
        self.stored = key.map(StoredQueue::new);
    }

    /// Whether anything must be sent before a new message may be.
    #[inline]
    pub fn has_waiting(&self) -> bool {
        self.queue.is_some() || self.window.has_retransmits() || self.has_stored()
    }

    /// Whether a message waits in the stored queue.
    #[inline]
    pub fn has_stored(&self) -> bool {
        self.stored().is_some_and(|stored| !stored.is_empty())
    }

    /// How many messages wait in memory.
    pub fn queued_len(&self) -> usize {
        self.queue().map_or(0, Queue::len)
    }

    /// The [weight](Delivery::weight) of the messages that wait in memory.
    #[inline]
    pub fn queued_weight(&self) -> usize {
        self.queue().map_or(0, Queue::weight)
    }

    /// The weight of the messages of the stored queue that are in memory.
    #[inline]
    pub fn read_ahead_weight(&self) -> usize {
        self.stored().map_or(0, StoredQueue::weight)
    }

    /// The weight of the messages in memory that are also in the journal, which is what [`Self::unload`] would free.
    #[inline]
    pub fn recorded_weight(&self) -> usize {
        self.stored().map_or(0, |stored| stored.weight() + self.window.recorded_weight())
    }

    /// The sequence number of the newest message in the stored queue, among the `critical` ones or among the others.
    #[inline]
    pub fn last_stored(&self, is_critical: bool) -> Seq {
        self.stored().map_or(0, |stored| stored.read_ahead(is_critical).last())
    }

    /// Queues a message in memory, behind everything that has arrived so far.
    #[inline]
    pub fn push(&mut self, delivery: Delivery) -> Growth {
        let after_seq = self.last_stored(delivery.message.priority() == Priority::Critical);
        self.queue_or_new().push(delivery, after_seq)
    }

    /// Removes the messages that wait in memory for which `is_unwanted` holds, and returns how many.
    pub fn remove_queued_if(&mut self, is_unwanted: impl Fn(&Delivery) -> bool) -> usize {
        self.queue_mut().map_or(0, |queue| queue.remove_if(is_unwanted))
    }

    /// What is to be sent next, from either queue.
    #[inline]
    pub fn head(&self) -> Option<Head> {
        let in_memory = self.queue().and_then(Queue::head);
        let Some(stored) = self.stored() else { return in_memory };
        // A stored `critical` message goes before any other priority. Within `critical`, and within the rest, a stored
        // message goes first only if it arrived before the head in memory.
        let is_critical = match in_memory {
            Some(Head::Memory(SubQueue::Critical)) => true,
            _ if !stored.read_ahead(true).is_empty() => return Some(Head::Stored { is_critical: true }),
            _ => false,
        };
        self.older_of(in_memory, is_critical)
    }

    /// The head in memory, unless the stored queue of that priority has a message that arrived before it.
    #[inline]
    fn older_of(&self, in_memory: Option<Head>, is_critical: bool) -> Option<Head> {
        let after_seq = self.queue().zip(in_memory).map_or(Seq::MAX, |(queue, head)| queue.after_seq_of(head));
        let is_stored = self.stored().is_some_and(|it| it.read_ahead(is_critical).has_message_through(after_seq));
        if is_stored { Some(Head::Stored { is_critical }) } else { in_memory }
    }

    /// The oldest message that is not `critical`, from either queue.
    pub fn head_below_critical(&self) -> Option<Head> {
        let oldest =
            self.queue().and_then(|queue| queue.oldest([SubQueue::Normal, SubQueue::Low, SubQueue::NormalQos0]));
        self.older_of(oldest.map(|(_, sub_queue)| Head::Memory(sub_queue)), false)
    }

    /// The message at `head`, if it is in memory, and the window that sending it needs.
    #[inline]
    pub fn front_and_window(&mut self, head: Head) -> Option<(&Delivery, &mut Window)> {
        let front = match head {
            Head::Memory(sub_queue) => self.queue.as_ref()?.front(sub_queue),
            Head::Stored { is_critical } => self.stored.as_ref()?.read_ahead(is_critical).front(),
            Head::Replay => None,
        };
        Some((front?, &mut self.window))
    }

    /// Takes out the message at `head`, if it is in memory. The journal must then be told, by
    /// [`Self::record_dequeued`].
    #[inline]
    pub fn pop(&mut self, head: Head) -> Option<Delivery> {
        match head {
            Head::Memory(sub_queue) => self.queue_mut()?.pop(sub_queue),
            Head::Stored { is_critical } => self.stored_mut()?.pop(is_critical),
            Head::Replay => None,
        }
    }

    /// Tells the journal that a copy has been sent or dropped. `id` is that of the exchange that it opened, if any.
    /// Returns which of the session's copies of its message this was.
    #[inline]
    pub fn record_dequeued(
        &mut self,
        delivery: &Delivery,
        id: Option<PacketId>,
        is_persistent: bool,
        status: &SessionStatus,
        out: &mut TurnOutput,
    ) -> u32 {
        let Some(stored) = self.stored_mut() else { return 0 };
        if delivery.replay_number == 0 {
            let (index, record) = stored.count_dequeued(delivery, id, is_persistent, status);
            if let Some(record) = record {
                out.records.write(&record);
            }
            return index;
        }
        // The message comes from a recorded replay. Without an exchange, `Replay::record_progress` records it later.
        if id.is_some() {
            out.records.write(&replayed_record(stored.key(), delivery, id));
        } else if let Some(replay) = self.queue_mut().and_then(Queue::running_replay) {
            replay.set_last_sent(delivery);
        }
        0
    }

    /// Tells the journal that an exchange has finished, or else that it has had its PUBREC.
    #[inline]
    pub fn record_ack(&self, id: PacketId, is_finished: bool, out: &mut TurnOutput) {
        let Some(session) = self.key() else { return };
        let id = id.get();
        let record =
            if is_finished { Record::DeliveryFinished { session, id } } else { Record::PubRecReceived { session, id } };
        out.records.write(&record);
    }

    /// Frees every message that can be read back from the journal.
    pub fn unload(&mut self) {
        if let Some(stored) = &mut self.stored {
            stored.unload_with(&mut self.window);
        }
    }
}
