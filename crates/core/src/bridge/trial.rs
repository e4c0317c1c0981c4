//! Tells a message that the peer cannot take from a link that breaks, and from a peer that takes nothing for now.
//!
//! An MQTT 3 peer refuses a message by hanging up. After that has happened twice with no progress, each connection first
//! proves itself with a ping, and then carries one message at a time. If the peer hangs up on the oldest, the suspect,
//! again and again, another message goes first as a control. Only a suspect that keeps failing where controls pass is
//! set aside. A link can break under a long message too, so a closing counts only on a connection that had already
//! lasted longer than the suspect then took to fail.

use std::time::Duration;

use weir_codec::{PacketId, Reason};

use crate::Instant;
use crate::message::Content;

const CLOSINGS_BEFORE_CONTROLS: u32 = 3;
/// A control that is like the suspect shows less, and may upset its topic's order, so it comes later.
const CLOSINGS_BEFORE_LIKE_CONTROLS: u32 = 8;
/// Until this many, the bridge dials again at once.
const HURRIED_CLOSINGS: u32 = 12;
/// A closing counts two straight after a control has passed, and one if that was on an earlier connection.
const POINTS_TO_CONVICT: u32 = 6;
const FIRST_WAIT_FOR_CONTROL: Duration = Duration::from_millis(250);
/// Covers the jitter of a fast link.
const LEAST_HOLD: Duration = Duration::from_millis(100);
/// The longest that other topics go ahead, on each connection, of a message that the peer has no room for.
const LONGEST_HOLD_FOR_ROOM: Duration = Duration::from_secs(8);
/// After a trial, the window widens by one with each acknowledgement up to this.
const END_OF_RAMP: usize = 32;

/// Who ended a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Parting {
    #[default]
    Other,
    /// The peer, perhaps over a message.
    Peer,
    /// The peer, which said that it can never take a message that it was sent.
    Named,
    /// This end, as the peer answers pings and no messages.
    Ignored,
    /// Either end, as the peer has said that it has no room for now.
    Full,
}

impl Parting {
    /// Whether the peer may have objected to something that it was sent.
    pub fn is_offence(self) -> bool {
        matches!(self, Self::Peer | Self::Named | Self::Ignored)
    }

    /// Going by the peer's DISCONNECT.
    pub fn for_reason(reason: Reason) -> Self {
        match reason {
            Reason::TOPIC_NAME_INVALID | Reason::PACKET_TOO_LARGE | Reason::PAYLOAD_FORMAT_INVALID => Self::Named,
            Reason::QUOTA_EXCEEDED => Self::Full,
            Reason::SERVER_BUSY
            | Reason::SERVER_SHUTTING_DOWN
            | Reason::KEEP_ALIVE_TIMEOUT
            | Reason::SESSION_TAKEN_OVER => Self::Other,
            _ => Self::Peer,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ruling {
    Send,
    Wait,
    /// It stays in the window unsent.
    Pass,
    SetAside,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Step {
    #[default]
    Ping,
    Suspect,
    Control {
        until: Instant,
    },
    Out {
        id: PacketId,
        /// `None` for a control.
        points: Option<u32>,
        since: Instant,
    },
}

#[derive(Default)]
struct Case {
    suspect: Option<PacketId>,
    topic: Box<[u8]>,
    len: usize,
    closings: u32,
    points: u32,
    has_control_passed: bool,
    failed_controls: usize,
    waits_in_vain: u32,
    /// The peer had no room for the suspect when it was last sent.
    is_full: bool,
    /// How long the next connection must last before the suspect goes.
    hold: Duration,
    connected: Instant,
    /// A control has passed on this connection.
    is_controlled: bool,
    step: Step,
    /// Since the repeats began: whether the suspect has been passed, and how many failed controls.
    passed: Option<usize>,
}

impl Case {
    /// A peer refuses a message for its topic or for its size.
    fn is_like(&self, content: &Content<'_>) -> bool {
        *self.topic == *content.topic.as_bytes() && content.len() >= self.len / 4 * 3
    }

    /// Only a single control may upset a topic's order, and only where there is something to find out.
    fn must_follow(&self, content: &Content<'_>) -> bool {
        match self.is_full || self.is_controlled {
            true => *self.topic == *content.topic.as_bytes(),
            false => self.closings < CLOSINGS_BEFORE_LIKE_CONTROLS && self.is_like(content),
        }
    }

    /// One that is like a suspect that has been set aside needs less proof.
    fn turn_to(&mut self, id: PacketId, content: &Content<'_>) {
        let is_like = self.points >= POINTS_TO_CONVICT && self.is_like(content);
        let (topic, len, step) = (content.topic.as_bytes().into(), content.len(), self.step);
        if is_like {
            (self.suspect, self.points) = (Some(id), POINTS_TO_CONVICT - 2);
            self.closings = self.closings.min(CLOSINGS_BEFORE_LIKE_CONTROLS);
        } else {
            let step = if matches!(step, Step::Control { .. }) { Step::Suspect } else { step };
            *self = Self { suspect: Some(id), topic, len, step, connected: self.connected, ..Self::default() };
        }
    }
}

#[derive(Default)]
pub struct Trial {
    case: Option<Box<Case>>,
    /// The most messages in flight.
    ramp: Option<usize>,
    has_sent: bool,
    has_progressed: bool,
    /// The last connection was closed on it with no progress.
    is_wary: bool,
}

impl Trial {
    /// Says whether the connection must answer a ping first.
    pub fn begin(&mut self, now: Instant) -> bool {
        (self.has_sent, self.has_progressed) = (false, false);
        let Some(case) = &mut self.case else { return false };
        (case.step, case.passed, case.connected, case.is_controlled) = (Step::Ping, None, now, false);
        true
    }

    pub fn is_open(&self) -> bool {
        self.case.is_some()
    }

    pub fn note_pong(&mut self, now: Instant) {
        if let Some(case) = self.case.as_mut().filter(|case| case.step == Step::Ping) {
            let wait = FIRST_WAIT_FOR_CONTROL * (1 << case.waits_in_vain.min(10));
            case.step = match case.closings >= CLOSINGS_BEFORE_CONTROLS {
                true if case.is_full => Step::Control { until: now + case.hold },
                true => Step::Control { until: (now + wait).max(case.connected + case.hold) },
                false => Step::Suspect,
            };
        }
    }

    /// `repeat` is the identifier of a message that has been sent before.
    #[inline]
    pub fn rule(&mut self, repeat: Option<PacketId>, content: &Content<'_>, in_flight: usize) -> Ruling {
        let Some(case) = &mut self.case else {
            return if self.ramp.is_some_and(|most| in_flight >= most) { Ruling::Wait } else { Ruling::Send };
        };
        match (case.step, case.passed, repeat) {
            (Step::Ping | Step::Out { .. }, ..) => Ruling::Wait,
            (_, None, None) => {
                self.acquit();
                Ruling::Send
            }
            (_, None, Some(id)) => {
                if case.suspect != repeat {
                    case.turn_to(id, content);
                }
                match case.step {
                    _ if case.points >= POINTS_TO_CONVICT => Ruling::SetAside,
                    Step::Control { .. } => {
                        case.passed = Some(0);
                        Ruling::Pass
                    }
                    _ => Ruling::Send,
                }
            }
            _ if case.must_follow(content) => repeat.map_or(Ruling::Wait, |_| Ruling::Pass),
            _ if case.is_controlled && case.failed_controls > 0 => Ruling::Wait,
            (_, Some(passed), Some(_)) if passed < case.failed_controls => {
                case.passed = Some(passed + 1);
                Ruling::Pass
            }
            _ => Ruling::Send,
        }
    }

    fn acquit(&mut self) {
        (self.case, self.ramp) = (None, Some(2));
    }

    #[inline]
    pub fn note_sent(&mut self, id: PacketId, now: Instant) {
        self.has_sent = true;
        if let Some(case) = &mut self.case {
            let points = u32::from(case.is_controlled) + u32::from(case.has_control_passed);
            case.step = Step::Out { id, points: (case.step == Step::Suspect).then_some(points), since: now };
        }
    }

    /// An exchange has ended. Says whether the repeats must begin again from the oldest.
    #[inline]
    pub fn note_finished(&mut self, id: PacketId, now: Instant) -> bool {
        self.has_progressed = true;
        self.ramp = self.ramp.map(|most| most + 1).filter(|most| *most < END_OF_RAMP);
        let Some(case) = &mut self.case else { return false };
        match case.step {
            Step::Out { id: out, points: Some(_), .. } if out == id => self.acquit(),
            Step::Out { id: out, points: None, .. } if out == id => {
                let until = case.connected + case.hold;
                case.step = if now < until { Step::Control { until } } else { Step::Suspect };
                (case.passed, case.has_control_passed, case.is_controlled) = (None, true, true);
                return true;
            }
            _ => {}
        }
        false
    }

    pub fn deadline(&self) -> Instant {
        match self.case.as_ref().map(|case| case.step) {
            Some(Step::Control { until }) => until,
            _ => Instant::NEVER,
        }
    }

    /// The suspect goes, even if no control has turned up. The repeats must begin again.
    pub fn stop_waiting(&mut self) {
        let Some(case) = &mut self.case else { return };
        (case.step, case.passed) = (Step::Suspect, None);
        if !case.is_controlled {
            case.failed_controls = 0;
            case.waits_in_vain += u32::from(!case.is_full);
        }
    }

    /// Says whether to dial again without the usual pause.
    pub fn end(&mut self, parting: Parting, has_unacknowledged: bool, now: Instant) -> bool {
        let Some(case) = &mut self.case else {
            let is_blamed = parting != Parting::Other && self.has_sent && has_unacknowledged;
            let is_again = std::mem::replace(&mut self.is_wary, is_blamed && !self.has_progressed) && self.is_wary;
            let opens = is_blamed && (is_again || self.ramp.is_some() || parting == Parting::Named);
            self.case = opens.then(Box::default);
            return opens;
        };
        let (points, sent) = match case.step {
            Step::Out { points, since, .. } if points.is_some() || !case.is_controlled => (points, since),
            Step::Ping => return false,
            // It has broken without the suspect, so that may have been the link's doing all along.
            _ => {
                (case.points, case.hold) = (0, Duration::ZERO);
                return false;
            }
        };
        match (parting, points) {
            (Parting::Other, _) => return false,
            (Parting::Full, _) => {
                let hold = FIRST_WAIT_FOR_CONTROL * (1 << case.closings.min(10));
                (case.points, case.hold) = (0, hold.min(LONGEST_HOLD_FOR_ROOM));
            }
            (_, None) => case.failed_controls += 1,
            (Parting::Named, Some(_)) => case.points = POINTS_TO_CONVICT,
            (Parting::Ignored, Some(points)) => case.points += points,
            (Parting::Peer, Some(points)) => {
                let (lasted, took) = (sent - case.connected, now - sent);
                case.points += if lasted >= took * 2 { points } else { 0 };
                case.hold = (took * 3).max(LEAST_HOLD);
            }
        }
        case.is_full = parting == Parting::Full;
        case.closings += 1;
        case.closings < HURRIED_CLOSINGS || case.points >= POINTS_TO_CONVICT
    }
}
