//! A connection that stops early in its handshake holds little memory, and so keeps no other from its own.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use openssl::ssl::HandshakeError;

use crate::support::*;

const TLS: &str = "127.0.0.2";
const WEBSOCKET: &str = "127.0.0.3";
const PROXY_AND_TLS: &str = "127.0.0.4";
const SECURE_WEBSOCKET: &str = "127.0.0.5";
const PROXY_HEADER: &[u8] = b"PROXY TCP4 192.0.2.7 192.0.2.1 12345 1883\r\n";
const STALLED: usize = 100;
/// What a broker with a TLS listener counts before any connection.
const TLS_LIBRARY_BYTES: u64 = 3 << 20;

fn start() -> Weir {
    // Half of this limit, less the library, leaves 7 MiB for handshakes before any has to wait.
    let config = format!(
        "memory_limit 20MiB\nsys_interval 1\nconnect_timeout 600\n\
         listener {{port}} {TLS}\n{CERTIFICATE}\n\
         listener {{port}} {WEBSOCKET}\nprotocol websockets\n\
         listener {{port}} {PROXY_AND_TLS}\nenable_proxy_protocol 1\n{CERTIFICATE}\n\
         listener {{port}} {SECURE_WEBSOCKET}\nprotocol websockets\n{CERTIFICATE}"
    );
    Weir::with_certificate(&config)
}

/// Collects what is written, and never has anything to read.
#[derive(Debug)]
struct Recorder(Vec<u8>);

impl Read for Recorder {
    fn read(&mut self, _: &mut [u8]) -> std::io::Result<usize> {
        Err(ErrorKind::WouldBlock.into())
    }
}

impl Write for Recorder {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn client_hello() -> Vec<u8> {
    let Err(HandshakeError::WouldBlock(stream)) = trusting_connector().connect("localhost", Recorder(Vec::new()))
    else {
        panic!("the handshake does not wait for the server");
    };
    stream.get_ref().0.clone()
}

fn send(weir: &Weir, host: &str, bytes: &[u8]) -> TcpStream {
    let mut stream = weir.tcp(host);
    stream.write_all(bytes).unwrap();
    stream
}

/// Leaves many connections as `stall` does. Checks that each takes at most `most_bytes`, and that new clients are served
/// with none of those closed for them.
fn expect_little_held<T>(most_bytes: u64, stall: impl Fn(&Weir) -> T) {
    let weir = start();
    let _stalled: Vec<T> = (0..STALLED).map(|_| stall(&weir)).collect();
    let secure = trusting_connector().connect("localhost", weir.tcp(TLS)).unwrap();
    Client::over(secure, 5).connected_as(&connect_packet("secure", 5)).disconnect();
    Client::over(upgrade(weir.tcp(WEBSOCKET), &[]).unwrap(), 5).connected_as(&connect_packet("framed", 5));
    let used = weir.fresh_sys_value("heap/current") - TLS_LIBRARY_BYTES;
    assert!(used < (512 << 10) + STALLED as u64 * most_bytes, "{used} bytes are in use");
    assert!(!weir.log().contains("<unknown>"), "{}", weir.log());
}

#[test]
fn part_of_an_http_request() {
    expect_little_held(1024, |weir| {
        [&b"G"[..], b"GET /mqtt HTTP/1.1\r\nHost: a\r\n"].map(|it| send(weir, WEBSOCKET, it))
    });
}

#[test]
fn part_of_a_proxy_header_or_only_that() {
    expect_little_held(1024, |weir| [&PROXY_HEADER[..9], PROXY_HEADER].map(|it| send(weir, PROXY_AND_TLS, it)));
}

#[test]
fn part_of_a_client_hello() {
    let hello = client_hello();
    // The last is a whole record, with the start of a message that claims 128 KiB.
    let starts = [&hello[..1], &hello[..hello.len() - 1], &[0x16, 3, 1, 0, 5, 1, 2, 0, 0, 3]];
    expect_little_held(4096, |weir| {
        starts.map(|it| [send(weir, TLS, it), send(weir, PROXY_AND_TLS, &[PROXY_HEADER, it].concat())])
    });
}

#[test]
fn a_whole_client_hello_and_then_silence() {
    let hello = client_hello();
    expect_little_held(72 << 10, |weir| {
        let mut stream = send(weir, TLS, &hello);
        stream.read_exact(&mut [0]).unwrap();
        stream
    });
}

#[test]
fn a_whole_tls_handshake_and_then_part_of_an_http_request() {
    let connector = trusting_connector();
    expect_little_held(72 << 10, |weir| {
        let mut stream = connector.connect("localhost", weir.tcp(SECURE_WEBSOCKET)).unwrap();
        stream.write_all(b"G").unwrap();
        stream
    });
}
