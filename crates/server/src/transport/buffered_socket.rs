//! A non-blocking socket whose writes always complete, by buffering what the kernel does not take. The TLS and
//! WebSocket layers above it then need no state for a partial write.

use std::io::{self, ErrorKind, Read, Write};

use socket2::Socket;

use super::system_calls;

/// Bounds [`discard_unread`], so that a peer that keeps sending cannot hold the thread.
const READS_BEFORE_CLOSE: usize = 16;
/// The limit on buffered output. Only a TLS handshake with a long certificate chain buffers more than one chunk.
const MAX_UNSENT_BYTES: usize = 96 << 10;
/// Without this limit, OpenSSL would keep reading for as long as the peer sent empty records.
const READS_PER_TURN: u8 = 8;

/// A socket, with its buffered output and its reads in the current turn.
pub struct BufferedSocket {
    pub socket: Socket,
    /// Output that the kernel has not taken yet.
    unsent: Vec<u8>,
    /// The last read was short or failed, so another in this turn would be a wasted system call.
    pub is_drained: bool,
    /// How many of [`READS_PER_TURN`] remain.
    reads_left: u8,
    /// Whether any bytes were read in this turn.
    pub has_read: bool,
    /// How many more bytes may be read in this turn.
    pub bytes_left: usize,
    /// There is no room for OpenSSL to keep a part of a record for as long as the peer likes.
    pub reads_whole_records: bool,
    /// There is room for OpenSSL to keep the rest of a whole record, until that has been read.
    pub has_record_reservation: bool,
}

impl BufferedSocket {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            unsent: Vec::new(),
            is_drained: false,
            reads_left: 0,
            has_read: false,
            bytes_left: 0,
            reads_whole_records: false,
            has_record_reservation: false,
        }
    }

    /// Allows reading again, up to [`READS_PER_TURN`] times.
    pub fn begin_turn(&mut self) {
        self.is_drained = false;
        self.reads_left = READS_PER_TURN;
        self.has_read = false;
        self.bytes_left = usize::MAX;
    }

    /// Whether any output is buffered.
    pub fn is_backed_up(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn unsent_len(&self) -> usize {
        self.unsent.len()
    }

    /// The memory that buffered output takes.
    pub fn heap_bytes(&self) -> usize {
        self.unsent.capacity()
    }

    /// Returns how many bytes the kernel took, which is zero if its buffer is full.
    fn try_write(socket: &Socket, bytes: &[u8]) -> io::Result<usize> {
        system_calls::send(socket, bytes)
            .or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
    }

    /// Writes buffered output. Fails with `WouldBlock` if some remains.
    pub fn flush_unsent(&mut self) -> io::Result<()> {
        if self.is_backed_up() {
            let count = Self::try_write(&self.socket, &self.unsent)?;
            self.unsent = self.unsent.split_off(count);
        }
        if self.is_backed_up() { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
    }
}

impl Read for BufferedSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.is_drained || self.reads_left == 0 || self.bytes_left == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.reads_left -= 1;
        let len = buffer.len().min(self.bytes_left);
        let result = system_calls::receive(&self.socket, &mut buffer[..len]);
        self.bytes_left -= result.as_ref().unwrap_or(&0);
        self.has_read |= result.as_ref().is_ok_and(|count| *count > 0);
        // A read of 0 bytes is the end of the stream. It does not count as drained, so the next read reports it again.
        self.is_drained = result.as_ref().map_or(true, |count| (1..len).contains(count));
        result
    }
}

impl Write for BufferedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let rest = if self.is_backed_up() { bytes } else { &bytes[Self::try_write(&self.socket, bytes)?..] };
        if self.unsent.len() + rest.len() > MAX_UNSENT_BYTES {
            return Err(io::Error::other("the peer is not reading its socket"));
        }
        self.unsent.reserve_exact(rest.len());
        self.unsent.extend_from_slice(rest);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Call this before closing. Closing a socket with unread input resets the connection, and the peer may then lose what
/// it was just sent, such as the reason for a disconnect.
pub fn discard_unread(mut socket: &Socket) {
    let mut unwanted = [0; 4096];
    for _ in 0..READS_BEFORE_CLOSE {
        if !socket.read(&mut unwanted).is_ok_and(|count| count == unwanted.len()) {
            break;
        }
    }
}
