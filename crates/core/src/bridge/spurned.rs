//! Keeps a retained message that the peer hangs up on from ending every connection, as each sends it again.

use std::collections::VecDeque;

use crate::context::Context;
use crate::message::Content;

const MOST_REMEMBERED: usize = 256;
const CLOSINGS_BEFORE_ACKNOWLEDGEMENTS: u8 = 2;

#[derive(Default)]
pub struct Spurned {
    fingerprints: VecDeque<u64>,
    /// Short connections in a row on which a retained message went at QoS 0.
    closings: u8,
}

fn fingerprint(content: &Content<'_>, cx: &Context) -> u64 {
    cx.broker.keyed_hash((content.topic.as_bytes(), content.payload))
}

impl Spurned {
    /// The message has been set aside.
    pub fn add(&mut self, content: &Content<'_>, cx: &Context) {
        if content.envelope.retain {
            self.fingerprints.truncate(MOST_REMEMBERED - 1);
            self.fingerprints.push_front(fingerprint(content, cx));
        }
    }

    #[inline]
    pub fn contains(&self, content: &Content<'_>, cx: &Context) -> bool {
        content.envelope.retain
            && !self.fingerprints.is_empty()
            && self.fingerprints.contains(&fingerprint(content, cx))
    }

    /// Only a message that waits for an answer can be put on trial.
    pub fn wants_acknowledgements(&self) -> bool {
        self.closings >= CLOSINGS_BEFORE_ACKNOWLEDGEMENTS
    }

    pub fn note_end(&mut self, is_short: bool, may_be_over_retained: bool) {
        self.closings = if is_short { self.closings.saturating_add(may_be_over_retained.into()) } else { 0 };
    }
}
