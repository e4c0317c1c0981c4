//! The login of a session's client, and what its ACL lets it read and write.

use std::sync::Arc;

use weir_codec::{SubscriptionFilter, TopicName};

use crate::auth::{AccessWaiter, Action, Login, Verdict};
use crate::base::ConnectionId;
use crate::broker::Env;
use crate::routing::{Delivery, Subscriber};

/// The login with which a session's client last connected.
#[derive(Default)]
pub struct Credentials {
    /// `None` if there is nothing to remember: no user name and no ACL.
    login: Option<Arc<Login>>,
    /// The login was made when the session was woken, from settings that may be newer than the session's routes.
    is_rebuilt: bool,
    /// A copy of [`Login::may_be_pending`], which every delivery needs.
    may_be_pending: bool,
}

impl Credentials {
    fn new(login: Option<Arc<Login>>, is_rebuilt: bool) -> Self {
        Self { may_be_pending: login.as_deref().is_some_and(Login::may_be_pending), login, is_rebuilt }
    }

    /// For a woken session whose login was [in use by its routes](Self::in_use_by_routes).
    pub fn kept(login: Arc<Login>) -> Self {
        Self::new(Some(login), false)
    }

    /// For a woken session whose routes check no message.
    pub fn rebuilt(login: Option<Arc<Login>>) -> Self {
        Self::new(login, true)
    }

    /// The login, if any of the session's routes checks messages against it.
    pub fn in_use_by_routes(&self) -> Option<Arc<Login>> {
        self.login.as_ref().filter(|login| Arc::strong_count(login) > 1).cloned()
    }

    #[inline]
    pub fn login(&self) -> Option<&Login> {
        self.login.as_deref()
    }

    pub fn username(&self) -> Option<&str> {
        self.login.as_ref()?.username.as_deref()
    }

    #[inline]
    pub fn cost(&self) -> usize {
        self.login.as_ref().map_or(0, |login| login.cost())
    }

    #[inline]
    pub fn may_read(&self, topic: TopicName<'_>) -> bool {
        self.login.as_ref().is_none_or(|login| login.may_read(topic))
    }

    /// See [`Login::check`].
    #[inline]
    pub fn check(&self, action: Action, topic: &[u8], waiter: Option<AccessWaiter>) -> Verdict {
        self.login.as_ref().map_or(Verdict::Allow, |login| login.check(action, topic, waiter))
    }

    /// Whether a message that has waited may be sent. If the verdict is pending, `connection` is woken when it is known.
    #[inline]
    pub fn check_delivery(&self, delivery: &Delivery, connection: ConnectionId, env: &Env) -> Verdict {
        let waiter = AccessWaiter::Connection(env.shard, connection);
        self.check(Action::Receive, delivery.message.topic_bytes(), Some(waiter))
    }

    /// Whether routing may have let a message through whose verdict is still pending.
    #[inline]
    pub fn may_be_pending(&self) -> bool {
        self.may_be_pending
    }

    /// See [`Subscriber::under`].
    pub fn apply_to(&self, subscriber: Subscriber, filter: SubscriptionFilter<'_>) -> Subscriber {
        subscriber.under(self.login.as_ref(), filter)
    }

    /// Replaces the login. Returns whether the session's routes must be given the new login.
    pub fn replace(&mut self, login: Option<Arc<Login>>) -> bool {
        let with_rules = |login: &Option<Arc<Login>>| login.clone().filter(|login| login.has_rules());
        let has_same_rules = match (with_rules(&self.login), with_rules(&login)) {
            (Some(old), Some(new)) => old.has_same_rules(&new),
            (old, new) => old.is_none() && new.is_none(),
        };
        // Even with the same rules, a route must not keep the old login alive, since that is no longer charged for.
        let is_old_in_use = self.login.as_ref().is_some_and(|old| Arc::strong_count(old) > 1);
        let may_lack_checks = std::mem::take(&mut self.is_rebuilt) && with_rules(&login).is_some();
        *self = Self::new(login, false);
        !has_same_rules || is_old_in_use || may_lack_checks
    }
}
