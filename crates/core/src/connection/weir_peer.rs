//! What a connection keeps if the other end is a Weir too: the paths of messages, and the start of compression.
//! `broker/bridge_protocol.rs` describes both.

use std::sync::Arc;

use weir_codec::{Packet, Reason};
use weir_store::StoredIdentity;

use super::{CloseReason, Connection};
use crate::broker::{COMPRESSION_MARKER, HOP_LEN, MOST_HOPS, PATH_TOPIC, signal};
use crate::context::Context;
use crate::memory::{Charge, Tier, heap_size};
use crate::settings::NO_LISTENER;

/// The most memory that the server takes to compress and decompress one connection.
pub const COMPRESSION_BYTES: usize = 768 << 10;

/// The memory of a [`WeirPeer`] with the longest paths.
const PEER_COST: usize = heap_size(size_of::<WeirPeer>()) + 2 * heap_size(MOST_HOPS * HOP_LEN + 32);

pub struct WeirPeer {
    /// The peer understands paths. An earlier release does not.
    takes_paths: bool,
    /// The path of the messages that were last sent, without this broker's own hop. `None` before the first.
    sent_path: Option<Box<[u8]>>,
    received_path: Option<ReceivedPath>,
    has_reported_ring: bool,
    input: Decompression,
    is_output_compressed: bool,
    /// How many unwritten bytes come before the compressed ones, until the flush has told the server.
    plain_output: Option<usize>,
    /// Pays for [`PEER_COST`], and for compression.
    charge: Charge,
}

/// The path of the messages that are arriving.
#[derive(Clone)]
pub struct ReceivedPath {
    /// The [`crate::message::Content::source`] of such a message if it is not retained: an empty identity, and the path.
    pub source: Arc<[u8]>,
    /// The path leads through this broker, or is too long to be extended.
    pub is_ring: bool,
}

impl ReceivedPath {
    pub fn hops(&self) -> &[u8] {
        StoredIdentity::suffix_of(&self.source)
    }
}

enum Decompression {
    Off,
    AwaitingMarker,
    /// The compressed bytes that were read before the server knew of the marker. The flush hands them back.
    Starting(Vec<u8>),
    On,
}

/// Paths.
impl Connection {
    fn weir_peer_or_new(&mut self, cx: &Context) -> &mut WeirPeer {
        self.extras_mut().weir_peer.get_or_insert_with(|| {
            Box::new(WeirPeer {
                takes_paths: false,
                sent_path: None,
                received_path: None,
                has_reported_ring: false,
                input: Decompression::Off,
                is_output_compressed: false,
                plain_output: None,
                charge: cx.memory.charge(PEER_COST),
            })
        })
    }

    #[inline]
    fn weir_peer(&self) -> Option<&WeirPeer> {
        self.extras.as_ref()?.weir_peer.as_deref()
    }

    #[inline]
    fn weir_peer_mut(&mut self) -> Option<&mut WeirPeer> {
        self.extras.as_mut()?.weir_peer.as_deref_mut()
    }

    /// The peer has introduced itself, so its messages to [`PATH_TOPIC`] are signals.
    pub fn set_weir_peer(&mut self, takes_paths: bool, cx: &Context) {
        self.weir_peer_or_new(cx).takes_paths |= takes_paths;
    }

    #[inline]
    pub fn has_weir_peer(&self) -> bool {
        self.weir_peer().is_some()
    }

    #[inline]
    pub fn received_path(&self) -> Option<ReceivedPath> {
        self.weir_peer()?.received_path.clone()
    }

    /// Takes the payload of a message to [`PATH_TOPIC`].
    pub fn receive_path(&mut self, path: &[u8], cx: &Context) -> Result<(), Box<CloseReason>> {
        if !path.len().is_multiple_of(HOP_LEN) || path.len() > MOST_HOPS * HOP_LEN {
            return Err(CloseReason::new(Reason::PROTOCOL_ERROR, "protocol error (its path of bridges is malformed)"));
        }
        let own = cx.env.broker.hop();
        let is_ring = path.len() == MOST_HOPS * HOP_LEN || path.chunks(HOP_LEN).any(|hop| hop == own);
        let nobody = StoredIdentity { listener: NO_LISTENER, port: 0, username: None, client_id: &[] };
        let peer = self.weir_peer_or_new(cx);
        peer.received_path = Some(ReceivedPath { source: [&nobody.encode(), path].concat().into(), is_ring });
        peer.takes_paths = true;
        Ok(())
    }

    /// Tells the peer the path of the next messages, unless it knows. `source` is that of the next one.
    #[inline(never)]
    pub fn send_path(&mut self, source: &[u8], cx: &mut Context) {
        let path = StoredIdentity::suffix_of(source);
        let is_due = |peer: &&mut WeirPeer| peer.takes_paths && peer.sent_path.as_deref() != Some(path);
        let Some(peer) = self.weir_peer_mut().filter(is_due) else { return };
        peer.sent_path = Some(path.into());
        let earlier = &path[path.len().saturating_sub((MOST_HOPS - 1) * HOP_LEN)..];
        _ = self.send(&Packet::Publish(signal(PATH_TOPIC, &[earlier, &cx.env.broker.hop()].concat())), cx);
    }

    /// Returns true the first time that it is called, so that a ring is logged once for each connection.
    pub fn may_report_ring(&mut self) -> bool {
        self.weir_peer_mut().is_some_and(|peer| !std::mem::replace(&mut peer.has_reported_ring, true))
    }
}

/// Compression.
impl Connection {
    /// Whether there is memory to compress one more connection. It is only worth memory that nothing else needs.
    pub fn has_room_to_compress(cx: &Context) -> bool {
        cx.memory.has_room(COMPRESSION_BYTES, Tier::Backlog)
    }

    /// Charges for compression, and lets the peer send its marker. Calling it again does nothing.
    pub fn allow_compression(&mut self, cx: &Context) {
        if let WeirPeer { input: input @ Decompression::Off, charge, .. } = self.weir_peer_or_new(cx) {
            *input = Decompression::AwaitingMarker;
            charge.grow(COMPRESSION_BYTES, &cx.memory.account);
        }
    }

    /// Gives back what [`Self::allow_compression`] has charged, unless compression has begun. Returns whether it did.
    pub fn cancel_compression(&mut self) -> bool {
        if let Some(WeirPeer {
            input: input @ Decompression::AwaitingMarker,
            is_output_compressed: false,
            charge,
            ..
        }) = self.weir_peer_mut()
        {
            *input = Decompression::Off;
            charge.shrink(COMPRESSION_BYTES);
            return true;
        }
        false
    }

    #[inline]
    pub fn is_output_compressed(&self) -> bool {
        self.weir_peer().is_some_and(|peer| peer.is_output_compressed)
    }

    /// Sends the marker, and has all that follows it compressed. Calling it again does nothing.
    pub fn compress_output(&mut self, cx: &mut Context) {
        self.allow_compression(cx);
        if std::mem::replace(&mut self.weir_peer_or_new(cx).is_output_compressed, true) {
            return;
        }
        // A repeated topic compresses better than an alias does.
        self.negotiated.max_outbound_alias = 0;
        cx.out.buffers.reserve(&mut self.output, 1, &cx.memory.account);
        self.output.bytes.push(COMPRESSION_MARKER);
        cx.out.buffers.count_added(self.id, &mut self.output, 1);
        self.weir_peer_or_new(cx).plain_output = Some(self.output.unwritten());
        cx.out.compression_starts.push(self.id);
    }

    /// Takes `bytes`, which come where a packet should, if they are compressed or start with the peer's marker.
    /// Returns whether it did.
    #[inline]
    pub fn take_compressed(&mut self, bytes: &[u8], cx: &mut Context) -> bool {
        let id = self.id;
        let Some(peer) = self.weir_peer_mut() else { return false };
        match (&mut peer.input, bytes) {
            (Decompression::Starting(early), _) => early.extend_from_slice(bytes),
            (Decompression::AwaitingMarker, [COMPRESSION_MARKER, early @ ..]) => {
                peer.input = Decompression::Starting(early.into());
                cx.out.compression_starts.push(id);
                self.compress_output(cx);
            }
            _ => return false,
        }
        true
    }

    /// What the server must be told before the next write: how many bytes come before the compressed output, and the
    /// compressed input that has been read so far.
    pub fn take_compression_start(&mut self) -> (Option<usize>, Option<Vec<u8>>) {
        let Some(peer) = self.weir_peer_mut() else { return (None, None) };
        let early =
            if let Decompression::Starting(early) = &mut peer.input { Some(std::mem::take(early)) } else { None };
        if early.is_some() {
            peer.input = Decompression::On;
        }
        (peer.plain_output.take(), early)
    }
}
