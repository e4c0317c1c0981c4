//! A bridge is a session whose connection the broker makes itself. Queues, the journal and the exchanges of QoS 1 and
//! 2 are those of any session. What it adds is here, and `shard/bridges` and `shard/uplink` drive it.

mod greeting;
mod redial;
mod roster;
mod rules;
mod settings;
mod spurned;
mod throttle;
mod trial;
mod uplink;
mod watchdog;
mod width;

use std::sync::Arc;

use weir_codec::PacketId;

pub use greeting::{Greeting, Request};
pub use redial::Redial;
pub use roster::{Roster, neighbour_in, neighbour_topic};
pub use rules::{Direction, Rule, Rules};
pub use settings::{Backoff, BridgeSettings, Notifications, Remote, StartType};
pub use trial::Parting;
pub use uplink::{Gate, Uplink};
pub use watchdog::Alert;

use crate::ShardId;

/// Stands for the listener of a bridge's own connection and session.
pub const NO_LISTENER: u16 = u16::MAX - 1;

/// A connection that a shard wants made. Its result goes to [`crate::Shard::take_dialled`].
#[derive(Clone, Debug)]
pub struct Dial {
    pub shard: ShardId,
    pub bridge: Arc<BridgeSettings>,
    pub(crate) address: usize,
    pub(crate) ticket: u64,
}

impl Dial {
    pub fn remote(&self) -> &Remote {
        &self.bridge.addresses[self.address]
    }
}

/// An MQTT 3 server cannot give a reason for hanging up. One that has no room for a bridge's message first sends an
/// UNSUBACK with this identifier, which a bridge of another make ignores.
pub const NO_ROOM_ID: PacketId = PacketId::new(0x9797).unwrap();

/// What makes a session a bridge's.
#[derive(Default)]
pub struct Role {
    pub name: Box<str>,
    /// The bridge is configured. Otherwise the session only keeps its backlog.
    pub is_active: bool,
    /// It is offline, but about to connect or waiting for messages to do so.
    pub is_on_call: bool,
    /// The peer may hold identifiers of an earlier session, which is lost.
    pub is_fresh: bool,
    /// Retained messages are sent again at QoS 1 or above.
    pub replays_with_acks: bool,
}
