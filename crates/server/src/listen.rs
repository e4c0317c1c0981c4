//! Binds the listeners.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use mio::net::TcpListener;
use socket2::{Domain, Socket, Type};
use weir_config::{Endpoint, Family, Host};

/// The kernel lowers it to `somaxconn`.
const BACKLOG: i32 = 65_535;

pub struct Listener {
    pub socket: TcpListener,
    pub address: SocketAddr,
    /// Which of the configured listeners it serves. Most have a socket for each address family.
    pub index: u16,
}

pub fn bind_all(endpoints: &[Endpoint]) -> Result<Vec<Listener>, String> {
    let mut listeners = Vec::new();
    for (endpoint, index) in endpoints.iter().zip(0..=u16::MAX) {
        let place = endpoint.place.as_ref().map(|place| format!("{place}: ")).unwrap_or_default();
        listeners.extend(bind_endpoint(endpoint, index).map_err(|cause| format!("{place}{cause}"))?);
    }
    Ok(listeners)
}

fn bind_endpoint(endpoint: &Endpoint, index: u16) -> Result<Vec<Listener>, String> {
    let mut listeners = Vec::new();
    let mut failure = "the listener's host has no address in its socket_domain".to_owned();
    for address in addresses(endpoint)? {
        match bind(address, endpoint.interface.as_deref()) {
            Ok(socket) => listeners.push(Listener { socket, address, index }),
            Err(error) => {
                let through = endpoint.interface.as_ref().map(|name| format!(" through {name}")).unwrap_or_default();
                failure = format!("cannot listen on {address}{through}: {error}");
                // A machine may lack one of the two families.
                if !matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL)) {
                    return Err(failure);
                }
            }
        }
    }
    if listeners.is_empty() { Err(failure) } else { Ok(listeners) }
}

fn addresses(endpoint: &Endpoint) -> Result<Vec<SocketAddr>, String> {
    let both = |v4: Ipv4Addr, v6: Ipv6Addr| [IpAddr::V4(v4), v6.into()].map(|ip| (ip, endpoint.port).into()).to_vec();
    let mut addresses: Vec<SocketAddr> = match &endpoint.host {
        Host::Any => both(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
        Host::Loopback => both(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST),
        Host::Named(host) => {
            let found = (host.as_str(), endpoint.port).to_socket_addrs();
            found.map_err(|error| format!("cannot find the address of {host:?}: {error}"))?.collect()
        }
    };
    addresses.retain(|address| endpoint.family.is_none_or(|family| (family == Family::V4) == address.is_ipv4()));
    addresses.sort();
    addresses.dedup();
    Ok(addresses)
}

fn bind(address: SocketAddr, interface: Option<&str>) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    if let Some(interface) = interface {
        socket.bind_device(Some(interface.as_bytes()))?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(TcpListener::from_std(socket.into()))
}
