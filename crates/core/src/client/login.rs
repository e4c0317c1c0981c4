//! Asks the plugins whether a client may connect, at its CONNECT and again after each reload.

use std::sync::Arc;

use weir_codec::{Reason, TopicName};

use super::close::{client_hung_up, close_client};
use crate::auth::{
    AccessWaiter, Action, Approval, Credentials, Denial, GrantState, Login, LoginCheck, LoginJob, LoginQuery,
    LoginStatus, Plugin, Verdict,
};
use crate::base::{ConnectionId, Instant, SessionId, Stat};
use crate::broker::Env;
use crate::connection::{CloseReason, ConnectRequest, ConnectWait, Connection, Peer};
use crate::context::Context;
use crate::memory::{ShedClass, Tier};
use crate::publish::{Router, try_make_room};
use crate::session::{Clients, Session};
use crate::settings::Settings;

/// How far the login of a CONNECT has come, if it has not been denied.
pub(super) enum LoginProgress {
    /// Holds the login for the client's session, with its listener's rules.
    Allowed(Option<Arc<Login>>),
    /// Another thread is checking the login.
    Checking,
}

/// Decides the login of a CONNECT, or starts the check that will decide it.
pub(super) fn authenticate(
    id: ConnectionId,
    request: &mut ConnectRequest,
    clients: &mut Clients,
    cx: &mut Context,
) -> Result<LoginProgress, Box<CloseReason>> {
    let (credentials, peer) = (request.credentials(), clients.connections[id].peer);
    let listener = peer.listener;
    match cx.env.settings.security_of(listener).login_status(credentials, None, request.login_check.as_deref()) {
        LoginStatus::Allowed(approval) => Ok(LoginProgress::Allowed(request.to_login(approval).with_listener_rules(
            request.client_id(),
            listener,
            &cx.env.settings,
        ))),
        LoginStatus::Denied(denial) => Err(login_denied(&denial, credentials.username, &cx.env.settings)),
        LoginStatus::AwaitsAnswer => Ok(LoginProgress::Checking),
        LoginStatus::NeedsCheck(query) => {
            if !try_make_room(LoginCheck::cost(credentials), Tier::Client, ShedClass::Low, clients, cx) {
                return Err(CloseReason::refusal(Reason::SERVER_BUSY, "out of memory (no room to check a login)"));
            }
            request.login_check = Some(start_check(id, peer, credentials, query, cx));
            Ok(LoginProgress::Checking)
        }
    }
}

/// The verdict on a will's topic, if that could be pending when the will is due: because a plugin has to fetch it, or
/// because it depends on a token, which an offline session does not keep. A will cannot wait then, so it is checked now.
/// Other rules are applied only when the will is due, and count as [`Verdict::Allow`] here.
pub(super) fn fetch_will_verdict(
    id: ConnectionId,
    listener: u16,
    login: Option<&Login>,
    topic: TopicName<'_>,
    env: &Env,
) -> Verdict {
    let may_be_pending = |login: &&Login| {
        let offline_rules = |plugin| Plugin::rules_for(Arc::clone(plugin), login.names(), GrantState::Unknown);
        login.may_be_pending()
            || env.settings.security_of(listener).plugins.iter().filter_map(offline_rules).any(|it| it.may_be_pending())
    };
    let Some(login) = login.filter(may_be_pending) else { return Verdict::Allow };
    let mounted = [login.mount_point.as_deref().unwrap_or_default().as_bytes(), topic.as_bytes()].concat();
    login.check(Action::Publish, &mounted, Some(AccessWaiter::Connection(env.shard, id)))
}

/// When the token with which the session's client logged in expires.
pub(super) fn login_expiry(session: &Session) -> Instant {
    session.login().map_or(Instant::NEVER, Login::expires)
}

/// Returns when the session's login expires, or why its connection must be closed if it has expired.
pub fn check_login_expiry(session: &Session, now: Instant) -> Result<Instant, Box<CloseReason>> {
    let expires = login_expiry(session);
    if now < expires {
        Ok(expires)
    } else {
        Err(CloseReason::new(Reason::MAXIMUM_CONNECT_TIME, "its token has expired"))
    }
}

/// Has the next flush send a query to another thread. Dropping the returned check cancels it.
fn start_check(
    id: ConnectionId,
    peer: Peer,
    credentials: Credentials<'_>,
    query: LoginQuery,
    cx: &mut Context,
) -> Arc<LoginCheck> {
    let check = LoginCheck::new(credentials, peer.ip, query, &cx.memory.account);
    cx.out.login_jobs.push(LoginJob::new(&check, cx.env.shard, id));
    check
}

/// Puts a session under the current ACL and mount point, and disconnects its client if that could no longer log in.
/// A client whose login needs a new check stays connected until the answer comes, and this is then called again.
pub fn recheck_login(id: SessionId, router: &mut Router, clients: &mut Clients, cx: &mut Context) {
    let session = &clients.sessions[id];
    // A session with an owner is a bridge's own, which has no client to log in.
    if session.has_owner() {
        return;
    }
    let (listener, connection) = (session.listener(), session.connection);
    let mut login = session.login().cloned().unwrap_or_default();
    let refusal = connection.and_then(|connection| {
        match recheck_credentials(
            &mut clients.connections[connection],
            login.credentials(&session.client_id),
            login.approval.as_ref(),
            cx,
        ) {
            Ok(approval) => {
                login.approval = approval;
                login.is_from_connect = true;
                clients.connections[connection].set_timer(login.expires(), &mut cx.out);
                None
            }
            Err(denial) => Some((connection, login_denied(&denial, login.username.as_deref(), &cx.env.settings))),
        }
    });
    let session = &mut clients.sessions[id];
    let login = login.with_listener_rules(&session.client_id, listener, &cx.env.settings);
    // A will whose verdict is pending is published, so one that the old rules deny must not pass to such rules.
    if login.as_ref().is_some_and(|login| login.may_be_pending())
        && let (Some(old), Some(will)) = (session.login(), session.will())
        && old.check(Action::Publish, will.message.topic_bytes(), None) == Verdict::Deny
    {
        session.cancel_will(cx);
    }
    session.set_login(listener, login, cx);
    if let Some((connection, refusal)) = refusal {
        close_client(connection, &refusal, router, clients, cx);
    }
}

/// Asks the plugins about a connected client. Returns what now allows its login, or the cause of a denial.
fn recheck_credentials(
    connection: &mut Connection,
    credentials: Credentials<'_>,
    approval: Option<&Approval>,
    cx: &mut Context,
) -> Result<Option<Approval>, Denial> {
    let (id, peer, listener) = (connection.id, connection.peer, connection.peer.listener);
    if credentials.has_tls_identity != cx.env.settings.listeners[usize::from(listener)].uses_tls_identity {
        return Err("the listener now takes user names from elsewhere".into());
    }
    let check = connection.login_recheck().expect("a session's connection is connected");
    match cx.env.settings.security_of(listener).login_status(credentials, approval, check.as_deref()) {
        LoginStatus::Allowed(approval) => {
            *check = None;
            return Ok(approval);
        }
        LoginStatus::Denied(denial) => return Err(denial),
        // The check keeps its place in the queue, or frequent reloads could put it off for ever.
        LoginStatus::AwaitsAnswer => {}
        LoginStatus::NeedsCheck(query) => *check = Some(start_check(id, peer, credentials, query, cx)),
    }
    Ok(approval.cloned())
}

/// Whether the connection's CONNECT waits for a login check that has no answer yet.
pub fn is_awaiting_login(connection: &Connection) -> bool {
    let check = connection.waiting_connect().and_then(|connect| connect.request.login_check.as_ref());
    connection.connect_wait() == Some(ConnectWait::Login) && check.is_some_and(|check| check.answer().is_none())
}

/// See [`crate::Shard::receive_before_hang_up`].
pub fn receive_before_hang_up(
    id: ConnectionId,
    bytes: &[u8],
    is_all: bool,
    router: &mut Router,
    clients: &mut Clients,
    cx: &mut Context,
) {
    let Some(connection) = clients.connections.get_mut(id).filter(|it| it.connect_wait().is_some()) else { return };
    cx.out.stats[Stat::BytesReceived] += bytes.len() as u64;
    connection.append_input(bytes, cx);
    if is_all && connection.unprocessed_publishes() == 0 {
        client_hung_up(id, None, router, clients, cx);
    }
}

/// Disconnects a client whose certificate or pre-shared key a reload has made invalid.
pub fn close_unauthorised(id: ConnectionId, cause: &str, router: &mut Router, clients: &mut Clients, cx: &mut Context) {
    let Some(connection) = clients.connections.get(id) else { return };
    let close_reason = match connection.session() {
        Some(session) => not_authorised(cause, clients.sessions[session].username(), &cx.env.settings),
        // The client may not have sent CONNECT yet, and no CONNACK may come before that.
        None => CloseReason::silent(not_authorised(cause, None, &cx.env.settings).cause),
    };
    close_client(id, &close_reason, router, clients, cx);
}

fn login_denied(denial: &Denial, username: Option<&str>, settings: &Settings) -> Box<CloseReason> {
    if !denial.is_failure {
        return not_authorised(&denial.cause, username, settings);
    }
    let (cause, username) = (&denial.cause, username_for_log(username, settings));
    CloseReason::refusal(Reason::NOT_AUTHORIZED, format!("its login could not be checked ({cause}{username})"))
}

/// The pattern for fail2ban in docs/reference/security.md matches this text. It allows no quote or bracket in the cause.
pub(super) fn not_authorised(cause: &str, username: Option<&str>, settings: &Settings) -> Box<CloseReason> {
    let (cause, username) = (cause.replace(['\'', '(', ')'], ""), username_for_log(username, settings));
    CloseReason::refusal(Reason::NOT_AUTHORIZED, format!("not authorised ({cause}{username})"))
}

/// The end of a log line that names a user, or nothing. The name comes last and is escaped, so that it cannot pose as
/// the address or the cause.
pub(super) fn username_for_log(username: Option<&str>, settings: &Settings) -> String {
    let username = username.map(|name| settings.shown_username(name));
    username.map(|name| format!(", u'{}'", format!("{name:.200}").escape_debug())).unwrap_or_default()
}
