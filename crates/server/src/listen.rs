//! Binds the listening sockets (TCP, Unix and the control socket), and accepts connections from them.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, lchown};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::stat::{Mode, umask};
use socket2::{Domain, SockAddr, Socket, Type};
use weir_config::{Address, Endpoint, Family, Host};
use weir_core::Peer;

use crate::kernel_buffers::cap_receive_buffer;
use crate::process::RemoveOnExit;
use crate::threads::ThreadHandles;

/// The length of the accept queue to ask for. The kernel lowers it to `somaxconn`.
const BACKLOG: i32 = 65_535;
/// How soon to try `accept` again while a reload holds new connections back.
pub const RELOAD_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// One listening socket.
pub struct Listener {
    socket: Socket,
    /// How the log describes the socket.
    pub name: String,
    /// The index of the configured listener that the socket serves. Most listeners have one socket for IPv4 and one for
    /// IPv6.
    pub index: u16,
}

impl Listener {
    pub fn register(&self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut SourceFd(&self.socket.as_raw_fd()), token, Interest::READABLE)
    }

    /// Returns `None` if the client has aborted already. Fails with `Interrupted` during a reload.
    pub fn accept(&self, threads: &ThreadHandles) -> io::Result<Option<(Socket, Peer)>> {
        if threads.is_reload_pending() {
            return Err(ErrorKind::Interrupted.into());
        }
        let (socket, address) = match self.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => return Ok(None),
            accepted => accepted?,
        };
        // This fails on a Unix socket, which does not need it, and on a dead connection, which the first read detects.
        _ = socket.set_tcp_nodelay(threads.tcp_nodelay);
        cap_receive_buffer(&socket, &threads.broker);
        Ok(Some((socket, Peer::new(address.as_socket(), self.index))))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Copies waiting input into `buffer` without consuming it.
pub fn peek(socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(recv(socket.as_raw_fd(), buffer, MsgFlags::MSG_PEEK)?)
}

/// Binds all configured listeners. The files of Unix sockets are given to `owner` (a uid and gid), and returned so that
/// they are removed on exit.
pub fn bind_all(
    endpoints: &[Endpoint],
    owner: Option<(u32, u32)>,
) -> Result<(Vec<Listener>, Vec<RemoveOnExit>), String> {
    let (mut listeners, mut files) = (Vec::new(), Vec::new());
    for (endpoint, index) in endpoints.iter().zip(0..=u16::MAX) {
        let place = endpoint.place.as_ref().map(|place| format!("{place}: ")).unwrap_or_default();
        if let Host::Unix(path) = &endpoint.address.host {
            let shown = path.display();
            let socket = bind_unix(path, owner, Mode::S_IRWXO)
                .map_err(|error| format!("{place}cannot listen on {shown}: {error}"))?;
            listeners.push(Listener { socket, name: format!("unix listen socket on path {shown}"), index });
            files.push(RemoveOnExit(path.clone()));
        } else {
            listeners.extend(bind_endpoint(&endpoint.address, index).map_err(|cause| format!("{place}{cause}"))?);
        }
    }
    Ok((listeners, files))
}

/// Binds the control socket, which only its owner and root may use.
pub fn bind_control(path: &Path, owner: Option<(u32, u32)>) -> Result<(Listener, RemoveOnExit), String> {
    let (socket, shown) = (bind_unix(path, owner, Mode::S_IXUSR | Mode::S_IRWXG | Mode::S_IRWXO), path.display());
    let socket = socket.map_err(|error| format!("control_socket: cannot listen on {shown}: {error}"))?;
    Ok((
        Listener { socket, name: format!("control socket on path {shown}"), index: u16::MAX },
        RemoveOnExit(path.into()),
    ))
}

/// Binds a Unix socket, replacing an existing one only if nothing listens on it. No other thread may be running, since
/// this changes the process's umask.
fn bind_unix(path: &Path, owner: Option<(u32, u32)>, denied_permissions: Mode) -> io::Result<Socket> {
    let is_stale = || UnixStream::connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
    if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) && is_stale() {
        fs::remove_file(path)?;
    }
    let (socket, address) = (Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?, SockAddr::unix(path)?);
    let mask = umask(denied_permissions);
    let bound = socket.bind(&address);
    umask(mask);
    bound?;
    if let Some((uid, gid)) = owner {
        lchown(path, Some(uid), Some(gid))?;
    }
    socket.listen(BACKLOG).map(|()| socket)
}

/// Binds every address of a TCP listener. At least one must succeed.
fn bind_endpoint(endpoint: &Address, index: u16) -> Result<Vec<Listener>, String> {
    let mut listeners = Vec::new();
    let mut failure = "the listener's host has no address in its socket_domain".to_owned();
    for address in addresses(endpoint)? {
        match bind(address, endpoint.interface.as_deref()) {
            Ok(socket) => {
                let family = if address.is_ipv4() { "ipv4" } else { "ipv6" };
                let name = format!("{family} listen socket on port {} ({})", address.port(), address.ip());
                listeners.push(Listener { socket, name, index });
            }
            Err(error) => {
                let through = endpoint.interface.as_ref().map(|name| format!(" through {name}")).unwrap_or_default();
                failure = format!("cannot listen on {address}{through}: {error}");
                // A machine may lack IPv4 or IPv6, which is not an error while the other works.
                if !matches!(error.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL)) {
                    return Err(failure);
                }
            }
        }
    }
    if listeners.is_empty() { Err(failure) } else { Ok(listeners) }
}

fn addresses(endpoint: &Address) -> Result<Vec<SocketAddr>, String> {
    let both = |v4: Ipv4Addr, v6: Ipv6Addr| [IpAddr::V4(v4), v6.into()].map(|ip| (ip, endpoint.port).into()).to_vec();
    let mut addresses: Vec<SocketAddr> = match &endpoint.host {
        Host::Any => both(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED),
        Host::Loopback => both(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST),
        Host::Unix(_) => Vec::new(),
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

fn bind(address: SocketAddr, interface: Option<&str>) -> io::Result<Socket> {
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
    Ok(socket)
}
