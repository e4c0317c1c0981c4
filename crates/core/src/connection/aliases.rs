//! Topic aliases (MQTT 5 §3.3.2.3.4): numbers that stand for topic names until the connection ends.

use std::hash::BuildHasher;
use std::sync::Arc;

use weir_codec::{Reason, TopicName};

use super::alias_ranking::{ALIAS_LEN, AliasRanking, SCORE_COST};
use super::{CloseReason, Connection};
use crate::base::HashMap;
use crate::context::Context;
use crate::memory::{Charge, Tier, heap_size};
use crate::message::Allocator;

/// The aliases of one connection. This is allocated only when the first alias is set.
pub struct Aliases {
    inbound: HashMap<u16, Arc<[u8]>>,
    outbound: HashMap<Arc<[u8]>, u16>,
    /// The topic of each outbound alias, from 1.
    outbound_topics: Vec<Arc<[u8]>>,
    /// Used only on an outgoing connection.
    ranking: AliasRanking,
    charge: Charge,
}

/// The memory that one alias takes: its topic name, and its share of the tables.
fn cost(name: &[u8]) -> usize {
    heap_size(name.len()) + 256
}

/// Whether a PUBLISH that is about to be sent uses an alias.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutboundAlias {
    Unused,
    /// The packet has both the topic and this alias, and so sets the alias.
    New(u16),
    /// The packet has this alias in place of the topic.
    Known(u16),
}

impl Connection {
    fn aliases_mut(&mut self, memory: &Allocator) -> &mut Aliases {
        self.extras_mut().aliases.get_or_insert_with(|| {
            let (inbound, outbound, outbound_topics, ranking) = Default::default();
            let charge = memory.charge(heap_size(size_of::<Aliases>()));
            Box::new(Aliases { inbound, outbound, outbound_topics, ranking, charge })
        })
    }

    /// Handles the alias of a received PUBLISH. With a `topic`, this sets the alias and returns `None`. Without one, it
    /// returns the topic that the alias stands for.
    pub fn resolve_alias(
        &mut self,
        alias: u16,
        topic: Option<TopicName<'_>>,
        cx: &Context,
    ) -> Result<Option<Arc<[u8]>>, Box<CloseReason>> {
        let listener = cx.env.settings.listeners.get(usize::from(self.peer.listener));
        let limit = listener.map_or(0, |listener| listener.max_topic_alias).max(self.negotiated.max_inbound_alias);
        if alias > limit {
            let cause = format!("protocol error (topic alias {alias} is above max_topic_alias, {limit})");
            return Err(CloseReason::new(Reason::TOPIC_ALIAS_INVALID, cause));
        }
        let Aliases { inbound, charge, .. } = self.aliases_mut(&cx.memory);
        let Some(name) = topic.map(TopicName::as_bytes) else {
            let unknown = || CloseReason::protocol_error(format_args!("topic alias {alias} was never set"));
            return inbound.get(&alias).cloned().map(Some).ok_or_else(unknown);
        };
        let old = inbound.get(&alias);
        if old.is_none_or(|old| **old != *name) {
            charge.shrink(old.map_or(0, |old| cost(old)));
            inbound.remove(&alias);
            if !cx.memory.has_room(cost(name), Tier::Client) {
                return Err(CloseReason::new(Reason::QUOTA_EXCEEDED, "out of memory (no room for a topic alias)"));
            }
            charge.grow(cost(name), &cx.memory.account);
            inbound.insert(alias, name.into());
        }
        Ok(None)
    }

    /// Chooses the alias for a topic that is about to be sent. The first topics sent get the aliases. Towards a client
    /// they keep them, as in Mosquitto, and a bridge passes them on to topics for which they save more.
    pub(super) fn outbound_alias(&mut self, topic: TopicName<'_>, cx: &Context) -> OutboundAlias {
        let (name, is_ranked, hash) =
            (topic.as_bytes(), self.is_outgoing(), |name: &[u8]| cx.env.hasher.hash_one(name));
        let max_alias = usize::from(self.negotiated.max_outbound_alias);
        let Aliases { outbound, outbound_topics, ranking, charge, .. } = self.aliases_mut(&cx.memory);
        if is_ranked && name.len() <= ALIAS_LEN {
            return OutboundAlias::Unused;
        } else if is_ranked {
            let growth = ranking.count(hash(name), name.len(), cx.memory.has_room(SCORE_COST, Tier::Backlog));
            charge.grow(growth, &cx.memory.account);
        }
        let taken = outbound_topics.len();
        let index = if let Some(alias) = outbound.get(name) {
            return OutboundAlias::Known(*alias);
        } else if taken < max_alias {
            Some(taken)
        } else {
            is_ranked.then(|| ranking.weaker_than(hash(name), taken, |at| hash(&outbound_topics[at]))).flatten()
        };
        let index = index.filter(|_| cx.memory.has_room(cost(name), Tier::Backlog));
        index.map_or(OutboundAlias::Unused, |index| OutboundAlias::New(index as u16 + 1))
    }

    /// Records an [`OutboundAlias::New`] once its packet is in the output.
    pub(super) fn remember_outbound_alias(&mut self, topic: TopicName<'_>, alias: u16, memory: &Allocator) {
        let name = Arc::<[u8]>::from(topic.as_bytes());
        let Aliases { outbound, outbound_topics, charge, .. } = self.aliases_mut(memory);
        charge.grow(cost(&name), &memory.account);
        outbound.insert(Arc::clone(&name), alias);
        let Some(slot) = outbound_topics.get_mut(usize::from(alias) - 1) else { return outbound_topics.push(name) };
        let old = std::mem::replace(slot, name);
        outbound.remove(&old);
        charge.shrink(cost(&old));
    }
}
