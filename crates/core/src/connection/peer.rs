//! The other end of a connection.

use std::net::{IpAddr, SocketAddr};

/// The other end of a connection, and the listener that it came through.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// `None` on a Unix socket. It is kept apart from the port, because a [`SocketAddr`] takes 12 bytes more.
    pub ip: Option<IpAddr>,
    pub port: u16,
    /// An index into [`crate::settings::Settings::listeners`], unless the broker made the connection.
    pub listener: u16,
}

impl Peer {
    pub fn new(address: Option<SocketAddr>, listener: u16) -> Self {
        Self { ip: address.map(|it| it.ip()), port: address.map_or(0, |it| it.port()), listener }
    }

    /// `None` on a Unix socket.
    pub fn address(&self) -> Option<SocketAddr> {
        self.ip.map(|ip| SocketAddr::new(ip, self.port))
    }
}

/// The address as Mosquitto logs it, with no brackets round an IPv6 address.
impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.ip {
            Some(ip) => write!(f, "{ip}:{}", self.port),
            None => f.write_str("unix:0"),
        }
    }
}
