//! A shard's bridges: their sessions, and when they dial. `uplink` has what is said on their connections.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use weir_codec::Reason;

use super::Shard;
use crate::Instant;
use crate::bridge::{BridgeSettings, Dial, Greeting, NO_LISTENER, Redial, Role, Rules, StartType, Uplink};
use crate::budget::Charge;
use crate::connection::{ConnectionId, Ending};
use crate::session::{NEVER_EXPIRES, SessionId};

/// Its own state, a long topic under its other name, and its values on `$SYS`.
const BRIDGE_COST: usize = 6 << 10;
const RULE_COST: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Waiting(Instant),
    /// A lazy one, until enough messages are queued.
    Dormant,
    Dialling,
    Greeting(ConnectionId),
    Connected(ConnectionId),
    Stopped,
}

pub(super) struct Bridge {
    pub settings: Arc<BridgeSettings>,
    /// From a reload, for when its connection ends.
    successor: Option<Arc<BridgeSettings>>,
    pub session: SessionId,
    pub state: State,
    /// `None` while its connection has it.
    uplink: Option<Box<Uplink>>,
    pub redial: Redial,
    /// Of the dial that is under way. There is never more than one.
    ticket: Option<u64>,
    /// When to look whether the first address is back.
    probe_due: Instant,
    /// The address that its greeting has been fitted to.
    greeted: usize,
    /// Since its last connection.
    failures: u64,
    /// See [`Role::is_fresh`]. It outlasts a clean session.
    pub is_fresh: bool,
    /// What it last put on `$SYS`.
    pub shown: Vec<String>,
    _charge: Charge,
}

impl Bridge {
    pub fn connection(&self) -> Option<ConnectionId> {
        match self.state {
            State::Greeting(id) | State::Connected(id) => Some(id),
            _ => None,
        }
    }
}

impl Shard {
    pub(super) fn bridge_of(&self, session: SessionId) -> usize {
        self.bridges.iter().position(|bridge| bridge.session == session).expect("an active role has a bridge")
    }

    pub(super) fn bridge_on(&self, id: ConnectionId) -> usize {
        self.bridges.iter().position(|bridge| bridge.connection() == Some(id)).expect("an uplink has a bridge")
    }

    pub(super) fn uplink_of(&mut self, at: usize) -> &mut Uplink {
        let bridge = &mut self.bridges[at];
        let holder = match bridge.connection() {
            Some(id) => &mut self.connections[id].uplink,
            None => &mut bridge.uplink,
        };
        holder.as_mut().expect("a bridge or its connection has the uplink")
    }

    /// Brings this shard's bridges in line with the roster, at the start and after a reload.
    pub(crate) fn post_bridges(&mut self) {
        let (broker, shard) = (Arc::clone(&self.cx.broker), self.cx.shard);
        let posted: Vec<_> = {
            let roster = broker.roster();
            let own = roster.postings.iter().filter(|posting| broker.home_of(&posting.client_id) == shard);
            own.map(|posting| (posting.client_id.clone(), Arc::clone(&posting.settings))).collect()
        };
        let is_same = |shard: &Self, at: usize, (client_id, settings): &(Box<str>, Arc<BridgeSettings>)| {
            let bridge = &shard.bridges[at];
            bridge.settings.name == settings.name && shard.sessions[bridge.session].client_id == *client_id
        };
        let mut retired = Vec::new();
        for at in (0..self.bridges.len()).rev() {
            if !posted.iter().any(|posting| is_same(self, at, posting)) {
                retired.push(self.retire_bridge(at));
            }
        }
        for posting in posted {
            match (0..self.bridges.len()).find(|at| is_same(self, *at, &posting)) {
                Some(at) => self.reload_bridge(at, posting.1),
                None => self.start_bridge(&posting.0, posting.1),
            }
        }
        retired.into_iter().for_each(|session| self.review_orphan(session));
    }

    fn start_bridge(&mut self, client_id: &str, settings: Arc<BridgeSettings>) {
        if let Some(id) = self.session_of(client_id).and_then(|old| self.sessions[old].connection) {
            self.close(id, &Ending::new(Reason::SESSION_TAKEN_OVER, "session taken over by a bridge"));
        }
        let kept = self.session_of(client_id);
        if kept.is_some() && client_id != settings.local_client_id {
            log!(self.cx, Notice, "Bridge {} keeps the session that it had as {client_id:.200}.", settings.name);
        }
        let filters = settings.rules.0.iter().map(|rule| rule.local_filter().as_bytes().len() * 2 + RULE_COST);
        let bridge = Bridge {
            _charge: self.cx.account.charge(BRIDGE_COST + filters.sum::<usize>()),
            session: kept.unwrap_or_else(|| self.create_bridge_session(client_id)),
            uplink: Some(Uplink::new(Arc::clone(&settings))),
            settings: Arc::clone(&settings),
            successor: None,
            state: State::Stopped,
            redial: Redial::default(),
            ticket: None,
            probe_due: Instant::NEVER,
            greeted: 0,
            failures: 0,
            is_fresh: kept.is_none_or(|kept| self.sessions[kept].is_fresh()),
            shown: Vec::new(),
        };
        self.bridges.push(bridge);
        self.configure_bridge(self.bridges.len() - 1, settings);
    }

    fn create_bridge_session(&mut self, client_id: &str) -> SessionId {
        self.cx.broker.clients.take(1);
        self.create_session(client_id)
    }

    /// It must have no connection.
    fn configure_bridge(&mut self, at: usize, settings: Arc<BridgeSettings>) {
        let bridge = &mut self.bridges[at];
        let mut uplink = Uplink::new(Arc::clone(&settings));
        uplink.unreleased = bridge.uplink.take().and_then(|old| old.unreleased);
        (bridge.uplink, bridge.settings, bridge.successor) = (Some(uplink), settings, None);
        (bridge.redial, bridge.ticket, bridge.greeted, bridge.failures) = (Redial::default(), None, 0, 0);
        self.sessions[bridge.session].restart_ids();
        self.sessions[bridge.session].set_neighbour(0);
        self.fit_session(at);
        self.announce_state(at, false);
        self.wait(at, Duration::ZERO);
    }

    fn fit_session(&mut self, at: usize) {
        let Bridge { settings, session, is_fresh, .. } = &self.bridges[at];
        let (session, cx) = (&mut self.sessions[*session], &mut self.cx);
        session.cancel_will(cx);
        let name = settings.name.as_str().into();
        session.role = Some(Box::new(Role { name, is_active: true, is_fresh: *is_fresh, ..Role::default() }));
        session.expiry_secs = if settings.local_clean_start { 0 } else { NEVER_EXPIRES };
        session.log_in(NO_LISTENER, None, cx);
        session.record_head(cx);
        if !settings.local_clean_start {
            session.enter_journal(cx);
        }
        session.follow_rules(&settings.rules, false, cx);
    }

    fn reload_bridge(&mut self, at: usize, settings: Arc<BridgeSettings>) {
        let bridge = &mut self.bridges[at];
        bridge.successor = (settings.reloads_at_once || settings != bridge.settings).then(|| Arc::clone(&settings));
        match bridge.connection() {
            Some(id) if settings.reloads_at_once => self.close(id, &Ending::routine("its options are reloaded")),
            Some(_) if bridge.successor.is_some() => {
                log!(self.cx, Notice, "Bridge {} takes its new options when it next connects.", settings.name);
            }
            None if bridge.successor.is_some() => self.configure_bridge(at, settings),
            _ => {}
        }
    }

    /// Returns its session.
    fn retire_bridge(&mut self, at: usize) -> SessionId {
        self.bridges[at].successor = None;
        self.bridges[at].connection().inspect(|id| self.close(*id, &Ending::routine("it is no longer configured")));
        self.withdraw_bridge(at);
        let session = self.bridges.remove(at).session;
        self.sessions[session].role.iter_mut().for_each(|role| role.is_active = false);
        session
    }

    /// What was acknowledged for a bridge that is gone stays, in case it comes back, but no more is added.
    pub(super) fn review_orphan(&mut self, id: SessionId) {
        let (session, cx) = (&mut self.sessions[id], &mut self.cx);
        let Some(name) = session.role.as_ref().filter(|role| !role.is_active).map(|role| role.name.clone()) else {
            return;
        };
        session.follow_rules(&Rules::default(), false, cx);
        session.set_on_call(false, cx);
        match session.backlog().messages {
            count @ 1.. if session.expiry_secs > 0 => log!(
                cx,
                Warning,
                "Warning: bridge {name:.200} is no longer configured, and its {count} messages are kept. A bridge \
                 with local_clientid {:.200} sends them, and a clean session with that id discards them.",
                session.client_id
            ),
            _ => self.end_session(id),
        }
    }

    fn wait(&mut self, at: usize, pause: Duration) {
        let bridge = &mut self.bridges[at];
        (bridge.state, bridge.probe_due) = (State::Waiting(self.cx.now + pause), Instant::NEVER);
        let session = &mut self.sessions[bridge.session];
        session.set_on_call(bridge.settings.start_type == StartType::Lazy, &mut self.cx);
        session.review_by(self.cx.now + pause, &mut self.cx);
    }

    pub(super) fn review_bridge(&mut self, at: usize) {
        let (bridge, now) = (&mut self.bridges[at], self.cx.now);
        let session = &mut self.sessions[bridge.session];
        let is_lazy = bridge.settings.start_type == StartType::Lazy;
        let has_work = session.queued_messages() >= bridge.settings.threshold || session.has_exchanges();
        match bridge.state {
            State::Waiting(due) if now < due => session.review_by(due, &mut self.cx),
            State::Waiting(_) | State::Dormant if is_lazy && !has_work => bridge.state = State::Dormant,
            State::Waiting(_) | State::Dormant => {
                bridge.state = State::Dialling;
                let address = bridge.redial.address;
                if bridge.failures < bridge.settings.addresses.len() as u64 {
                    let (name, remote) = (&bridge.settings.name, &bridge.settings.addresses[address]);
                    log!(self.cx, Notice, "Connecting bridge {name} ({remote})");
                }
                self.dial(at, address);
                if self.bridges[at].settings.local_clean_start && !is_lazy {
                    self.renew_session(at);
                }
            }
            State::Connected(_) if now < bridge.probe_due => session.review_by(bridge.probe_due, &mut self.cx),
            State::Connected(_) if bridge.ticket.is_none() => self.dial(at, 0),
            _ => {}
        }
        self.show_bridge_state(at);
    }

    fn dial(&mut self, at: usize, address: usize) {
        let (bridge, shard) = (&mut self.bridges[at], self.cx.shard);
        self.tickets += 1;
        (bridge.ticket, bridge.probe_due) = (Some(self.tickets), Instant::NEVER);
        self.dials.push(Dial { shard, bridge: Arc::clone(&bridge.settings), address, ticket: self.tickets });
    }

    /// Discards what a clean session has gathered.
    fn renew_session(&mut self, at: usize) {
        let old = self.bridges[at].session;
        let (client_id, memory) = (self.sessions[old].client_id.clone(), self.sessions[old].take_memory());
        if self.sessions[old].backlog().messages > 0 {
            self.end_session(old);
            self.bridges[at].session = self.create_bridge_session(&client_id);
            self.fit_session(at);
        }
        self.sessions[self.bridges[at].session].inherit(memory, &mut self.cx);
    }

    pub(super) fn plan_probe(&mut self, at: usize) {
        let bridge = &mut self.bridges[at];
        if let Some(interval) = bridge.redial.probe_interval(&bridge.settings) {
            bridge.probe_due = self.cx.now + interval;
            self.sessions[bridge.session].review_by(bridge.probe_due, &mut self.cx);
        }
    }

    /// Takes the peer's address or the reason for a failure. Returns the connection that the socket is to serve, or
    /// `None` to have it closed.
    pub fn take_dialled(&mut self, dial: &Dial, result: Result<SocketAddr, String>) -> Option<ConnectionId> {
        let at = self.bridges.iter().position(|bridge| bridge.ticket == Some(dial.ticket))?;
        self.bridges[at].ticket = None;
        let address = match (self.bridges[at].state, result) {
            (State::Connected(id), Ok(address)) => {
                let has_successor = self.bridges[at].successor.is_some();
                self.close(id, &Ending::routine("its first address is back"));
                self.bridges[at].redial.return_to_first();
                Some(address).filter(|_| !has_successor)?
            }
            (State::Dialling, Ok(address)) => address,
            (State::Dialling, Err(cause)) => {
                self.fail(at, &cause);
                return None;
            }
            _ => {
                self.plan_probe(at);
                return None;
            }
        };
        let bridge = &mut self.bridges[at];
        let mut uplink = bridge.uplink.take().expect("it has no connection");
        if std::mem::replace(&mut bridge.greeted, dial.address) != dial.address {
            uplink.greeting = Greeting::new(&bridge.settings);
            self.sessions[bridge.session].set_neighbour(0);
        }
        self.sessions[bridge.session].set_on_call(true, &mut self.cx);
        let id = self.open_uplink(uplink, address);
        self.bridges[at].state = State::Greeting(id);
        Some(id)
    }

    fn random(&mut self) -> u64 {
        self.tickets += 1;
        self.cx.broker.keyed_hash((self.cx.shard, self.tickets))
    }

    /// A try has not led to a connection. A long outage is logged ever more seldom, to spare the log's flash.
    fn fail(&mut self, at: usize, cause: &str) {
        let (random, settings) = (self.random(), Arc::clone(&self.bridges[at].settings));
        let remote = &settings.addresses[self.bridges[at].redial.address];
        let error = format!("cannot connect to {remote}: {cause}");
        let is_new = std::mem::replace(&mut self.uplink_of(at).last_error, error.clone()) != error;
        let bridge = &mut self.bridges[at];
        let pause = bridge.redial.after_failure(&settings, random);
        bridge.failures += 1;
        let count = bridge.failures;
        if count.is_power_of_two() || (is_new && (count <= 16 || settings.addresses.len() == 1)) {
            log!(self.cx, Error, "Error: bridge {} {error} (try {count}).", settings.name);
        }
        self.redial_after(at, pause, pause > Duration::ZERO);
    }

    fn redial_after(&mut self, at: usize, pause: Duration, has_had_its_turn: bool) {
        let bridge = &mut self.bridges[at];
        if let Some(settings) = bridge.successor.take() {
            self.configure_bridge(at, settings);
        } else if bridge.settings.start_type == StartType::Once && has_had_its_turn {
            bridge.state = State::Stopped;
            self.sessions[bridge.session].set_on_call(false, &mut self.cx);
            log!(self.cx, Notice, "Bridge {} has start_type once, and does not connect again.", bridge.settings.name);
        } else {
            self.wait(at, pause);
        }
        self.show_bridge(at);
    }

    /// Its connection has been closed, and its session detached.
    pub(super) fn lose_uplink(&mut self, at: usize, mut uplink: Box<Uplink>, ending: &Ending) {
        let (random, bridge) = (self.random(), &mut self.bridges[at]);
        let (settings, contact) = (Arc::clone(&bridge.settings), std::mem::take(&mut uplink.contact));
        let was_connected = matches!(std::mem::replace(&mut bridge.state, State::Stopped), State::Connected(_));
        let has_unacknowledged = self.sessions[bridge.session].backlog().messages > 0;
        let (now, is_offence) = (self.cx.now, contact.parting.is_offence());
        let is_hurried = was_connected && uplink.trial.end(contact.parting, has_unacknowledged, now);
        if was_connected {
            uplink.greeting.note_end(is_offence && !contact.has_progressed && contact.has_open_requests());
            let is_short = now - contact.began < uplink.watchdog.keepalive();
            uplink.spurned.note_end(is_short, is_offence && contact.has_retained_at_qos0);
            // A peer that takes offence at an unknown identifier is left as it is.
            let is_unmoved = |ids: &mut RangeInclusive<u16>| is_offence && *ids.start() == contact.first_unreleased;
            bridge.is_fresh &= uplink.unreleased.take_if(is_unmoved).is_none();
        }
        if contact.has_answered {
            bridge.redial.note_served();
        }
        let remote = &settings.addresses[bridge.redial.address];
        if !ending.is_routine && was_connected {
            uplink.last_error = format!("lost its connection to {remote}: {}", ending.cause);
            log!(self.cx, Warning, "Warning: bridge {} {}.", settings.name, uplink.last_error);
        } else if ending.is_routine {
            log!(self.cx, Notice, "Bridge {} has closed its connection to {remote}: {}.", settings.name, ending.cause);
        }
        (bridge.uplink, bridge.ticket) = (Some(uplink), None);
        if was_connected {
            bridge.failures = 0;
            self.announce_state(at, false);
        }
        match (ending.is_routine, was_connected) {
            (true, _) => self.redial_after(at, Duration::ZERO, false),
            (false, false) => self.fail(at, &ending.cause),
            (false, true) if !contact.has_answered && settings.addresses.len() > 1 && !settings.round_robin => {
                let pause = self.bridges[at].redial.after_silence(&settings, random);
                self.redial_after(at, pause, true);
            }
            (false, true) => {
                let pause = self.bridges[at].redial.after_loss(&settings, now - contact.began, random);
                self.redial_after(at, if is_hurried { pause.min(Redial::HURRIED_PAUSE) } else { pause }, true);
            }
        }
    }

    pub(super) fn stop_bridges(&mut self) {
        for at in 0..self.bridges.len() {
            self.bridges[at].successor = None;
            self.bridges[at]
                .connection()
                .inspect(|id| self.close(*id, &Ending::routine("the broker is shutting down")));
        }
        for bridge in std::mem::take(&mut self.bridges) {
            self.sessions[bridge.session].role.iter_mut().for_each(|role| role.is_active = false);
        }
        self.dials.clear();
    }
}
