//! A TLS connection is charged for what it holds, and goes on without buffers when there is no room for them.

use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;
use openssl::ssl::SslStream;

use crate::support::*;

const TLS: &str = "127.0.0.2";

fn start(memory_limit: &str) -> Weir {
    Weir::with_certificate(&format!(
        "memory_limit {memory_limit}\nsys_interval 1\nlistener {{port}} {TLS}\n{CERTIFICATE}"
    ))
}

/// A socket that can keep back the end of what is written to it.
#[derive(Debug)]
struct Withholding {
    tcp: TcpStream,
    /// While this is set, writes collect here.
    withheld: Option<Vec<u8>>,
}

impl Read for Withholding {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.tcp.read(buffer)
    }
}

impl Write for Withholding {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        match &mut self.withheld {
            Some(withheld) => withheld.write(bytes),
            None => self.tcp.write(bytes),
        }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

struct Device(SslStream<Withholding>);

impl Device {
    /// Returns `None` if the broker has no room for another client.
    fn connect(weir: &Weir, number: usize) -> Option<Self> {
        let tcp = weir.tcp(TLS);
        tcp.set_read_timeout(Some(std::time::Duration::from_secs(10))).unwrap();
        let mut stream = trusting_connector().connect("localhost", Withholding { tcp, withheld: None }).ok()?;
        stream.write_all(&connect_packet(&format!("device{number}"), 4).keepalive(0).encode()).ok()?;
        let mut connack = [0; 4];
        stream.read_exact(&mut connack).ok()?;
        (connack == [0x20, 2, 0, 0]).then_some(Self(stream))
    }

    /// Sends the first `len` bytes of a record that has `message`.
    fn begin_record(&mut self, message: &Message, len: usize) {
        self.0.get_mut().withheld = Some(Vec::new());
        self.0.write_all(&message.encode(4)).unwrap();
        let Withholding { tcp, withheld: Some(record) } = self.0.get_mut() else { unreachable!() };
        tcp.write_all(record.drain(..len).as_slice()).unwrap();
    }

    fn finish_record(&mut self) {
        let socket = self.0.get_mut();
        socket.tcp.write_all(&socket.withheld.take().unwrap()).unwrap();
    }
}

#[test]
fn a_connection_is_charged_for_a_buffer_only_while_it_has_part_of_a_record() {
    const COUNT: u64 = 60;
    let weir = start("256MiB");
    let mut reader = weir.client("reader", 4).subscribed("a", 0);
    // The first connection also pays for what OpenSSL sets up once.
    let _first = Device::connect(&weir, 1000);
    let before = weir.fresh_sys_value("heap/current");
    let expect_each = |kib: std::ops::Range<u64>| {
        let each = || weir.fresh_sys_value("heap/current").saturating_sub(before) / COUNT / 1024;
        eventually(&format!("{kib:?} KiB for each connection"), || kib.contains(&each()).then_some(()));
    };
    let mut devices: Vec<_> = (0..COUNT as usize).map(|number| Device::connect(&weir, number).unwrap()).collect();
    expect_each(16..28);
    // A record can stop within its header, right after it, or anywhere else.
    for (number, device) in devices.iter_mut().enumerate() {
        device.begin_record(&numbered("a", number, 10_000, 0), [1, 5, 9000][number % 3]);
    }
    expect_each(34..46);
    for (number, device) in devices.iter_mut().enumerate() {
        device.finish_record();
        assert_eq!(reader.message(), numbered("a", number, 10_000, 0));
    }
    expect_each(16..28);
    drop(devices);
    expect_each(0..2);
}

#[test]
fn clients_that_stop_within_records_take_no_memory_that_others_need() {
    let weir = start("8MiB\ncontrol_socket {dir}/control");
    let percent_used = || weir.ctl("status")["memory"]["used_bytes"].as_u64().unwrap() * 100 / (8 << 20);
    let secure = |id| {
        let stream = trusting_connector().connect("localhost", weir.tcp(TLS)).unwrap();
        Client::over(stream, 4).connected_as(&connect_packet(id, 4))
    };
    let (mut reader, mut publisher) = (secure("reader").subscribed("a", 1), secure("publisher"));
    let mut devices: Vec<_> = (0..150).map(|number| Device::connect(&weir, number).unwrap()).collect();
    for (number, device) in devices.iter_mut().enumerate() {
        device.begin_record(&numbered("a", number, 16_000, 0), [1, 5, 15_000][number % 3]);
    }
    for (number, len) in [8, 300, 5000, 16_000, 8].into_iter().enumerate() {
        publisher.publish(&numbered("a", number, len, 1));
        assert_eq!(reader.receive_and_ack().payload, numbered("a", number, len, 1).payload);
    }
    assert!((80..88).contains(&percent_used()), "{}% are in use", percent_used());

    // Some hang up in the middle of their records, and the others finish theirs.
    for (number, mut device) in devices.into_iter().enumerate().rev() {
        if number % 4 == 0 {
            drop(device);
            weir.wait_for_log(&[&format!("Client device{number} "), "disconnected"]);
        } else {
            device.finish_record();
            assert_eq!(reader.message(), numbered("a", number, 16_000, 0));
        }
    }
}

#[test]
fn a_broker_that_is_full_of_connections_reads_long_records_from_all_at_once() {
    let weir = start("8MiB");
    let mut devices: Vec<_> = (0..400).map_while(|number| Device::connect(&weir, number)).collect();
    assert!((150..400).contains(&devices.len()), "{} clients were admitted", devices.len());
    let packets =
        |count, len| (0..count).flat_map(|number| numbered("a", number, len, 1).encode(4)).collect::<Vec<_>>();
    // Each case has the packets, and the length of the first record. The others are as long as they can be.
    for (count, len, first_len) in [(1, 15_000, 16_384), (1, 8000, 7), (4, 9000, 16_384), (4, 15_000, 100)] {
        let bytes = packets(count, len);
        let (first, rest) = bytes.split_at(first_len.min(bytes.len()));
        // The broker is stopped, so that it finds all of them in one turn.
        weir.signal(Signal::SIGSTOP);
        for Device(stream) in &mut devices {
            [first, rest].into_iter().for_each(|part| stream.write_all(part).unwrap());
        }
        weir.signal(Signal::SIGCONT);
        let expected: Vec<_> = (1..=count as u16).flat_map(|id| ack(PUBACK, id)).collect();
        for Device(stream) in &mut devices {
            let mut acks = vec![0; expected.len()];
            stream.read_exact(&mut acks).unwrap();
            assert_eq!(acks, expected);
        }
    }
}

#[test]
fn clients_that_stop_within_packets_do_not_keep_others_from_sending_long_records() {
    in_parallel([0, 1], |case| {
        let weir = start("8MiB");
        let mut devices: Vec<_> = (0..400).map_while(|number| Device::connect(&weir, number)).collect();
        let packet = numbered("a", 0, 600, 1).encode(4);
        // A few bytes are within what each connection has paid for. A client that leaves more is closed.
        let unfinished = &packet[..[1, 400][usize::from(case)]];
        for Device(stream) in &mut devices[..50] {
            stream.write_all(&[&packet, unfinished].concat()).unwrap();
        }
        sleep_ms(300);
        for Device(stream) in &mut devices[50..] {
            stream.get_ref().tcp.set_read_timeout(Some(WAIT_LIMIT / 2)).unwrap();
            stream.write_all(&packet).unwrap();
            let mut puback = [0; 4];
            stream.read_exact(&mut puback).unwrap();
            assert_eq!(puback[..], ack(PUBACK, 1));
        }
        let too_slow = "too slow while others wait for memory";
        if case == 1 {
            weir.wait_for_log(&[too_slow]);
        } else {
            assert!(!weir.log().contains(too_slow));
        }
    });
}
