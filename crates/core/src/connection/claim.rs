//! What is known of a client until it has a session, and the check of its password.

use std::sync::{Arc, OnceLock, Weak};

use super::ConnectionId;
use crate::budget::{Charge, block};
use crate::context::Context;
use crate::mail::Errand;
use crate::{Broker, ShardId};

#[derive(Default)]
pub struct Claim {
    /// The one that it was assigned or, once it is refused, the one that it gave.
    pub client_id: Option<Box<str>>,
    /// From its certificate or pre-shared key.
    pub vouched_name: Option<Box<str>>,
    pub attempt: Option<Arc<Attempt>>,
}

pub struct Attempt {
    pub hash: Arc<str>,
    password: Box<[u8]>,
    pub is_match: OnceLock<bool>,
    _charge: Charge,
}

/// Work for another thread. It lapses with its connection, so a queue of them holds no password of the departed.
pub struct PasswordCheck {
    attempt: Weak<Attempt>,
    shard: ShardId,
    connection: ConnectionId,
}

impl Attempt {
    pub fn cost(password: &[u8]) -> usize {
        block(size_of::<Claim>()) + block(size_of::<Self>() + 16) + block(password.len()) + size_of::<PasswordCheck>()
    }

    pub fn begin(hash: &Arc<str>, password: &[u8], connection: ConnectionId, cx: &mut Context) -> Arc<Self> {
        let (hash, _charge) = (Arc::clone(hash), cx.account.charge(Self::cost(password)));
        let attempt = Arc::new(Self { hash, password: password.into(), is_match: OnceLock::new(), _charge });
        cx.password_checks.push(PasswordCheck { attempt: Arc::downgrade(&attempt), shard: cx.shard, connection });
        attempt
    }
}

impl PasswordCheck {
    pub fn has_lapsed(&self) -> bool {
        self.attempt.strong_count() == 0
    }

    /// `verify` is given the hash and the password. Returns the shard to wake.
    pub fn settle(self, broker: &Broker, verify: impl FnOnce(&str, &[u8]) -> bool) -> Option<ShardId> {
        let attempt = self.attempt.upgrade()?;
        attempt.is_match.get_or_init(|| verify(&attempt.hash, &attempt.password));
        broker.outpost(self.shard).mailbox.ask(Errand::TakeVerdict(self.connection)).then_some(self.shard)
    }
}
