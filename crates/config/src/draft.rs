//! A configuration while its lines are being read, and the defaults that depend on all of them.

use std::path::PathBuf;
use std::time::Duration;

use weir_core::{ListenerSettings, LogKinds, MIN_MEMORY_LIMIT, Settings};

use crate::{Config, DEFAULT_STORE, Destination, Endpoint, Host, Invocation, Logging, Place, Problem, Storage};

const DEFAULT_PORT: u16 = 1883;

#[derive(Clone)]
pub struct Listener {
    pub endpoint: Endpoint,
    pub settings: ListenerSettings,
    pub allow_anonymous: Option<bool>,
    pub auto_id_prefix: Option<String>,
}

impl Listener {
    fn new(port: u16, host: Host, place: Option<Place>) -> Self {
        let endpoint = Endpoint { port, host, interface: None, family: None, place };
        Self { endpoint, settings: ListenerSettings::new(port), allow_anonymous: None, auto_id_prefix: None }
    }
}

pub struct Draft {
    pub config: Config,
    pub allow_anonymous: Option<bool>,
    pub auto_id_prefix: Option<String>,
    pub log_kinds: Option<LogKinds>,
    pub destinations: Option<Vec<Destination>>,
    pub is_persistent: bool,
    pub persistence_location: Option<String>,
    pub persistence_file: Option<String>,
    pub sync_interval: Option<Duration>,
    pub disk_limit: Option<u64>,
    /// The line being read.
    pub place: Option<Place>,
    /// A directory that this line asks for.
    pub include: Option<PathBuf>,
    listeners: Vec<Listener>,
    /// The latest `listener` in the file being read.
    pub current: Option<usize>,
    /// The one that listener options configure when there is no `listener` above them.
    implicit: Option<usize>,
    /// Whether any line has said where to listen.
    has_address: bool,
}

impl Draft {
    pub fn new(default_memory_limit: usize) -> Self {
        let config = Config {
            settings: Settings::new(default_memory_limit.max(MIN_MEMORY_LIMIT)),
            endpoints: Vec::new(),
            storage: None,
            log: Logging { destinations: Vec::new(), timestamps: true, timestamp_format: None, local_facility: None },
            user: None,
            tcp_nodelay: true,
            shards: None,
            is_local_only: false,
            warnings: Vec::new(),
        };
        Self {
            config,
            allow_anonymous: None,
            auto_id_prefix: None,
            log_kinds: None,
            destinations: None,
            is_persistent: false,
            persistence_location: None,
            persistence_file: None,
            sync_interval: None,
            disk_limit: None,
            place: None,
            include: None,
            listeners: Vec::new(),
            current: None,
            implicit: None,
            has_address: false,
        }
    }

    pub fn settings(&mut self) -> &mut Settings {
        &mut self.config.settings
    }

    pub fn warn(&mut self, message: impl Into<String>) {
        self.config.warnings.push(Problem { place: self.place.clone(), message: message.into() });
    }

    pub fn add_listener(&mut self, port: u16, host: Host) {
        (self.current, self.has_address) = (Some(self.listeners.len()), true);
        self.listeners.push(Listener::new(port, host, self.place.clone()));
    }

    pub fn listener(&mut self) -> &mut Listener {
        match self.current {
            Some(current) => &mut self.listeners[current],
            None => self.implicit_listener(),
        }
    }

    pub fn implicit_endpoint(&mut self) -> &mut Endpoint {
        self.has_address = true;
        &mut self.implicit_listener().endpoint
    }

    fn implicit_listener(&mut self) -> &mut Listener {
        let implicit = *self.implicit.get_or_insert_with(|| {
            self.listeners.push(Listener::new(DEFAULT_PORT, Host::Any, self.place.clone()));
            self.listeners.len() - 1
        });
        &mut self.listeners[implicit]
    }

    pub fn finish(mut self, invocation: &Invocation<'_>) -> Config {
        self.place = None;
        let is_local_only = !self.has_address;
        if is_local_only {
            let model = self.listeners.pop().unwrap_or_else(|| Listener::new(DEFAULT_PORT, Host::Any, None));
            let ports = if invocation.ports.is_empty() { &[DEFAULT_PORT] } else { invocation.ports };
            let on = |port: &u16| Endpoint { port: *port, host: Host::Loopback, place: None, ..model.endpoint.clone() };
            self.listeners = ports.iter().map(|port| Listener { endpoint: on(port), ..model.clone() }).collect();
        } else if !invocation.ports.is_empty() {
            self.warn("-p is ignored, because the configuration has listeners");
        }

        let location =
            invocation.data.map_or_else(|| self.persistence_location.unwrap_or_default().into(), PathBuf::from);
        let storage = (self.is_persistent || invocation.data.is_some()).then(|| Storage {
            folder: location.join(self.persistence_file.map_or(DEFAULT_STORE.into(), |name| name + ".weir")),
            disk_limit: self.disk_limit,
            sync_interval: self.sync_interval,
        });
        let mut config = Config { is_local_only, storage, ..self.config };
        for Listener { endpoint, mut settings, allow_anonymous, auto_id_prefix } in self.listeners {
            settings.port = endpoint.port;
            settings.allow_anonymous = allow_anonymous.or(self.allow_anonymous).unwrap_or(is_local_only);
            settings.auto_id_prefix = auto_id_prefix.or(self.auto_id_prefix.clone()).unwrap_or(settings.auto_id_prefix);
            config.settings.listeners.push(settings);
            config.endpoints.push(endpoint);
        }
        config.log.destinations = self.destinations.unwrap_or_else(|| vec![Destination::Stderr]);
        config.settings.log_kinds = match self.log_kinds {
            _ if config.log.destinations.is_empty() => LogKinds::NONE,
            _ if invocation.is_verbose => LogKinds::ALL,
            kinds => kinds.unwrap_or(LogKinds::DEFAULT),
        };
        config
    }
}
