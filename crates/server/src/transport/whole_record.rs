//! Finds out whether a whole TLS record waits in a socket, so that OpenSSL is never left with a part of one.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::Socket;

/// A record's header is its type, the version, and the length of the rest.
const HEADER_LEN: usize = 5;
/// OpenSSL refuses a longer record as soon as it has the header.
const MAX_RECORD_LEN: usize = HEADER_LEN + (18 << 10);

/// The length of the record that the socket's unread bytes start with. Fails with `WouldBlock` until all of it is there.
/// `None` if it never will be, because the peer has closed the connection.
pub fn whole_record_len(socket: &Socket) -> io::Result<Option<usize>> {
    // This comes first, because bytes may still arrive until the peer has closed.
    let has_ended = has_peer_closed(socket)?;
    let mut header = [0; HEADER_LEN];
    if crate::listen::peek(socket, &mut header)? == HEADER_LEN {
        let len = HEADER_LEN + usize::from(u16::from_be_bytes([header[3], header[4]]));
        let len = if len > MAX_RECORD_LEN { HEADER_LEN } else { len };
        if rustix::io::ioctl_fionread(socket)? >= len as u64 {
            return Ok(Some(len));
        }
    }
    if has_ended { Ok(None) } else { Err(ErrorKind::WouldBlock.into()) }
}

fn has_peer_closed(socket: &Socket) -> io::Result<bool> {
    let mut polled = [PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::RDHUP)];
    Ok(poll(&mut polled, Some(&Timespec::default()))? > 0)
}
