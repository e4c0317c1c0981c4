//! Runs a bridge's TLS handshake, which resumes an earlier session if it can.

use std::io::{self, ErrorKind};

use openssl::ssl::SslStream;
use socket2::Socket;
use weir_config::BridgeTransport;
use weir_core::Remote;

use super::deadline::Deadline;
use super::error_text;
use crate::platform;
use crate::tls::bridge::{self, BridgeTls};
use crate::tls::{lock_for_handshake, to_io_error};
use crate::transport::BufferedSocket;

/// The certificate is checked against `remote`, also if `socket` leads to a proxy.
pub fn run(
    socket: Socket,
    remote: &Remote,
    tls: &BridgeTls,
    transport: &BridgeTransport,
) -> Result<SslStream<BufferedSocket>, String> {
    let mut ssl = bridge::session(&tls.context, &remote.host, transport).map_err(|error| format!("TLS: {error}"))?;
    if let Some(sessions) = &tls.sessions {
        sessions.offer(remote, &mut ssl);
    }
    let mut stream = SslStream::new(ssl, BufferedSocket::new(socket)).map_err(|error| format!("TLS: {error}"))?;
    let result = exchange(&mut stream);
    match (&tls.sessions, &result) {
        (Some(sessions), Ok(())) => sessions.handle_success(remote, stream.ssl()),
        (Some(sessions), Err(error)) => sessions.handle_failure(remote, error),
        (None, _) => {}
    }
    result.map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
            "the remote broker closed the connection during the TLS handshake".into()
        }
        ErrorKind::TimedOut => "the TLS handshake has timed out".into(),
        _ => error_text(error),
    })?;
    platform::free_key_exchange(stream.ssl());
    if transport.requires_ocsp {
        bridge::check_staple(stream.ssl(), &tls.context).map_err(|fault| format!("TLS: {fault}"))?;
    }
    Ok(stream)
}

fn exchange(stream: &mut SslStream<BufferedSocket>) -> io::Result<()> {
    let deadline = Deadline::for_handshake();
    loop {
        stream.get_mut().begin_turn();
        let result = stream.get_mut().flush_unsent().and_then(|()| {
            let _device_lock = lock_for_handshake(stream.ssl());
            stream.connect().map_err(|error| to_io_error(stream.ssl(), error))?;
            stream.get_mut().flush_unsent()
        });
        match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => deadline.wait_for_progress(stream.get_ref())?,
            result => return result,
        }
    }
}
