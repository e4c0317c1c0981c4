//! Accepts requests, a few at a time, and ends those that take too long.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Domain, Socket, Type};

use super::{Admin, exchange, history};
use crate::listen::Listener;
use crate::process;

/// Local listeners and the control socket each have their own, so that nobody on the network can lock them out.
const HTTP_SEATS: usize = 8;
const CONTROL_SEATS: usize = 4;
const LONGEST_EXCHANGE: Duration = Duration::from_secs(30);
/// An HTTP connection that has had its seat for this long loses it to one that waits.
const GRACE: Duration = Duration::from_secs(1);
const BACK_OFF: Duration = Duration::from_millis(5);

struct Counter {
    listeners: Vec<Listener>,
    is_http: bool,
    /// Oldest first.
    seats: Vec<(Instant, Weak<Seat>)>,
}

/// It lives as long as its request's thread.
struct Seat(Arc<Socket>);

impl Drop for Seat {
    fn drop(&mut self) {
        _ = self.0.shutdown(Shutdown::Both);
    }
}

/// A descriptor to give up, since a broker that is out of them is one that an operator wants to look at. The socket
/// that takes its place is kept as the next, or a waiting client would get it.
type Spare = Option<Arc<Socket>>;

impl Counter {
    fn is_full(&mut self) -> bool {
        self.seats.retain(|(_, socket)| socket.strong_count() > 0);
        self.seats.len() >= if self.is_http { HTTP_SEATS } else { CONTROL_SEATS }
    }

    /// A backup takes as long as it takes, so the control socket has only the timeouts of its reads and writes.
    fn dismiss_older(&self, age: Duration, most: usize) {
        let old = self.seats.iter().take(most).filter(|(since, _)| self.is_http && since.elapsed() >= age);
        old.filter_map(|(_, socket)| socket.upgrade()).for_each(|seat| _ = seat.0.shutdown(Shutdown::Both));
    }

    /// Says whether the connection that waits there was taken.
    fn serve(&mut self, at: usize, admin: &Arc<Admin>, spare: &mut Spare) -> bool {
        if self.is_full() {
            self.dismiss_older(GRACE, 1);
            return false;
        }
        let accepted = self.listeners[at].accept(&admin.fleet).or_else(|error| {
            let is_due =
                |spare: &mut Arc<_>| error.raw_os_error() == Some(libc::EMFILE) && Arc::strong_count(spare) == 1;
            spare.take_if(is_due).map(drop).ok_or(error)?;
            self.listeners[at].accept(&admin.fleet)
        });
        let Ok(Some((socket, peer))) = accepted else { return false };
        let (seat, admin) = (Arc::new(Seat(Arc::new(socket))), Arc::clone(admin));
        spare.get_or_insert_with(|| Arc::clone(&seat.0));
        let door = self.is_http.then(|| admin.fleet.door(peer.listener));
        self.seats.push((Instant::now(), Arc::downgrade(&seat)));
        process::spawn("request".into(), move || _ = exchange::run(&admin, &seat.0, peer, door.as_deref())).is_ok()
    }
}

pub fn run(admin: &Arc<Admin>, http: Vec<Listener>, socket: Option<Listener>) {
    let mut sample_due = (!http.is_empty()).then(Instant::now);
    let (local, others) = http.into_iter().partition(|it| admin.fleet.door(it.index).endpoint.address.is_local());
    let mut counters = [(Vec::from_iter(socket), false), (local, true), (others, true)]
        .map(|(listeners, is_http)| Counter { listeners, is_http, seats: Vec::new() });
    let mut spare: Spare = Socket::new(Domain::UNIX, Type::STREAM, None).ok().map(Arc::new);
    while !admin.fleet.is_stopping() {
        if sample_due.is_some_and(|due| due <= Instant::now()) {
            admin.history.sample(&admin.fleet);
            counters.iter().for_each(|counter| counter.dismiss_older(LONGEST_EXCHANGE, HTTP_SEATS));
            sample_due = Some(Instant::now() + history::INTERVAL);
        }
        let mut is_anyone_left = false;
        for (counter, listener) in wait(&counters, sample_due) {
            is_anyone_left |= !counters[counter].serve(listener, admin, &mut spare);
        }
        if is_anyone_left {
            std::thread::sleep(BACK_OFF);
        }
    }
}

/// Returns the counters and listeners at which someone waits.
fn wait(counters: &[Counter], until: Option<Instant>) -> Vec<(usize, usize)> {
    let places = || counters.iter().enumerate().flat_map(|(at, it)| (0..it.listeners.len()).map(move |own| (at, own)));
    let watch = |(at, own): (usize, usize)| PollFd::new(counters[at].listeners[own].as_fd(), PollFlags::POLLIN);
    let mut watched: Vec<_> = places().map(watch).collect();
    let millis = until.map(|until| until.saturating_duration_since(Instant::now()).as_millis() as u16 + 1);
    _ = poll(&mut watched, PollTimeout::from(millis));
    places().zip(watched).filter(|(_, watched)| watched.any() == Some(true)).map(|(place, _)| place).collect()
}
