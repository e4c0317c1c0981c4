//! The matrix study's own protocol, in which an analyzer directs separate publishers by `request/#` and counts what
//! comes on `counter/#`. Either side works with anyone's counterpart. `docs/study-protocols.md` describes it.

mod analyzer;
mod pattern;
mod publisher;
mod tally;

use std::time::Duration;

pub use analyzer::{Analyzer, HEADER};
pub use pattern::Pattern;
pub use publisher::Publisher;

/// What the analyzer asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    pub qos: u64,
    pub delay_ms: u64,
    pub size: u64,
    pub instances: u64,
}

const REQUEST_TOPICS: [&str; 4] = ["request/qos", "request/delay", "request/messagesize", "request/instancecount"];
const GO_TOPIC: &str = "request/go";
/// Then the instance. It is this lab's addition, by which a publisher says how many it sent.
const TOTAL_TOPIC: &str = "report/sent/";

/// How topics and payloads are laid out.
#[derive(Clone)]
pub struct Dialect {
    pub prefix: String,
    pub topic: Pattern,
    pub payload: Pattern,
}

impl Request {
    /// Why this needs the user's word that the broker is theirs, if it does.
    pub fn objection(&self) -> Option<String> {
        let per_s = self.instances as f64 / Duration::from_millis(self.delay_ms).as_secs_f64();
        crate::broker::consent::objection_to_rate(per_s, per_s * self.size as f64)
    }
}
