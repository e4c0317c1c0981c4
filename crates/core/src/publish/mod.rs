//! The path of a message, from its PUBLISH packet to the queues of its recipients.
//!
//! `inbound` decodes the packet, `matching` finds its recipients, and `admission` decides whether it is taken. `record`
//! adds it to the journal if it must be durable, and `fan_out` gives it to each recipient.

mod acknowledge;
mod admission;
mod burst;
mod commit;
mod control;
mod departures;
mod expiry;
mod fan_out;
mod fan_out_queue;
mod inbound;
mod inbound_filter;
mod internal;
mod mail;
mod matching;
mod memory_check;
mod mount_point;
mod offline_sets;
mod reassign;
mod record;
mod reports;
mod requeue;
mod restored;
mod retain;
mod ring;
mod route;
mod share_groups;
mod shed;

pub use acknowledge::refuse_unread;
pub use commit::{release_committed, submit_records};
pub use control::publish_control_reply;
pub use departures::{Departure, Departures, LeftGroups};
pub use expiry::drop_expired;
pub use fan_out::deliver_batch;
use fan_out_queue::FanOutQueue;
pub use inbound_filter::{InboundFilter, Mapped};
use internal::SysQueue;
pub use internal::{Pace, is_ready_to_publish, publish_queued_sys, try_publish_internal};
use mail::Mail;
pub use mail::take_resume_flag;
use matching::LongPublishes;
pub use mount_point::{mount_point_of, mounted_filter, mounted_topic};
pub use reassign::{
    handle_groups_left, leave_groups, may_reassign, note_leaving, reassign_held, reassign_undeliverable,
};
pub use requeue::requeue;
pub use restored::route_restored;
pub use retain::retain_recorded;
pub use route::count_drop;
pub use share_groups::store_members;
pub use shed::{Room, free_copies, make_room, try_make_room};

use crate::base::TimerHandle;
use crate::broker::{Env, ShardCommand};
use crate::context::{Context, TurnOutput};
use crate::routing::Recipients;

/// Routes the messages of one shard, and exchanges mail with the other shards.
pub struct Router {
    /// The recipients of the message that is being routed.
    recipients: Recipients,
    mail: Mail,
    pub long_publishes: LongPublishes,
    pub fan_outs: FanOutQueue,
    pub departures: Departures,
    sys_queue: SysQueue,
    /// A buffer for the properties of a message on its way in.
    scratch: Vec<u8>,
    /// The handle of the timer that writes the unwritten retained values. See `retain`.
    retained_timer: TimerHandle,
    /// Commands from the mail or from routing. Both may run under a lock, so commands wait for the end of the turn.
    commands: Vec<ShardCommand>,
}

impl Router {
    pub fn new(env: &Env) -> Self {
        let (recipients, scratch, retained_timer, commands) = Default::default();
        let (long_publishes, fan_outs, departures, sys_queue) = Default::default();
        let mail = Mail::new(env);
        Self { recipients, mail, long_publishes, fan_outs, departures, sys_queue, scratch, retained_timer, commands }
    }

    /// Whether the turn has produced so much that a flush must come before any more messages are routed.
    #[inline]
    pub fn is_turn_spent(&self, out: &TurnOutput) -> bool {
        out.buffers.is_turn_spent() || self.mail.is_heavy() || out.log.is_filling()
    }

    /// Whether the client whose packets are being handled must leave the next one for another turn.
    #[inline]
    pub fn is_share_spent(&self, out: &TurnOutput) -> bool {
        out.work.is_share_spent() || self.is_turn_spent(out)
    }

    #[inline]
    pub fn begin_turn(&mut self, cx: &Context) {
        self.mail.begin_turn(cx);
    }

    /// Whether publishers must wait for another shard to empty its mailbox.
    #[inline]
    fn awaits_mailbox(&mut self, cx: &mut Context) -> bool {
        self.mail.awaits_mailbox(!self.fan_outs.is_empty(), cx)
    }

    #[inline]
    pub fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    pub fn take_commands(&mut self) -> Vec<ShardCommand> {
        std::mem::take(&mut self.commands)
    }

    /// Whether messages or commands wait for the end of a turn.
    pub fn has_deferred_work(&self) -> bool {
        self.has_commands()
            || !self.fan_outs.undeliverable.is_empty()
            || !self.fan_outs.is_empty()
            || !self.sys_queue.is_empty()
    }

    pub fn has_spare_buffers(&self) -> bool {
        self.mail.has_buffers
    }

    /// Frees the buffers that routing keeps for reuse, once traffic has stopped.
    pub fn release_buffers(&mut self, env: &Env) {
        self.mail.release_buffers(env);
        self.departures.release_if_empty();
        self.fan_outs.undeliverable.shrink_to_fit();
        (self.recipients, self.scratch, self.fan_outs.spare_list) = Default::default();
    }
}
