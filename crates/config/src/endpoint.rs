//! Where a listener binds, and what comes before MQTT on its connections.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Keys, NamedFile, Place};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: Address,
    pub proxy: Option<ProxyVersion>,
    pub proxy_must_have_tls: bool,
    pub tls: Tls,
    pub protocol: Protocol,
    /// For the HTTP API: nobody reads without a login, even on loopback.
    pub is_private: bool,
    /// Empty admits any.
    pub origins: Vec<String>,
    pub http_dir: Option<PathBuf>,
    /// The line that declared it.
    pub place: Option<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// 0 for a Unix socket.
    pub port: u16,
    pub host: Host,
    pub interface: Option<String>,
    pub family: Option<Family>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    Any,
    Loopback,
    Named(String),
    Unix(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Mqtt,
    WebSocket,
    HttpApi,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyVersion {
    V1,
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsVersion {
    V1_1,
    V1_2,
    V1_3,
}

/// The options on client certificates also hold for one that a proxy has checked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tls {
    pub certfile: Option<NamedFile>,
    pub keyfile: Option<NamedFile>,
    pub cafile: Option<NamedFile>,
    pub capath: Option<NamedFile>,
    pub crlfile: Option<NamedFile>,
    pub dhparamfile: Option<NamedFile>,
    pub least_version: Option<TlsVersion>,
    pub ciphers: Option<String>,
    pub ciphers_13: Option<String>,
    pub psk_hint: Option<String>,
    pub keys: Option<Arc<Keys>>,
    pub require_certificate: bool,
    pub ignores_dates: bool,
    pub use_identity: bool,
    pub use_subject: bool,
}

impl Tls {
    pub fn is_on(&self) -> bool {
        self.certfile.is_some() || self.keyfile.is_some() || self.psk_hint.is_some()
    }
}

impl Endpoint {
    pub(crate) fn new(port: u16, host: Host, place: Option<Place>) -> Self {
        Self {
            address: Address { port, host, interface: None, family: None },
            proxy: None,
            proxy_must_have_tls: false,
            tls: Tls::default(),
            protocol: Protocol::Mqtt,
            is_private: false,
            origins: Vec::new(),
            http_dir: None,
            place,
        }
    }

    /// Whether its connections start with MQTT.
    pub fn is_plain(&self) -> bool {
        self.proxy.is_none() && !self.tls.is_on() && self.protocol == Protocol::Mqtt
    }

    pub fn is_websocket(&self) -> bool {
        self.protocol == Protocol::WebSocket
    }

    /// Whether its HTTP API can be read without a login.
    pub fn is_readable_freely(&self) -> bool {
        self.address.is_local() && !self.is_private
    }

    pub fn is_http_api(&self) -> bool {
        self.protocol == Protocol::HttpApi
    }
}

impl Address {
    /// Whether only this machine can reach it. Another name for loopback does not count.
    pub fn is_local(&self) -> bool {
        match &self.host {
            Host::Any => false,
            Host::Loopback | Host::Unix(_) => true,
            Host::Named(name) => is_loopback_name(name),
        }
    }

    /// Whether the two surely cannot both be bound.
    pub(crate) fn collides_with(&self, other: &Self) -> bool {
        let hosts = self.host == other.host || (self.port > 0 && [&self.host, &other.host].contains(&&Host::Any));
        let is_any = |address: &Self| matches!(address.host, Host::Any) && address.family.is_none();
        let families = self.family == other.family || is_any(self) || is_any(other);
        self.port == other.port && self.interface == other.interface && hosts && families
    }
}

pub fn is_loopback_name(name: &str) -> bool {
    name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Unix(path) => write!(f, "{}", path.display()),
            Host::Named(host) => write!(f, "port {} of {host}", self.port),
            Host::Any | Host::Loopback => write!(f, "port {}", self.port),
        }
    }
}
