//! Carries a stream of bytes over a socket with or without TLS, in WebSocket frames if the connection has those.

use std::io::{self, ErrorKind};

use weir_framing::frames::{FrameDecoder, HEADER_ROOM, Role};

use super::{BufferedSocket, MaybeTls, Received};

/// The layers of a connection below compression.
pub struct Channel {
    socket: MaybeTls,
    /// `Some` for a WebSocket.
    frames: Option<FrameDecoder>,
    /// WebSocket bytes that arrived together with the upgrade, and have not been read yet.
    early_frames: Vec<u8>,
}

impl Channel {
    /// `early_frames` is `Some` for a WebSocket, on which this end has `role`.
    pub fn new(socket: MaybeTls, early_frames: Option<Vec<u8>>, role: Role) -> Self {
        let frames = early_frames.is_some().then(|| FrameDecoder::new(role));
        Self { socket, frames, early_frames: early_frames.unwrap_or_default() }
    }

    pub fn buffered(&self) -> &BufferedSocket {
        self.socket.buffered()
    }

    pub fn socket(&self) -> &MaybeTls {
        &self.socket
    }

    pub fn buffered_mut(&mut self) -> &mut BufferedSocket {
        self.socket.buffered_mut()
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<Received> {
        if self.frames.as_ref().is_some_and(|frames| frames.is_closed) {
            return Ok(Received::End);
        }
        let received = if self.early_frames.is_empty() {
            self.socket.read(buffer)?
        } else {
            let count = self.early_frames.len().min(buffer.len());
            buffer[..count].copy_from_slice(&self.early_frames[..count]);
            self.early_frames = self.early_frames.split_off(count);
            Received::Bytes { count, may_have_more: true }
        };
        let (Some(frames), &Received::Bytes { count, may_have_more }) = (&mut self.frames, &received) else {
            return Ok(received);
        };
        let count = frames
            .decode_in_place(&mut buffer[..count])
            .map_err(|fault| io::Error::new(ErrorKind::InvalidData, fault))?;
        let may_have_more = may_have_more || frames.is_closed;
        _ = self.flush_pending();
        Ok(Received::Bytes { count, may_have_more })
    }

    /// Writes buffered output, and any pong that is due. Fails with `WouldBlock` if some output is still buffered.
    pub fn flush_pending(&mut self) -> io::Result<()> {
        self.socket.buffered_mut().flush_unsent()?;
        if let Some(pong) = self.frames.as_mut().and_then(FrameDecoder::take_pong) {
            self.socket.send(&pong)?;
        }
        if self.buffered().is_backed_up() { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
    }

    /// Whether the channel has no WebSocket frames.
    pub fn is_unframed(&self) -> bool {
        self.frames.is_none()
    }

    /// Sends `bytes` without copying them to a chunk first, until the socket is full. Returns how many it has sent. The
    /// channel must be [unframed](Self::is_unframed).
    pub fn send_unframed(&mut self, bytes: &[u8], chunk_len: usize) -> io::Result<usize> {
        let mut sent = 0;
        while sent < bytes.len() && !self.buffered().is_backed_up() {
            let end = bytes.len().min(sent + chunk_len);
            self.socket.send(&bytes[sent..end])?;
            sent = end;
        }
        Ok(sent)
    }

    /// Sends what `fill` appends to `scratch`, which is at most the number of bytes that it is given. The caller must
    /// send no more while [`BufferedSocket::is_backed_up`].
    pub fn send_chunk(
        &mut self,
        scratch: &mut Vec<u8>,
        chunk_len: usize,
        fill: impl FnOnce(usize, &mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        scratch.clear();
        let Some(role) = self.frames.as_ref().map(|frames| frames.role) else {
            fill(chunk_len, scratch)?;
            return self.socket.send(scratch);
        };
        scratch.resize(HEADER_ROOM, 0);
        fill(chunk_len - role.mask_len(), scratch)?;
        self.socket.send(role.frame_in_place(scratch))
    }

    /// Sends the closing messages of WebSocket and TLS, if the socket has room for them.
    pub fn shut_down(&mut self) {
        if self.flush_pending().is_ok() {
            if let Some(frames) = &self.frames {
                _ = self.socket.send(&frames.role.close_frame());
            }
            self.socket.shut_down();
        }
    }
}
