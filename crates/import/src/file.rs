//! The file's header, and the chunks that follow it: each a type, a length and a body.

use std::io::{BufReader, Read, Seek, SeekFrom};

use crate::Error;
use crate::chunk::{Client, Entry, Message, MessageHead, Preamble, Subscription};

const MAGIC: &[u8] = b"\0\xb5\0mosquitto db";
/// After the magic, an unused checksum and the version.
const HEADER_LEN: u64 = 23;
const CHUNK_HEAD: u64 = 8;
/// Any chunk but a message is a few fields and at most two strings.
const LONGEST_SMALL_CHUNK: u32 = 3 << 16;
/// Queues and their messages are read by turns, so more would be read in vain.
const READ_AHEAD: usize = 2 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Preamble,
    Message,
    Entry,
    Retained,
    Subscription,
    Client,
    Unknown,
}

/// Its body lies within the file.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub kind: Kind,
    pub offset: u64,
    pub len: u32,
}

impl Chunk {
    pub fn end(self) -> u64 {
        self.offset + CHUNK_HEAD + u64::from(self.len)
    }

    pub fn damaged(self, cause: &'static str) -> Error {
        Error::Damaged(self.offset, cause)
    }
}

pub struct File<R> {
    reader: BufReader<R>,
    position: u64,
    len: u64,
    version: u32,
    is_big_endian: bool,
    /// The first chunk after the preamble.
    pub start: u64,
    bytes: Vec<u8>,
}

impl<R: Read + Seek> File<R> {
    pub fn open(mut source: R) -> Result<Self, Error> {
        let len = source.seek(SeekFrom::End(0)).map_err(Error::Unreadable)?;
        let reader = BufReader::with_capacity(READ_AHEAD, source);
        let mut file =
            Self { reader, position: len, len, version: 0, is_big_endian: false, start: 0, bytes: Vec::new() };
        file.version = version_in(file.read(0, len.min(HEADER_LEN) as usize)?)?;
        let first = file.chunk_at(HEADER_LEN)?.ok_or(Error::Truncated(HEADER_LEN))?;
        let preamble = Preamble::decode(file.body(first)?).filter(|_| first.kind == Kind::Preamble);
        let preamble = preamble.ok_or(first.damaged("it should say that message ids take 8 bytes"))?;
        (file.is_big_endian, file.start) = (preamble.is_big_endian, first.end());
        Ok(file)
    }

    fn read(&mut self, offset: u64, len: usize) -> Result<&[u8], Error> {
        if len > self.bytes.capacity() {
            // Growing would hold the old and the new at once, and might double the new.
            self.bytes = Vec::new();
            self.bytes.reserve_exact(len);
        }
        self.bytes.resize(len, 0);
        self.reader.seek_relative(offset as i64 - self.position as i64).map_err(Error::Unreadable)?;
        self.reader.read_exact(&mut self.bytes).map_err(Error::Unreadable)?;
        self.position = offset + len as u64;
        Ok(&self.bytes)
    }

    /// `None` at the end of the file.
    pub fn chunk_at(&mut self, offset: u64) -> Result<Option<Chunk>, Error> {
        if offset >= self.len {
            return Ok(None);
        } else if offset + CHUNK_HEAD > self.len {
            return Err(Error::Truncated(offset));
        }
        let head = self.read(offset, CHUNK_HEAD as usize)?;
        let kind = match be_u32(&head[..4]) {
            0 if be_u32(&head[4..]) == 0 => return Err(Error::Zeroed(offset)),
            1 => Kind::Preamble,
            2 => Kind::Message,
            3 => Kind::Entry,
            4 => Kind::Retained,
            5 => Kind::Subscription,
            6 => Kind::Client,
            7..=255 => Kind::Unknown,
            _ => return Err(Error::Damaged(offset, "no chunk starts")),
        };
        let chunk = Chunk { kind, offset, len: be_u32(&head[4..]) };
        if chunk.end() > self.len { Err(Error::Truncated(offset)) } else { Ok(Some(chunk)) }
    }

    fn body(&mut self, chunk: Chunk) -> Result<&[u8], Error> {
        if chunk.len > LONGEST_SMALL_CHUNK {
            return Err(chunk.damaged("a chunk is too long for its type"));
        }
        self.read(chunk.offset + CHUNK_HEAD, chunk.len as usize)
    }

    pub fn client(&mut self, chunk: Chunk) -> Result<Client<'_>, Error> {
        let version = self.version;
        Client::decode(self.body(chunk)?, version).ok_or(chunk.damaged("a session is malformed"))
    }

    /// With its client's id.
    pub fn entry(&mut self, chunk: Chunk) -> Result<(Entry, &[u8]), Error> {
        let is_big_endian = self.is_big_endian;
        Entry::decode(self.body(chunk)?, is_big_endian).ok_or(chunk.damaged("a queue's entry is malformed"))
    }

    pub fn subscription(&mut self, chunk: Chunk) -> Result<Subscription<'_>, Error> {
        Subscription::decode(self.body(chunk)?).ok_or(chunk.damaged("a subscription is malformed"))
    }

    /// The id of its message.
    pub fn retained(&mut self, chunk: Chunk) -> Result<u64, Error> {
        let is_big_endian = self.is_big_endian;
        crate::chunk::retained(self.body(chunk)?, is_big_endian).ok_or(chunk.damaged("a retained topic is malformed"))
    }

    pub fn message_head(&mut self, chunk: Chunk) -> Result<MessageHead, Error> {
        let is_big_endian = self.is_big_endian;
        let bytes = self.read(chunk.offset + CHUNK_HEAD, MessageHead::LEN.min(chunk.len as usize))?;
        MessageHead::decode(bytes, chunk.len, is_big_endian).ok_or(chunk.damaged("a message is malformed"))
    }

    /// The caller has made room for it.
    pub fn message(&mut self, chunk: Chunk, head: MessageHead) -> Result<Message<'_>, Error> {
        Ok(head.split(self.read(chunk.offset + CHUNK_HEAD, chunk.len as usize)?))
    }
}

fn be_u32(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(bytes.try_into().expect("four bytes"))
}

fn version_in(header: &[u8]) -> Result<u32, Error> {
    if header.is_empty() {
        Err(Error::Empty)
    } else if header.iter().all(|byte| *byte == 0) {
        Err(Error::Zeroed(0))
    } else if header.iter().zip(MAGIC).any(|(byte, magic)| byte != magic) {
        Err(Error::Foreign)
    } else if header.len() < HEADER_LEN as usize {
        Err(Error::Truncated(0))
    } else {
        match be_u32(&header[header.len() - 4..]) {
            version @ (5 | 6) => Ok(version),
            other => Err(Error::Version(other)),
        }
    }
}
