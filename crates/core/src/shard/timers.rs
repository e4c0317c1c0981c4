//! Passes each timer that is due to its handler.

use std::time::Duration;

use super::{Io, Shard};
use crate::base::{ConnectionId, SessionId, Timer, steps};
use crate::client::{check_login_expiry, check_offline_deadlines};
use crate::connection::Pause;
use crate::publish::drop_expired;

impl Shard {
    /// Fires the timers that are due, until the slice is spent, and says whether there were any.
    #[inline]
    pub(super) fn fire_timers(&mut self, io: &mut impl Io) -> bool {
        let mut has_fired = false;
        self.cx.out.work.begin_phase();
        while !self.cx.out.work.is_slice_spent()
            && let Some(timer) = self.cx.out.timers.pop_due(self.cx.env.now)
        {
            has_fired = true;
            match timer {
                Timer::Connection(slot) => self.handle_connection_timer(self.clients.connections.id_at(slot)),
                Timer::Session(id) => self.handle_session_timer(id),
                Timer::DropReport(None) => self.cx.report_drops(),
                Timer::DropReport(Some(id)) => self.clients.sessions[id].report_drops(&mut self.cx),
                Timer::DormantExpiry(first) => self.clients.sessions.wake_expired(first, &mut self.cx),
                Timer::DormantDropReport(first) => self.clients.sessions.report_dormant_drops(first, &mut self.cx),
                Timer::RetryOtherClient => self.retry(Pause::OtherClient, io),
                Timer::RetryInputMemory => self.retry(Pause::InputMemory, io),
                Timer::MessageExpiry => drop_expired(&mut self.clients.sessions, &mut self.cx),
                Timer::WriteRetained => self.router.write_retained(false, &mut self.cx),
                Timer::ReleaseMemory => self.housekeeping.release_memory(&mut self.router, &mut self.cx),
                Timer::Status => self.housekeeping.update_status(&mut self.router, &mut self.clients, &mut self.cx),
                Timer::Sys => {
                    self.housekeeping.refresh_sys(&self.bridges, &mut self.router, &mut self.clients, &mut self.cx)
                }
            }
            self.cx.out.work.count(steps::EVENT);
            if self.wants_flush() {
                self.flush(io);
            }
        }
        has_fired
    }

    fn retry(&mut self, pause: Pause, io: &mut impl Io) {
        self.clients.connections.paused.make_due(pause, &mut self.cx.out);
        self.resume_paused(|paused| &mut paused.due, io);
    }

    /// Closes the connection if one of its deadlines has passed, and otherwise sets its timer for the next.
    fn handle_connection_timer(&mut self, id: ConnectionId) {
        let (connection, cx) = (&mut self.clients.connections[id], &mut self.cx);
        cx.out.timers.clear_for_connection(id);
        let next = match self.bridges.by_connection(connection) {
            // While a connection drains, only a bridge's remote broker gets extra time in which it may be silent.
            None => connection.check_deadlines(Some(Duration::ZERO), cx).and_then(|next| match connection.session() {
                Some(session) => Ok(next.min(check_login_expiry(&self.clients.sessions[session], cx.env.now)?)),
                None => Ok(next),
            }),
            Some(mut bridge) => connection.check_deadlines(bridge.drain_grace(), cx).and_then(|next| {
                Ok(next.min(bridge.handle_connection_timer(&mut self.router, &mut self.clients, &mut self.cx)?))
            }),
        };
        match next {
            Ok(next) => self.clients.connections[id].set_timer(next, &mut self.cx.out),
            Err(close_reason) => self.close(id, &close_reason),
        }
    }

    /// A session has one timer for all that it waits for, so each of those things is checked here.
    fn handle_session_timer(&mut self, id: SessionId) {
        let session = &mut self.clients.sessions[id];
        session.clear_timer(&mut self.cx.out);
        if session.connection.is_some() {
            session.update_accounting(&mut self.cx);
        }
        session.record_unstored_will(&mut self.cx);
        session.enter_journal_for_groups(&mut self.cx);
        if session.has_owner() {
            self.bridges.handle_session_timer(id, &mut self.router, &mut self.clients, &mut self.cx);
        } else if session.connection.is_none() {
            check_offline_deadlines(id, &mut self.router, &mut self.clients, &mut self.cx);
        }
    }
}
