//! One request and its answer, after which the connection closes.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use openssl::ssl::Ssl;
use socket2::Socket;
use weir_core::Peer;
use weir_framing::api::Request;

use super::reply::Reply;
use super::{Admin, guard, routes};
use crate::platform;
use crate::setup::Door;

const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// Closing with unread bytes resets the connection, which may cost the peer its answer.
const MOST_DISCARDED: u64 = 64 << 10;
const LINGER: Duration = Duration::from_millis(200);

/// `door` is `None` on the control socket.
pub fn run(admin: &Admin, socket: &Socket, peer: Peer, door: Option<&Door>) -> io::Result<()> {
    platform::yield_to_other_threads();
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(LONGEST_SILENCE))?;
    socket.set_write_timeout(Some(LONGEST_SILENCE))?;
    match door.and_then(|door| door.tls.as_ref()) {
        Some(contexts) => {
            let mut stream = Ssl::new(&contexts.for_handshake)?.accept(socket).map_err(|_| ErrorKind::InvalidData)?;
            converse(admin, &mut stream, peer, door)?;
            _ = stream.shutdown();
        }
        None => converse(admin, &mut &*socket, peer, door)?,
    }
    socket.shutdown(Shutdown::Write)?;
    socket.set_read_timeout(Some(LINGER))?;
    io::copy(&mut socket.take(MOST_DISCARDED), &mut io::sink()).map(drop)
}

fn converse(admin: &Admin, stream: &mut (impl Read + Write), peer: Peer, door: Option<&Door>) -> io::Result<()> {
    let (mut head, mut buffer) = (Vec::new(), [0; 4096]);
    let request = loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            count => head.extend_from_slice(&buffer[..count]),
        }
        match Request::parse(&head) {
            Ok(Some(request)) => break request,
            Ok(None) => {}
            Err(fault) => return Reply::failure(400, fault).send(stream, true),
        }
    };
    drop(head);
    let caller = guard::identify(admin, &request, peer, door);
    let reply = caller.and_then(|caller| routes::answer(admin, &request, &caller, door));
    reply.unwrap_or_else(|failure| failure).send(stream, request.method != "HEAD")
}
