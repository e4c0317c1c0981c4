//! Reads and writes a socket without the C library, whose wrappers add a check for thread cancellation to every call.

use std::io;

use rustix::net::{RecvFlags, SendFlags};
use socket2::Socket;

#[inline]
pub fn receive(socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::net::recv(socket, buffer, RecvFlags::empty())?.0)
}

#[inline]
pub fn send(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL)?)
}
