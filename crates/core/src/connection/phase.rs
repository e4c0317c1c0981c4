//! The phases of a connection's life. `client/connect.rs` decides the moves between them.
//!
//! ```text
//! a client's:  AwaitingConnect -> Connecting, once for each wait -> Connected -> Closed
//! a bridge's:  AwaitingConnAck ----------------------------------> Connected -> Closed
//! ```

use std::sync::Arc;

use super::{Connection, Pause, WaitingConnect};
use crate::auth::LoginCheck;
use crate::base::{Instant, SessionId};
use crate::memory::{Account, Charge};

pub(super) enum Phase {
    AwaitingConnect {
        /// When the socket was accepted.
        since: Instant,
        tls_identity: Option<Box<TlsIdentity>>,
    },
    /// The client's CONNECT has been accepted so far, but cannot be answered yet. Packets behind it stay unprocessed.
    Connecting {
        wait: ConnectWait,
        /// When the socket was accepted, or else when its login check ended. The oldest connection is evicted first.
        since: Instant,
        /// `None` only between [`Connection::take_waiting_connect`] and the next phase.
        connect: Option<Box<WaitingConnect>>,
    },
    /// A bridge has sent its CONNECT to the remote broker.
    AwaitingConnAck,
    Connected {
        session: SessionId,
        /// The check of the client's login under the rules of a reload. The client stays connected meanwhile.
        recheck: Option<Arc<LoginCheck>>,
    },
    /// The last bytes are written, and the socket is closed, at the next flush.
    Closed,
}

/// The name in a client's certificate or pre-shared key. The extra box around it keeps every [`Phase`] small.
pub(super) struct TlsIdentity {
    name: Box<str>,
    _charge: Charge,
}

/// What a CONNECT waits for before it can be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectWait {
    /// The client id belongs to another shard, and the connection moves there at the next flush.
    Move,
    /// Another thread is checking the login. There is no deadline, because a client that is turned away during a storm
    /// of logins only comes back and adds to it. The client is evicted if its room is needed.
    Login,
    /// The backend has been asked for ownership of the client id. The deadline is `connect_timeout`.
    Ownership,
    /// The previous connection with this client id still has unread packets. After a few seconds the takeover goes
    /// ahead without them.
    Takeover,
    /// The session that this one replaces is giving its messages to other members of its share groups. The deadline is
    /// `connect_timeout`.
    Reassignment,
    /// The session that has the client id waits for a later turn, to have its will published, its subscriptions removed
    /// or its messages delivered. There is no deadline, because that work is done in order and always ends.
    PreviousSession,
    /// The journal has too much unwritten to record a new session. The deadline is `connect_timeout`.
    Journal,
}

impl ConnectWait {
    pub(super) const COUNT: usize = Self::Journal as usize + 1;

    /// The pause whose retries make the CONNECT try again. The other waits are each ended by an event of their own.
    pub(super) fn retried_as(self) -> Option<Pause> {
        match self {
            Self::Takeover | Self::Reassignment | Self::PreviousSession => Some(Pause::OtherClient),
            Self::Journal => Some(Pause::ShardOrJournal),
            Self::Move | Self::Login | Self::Ownership => None,
        }
    }
}

/// Completes "waits for" in a log line.
impl std::fmt::Display for ConnectWait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Move => "the move to its session's shard",
            Self::Login => "its login to be checked",
            Self::Ownership => "the cluster to grant its client id",
            Self::Takeover => "its previous connection to be read to the end",
            Self::Reassignment => "its previous session to pass on its shared messages",
            Self::PreviousSession => "the work for its previous session to be done",
            Self::Journal => "the store to catch up",
        })
    }
}

impl Connection {
    /// The session that the connection serves, from its CONNACK until it is closed.
    #[inline]
    pub fn session(&self) -> Option<SessionId> {
        match self.phase {
            Phase::Connected { session, .. } => Some(session),
            _ => None,
        }
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed)
    }

    /// Whether the connection's next packets may be read and processed.
    #[inline]
    pub fn is_reading(&self) -> bool {
        self.pause.is_none() && !matches!(self.phase, Phase::Connecting { .. } | Phase::Closed)
    }

    /// What the connection's CONNECT waits for, if it is waiting.
    pub fn connect_wait(&self) -> Option<ConnectWait> {
        match self.phase {
            Phase::Connecting { wait, .. } => Some(wait),
            _ => None,
        }
    }

    pub fn waiting_connect(&self) -> Option<&WaitingConnect> {
        match &self.phase {
            Phase::Connecting { connect, .. } => connect.as_deref(),
            _ => None,
        }
    }

    /// Takes the waiting CONNECT out to work on it. The caller must then connect the client, close the connection, or
    /// hand the CONNECT back with [`super::Connections::begin_wait`].
    pub fn take_waiting_connect(&mut self) -> Option<Box<WaitingConnect>> {
        match &mut self.phase {
            Phase::Connecting { connect, .. } => connect.take(),
            _ => None,
        }
    }

    /// Keeps the name in the client's certificate or pre-shared key until its CONNECT arrives.
    pub fn set_tls_identity(&mut self, name: Box<str>, account: &Account) {
        if let Phase::AwaitingConnect { tls_identity, .. } = &mut self.phase {
            *tls_identity = Some(Box::new(TlsIdentity { _charge: account.charge(name.len()), name }));
        }
    }

    pub fn take_tls_identity(&mut self) -> Option<Box<str>> {
        match &mut self.phase {
            Phase::AwaitingConnect { tls_identity, .. } => tls_identity.take().map(|identity| identity.name),
            _ => None,
        }
    }

    /// The slot for a connected client's login check after a reload. Emptying it cancels the check.
    pub fn login_recheck(&mut self) -> Option<&mut Option<Arc<LoginCheck>>> {
        match &mut self.phase {
            Phase::Connected { recheck, .. } => Some(recheck),
            _ => None,
        }
    }
}
