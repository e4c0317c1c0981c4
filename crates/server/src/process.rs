//! The process's limits, its user and its signals.

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;
use std::thread::JoinHandle;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Uid, User, initgroups, setgid, setuid};
use weir_core::LogKind;

use crate::event_loop::Fleet;

/// Returns the limit that then holds.
pub fn raise_open_file_limit() -> impl std::fmt::Display {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or_default();
    if setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok() { hard } else { soft }
}

/// Whom to become, if the process is root and is not meant to stay so.
pub fn target_user(configured: Option<&str>) -> Result<Option<User>, String> {
    if !Uid::effective().is_root() || configured == Some("root") {
        return Ok(None);
    }
    let name = configured.unwrap_or("mosquitto");
    let find = |name: &str| User::from_name(name).ok().flatten();
    let user = find(name).or_else(|| (name == "mosquitto").then(|| find("nobody"))?);
    user.map(Some).ok_or_else(|| format!("user: there is no user {name:?}; name another, or root to stay root"))
}

pub fn become_user(user: &User) -> Result<(), String> {
    let c_name = CString::new(user.name.as_str()).unwrap_or_default();
    let result = initgroups(&c_name, user.gid).and_then(|()| setgid(user.gid)).and_then(|()| setuid(user.uid));
    result
        .map_err(|error| format!("user: cannot become {}: {}; set \"user root\" to stay root", user.name, error.desc()))
}

/// Signals are blocked in every thread and read by the first loop, so no code runs in a handler.
pub struct Signals(SignalFd);

impl Signals {
    pub fn block() -> Result<Self, String> {
        use Signal::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
        let set = SigSet::from_iter([SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2]);
        let signals = set.thread_block().and_then(|()| SignalFd::with_flags(&set, SfdFlags::all()));
        signals.map(Self).map_err(|error| format!("cannot take over signals: {error}"))
    }

    pub fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut SourceFd(&self.0.as_raw_fd()), token, Interest::READABLE)
    }

    pub fn obey(&self, fleet: &Fleet) {
        while let Ok(Some(info)) = self.0.read_signal() {
            match Signal::try_from(info.ssi_signo as i32) {
                Ok(Signal::SIGTERM | Signal::SIGINT) => fleet.stop(),
                Ok(Signal::SIGHUP) => {
                    fleet.logger.reopen();
                    let line = "SIGHUP: reopened the log. Options change only at a restart.";
                    fleet.logger.log(LogKind::Information, line);
                }
                _ => fleet.logger.log(LogKind::Information, "SIGUSR1 and SIGUSR2 have no effect."),
            }
        }
    }
}

pub fn spawn<T: Send + 'static>(
    name: String,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, String> {
    std::thread::Builder::new().name(name).spawn(work).map_err(|error| format!("cannot start a thread: {error}"))
}
