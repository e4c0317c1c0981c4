//! Compressed streams over socket pairs: what arrives, the memory, the ratio, and what is refused.

use std::io::{ErrorKind, IoSlice, Read, Write};

use fastrand::Rng;
use openssl::ssl::{Ssl, SslContext, SslMethod, SslStream, SslVersion};
use socket2::{Domain, Socket, Type};
use weir_framing::frames::Role;

use super::decompressor::INPUT_BYTES;
use crate::transport::{BufferedSocket, Channel, MAX_CHUNK_BYTES, MaybeTls, Received, Stream, Wrapped};

/// A frame's magic number, and a header that asks for a window of 128 KiB.
const FRAME_START: &[u8] = b"\x28\xb5\x2f\xfd\x00\x38";

const TLS_RECORD_OVERHEAD: usize = 29;

/// With a `send_buffer` of 0, the kernel takes its smallest.
fn sockets(send_buffer: usize) -> [Socket; 2] {
    let pair: [Socket; 2] = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap().into();
    for socket in &pair {
        socket.set_nonblocking(true).unwrap();
        socket.set_send_buffer_size(send_buffer).unwrap();
    }
    pair
}

fn websocket(socket: Socket, role: Role) -> Stream {
    Stream::over(Channel::new(MaybeTls::Plain(BufferedSocket::new(socket)), Some(Vec::new()), role), None, None)
}

/// Runs a handshake with a cipher that needs no certificate.
fn tls(near: Socket, far: Socket) -> (Stream, Stream) {
    let mut builder = SslContext::builder(SslMethod::tls()).unwrap();
    builder.set_max_proto_version(Some(SslVersion::TLS1_2)).unwrap();
    builder.set_cipher_list("ADH-AES128-GCM-SHA256:@SECLEVEL=0").unwrap();
    builder.set_read_ahead(true);
    crate::platform::enable_auto_dh(&mut builder);
    let context = builder.build();
    let [mut client, mut server] =
        [near, far].map(|socket| SslStream::new(Ssl::new(&context).unwrap(), BufferedSocket::new(socket)).unwrap());
    let has_finished = (0..5).any(|_| {
        client.get_mut().begin_turn();
        server.get_mut().begin_turn();
        client.connect().is_ok() & server.accept().is_ok()
    });
    assert!(has_finished);
    [client, server].map(|end| Stream::over(Channel::new(MaybeTls::Tls(end), None, Role::Server), None, None)).into()
}

/// Reads as an event loop does after one event: until the stream says that it has no more.
fn read_all(stream: &mut Stream, buffer_len: usize, into: &mut Vec<u8>) -> std::io::Result<()> {
    let mut buffer = vec![0; buffer_len];
    loop {
        match stream.read(&mut buffer) {
            Ok(Received::Bytes { count, may_have_more }) => {
                into.extend_from_slice(&buffer[..count]);
                if !may_have_more {
                    return Ok(());
                }
            }
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            Ok(Received::End) | Err(_) => return Ok(()),
        }
    }
}

fn unsent_len(stream: &Stream) -> usize {
    if let Stream::Wrapped(wrapped) = stream { wrapped.channel.buffered().unsent_len() } else { 0 }
}

/// PUBLISH packets with JSON for 200 topics in turn. About a third of a topic's readings move between two packets.
fn telemetry(count: usize) -> Vec<Vec<u8>> {
    const PARTS: [&str; 8] = ["engine", "battery", "hvac", "doors", "brakes", "gps", "cabin", "axle"];
    const NAMES: &str = "temperature pressure voltage current speed rpm level flow humidity torque latitude longitude";
    let (mut random, mut time) = (Rng::with_seed(1), 1_767_000_000_000u64);
    let readings = |_| {
        let mut all: Vec<_> = NAMES.split(' ').map(|name| (name, random.f64() * 500.0)).collect();
        random.shuffle(&mut all);
        all[..random.usize(5..=12)].to_vec()
    };
    let mut sensors: Vec<_> = (0..200).map(readings).collect();
    let packet = |number: usize| {
        let sensor = number % 200;
        time += random.u64(3..8);
        let mut json = format!(r#"{{"ts":{time},"device":"bus-0417-{sensor}","status":"ok""#);
        for (name, value) in &mut sensors[sensor] {
            *value += if random.u8(..3) == 0 { random.f64() - 0.5 } else { 0.0 };
            json += &format!(r#","{name}":{value:.1}"#);
        }
        let topic = format!("vehicles/bus-0417/{}/sensor{sensor}", PARTS[sensor % PARTS.len()]);
        let id = (number as u16 + 1).to_be_bytes();
        let body = [&[0, topic.len() as u8], topic.as_bytes(), &id, json.as_bytes(), br#","quality":"good"}"#].concat();
        [&[0x32, body.len() as u8 | 0x80, (body.len() >> 7) as u8], &body[..]].concat()
    };
    (0..count).map(packet).collect()
}

/// Bytes of which some stretches compress very well, some well and some not at all.
fn mixed_bytes(random: &mut Rng) -> Vec<u8> {
    let stretch = |_| match random.u8(..3) {
        0 => vec![random.u8(..); random.usize(..100_000)],
        1 => telemetry(random.usize(..200)).concat(),
        _ => (0..random.usize(..60_000)).map(|_| random.u8(..)).collect(),
    };
    (0..8).flat_map(stretch).collect()
}

#[test]
fn all_that_a_write_accepts_arrives_through_blocked_sockets_and_small_buffers() {
    for seed in 0..32 {
        let (mut random, [near, far]) = (Rng::with_seed(seed), sockets(0));
        let (mut sender, mut receiver) = match seed % 4 {
            0 => (Stream::Plain(near), Stream::Plain(far)),
            1 => (websocket(near, Role::Client), websocket(far, Role::Server)),
            2 => (websocket(near, Role::Server), websocket(far, Role::Client)),
            _ => tls(near, far),
        };
        sender.compress_output(0);
        receiver.decompress_input(Vec::new());
        let (sent, mut written, mut received, mut scratch) = (mixed_bytes(&mut random), 0, Vec::new(), Vec::new());
        while written < sent.len() {
            let len = [1, 200, 5000, 200_000][random.usize(..4)].min(sent.len() - written);
            let (first, second) = sent[written..written + len].split_at(random.usize(..=len));
            let result = sender.write(&[first, &[], second].map(IoSlice::new), &mut scratch);
            let count = result.map_err(|error| assert_eq!(error.kind(), ErrorKind::WouldBlock)).unwrap_or(0);
            written += count;
            // Only a full socket is followed by a writable event.
            assert!(count == len || unsent_len(&sender) > 0, "seed {seed}");
            assert!(unsent_len(&sender) <= (16 << 10) + TLS_RECORD_OVERHEAD, "seed {seed}");
            if random.bool() {
                continue;
            }
            let buffer_len = [1, 100, 4096, 128 << 10][random.usize(..4)];
            read_all(&mut receiver, buffer_len, &mut received).unwrap();
            while unsent_len(&sender) > 0 {
                sender.flush_pending();
                read_all(&mut receiver, buffer_len, &mut received).unwrap();
            }
            assert_eq!(received.len(), written, "seed {seed}");
        }
        for _ in 0..20 {
            sender.flush_pending();
            read_all(&mut receiver, 4096, &mut received).unwrap();
        }
        assert!(received == sent, "seed {seed}");
        sender.close();
        read_all(&mut receiver, 1, &mut received).unwrap();
        assert!(matches!(receiver.read(&mut [0]), Ok(Received::End)), "seed {seed}");
    }
}

#[test]
fn compression_begins_at_the_given_byte_and_decompression_with_the_early_bytes() {
    let sent = telemetry(200).concat();
    for (plain_bytes, write_len, early_len) in [(0, 99, 0), (5, 3, 1), (5, 50_000, 3), (20_000, 50_000, 1000)] {
        let [mut sender, mut receiver] = sockets(1 << 20).map(Stream::Plain);
        sender.compress_output(plain_bytes);
        let sent = &sent[..sent.len().min(100 * write_len)];
        for piece in sent.chunks(write_len) {
            assert_eq!(sender.write(&[IoSlice::new(piece)], &mut Vec::new()).unwrap(), piece.len());
        }
        let mut received = vec![0; plain_bytes + early_len];
        receiver.socket().read_exact(&mut received).unwrap();
        receiver.decompress_input(received.split_off(plain_bytes));
        read_all(&mut receiver, 64, &mut received).unwrap();
        assert!(received == sent, "{plain_bytes} {write_len} {early_len}");
    }
}

/// Run this with `--nocapture` to see the figures.
#[test]
fn telemetry_shrinks_within_the_memory_that_the_core_charges() {
    let packets = telemetry(5000);
    for (packets_per_write, least_ratio) in [(1, 6.0), (10, 6.0), (50, 6.0)] {
        let ([near, mut wire], [mut relay, far]) = (sockets(1 << 20), sockets(1 << 20));
        let (mut sender, mut receiver) = (Stream::Plain(near), Stream::Plain(far));
        sender.compress_output(0);
        receiver.decompress_input(Vec::new());
        let (mut compressed_len, mut received, mut buffer) = (0, Vec::new(), vec![0; 1 << 16]);
        for batch in packets.chunks(packets_per_write) {
            sender.write(&[IoSlice::new(&batch.concat())], &mut Vec::new()).unwrap();
            let count = wire.read(&mut buffer).unwrap();
            compressed_len += count;
            relay.write_all(&buffer[..count]).unwrap();
            read_all(&mut receiver, 4096, &mut received).unwrap();
        }
        assert!(received == packets.concat());
        let (Stream::Wrapped(sender), Stream::Wrapped(receiver)) = (sender, receiver) else { panic!("not wrapped") };
        let [output, input] = [sender.compressor.unwrap().heap_bytes(), receiver.decompressor.unwrap().heap_bytes()];
        let ratio = received.len() as f64 / compressed_len as f64;
        println!("{packets_per_write} in a write: {ratio:.2} times smaller, with {output} and {input} bytes of memory");
        assert!(ratio >= least_ratio, "{ratio}");
        // The early bytes may be as many as one read takes, and stand in for the input buffer until they are used up.
        let others = (weir_core::READ_CHUNK - INPUT_BYTES) + MAX_CHUNK_BYTES + size_of::<Wrapped>();
        assert!(output + input + others < 768 << 10);
    }
}

fn decompress(bytes: &[u8], piece_len: usize) -> Result<Vec<u8>, String> {
    let ([mut peer, own], mut received) = (sockets(1 << 20), Vec::new());
    let mut stream = Stream::Plain(own);
    stream.decompress_input(Vec::new());
    for piece in bytes.chunks(piece_len) {
        peer.write_all(piece).unwrap();
        read_all(&mut stream, 100, &mut received).map_err(|error| {
            assert_eq!(error.kind(), ErrorKind::InvalidData);
            error.to_string()
        })?;
    }
    Ok(received)
}

#[test]
fn bad_input_is_an_error_that_names_the_cause() {
    let last_block = [FRAME_START, b"\x09\0\0a"].concat();
    assert_eq!(decompress(&last_block, 1).unwrap(), b"a");
    for (bytes, cause) in [
        (b"\x28\xb5\x2f\xfd\x00\x39\0\0\0".to_vec(), "asks for a window of more than 128 KiB"),
        (b"\x50\x2a\x4d\x18\0\0\0\0".repeat(100), "has a skippable frame"),
        (b"\x5f\x2a\x4d\x18\xff\xff\xff\xf0".to_vec(), "has a skippable frame"),
        ([&last_block[..], b"\x50\x2a\x4d\x18\0\0\0\0"].concat(), "goes on after the end of its frame"),
        (b"\x30\x05\0\x01abc".to_vec(), "its compressed stream is"),
        // This block stands for 64 KiB of one byte.
        ([FRAME_START, b"\x02\0\x08x"].concat(), "is damaged"),
        ([FRAME_START, b"\x06\0\0"].concat(), "is damaged"),
        ([FRAME_START, b"\x24\0\0\xff\xff\xff\xff"].concat(), "is damaged"),
    ] {
        for piece_len in [1, 1000] {
            let error = decompress(&bytes, piece_len).unwrap_err();
            assert!(error.contains(cause), "{bytes:x?}: {error}");
        }
    }
}

#[test]
fn one_read_does_little_of_a_flood() {
    // The first block is empty, and the second stands for 4 KiB of one byte.
    for (block, expected) in [(&b"\0\0\0"[..], 0), (b"\x02\x80\0x", 1000)] {
        let [_peer, own] = sockets(0);
        let mut stream = Stream::Plain(own);
        stream.decompress_input([FRAME_START, &block.repeat(40_000)].concat());
        for _ in 0..7 {
            let received = stream.read(&mut [0; 1000]).unwrap();
            assert!(matches!(received, Received::Bytes { count, may_have_more: true } if count == expected));
        }
    }
}

#[test]
fn a_plain_stream_stays_two_words_long() {
    assert_eq!(size_of::<Stream>(), 2 * size_of::<usize>());
}
