//! Decides whether a client is who it says, at CONNECT and again after a reload. Another thread does the hashing.

use std::sync::Arc;

use weir_codec::{Connect, Reason};

use super::pauses::Stop;
use super::{Io, Shard};
use crate::ListenerSettings;
use crate::access::{Login, Security};
use crate::budget::Tier;
use crate::connection::{Attempt, ConnectionId, Ending, Pause};
use crate::session::{Class, SessionId};

enum Standing<'s> {
    Admitted,
    Refused(&'static str),
    /// It depends on the password, unless the user is unknown.
    Unproven {
        hash: &'s Arc<str>,
        is_known: bool,
    },
}

fn standing<'s>(login: &Login, security: &'s Security) -> Standing<'s> {
    match (&login.username, &security.passwords) {
        _ if login.is_vouched => Standing::Admitted,
        (Some(_), Some(_)) if login.password.is_none() => Standing::Refused("no password"),
        (Some(username), Some(passwords)) => match (passwords.hash_of(username), passwords.decoy()) {
            (Some(hash), _) if login.hash.as_ref() == Some(hash) => Standing::Admitted,
            (Some(hash), _) => Standing::Unproven { hash, is_known: true },
            (None, Some(hash)) => Standing::Unproven { hash, is_known: false },
            (None, None) => Standing::Refused("unknown user"),
        },
        // With no password to check, a user name proves nothing.
        _ if security.allow_anonymous => Standing::Admitted,
        (Some(_), None) => Standing::Refused("there is no password_file, and allow_anonymous is false"),
        (None, _) => Standing::Refused("allow_anonymous is false"),
    }
}

/// The name comes last and is escaped, so that it cannot pose as the address or the reason.
pub(super) fn shown_name(username: Option<&str>) -> String {
    username.map(|name| format!(", u'{}'", format!("{name:.200}").escape_debug())).unwrap_or_default()
}

pub(super) fn not_authorised(why: &str, username: Option<&str>) -> Box<Ending> {
    Ending::refusal(Reason::NOT_AUTHORIZED, format!("not authorised ({why}{})", shown_name(username)))
}

impl Shard {
    /// What the client says of itself, or what its certificate or key says in place of that.
    pub(super) fn claimed_login(&self, id: ConnectionId, connect: &Connect<'_>, listener: &ListenerSettings) -> Login {
        if listener.needs_vouched_name {
            let username = self.connections[id].claim.as_ref().and_then(|claim| claim.vouched_name.clone());
            return Login { is_vouched: username.is_some(), username, ..Login::default() };
        }
        Login {
            username: connect.username.map(Into::into),
            password: connect.password.map(Into::into),
            ..Login::default()
        }
    }

    /// Pauses the connection while its password is checked. Its CONNECT is then taken again.
    pub(super) fn authenticate(
        &mut self,
        id: ConnectionId,
        login: &mut Login,
        security: &Security,
    ) -> Result<(), Stop> {
        let refuse = |why| Err(Stop::End(not_authorised(why, login.username.as_deref())));
        let (hash, is_known) = match standing(login, security) {
            Standing::Admitted => return Ok(()),
            Standing::Refused(why) => return refuse(why),
            Standing::Unproven { hash, is_known } => (hash, is_known),
        };
        let attempt = self.connections[id].claim.as_ref().and_then(|claim| claim.attempt.as_ref());
        match attempt.filter(|attempt| attempt.hash == *hash).and_then(|attempt| attempt.is_match.get()) {
            Some(_) if !is_known => refuse("unknown user"),
            Some(false) => refuse("wrong password"),
            Some(true) => {
                login.hash = Some(Arc::clone(hash));
                Ok(())
            }
            None => {
                let password = login.password.as_deref().unwrap_or_default();
                if !self.find_room(Attempt::cost(password), Tier::Client, Class::Low) {
                    return Err(Ending::refusal(Reason::SERVER_BUSY, "out of memory (no room to check a login)").into());
                }
                self.begin_attempt(id, hash, password);
                Err(Stop::Pause(Pause::Login))
            }
        }
    }

    fn begin_attempt(&mut self, id: ConnectionId, hash: &Arc<str>, password: &[u8]) {
        self.connections[id].claim.get_or_insert_default().attempt =
            Some(Attempt::begin(hash, password, id, &mut self.cx));
    }

    pub(super) fn take_verdict(&mut self, id: ConnectionId, io: &mut impl Io) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        match connection.session() {
            Some(session) => self.review_login(session),
            None if connection.pause.take_if(|pause| *pause == Pause::Login).is_some() => self.resume(id, io),
            None => {}
        }
    }

    /// Puts a session under the current rules, and disconnects a client that could no longer log in. One whose hash
    /// has changed stays until its password has been checked against that.
    pub(super) fn review_login(&mut self, id: SessionId) {
        let (settings, session) = (Arc::clone(&self.cx.settings), &self.sessions[id]);
        if session.is_bridge() {
            return;
        }
        let (listener, connection) = (session.listener, session.connection);
        let mut login = session.login.as_deref().cloned().unwrap_or_default();
        let attempt = connection.and_then(|id| self.connections[id].claim.take()?.attempt);
        let refusal = match (connection, standing(&login, settings.security_of(listener))) {
            (None, _) | (_, Standing::Admitted) => None,
            (_, Standing::Refused(why)) => Some(why),
            (_, Standing::Unproven { is_known: false, .. }) => Some("unknown user"),
            (Some(connection), Standing::Unproven { hash, .. }) => {
                let is_match = attempt.filter(|it| it.hash == *hash).and_then(|it| it.is_match.get().copied());
                match is_match {
                    Some(true) => login.hash = Some(Arc::clone(hash)),
                    Some(false) => {}
                    None => self.begin_attempt(connection, hash, login.password.as_deref().unwrap_or_default()),
                }
                (is_match == Some(false)).then_some("wrong password")
            }
        };
        let ending = refusal.map(|why| not_authorised(why, login.username.as_deref()));
        let session = &mut self.sessions[id];
        session.log_in(listener, login.under(&session.client_id, listener, &settings), &self.cx);
        if let Some((connection, ending)) = connection.zip(ending) {
            self.close(connection, &ending);
        }
    }
}
