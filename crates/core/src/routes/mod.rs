//! Who is subscribed to what.
//!
//! A filter without wildcards is found by one hash of the whole topic. The others form a trie by level.
//! Recursion is as deep as a topic, which the codec limits.

mod audience;
mod gauge;
mod subscribers;
#[cfg(test)]
mod tests;

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use weir_codec::{SubscriptionFilter, TopicFilter, TopicName};

pub use audience::Audience;
pub use gauge::{Gauge, Pace};
use subscribers::Subscribers;
pub use subscribers::{Address, Recipient, Storage, Subscriber};

use crate::budget::block;
use crate::slab::shrink_if_sparse;

#[derive(Default)]
pub struct Routes {
    hasher: RandomState,
    exact: Node,
    wild: Node,
}

#[derive(Default)]
struct Node {
    name: Box<[u8]>,
    subscribers: Subscribers,
    named: HashTable<Box<Node>>,
    /// The child for `+`.
    any_level: Option<Box<Node>>,
    /// The child for `#`.
    any_tail: Option<Box<Node>>,
}

/// The steps from a root to a filter's node.
fn path<'a>(filter: TopicFilter<'a>) -> impl Iterator<Item = &'a [u8]> {
    let steps = if filter.has_wildcard() { usize::MAX } else { 1 };
    filter.as_bytes().splitn(steps, |byte| *byte == b'/')
}

impl Routes {
    /// The most that a subscription can add, which it does when it shares no node with another.
    pub fn cost(filter: SubscriptionFilter<'_>) -> usize {
        const CHILD_TABLE: usize = block(4 * 8 + 20);
        const GROUP: usize = 512;
        let nodes = path(filter.filter).count() * (block(size_of::<Node>()) + block(0) + CHILD_TABLE);
        nodes + filter.as_bytes().len() + filter.group.map_or(0, |_| GROUP)
    }

    /// Replaces the session's subscription to this filter, if it has one [MQTT-3.8.4-3].
    pub fn insert(&mut self, filter: SubscriptionFilter<'_>, subscriber: Subscriber) {
        let mut node = if filter.filter.has_wildcard() { &mut self.wild } else { &mut self.exact };
        for step in path(filter.filter) {
            node = node.child_or_new(step, &self.hasher);
        }
        node.subscribers.insert(filter.group, subscriber, &self.hasher);
    }

    /// The session's subscription to this filter.
    pub fn get(&self, filter: SubscriptionFilter<'_>, address: Address) -> Option<&Subscriber> {
        let root = if filter.filter.has_wildcard() { &self.wild } else { &self.exact };
        let node = path(filter.filter).try_fold(root, |node, step| match step {
            b"+" => node.any_level.as_deref(),
            b"#" => node.any_tail.as_deref(),
            name => node.child(name, &self.hasher),
        })?;
        node.subscribers.get(filter.group, address, &self.hasher)
    }

    pub fn remove(&mut self, filter: SubscriptionFilter<'_>, address: Address) {
        let root = if filter.filter.has_wildcard() { &mut self.wild } else { &mut self.exact };
        let hasher = &self.hasher;
        root.edit(&mut path(filter.filter), hasher, &|found| found.remove(filter.group, address, hasher));
    }

    /// Visits the subscribers of each filter that matches.
    #[inline]
    fn visit(&self, topic: TopicName<'_>, mut visit: impl FnMut(&Subscribers)) {
        let name = topic.as_bytes();
        if let Some(node) = self.exact.child(name, &self.hasher) {
            visit(&node.subscribers);
        }
        if !self.wild.is_empty() {
            self.wild.visit(Some(name), !topic.is_reserved(), &self.hasher, &mut visit);
        }
    }
}

impl Node {
    #[inline]
    fn is_empty(&self) -> bool {
        self.named.is_empty() && self.any_level.is_none() && self.any_tail.is_none() && self.subscribers.is_empty()
    }

    #[inline]
    fn child(&self, name: &[u8], hasher: &RandomState) -> Option<&Node> {
        if self.named.is_empty() {
            return None;
        }
        self.named.find(hasher.hash_one(name), |node| *node.name == *name).map(|node| &**node)
    }

    fn child_or_new(&mut self, step: &[u8], hasher: &RandomState) -> &mut Node {
        match step {
            b"+" => self.any_level.get_or_insert_default(),
            b"#" => self.any_tail.get_or_insert_default(),
            name => self
                .named
                .entry(hasher.hash_one(name), |node| *node.name == *name, |node| hasher.hash_one(&*node.name))
                .or_insert_with(|| Box::new(Node { name: name.into(), ..Node::default() }))
                .into_mut(),
        }
    }

    /// Changes the subscribers at the end of `path`, and prunes the nodes that this leaves empty.
    fn edit(&mut self, path: &mut dyn Iterator<Item = &[u8]>, hasher: &RandomState, change: &dyn Fn(&mut Subscribers)) {
        match path.next() {
            None => change(&mut self.subscribers),
            Some(step @ (b"+" | b"#")) => {
                let child = if step == b"+" { &mut self.any_level } else { &mut self.any_tail };
                child.take_if(|node| {
                    node.edit(path, hasher, change);
                    node.is_empty()
                });
            }
            Some(name) => {
                if let Ok(mut entry) = self.named.find_entry(hasher.hash_one(name), |node| *node.name == *name) {
                    entry.get_mut().edit(path, hasher, change);
                    if entry.get().is_empty() {
                        entry.remove();
                        shrink_if_sparse(&mut self.named, |node| hasher.hash_one(&*node.name));
                    }
                }
            }
        }
    }

    /// `rest` is the topic's remaining levels, or `None` past its last.
    fn visit(
        &self,
        rest: Option<&[u8]>,
        wildcards_match: bool,
        hasher: &RandomState,
        visit: &mut impl FnMut(&Subscribers),
    ) {
        if let Some(node) = self.any_tail.as_ref().filter(|_| wildcards_match) {
            visit(&node.subscribers);
        }
        let Some(rest) = rest else { return visit(&self.subscribers) };
        let (level, rest) = match rest.iter().position(|byte| *byte == b'/') {
            Some(slash) => (&rest[..slash], Some(&rest[slash + 1..])),
            None => (rest, None),
        };
        if let Some(node) = self.child(level, hasher) {
            node.visit(rest, true, hasher, visit);
        }
        if let Some(node) = self.any_level.as_ref().filter(|_| wildcards_match) {
            node.visit(rest, true, hasher, visit);
        }
    }
}
