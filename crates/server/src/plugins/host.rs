//! What the broker does for its plugins' threads.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weir_core::{
    AccessWaiter, ConnectionId, ControlOutcome, Host, LogKind, LoginAnswer, LoginJob, Plugin, RightsChange, Shard,
    TransportBudget, TransportCharge,
};

use crate::UNPOISONED;
use crate::remote_call::CallSender;
use crate::threads::ThreadHandles;

/// The replies that one call to a shard publishes add up to about this many bytes.
const REPLY_BYTES_PER_CALL: usize = 32 << 10;

/// How many clients one call to a shard kicks.
const KICKS_PER_CALL: usize = 64;

/// How many session slots one call to a shard looks through for connections.
const SLOTS_PER_CALL: usize = 4096;

/// The wait before a call is repeated that a shard had no room for.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub struct BrokerHost {
    threads: Arc<ThreadHandles>,
    budget: Mutex<TransportBudget>,
}

impl BrokerHost {
    pub fn new(threads: &Arc<ThreadHandles>) -> Self {
        Self { threads: Arc::clone(threads), budget: Mutex::new(TransportBudget::new(&threads.broker)) }
    }

    /// Runs `work` on a shard exactly once, however long that takes, because a revocation must not be skipped. Returns
    /// `None` only if the broker is stopping.
    fn call<T: Send + 'static>(
        &self,
        shard: &CallSender<Shard>,
        work: impl Fn(&mut Shard) -> T + Send + Sync + 'static,
    ) -> Option<T> {
        let work = Arc::new(work);
        while !self.threads.is_stopping() {
            let work = Arc::clone(&work);
            // Without a timeout, a call fails only if the shard has dropped it unread.
            match shard.start_call(move |shard| work(shard)).wait(Duration::MAX) {
                Ok(result) => return Some(result),
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
        }
        None
    }

    /// Applies a change to all the sessions of one shard, a slice at a time. Returns the connections to be kicked.
    fn apply_rights(&self, shard: &CallSender<Shard>, change: &Arc<RightsChange>) -> Vec<ConnectionId> {
        let (mut next, mut kicked) =
            ((!change.changed.is_empty() || !change.kicked.is_empty()).then_some(0), Vec::new());
        while let Some(first) = next {
            let change = Arc::clone(change);
            let found;
            (next, found) = self.call(shard, move |shard| shard.apply_rights(&change, first)).unwrap_or_default();
            kicked.extend(found);
        }
        kicked
    }

    fn publish_replies(&self, topic: &str, replies: Vec<String>) {
        let mut replies = replies.into_iter().peekable();
        while replies.peek().is_some() {
            let (topic, mut batch, mut bytes) = (format!("{topic}/response"), Vec::new(), 0);
            while let Some(reply) = replies.next_if(|_| bytes < REPLY_BYTES_PER_CALL) {
                bytes += reply.len();
                batch.push(reply);
            }
            let publish = move |shard: &mut Shard| batch.iter().for_each(|it| shard.publish_control_reply(&topic, it));
            self.call(&self.threads.shards[0], publish);
        }
    }
}

impl Host for BrokerHost {
    fn log(&self, kind: LogKind, line: &str) {
        self.threads.logger.log(kind, line);
    }

    fn try_charge(&self, bytes: usize) -> Option<TransportCharge> {
        self.budget.lock().expect(UNPOISONED).grant(bytes)
    }

    fn finish_login(&self, job: LoginJob, answer: LoginAnswer) {
        self.threads.finish_login(job, answer);
    }

    fn wake(&self, waiter: AccessWaiter) {
        if let Some(shard) = waiter.notify(&self.threads.broker) {
            self.threads.wake(shard.index());
        }
    }

    fn connections(&self) -> Vec<(Box<str>, Option<IpAddr>)> {
        let mut connections = Vec::new();
        for shard in &self.threads.shards {
            let slots = self.call(shard, |shard| shard.session_slots()).unwrap_or(0);
            for first in (0..slots).step_by(SLOTS_PER_CALL) {
                let list = move |shard: &mut Shard| -> Vec<_> {
                    let sessions = shard.sessions_in(first..first + SLOTS_PER_CALL).filter(|(_, it)| !it.is_bridge);
                    let named = sessions.filter_map(|(_, it)| Some((it.username?, it.connection?.0.address())));
                    named.map(|(name, address)| (name.into(), address.map(|it| it.ip()))).collect()
                };
                connections.extend(self.call(shard, list).unwrap_or_default());
            }
        }
        connections
    }

    fn finish_commands(&self, plugin: &dyn Plugin, outcome: ControlOutcome) {
        let ControlOutcome { changed, replies, kicked } = outcome;
        let listeners = self.threads.broker.settings().listeners.iter().map(|it| it.security.uses(plugin)).collect();
        let change = Arc::new(RightsChange { listeners, changed, kicked });
        let kicked: Vec<_> = self.threads.shards.iter().map(|shard| self.apply_rights(shard, &change)).collect();
        if let Some(topic) = plugin.control_topic() {
            self.publish_replies(topic, replies);
        }
        for (shard, kicked) in self.threads.shards.iter().zip(kicked) {
            for ids in kicked.chunks(KICKS_PER_CALL).map(<[_]>::to_vec) {
                self.call(shard, move |shard| ids.iter().for_each(|id| shard.kick_for_new_rights(*id)));
            }
        }
    }
}
