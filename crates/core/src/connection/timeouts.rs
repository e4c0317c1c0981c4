//! The deadlines of a connection, which share one timer. Each check closes the connection, or says when it is next due.

use std::time::Duration;

use weir_codec::Reason;

use super::{CloseReason, ConnectWait, Connection, PROGRESS_INTERVAL, Pause, Phase};
use crate::base::Instant;
use crate::broker::Env;
use crate::context::Context;
use crate::output::SocketState;

/// How long a packet may stay half-received without another byte, whatever the keepalive.
const LONGEST_SILENCE_IN_PACKET: Duration = Duration::from_secs(60);

/// A draining connection is closed once it has been silent for this long.
const LONGEST_SILENCE_IN_DRAIN: Duration = Duration::from_secs(1);

/// While others wait for memory, a half-received packet that holds more than this must keep arriving.
const WORTH_RECLAIMING: usize = 4 << 10;

/// A packet above [`WORTH_RECLAIMING`] is too slow if it would need more checks than this to arrive.
const MOST_CHECKS_PER_PACKET: usize = 16;

/// While others wait for memory, how long a write that makes no progress may keep a message in memory.
const LONGEST_STUCK_WRITE: Duration = Duration::from_secs(15);

/// When a deadline must next be checked, or why the connection must be closed.
pub type Check = Result<Instant, Box<CloseReason>>;

fn too_slow() -> Box<CloseReason> {
    CloseReason::new(Reason::QUOTA_EXCEEDED, "too slow while others wait for memory")
}

impl Connection {
    /// Checks every deadline after the connection's timer has fired. The caller sets the timer again.
    ///
    /// `drain_grace` is added to the time for which a draining connection may be silent. With `None`, a draining
    /// connection is not closed at this check.
    pub fn check_deadlines(&mut self, drain_grace: Option<Duration>, cx: &mut Context) -> Check {
        let env = &cx.env;
        Ok(self
            .check_drain(drain_grace, env)?
            .min(self.check_phase(env)?)
            .min(self.check_record_reservation(env)?)
            .min(self.check_input(env)?)
            .min(self.check_output(env)?))
    }

    /// One and a half times the keepalive after the last activity [MQTT-3.1.2-22].
    pub fn keepalive_deadline(&self) -> Instant {
        match self.negotiated.keepalive_secs {
            0 => Instant::NEVER,
            secs => self.last_activity + Duration::from_millis(u64::from(secs) * 1500),
        }
    }

    /// When a waiting CONNECT is refused. [`ConnectWait`] says how each of the waits without such a deadline ends.
    pub(super) fn connect_wait_deadline(&self, env: &Env) -> Instant {
        match (self.connect_wait(), self.waiting_connect()) {
            (
                Some(wait @ (ConnectWait::Ownership | ConnectWait::Reassignment | ConnectWait::Journal)),
                Some(connect),
            ) => connect.request.wait_start(wait).unwrap_or(env.now) + env.settings.connect_timeout,
            _ => Instant::NEVER,
        }
    }

    fn check_drain(&self, grace: Option<Duration>, env: &Env) -> Check {
        let Some(drain_deadline) = self.drain_deadline() else { return Ok(Instant::NEVER) };
        let silent_since = if self.is_paused() { env.now } else { self.last_activity };
        let Some(grace) = grace else { return Ok(env.now + PROGRESS_INTERVAL) };
        let deadline = drain_deadline.min(silent_since + LONGEST_SILENCE_IN_DRAIN + grace);
        if env.now < deadline { Ok(deadline) } else { Err(self.refusal_close_reason(env)) }
    }

    /// Checks the time for a CONNECT to arrive, then the time for it to be answered, and after that the keepalive.
    fn check_phase(&self, env: &Env) -> Check {
        let deadline = match self.phase {
            Phase::AwaitingConnect { since, .. } => since + env.settings.connect_timeout,
            Phase::Connecting { .. } => self.connect_wait_deadline(env),
            _ => self.keepalive_deadline(),
        };
        if env.now < deadline {
            return Ok(deadline);
        }
        match self.phase {
            Phase::AwaitingConnect { .. } => Err(CloseReason::silent("exceeded timeout (no CONNECT came)")),
            Phase::Connecting { wait, .. } => {
                let cause = format!("exceeded timeout (the broker could not answer its CONNECT: it waited for {wait})");
                Err(CloseReason::refusal(Reason::SERVER_BUSY, cause))
            }
            // The client's pings may be among the bytes that are not being read.
            _ if self.is_paused_by_broker() => Ok(env.now + PROGRESS_INTERVAL),
            _ => Err(CloseReason::new(Reason::KEEP_ALIVE_TIMEOUT, "exceeded timeout")),
        }
    }

    /// Closes a connection that has gone silent with a reservation for a TLS record, if others wait for memory.
    fn check_record_reservation(&self, env: &Env) -> Check {
        if !self.has_record_reservation() {
            return Ok(Instant::NEVER);
        }
        let is_silent = !self.is_paused_by_broker() && env.now - self.last_activity >= PROGRESS_INTERVAL;
        if is_silent && env.broker.is_memory_short(env.now) { Err(too_slow()) } else { Ok(env.now + PROGRESS_INTERVAL) }
    }

    /// Closes a connection whose half-received packet has stopped, or is too slow for the memory that it holds.
    fn check_input(&mut self, env: &Env) -> Check {
        let (is_connecting, has_reservation) = (self.connect_wait().is_some(), self.has_record_reservation());
        let Some(input) = &mut self.input else { return Ok(Instant::NEVER) };
        let is_overdue = env.now - self.last_activity >= LONGEST_SILENCE_IN_PACKET;
        match self.pause {
            // The broker does not read behind a waiting CONNECT, so a lack of progress is not the client's fault.
            _ if is_connecting => {}
            Some(Pause::InputMemory) if is_overdue => {
                return Err(CloseReason::new(Reason::QUOTA_EXCEEDED, "out of memory (no room came for its packet)"));
            }
            Some(Pause::UnreadReplies) => input.restart_progress_check(env.now),
            Some(_) => {}
            None if is_overdue => return Err(CloseReason::new(Reason::KEEP_ALIVE_TIMEOUT, "exceeded timeout")),
            None if env.now - input.checked_at < PROGRESS_INTERVAL => return Ok(input.checked_at + PROGRESS_INTERVAL),
            None => {
                let arrived = input.bytes().len() - input.checked_len;
                input.restart_progress_check(env.now);
                let is_slow = input.unfinished().is_some_and(|it| arrived < it.packet_len() / MOST_CHECKS_PER_PACKET);
                let is_worth_reclaiming = has_reservation || input.capacity() > WORTH_RECLAIMING;
                if is_slow && is_worth_reclaiming && env.broker.is_memory_short(env.now) {
                    return Err(too_slow());
                }
            }
        }
        Ok(env.now + PROGRESS_INTERVAL)
    }

    /// Frees the message of a zero-copy PUBLISH that the client does not read. If the journal does not have the message,
    /// that takes closing the connection, which is done only while others wait for memory.
    fn check_output(&mut self, env: &Env) -> Check {
        let is_blocked = self.output.socket == SocketState::Blocked;
        let Some(publish) = &mut self.output.zero_copy else { return Ok(Instant::NEVER) };
        match publish.unloaded() {
            Some(_) if publish.is_in_journal => return Ok(Instant::NEVER),
            // The packet can never be finished. The loss is counted when the message is due to be retransmitted.
            Some(_) => return Err(CloseReason::silent("the message that it stopped reading has left the store")),
            None => {}
        }
        if publish.is_in_journal && is_blocked {
            if env.now < publish.stalled_at() {
                return Ok(publish.stalled_at());
            } else if env.broker.budget.excess_over_half(0) > 0 || env.broker.is_memory_short(env.now) {
                publish.unload();
                return Ok(Instant::NEVER);
            }
        } else if env.now - publish.progressed_at >= LONGEST_STUCK_WRITE && env.broker.is_memory_short(env.now) {
            return Err(CloseReason::silent("not reading while others wait for memory"));
        }
        Ok(env.now + PROGRESS_INTERVAL)
    }
}
