//! Watching a broker from outside: its processes, its host, its `$SYS`, and a probe.

mod host;
mod listeners;
mod process;
pub mod remote;

pub use host::{Host, Machine};
pub use listeners::{Heard, Listeners, Probe};
pub use process::Usage;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use process::Tree;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub process: Option<Usage>,
    pub host: Option<Host>,
}

pub enum Watcher {
    /// A broker on another machine, with nothing beside it.
    Blind,
    Local(Option<Tree>),
    Remote(remote::Client),
}

impl Watcher {
    pub fn local(pids: &[i32]) -> Result<Self> {
        Ok(Self::Local((!pids.is_empty()).then(|| Tree::new(pids)).transpose()?))
    }

    /// Fails if the broker's process has ended.
    pub fn read(&mut self) -> Result<Reading> {
        match self {
            Self::Blind => Ok(Reading::default()),
            Self::Local(tree) => {
                Ok(Reading { process: tree.as_mut().map(Tree::read).transpose()?, host: Host::read() })
            }
            Self::Remote(client) => client.read(),
        }
    }
}
