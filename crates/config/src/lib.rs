//! Reads `mosquitto.conf`. Internal to Weir: the API may change.
//!
//! One table, in `options`, feeds both the parser and the reference in `docs/configuration.md`.

#![deny(clippy::print_stderr, clippy::print_stdout, clippy::dbg_macro)]

mod draft;
mod file;
mod options;
mod value;

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use weir_core::Settings;

use draft::Draft;
pub use options::reference;

/// Everything that the broker is started with.
#[derive(Debug)]
pub struct Config {
    pub settings: Settings,
    /// One for each of [`Settings::listeners`].
    pub endpoints: Vec<Endpoint>,
    pub storage: Option<Storage>,
    pub log: Logging,
    /// Whom to run as, if started as root.
    pub user: Option<String>,
    pub tcp_nodelay: bool,
    /// `None` is one for each usable core.
    pub shards: Option<usize>,
    /// No listener was configured.
    pub is_local_only: bool,
    pub warnings: Vec<Problem>,
}

/// What the command line and the machine say.
#[derive(Clone, Debug, Default)]
pub struct Invocation<'a> {
    pub file: Option<&'a Path>,
    /// Turns persistence on, in this location.
    pub data: Option<&'a Path>,
    pub ports: &'a [u16],
    pub is_verbose: bool,
    pub default_memory_limit: usize,
}

impl Config {
    pub fn load(invocation: &Invocation<'_>) -> Result<Self, Problem> {
        let mut draft = Draft::new(invocation.default_memory_limit);
        if let Some(path) = invocation.file {
            file::read(path, &mut draft)?;
        }
        Ok(draft.finish(invocation))
    }
}

pub const MIN_DISK_LIMIT: u64 = 1 << 20;
pub const DEFAULT_STORE: &str = "mosquitto.db.weir";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Storage {
    pub folder: PathBuf,
    pub disk_limit: Option<u64>,
    /// `None` syncs before every acknowledgement.
    pub sync_interval: Option<Duration>,
}

/// Where a listener binds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub port: u16,
    pub host: Host,
    pub interface: Option<String>,
    pub family: Option<Family>,
    /// The line that declared it.
    pub place: Option<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Any,
    Loopback,
    Named(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Logging {
    pub destinations: Vec<Destination>,
    pub timestamps: bool,
    /// For `strftime`. `None` is seconds since the epoch.
    pub timestamp_format: Option<String>,
    /// 0 to 7 for `local0` to `local7`. `None` is `daemon`.
    pub local_facility: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Stdout,
    Stderr,
    Syslog,
    Topic,
    File(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub file: PathBuf,
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.line)
    }
}

/// An error or a warning, on one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub place: Option<Place>,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Some(place) => write!(f, "{place}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for Problem {}
