//! One publisher: it waits for a request, and counts as fast as that says until it is stopped.

use std::sync::mpsc::Sender;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use weir_codec::{Ack, AckKind, Packet, PacketId, QoS, Reason, Version};

use super::{Dialect, GO_TOPIC, REQUEST_TOPICS, Request, TOTAL_TOPIC};
use crate::clock::{Clock, MILLISECOND, NEVER, Nanos};
use crate::net::{Endpoint, Solo};
use crate::units::nanos;

/// Mosquitto's default, which an MQTT 3 broker cannot announce.
const MOST_IN_FLIGHT: u64 = 20;
const MOST_PADDING: u64 = 1 << 20;
const SLICE: Nanos = 50 * MILLISECOND;

pub struct Publisher<'p> {
    pub instance: u64,
    pub endpoint: &'p Endpoint,
    pub version: Version,
    pub dialect: &'p Dialect,
    /// A burst ends after this, if no `stop` comes first.
    pub burst: Duration,
    pub is_gentle: bool,
    pub remark: &'p (dyn Fn(&str) + Sync),
}

/// It outlasts a connection.
#[derive(Default)]
struct State {
    unready: Option<Sender<()>>,
    request: Request,
    burst: Option<Burst>,
}

struct Burst {
    request: Request,
    next: u64,
    due_at: Nanos,
    ends_at: Nanos,
}

impl Publisher<'_> {
    /// Drops `unready` once it has subscribed, and connects again whenever it is dropped.
    pub fn serve(&self, unready: Sender<()>, is_over: &dyn Fn() -> bool) {
        let (clock, mut last_fault) = (Clock::start(), String::new());
        let mut state = State { unready: Some(unready), ..State::default() };
        while !is_over() {
            let fault = self.converse(clock, &mut state, is_over).err().map(|error| format!("{error:#}"));
            if let Some(fault) = fault {
                (std::mem::replace(&mut last_fault, fault.clone()) != fault).then(|| self.say(&fault));
                std::thread::sleep(Duration::from_millis(500));
            }
        }
    }

    fn say(&self, text: &str) {
        (self.remark)(&format!("pub-{:02}: {text}", self.instance));
    }

    fn converse(&self, clock: Clock, state: &mut State, is_over: &dyn Fn() -> bool) -> Result<()> {
        let mut solo = Solo::connect(self.endpoint, self.version, &format!("pub-{:02}", self.instance), clock)?;
        solo.subscribe(&format!("{}request/#", self.dialect.prefix))?;
        solo.settle()?;
        state.unready = None;
        let mut in_flight = 0;
        while !is_over() {
            let may_send = in_flight < MOST_IN_FLIGHT && !solo.is_backed_up();
            let due_at = state.burst.as_ref().filter(|_| may_send).map_or(NEVER, |it| it.due_at.min(it.ends_at));
            let (mut releases, slice) = (Vec::new(), if solo.is_backed_up() { MILLISECOND } else { SLICE });
            solo.receive(due_at.min(clock.now() + slice), |packet, now| {
                match packet {
                    Packet::Ack(ack) if ack.kind == AckKind::PubRec && !ack.notice.reason.is_failure() => {
                        releases.push(Ack::new(AckKind::PubRel, ack.packet_id, Reason::SUCCESS))
                    }
                    Packet::Ack(_) => in_flight = in_flight.saturating_sub(1),
                    Packet::Publish(it) => {
                        it.topic.into_iter().for_each(|to| self.obey(&to.to_string(), it.payload, state, now))
                    }
                    _ => {}
                }
                Ok(true)
            })?;
            releases.into_iter().try_for_each(|release| solo.send(Packet::Ack(release)))?;
            match &mut state.burst {
                Some(burst) if clock.now() >= burst.ends_at && in_flight == 0 => {
                    let topic = format!("{}{TOTAL_TOPIC}{:02}", self.dialect.prefix, self.instance);
                    solo.publish(&topic, burst.next.to_string().as_bytes(), false)?;
                    state.burst = None;
                }
                Some(burst) if clock.now() >= burst.ends_at => burst.due_at = NEVER,
                Some(burst) if may_send && clock.now() >= burst.due_at => in_flight += self.count(burst, &mut solo)?,
                _ => {}
            }
        }
        solo.disconnect();
        Ok(())
    }

    fn obey(&self, topic: &str, payload: &[u8], state: &mut State, now: Nanos) {
        let (topic, text) =
            (topic.strip_prefix(&self.dialect.prefix).unwrap_or(topic), String::from_utf8_lossy(payload));
        let Request { qos, delay_ms, size, instances } = &mut state.request;
        let fields = [(qos, 2), (delay_ms, 3_600_000), (size, MOST_PADDING), (instances, u64::MAX)];
        if let Some((_, (field, most))) = REQUEST_TOPICS.into_iter().zip(fields).find(|(known, _)| *known == topic) {
            match text.trim().parse().ok().filter(|number| *number <= most) {
                Some(number) => *field = number,
                None => self.say(&format!("{topic} is not a number up to {most}, and is ignored")),
            }
        } else if topic == GO_TOPIC && text.trim().eq_ignore_ascii_case("stop") {
            state.burst.iter_mut().for_each(|burst| burst.ends_at = burst.ends_at.min(now));
        } else if topic == GO_TOPIC && self.instance <= state.request.instances {
            let request = state.request;
            match request.objection().filter(|_| self.is_gentle) {
                Some(why) => self.say(&format!("a request is ignored: {why}, without --i-own-this-broker")),
                None => state.burst = Some(Burst { request, next: 0, due_at: now, ends_at: now + nanos(self.burst) }),
            }
        }
    }

    /// Returns how many more are in flight.
    fn count(&self, burst: &mut Burst, solo: &mut Solo) -> Result<u64> {
        let Request { qos, delay_ms, size, .. } = burst.request;
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let field = |name: &str| match name {
            "instance" => format!("{:02}", self.instance),
            "qos" => qos.to_string(),
            "delay" => delay_ms.to_string(),
            "size" => size.to_string(),
            "counter" => burst.next.to_string(),
            "millis" => since_epoch.as_millis().to_string(),
            "micros" => since_epoch.as_micros().to_string(),
            _ => "x".repeat(size as usize),
        };
        let (topic, payload) =
            (self.dialect.prefix.clone() + &self.dialect.topic.fill(field), self.dialect.payload.fill(field));
        let id = PacketId::MIN.saturating_add((burst.next % u64::from(u16::MAX)) as u16);
        let exchange = QoS::from_level(qos as u8).ok().filter(|_| qos > 0).map(|qos| (qos, id));
        solo.publish_at(&topic, payload.as_bytes(), exchange, false)?;
        (burst.next, burst.due_at) = (burst.next + 1, burst.due_at + delay_ms * MILLISECOND);
        Ok(exchange.is_some().into())
    }
}
