//! The broker, without sockets, files, threads or a clock. This crate is internal to Weir, and its API may change.
//!
//! A [`Broker`] holds what all shards share. Each [`Shard`] owns some sessions and their connections, and one thread
//! drives it: time and bytes go in as arguments, and every effect comes out through [`Io`].
//!
//! The modules form layers. Each imports only from the rows above its own, which `tests/layers.rs` checks.
//!
//! | Layer | Owns |
//! |---|---|
//! | `base` | Identifiers, time, timers, the slab, counters, log lines and priorities |
//! | `memory` | The memory budget, and the charges against it |
//! | `message` | A message, borrowed or owned, and its properties |
//! | `auth` | Logins, ACLs, and the interface of a plugin |
//! | `settings` | What an operator can configure |
//! | `routing`, `retained` | Who is subscribed to what, and the retained messages |
//! | `journal`, `output` | Records on their way to durable storage, and bytes on their way to a socket |
//! | `broker` | What all shards share, their mailboxes, and the interface of a backend |
//! | `context` | What a shard hands to its components in each turn |
//! | `connection` | One network connection: its input, its limits, and why it closed |
//! | `session` | One client id: subscriptions, queued messages and messages in flight |
//! | `backend` | The two places where the journal can be kept: a disk, or a cluster's log |
//! | `publish` | The path of a message, from its PUBLISH to its recipients |
//! | `client` | The rest of the protocol with a client: CONNECT, SUBSCRIBE and closing |
//! | `bridge` | Connections that this broker makes to others |
//! | `shard` | The turn, which hands each event to the component that owns it |
//! | `start` | Choosing the backend and making the shards |

#![deny(clippy::print_stderr, clippy::print_stdout, clippy::dbg_macro)]

#[macro_use]
mod base;

mod auth;
mod backend;
mod bridge;
mod broker;
mod client;
mod connection;
mod context;
mod journal;
mod memory;
mod message;
mod output;
mod publish;
mod retained;
mod routing;
mod session;
mod settings;
mod shard;
mod start;

pub use auth::{
    Access, AccessRequest, AccessRules, AccessWaiter, Acl, Action, ClientNames, ControlCharge, ControlOutcome,
    ControlRequest, Credentials, Decision, Denial, Grant, GrantState, HashQuery, Host, LoginAnswer, LoginCheck,
    LoginChecker, LoginJob, LoginQuery, PasswordHash, Passwords, Plugin, RuleScope, Security, Users, Verdict,
    until_nul,
};
pub use backend::BackendIo;
pub use backend::cluster::{
    BacklogRead, Blob, BlobLifetime, BlobRange, CHUNK_BYTES, ClusterNode, CommitRecord, Compaction, CompactionStep,
    IncarnationId, LogBatch, MAX_PUSHED_BYTES, Position, PurgeRange, Snapshot, SnapshotManifest, Unreadable,
    queue_number,
};
pub use backend::disk::JournalWriter;
pub use base::{Barrier, ConnectionId, Instant, LogKind, LogKinds, Priorities, Priority, ShardId};
pub use bridge::{BridgeView, Dial, Traffic};
pub use broker::{Broker, Overview};
pub use client::ClientCommandError;
pub use connection::{COMPRESSION_BYTES, MovedConnection, Peer, READ_CHUNK, RECORD_BUFFER_BYTES};
pub use journal::{JournalSettings, default_disk_limit, downtime};
pub use memory::{Heap, Resident, TransportBudget, TransportCharge, heap_size};
pub use retained::RetainedView;
pub use session::stored_owner_name;
pub use settings::{
    Backoff, BridgeSettings, Direction, LATEST_SUFFIX, ListenerSettings, MIN_MEMORY_LIMIT, NO_LISTENER, Notifications,
    OverflowPolicy, Policies, Policy, REFUSED_SUFFIX, Remote, Rule, Rules, Settings, StartType, main_client_id,
};
pub use shard::{Io, RightsChange, SessionView, Shard};
