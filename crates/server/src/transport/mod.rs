//! [`Stream`], which reads and writes a connection's MQTT bytes: directly on a TCP or Unix socket, or through any of
//! compression, WebSocket frames and TLS, in that order.

mod buffered_socket;
mod channel;
mod compression;
mod layer_memory;
mod maybe_tls;
mod slices;
mod system_calls;
mod traffic;
mod whole_record;

use std::io::{self, IoSlice, Write};
use std::sync::Arc;

use replace_with::replace_with_or_abort;
use socket2::Socket;
use weir_core::TransportCharge;
use weir_framing::frames::Role;

pub use buffered_socket::BufferedSocket;
pub use layer_memory::{LayerMemory, LayerSizes};
pub use maybe_tls::MaybeTls;
pub use traffic::wire_traffic;

use crate::credentials::Credential;
use crate::platform;
use channel::Channel;
use compression::{Compressor, Decompressor};
use slices::Slices;

/// The most bytes written at once through TLS or WebSocket. With the header of a server's frame they fill one TLS
/// record. At most one such chunk is buffered for a slow socket.
pub const MAX_CHUNK_BYTES: usize = (16 << 10) - 4;

/// An established connection.
pub enum Stream {
    Plain(Socket),
    /// With TLS, WebSocket or compression. It is boxed so that a plain connection stays small.
    Wrapped(Box<Wrapped>),
}

/// A connection with at least one layer between MQTT and its socket.
pub struct Wrapped {
    channel: Channel,
    compressor: Option<Box<Compressor>>,
    decompressor: Option<Box<Decompressor>>,
    /// How the client passed its handshake. A bridge's connection has none.
    credential: Option<Arc<Credential>>,
    /// Charges for the TLS and WebSocket of an accepted connection. The core charges for compression.
    memory: Option<LayerMemory>,
    /// A bridge's connection pays for all its buffers at the start, so that a lack of memory never slows it.
    _prepaid: Option<TransportCharge>,
}

/// The result of a read.
pub enum Received {
    /// `count` may be zero, if only the overhead of a layer arrived.
    Bytes { count: usize, may_have_more: bool },
    /// The peer has closed the connection.
    End,
}

impl Stream {
    /// Wraps an accepted connection. `early_frames` is `Some` for a WebSocket. A connection with neither TLS nor
    /// WebSocket becomes a plain stream.
    pub fn wrap(socket: MaybeTls, early_frames: Option<Vec<u8>>, memory: LayerMemory) -> Self {
        match (socket, early_frames) {
            (MaybeTls::Plain(buffered), None) => Self::Plain(buffered.socket),
            (socket, early_frames) => Self::over(Channel::new(socket, early_frames, Role::Server), Some(memory), None),
        }
    }

    /// Wraps a bridge's connection, which has TLS or WebSocket. `early_frames` is `Some` for a WebSocket.
    pub fn wrap_dialled(socket: MaybeTls, early_frames: Option<Vec<u8>>, charge: TransportCharge) -> Self {
        Self::over(Channel::new(socket, early_frames, Role::Client), None, Some(charge))
    }

    fn over(channel: Channel, memory: Option<LayerMemory>, _prepaid: Option<TransportCharge>) -> Self {
        Self::Wrapped(Box::new(Wrapped {
            channel,
            compressor: None,
            decompressor: None,
            credential: None,
            memory,
            _prepaid,
        }))
    }

    /// Keeps a client's credential for as long as its connection is open. A plain stream has none to keep.
    pub fn with_credential(mut self, credential: Arc<Credential>) -> Self {
        if let Self::Wrapped(wrapped) = &mut self {
            wrapped.credential = Some(credential);
        }
        self
    }

    /// Lets the next `plain_bytes` bytes that are written pass as they are, and compresses all after them. Each write
    /// is flushed. Call this at most once.
    pub fn compress_output(&mut self, plain_bytes: usize) {
        let earlier = self.make_wrapped().compressor.replace(Box::new(Compressor::new(plain_bytes)));
        assert!(earlier.is_none(), "a stream's output is compressed only once");
    }

    /// Decompresses all input from now on, beginning with `early`, which had been read already. The poll reports
    /// nothing for those bytes, so the caller must read again. Call this at most once.
    pub fn decompress_input(&mut self, early: Vec<u8>) {
        let earlier = self.make_wrapped().decompressor.replace(Box::new(Decompressor::new(early)));
        assert!(earlier.is_none(), "a stream's input is decompressed only once");
    }

    fn make_wrapped(&mut self) -> &mut Wrapped {
        replace_with_or_abort(self, |stream| match stream {
            Self::Plain(socket) => {
                Self::over(Channel::new(MaybeTls::Plain(BufferedSocket::new(socket)), None, Role::Server), None, None)
            }
            wrapped => wrapped,
        });
        let Self::Wrapped(wrapped) = self else { unreachable!("a plain stream has just been wrapped") };
        wrapped
    }

    /// The bytes sent and received on the wire since the TCP connection began, with all handshakes, headers and
    /// retransmissions. Whatever [`Self::write`] has accepted counts as sent. See [`wire_traffic`] for the limits.
    pub fn traffic(&self) -> weir_core::Traffic {
        let mut traffic = wire_traffic(self.socket());
        if let Self::Wrapped(wrapped) = self
            && traffic.sent > 0
        {
            traffic.sent += wrapped.channel.buffered().unsent_len() as u64;
        }
        traffic
    }

    #[inline]
    pub fn socket(&self) -> &Socket {
        match self {
            Self::Plain(socket) => socket,
            Self::Wrapped(wrapped) => &wrapped.channel.buffered().socket,
        }
    }

    #[inline]
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<Received> {
        match self {
            Self::Plain(socket) => Ok(match system_calls::receive(socket, buffer)? {
                0 => Received::End,
                count => Received::Bytes { count, may_have_more: count == buffer.len() },
            }),
            Self::Wrapped(wrapped) => {
                let result = wrapped.charged(|wrapped| wrapped.read(buffer));
                wrapped.memory.as_ref().map_or(Ok(()), LayerMemory::check_within_limit).and(result)
            }
        }
    }

    /// Whether the stream has TLS, and has not paid for the buffer of a record at its start.
    #[inline]
    pub fn is_charged_for_records(&self) -> bool {
        matches!(self, Self::Wrapped(it) if it.memory.is_some() && matches!(it.channel.socket(), MaybeTls::Tls(_)))
    }

    /// See [`weir_core::Shard::has_record_reservation`].
    pub fn set_has_record_reservation(&mut self, has_reservation: bool) {
        if let Self::Wrapped(wrapped) = self {
            wrapped.channel.buffered_mut().has_record_reservation = has_reservation;
        }
    }

    pub fn is_between_records(&self) -> bool {
        !matches!(self, Self::Wrapped(wrapped) if !wrapped.channel.socket().is_between_records())
    }

    /// Why a reload has made the client's certificate or pre-shared key invalid, if it has.
    pub fn refusal(&self) -> Option<&str> {
        let Self::Wrapped(wrapped) = self else { return None };
        wrapped.credential.as_ref()?.refusal.get().map(String::as_str)
    }

    /// Whether the last read took bytes from the socket, even if they yielded no MQTT bytes.
    pub fn has_read(&self) -> bool {
        matches!(self, Self::Wrapped(wrapped) if wrapped.channel.buffered().has_read)
    }

    /// Returns how many bytes were accepted. `scratch` is a buffer that all streams of an event loop share.
    #[inline]
    pub fn write(&mut self, bytes: &[IoSlice<'_>], scratch: &mut Vec<u8>) -> io::Result<usize> {
        match (self, bytes) {
            (Self::Plain(socket), [only]) => system_calls::send(socket, only),
            (Self::Plain(socket), several) => socket.write_vectored(several),
            (Self::Wrapped(wrapped), _) => wrapped.charged(|wrapped| wrapped.write(bytes, scratch)),
        }
    }

    /// Writes buffered output, once the socket is writable again. A failure is reported by the next read or write.
    #[inline]
    pub fn flush_pending(&mut self) {
        if let Self::Wrapped(wrapped) = self {
            _ = wrapped.charged(|wrapped| wrapped.channel.flush_pending());
        }
    }

    /// Closes the connection, with the closing messages of WebSocket and TLS if the socket has room for them.
    pub fn close(mut self) {
        if let Self::Wrapped(wrapped) = &mut self {
            wrapped.channel.shut_down();
        }
        buffered_socket::discard_unread(self.socket());
    }
}

impl Wrapped {
    /// Calls `work`, and then charges for the buffers that it has left.
    #[inline]
    fn charged<T>(&mut self, work: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        let before = platform::openssl_bytes();
        let result = work(self);
        if let Some(memory) = &mut self.memory {
            memory.update(before, self.channel.buffered());
        }
        result
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<Received> {
        if let Some(memory) = &self.memory {
            self.channel.buffered_mut().reads_whole_records = !memory.has_room_for_buffer();
        }
        match &mut self.decompressor {
            Some(decompressor) => decompressor.read(&mut self.channel, buffer),
            None => self.channel.read(buffer),
        }
    }

    fn write(&mut self, slices: &[IoSlice<'_>], scratch: &mut Vec<u8>) -> io::Result<usize> {
        self.channel.flush_pending()?;
        // The charge for compression includes a whole chunk.
        let memory = self.memory.as_ref().filter(|_| self.compressor.is_none());
        let chunk_len = memory.map_or(MAX_CHUNK_BYTES, LayerMemory::chunk_len);
        if let ([only], None) = (slices, &self.compressor)
            && self.channel.is_unframed()
        {
            return self.channel.send_unframed(only, chunk_len);
        }
        let mut input = Slices::new(slices);
        let total = input.bytes_left();
        while input.bytes_left() > 0 && !self.channel.buffered().is_backed_up() {
            self.channel.send_chunk(scratch, chunk_len, |max_len, chunk| match &mut self.compressor {
                Some(compressor) => compressor.fill(&mut input, max_len, chunk),
                None => {
                    input.copy_to(max_len, chunk);
                    Ok(())
                }
            })?;
        }
        Ok(total - input.bytes_left())
    }
}
