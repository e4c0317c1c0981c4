//! Reads and writes a socket in the same way whether or not it has TLS.

use std::io::{self, ErrorKind, Read, Write};

use openssl::ssl::{ErrorCode, SslStream};

use super::whole_record::whole_record_len;
use super::{BufferedSocket, Received, buffered_socket};
use crate::platform;
use crate::tls::to_io_error;

/// A socket, with or without TLS.
pub enum MaybeTls {
    Plain(BufferedSocket),
    Tls(SslStream<BufferedSocket>),
}

impl MaybeTls {
    pub fn buffered(&self) -> &BufferedSocket {
        match self {
            Self::Plain(buffered) => buffered,
            Self::Tls(tls) => tls.get_ref(),
        }
    }

    pub fn buffered_mut(&mut self) -> &mut BufferedSocket {
        match self {
            Self::Plain(buffered) => buffered,
            Self::Tls(tls) => tls.get_mut(),
        }
    }

    /// Reads until `buffer` is full or the socket has no more for this turn. Fails with `OutOfMemory` if the next record
    /// is longer than `buffer`, and the connection must first reserve room for the rest of it.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<Received> {
        self.buffered_mut().begin_turn();
        if let Self::Tls(tls) = self
            && tls.get_ref().reads_whole_records
            && platform::is_between_records(tls.ssl())
        {
            let Some(len) = whole_record_len(&tls.get_ref().socket)? else { return Ok(Received::End) };
            if len > buffer.len() && !tls.get_ref().has_record_reservation {
                return Err(ErrorKind::OutOfMemory.into());
            }
            tls.get_mut().bytes_left = len;
        }
        let mut count = 0;
        while count < buffer.len() {
            match self.read_once(&mut buffer[count..]) {
                // Another call would only allocate OpenSSL's buffer, and free it again.
                Ok(more @ 1..) if self.is_drained() => {
                    return Ok(Received::Bytes { count: count + more, may_have_more: false });
                }
                Ok(more @ 1..) => count += more,
                Err(error) if error.kind() == ErrorKind::WouldBlock && count == 0 && self.buffered().is_drained => {
                    return Err(error);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(Received::Bytes { count, may_have_more: !self.buffered().is_drained });
                }
                // The end of the stream, or the error, is reported again by the next read.
                _ if count > 0 => break,
                result => return result.map(|_| Received::End),
            }
        }
        Ok(Received::Bytes { count, may_have_more: true })
    }

    /// Whether OpenSSL holds no part of a record, decrypted or not.
    pub fn is_between_records(&self) -> bool {
        !matches!(self, Self::Tls(tls) if !platform::is_between_records(tls.ssl()))
    }

    /// Whether the socket has had no more in this turn, and OpenSSL holds nothing of what has been read.
    fn is_drained(&self) -> bool {
        self.buffered().is_drained && !matches!(self, Self::Tls(tls) if platform::has_pending(tls.ssl()))
    }

    fn read_once(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(buffered) => buffered.read(buffer),
            Self::Tls(tls) => match tls.ssl_read(buffer).map_err(|error| (error.code(), to_io_error(tls.ssl(), error)))
            {
                Err((ErrorCode::ZERO_RETURN, _)) => Ok(0),
                Err((_, error)) if error.kind() == ErrorKind::UnexpectedEof => Ok(0),
                result => result.map_err(|(_, error)| error),
            },
        }
    }

    /// Accepts all of `bytes`, buffering what the socket does not take. The caller must send no more while
    /// [`BufferedSocket::is_backed_up`].
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Plain(buffered) => buffered.write_all(bytes),
            Self::Tls(tls) => tls.ssl_write(bytes).map(drop).map_err(|error| to_io_error(tls.ssl(), error)),
        }
    }

    /// Prepares to close: sends TLS's close_notify, and discards unread input.
    pub fn shut_down(&mut self) {
        if let Self::Tls(tls) = self
            && tls.ssl().is_init_finished()
        {
            _ = tls.shutdown();
        }
        buffered_socket::discard_unread(&self.buffered().socket);
    }
}
