//! Tells a message that the peer cannot take from a link that breaks, and from a peer that takes nothing for now.
//!
//! An MQTT 3 peer refuses a message by hanging up. After that has happened twice with no progress, each connection first
//! proves itself with a ping, and then carries one message at a time. If the peer hangs up on the oldest, the suspect,
//! again and again, another message goes first as a control. Only a suspect that keeps failing where controls pass is
//! set aside.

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
}

impl Parting {
    /// Going by the peer's DISCONNECT.
    pub fn for_reason(reason: Reason) -> Self {
        match reason {
            Reason::TOPIC_NAME_INVALID | Reason::PACKET_TOO_LARGE | Reason::PAYLOAD_FORMAT_INVALID => Self::Named,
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
    Suspect {
        is_controlled: bool,
    },
    Control {
        until: Instant,
    },
    Out {
        id: PacketId,
        /// `None` for a control.
        points: Option<u32>,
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
    step: Step,
    /// Since the repeats began: whether the suspect has been passed, and how many failed controls.
    passed: Option<usize>,
}

impl Case {
    /// A peer refuses a message for its topic or for its size.
    fn is_like(&self, content: &Content<'_>) -> bool {
        *self.topic == *content.topic.as_bytes() && content.len() >= self.len / 4 * 3
    }

    /// One that is like a suspect that has been set aside needs less proof.
    fn turn_to(&mut self, id: PacketId, content: &Content<'_>) {
        let is_like = self.points >= POINTS_TO_CONVICT && self.is_like(content);
        let (topic, len, step) = (content.topic.as_bytes().into(), content.len(), self.step);
        if is_like {
            (self.suspect, self.points) = (Some(id), POINTS_TO_CONVICT - 2);
            self.closings = self.closings.min(CLOSINGS_BEFORE_LIKE_CONTROLS);
        } else {
            let step = if matches!(step, Step::Control { .. }) { Step::Suspect { is_controlled: false } } else { step };
            *self = Self { suspect: Some(id), topic, len, step, ..Self::default() };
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
    pub fn begin(&mut self) -> bool {
        (self.has_sent, self.has_progressed) = (false, false);
        self.case.as_mut().map(|case| (case.step, case.passed) = (Step::Ping, None)).is_some()
    }

    pub fn is_open(&self) -> bool {
        self.case.is_some()
    }

    pub fn note_pong(&mut self, now: Instant) {
        if let Some(case) = self.case.as_mut().filter(|case| case.step == Step::Ping) {
            case.step = match case.closings >= CLOSINGS_BEFORE_CONTROLS {
                true => Step::Control { until: now + FIRST_WAIT_FOR_CONTROL * (1 << case.waits_in_vain.min(10)) },
                false => Step::Suspect { is_controlled: false },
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
            _ if case.closings < CLOSINGS_BEFORE_LIKE_CONTROLS && case.is_like(content) => {
                repeat.map_or(Ruling::Wait, |_| Ruling::Pass)
            }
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
    pub fn note_sent(&mut self, id: PacketId) {
        self.has_sent = true;
        if let Some(case) = &mut self.case {
            let points = match case.step {
                Step::Suspect { is_controlled } => Some(u32::from(is_controlled) + u32::from(case.has_control_passed)),
                _ => None,
            };
            case.step = Step::Out { id, points };
        }
    }

    /// An exchange has ended. Says whether the repeats must begin again from the oldest.
    #[inline]
    pub fn note_finished(&mut self, id: PacketId) -> bool {
        self.has_progressed = true;
        self.ramp = self.ramp.map(|most| most + 1).filter(|most| *most < END_OF_RAMP);
        let Some(case) = &mut self.case else { return false };
        match case.step {
            Step::Out { id: out, points: Some(_) } if out == id => self.acquit(),
            Step::Out { id: out, points: None } if out == id => {
                (case.step, case.passed, case.has_control_passed) = (Step::Suspect { is_controlled: true }, None, true);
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

    /// No control has turned up, so the suspect goes without one. The repeats must begin again.
    pub fn stop_waiting(&mut self) {
        if let Some(case) = &mut self.case {
            (case.step, case.passed, case.failed_controls) = (Step::Suspect { is_controlled: false }, None, 0);
            case.waits_in_vain += 1;
        }
    }

    /// Says whether to dial again without the usual pause.
    pub fn end(&mut self, parting: Parting, has_unacknowledged: bool) -> bool {
        let Some(case) = &mut self.case else {
            let is_blamed = parting != Parting::Other && self.has_sent && has_unacknowledged;
            let is_again = std::mem::replace(&mut self.is_wary, is_blamed && !self.has_progressed) && self.is_wary;
            let opens = is_blamed && (is_again || self.ramp.is_some() || parting == Parting::Named);
            self.case = opens.then(Box::default);
            return opens;
        };
        let Step::Out { points, .. } = case.step else { return false };
        match (parting, points) {
            (Parting::Other, _) => return false,
            (Parting::Named, Some(_)) => case.points = POINTS_TO_CONVICT,
            (Parting::Peer, Some(points)) => case.points += points,
            (_, None) => case.failed_controls += 1,
        }
        case.closings += 1;
        case.closings < HURRIED_CLOSINGS || case.points >= POINTS_TO_CONVICT
    }
}
