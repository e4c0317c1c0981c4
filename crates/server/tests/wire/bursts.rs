//! Packets that a client sends in a row take a fast path, and must have the same effect as if each had come alone.

use crate::support::*;

/// Runs of messages that are alike, between which one thing changes. Topics differ in one byte at the start, the middle
/// or the end, and the lengths lie round those at which a header grows or a message is no longer copied.
fn runs(seed: u64, level: u8) -> Vec<Message> {
    let topics = [
        "t/a",
        "t/b",
        "t/a/long/enough/topic",
        "t/b/long/enough/topic",
        "t/a/long/Enough/topic",
        "t/a/long/enough/topiC",
    ];
    let (mut random, mut messages) = (fastrand::Rng::with_seed(seed), Vec::new());
    let (mut topic, mut qos, mut len, mut property) = (topics[0], 0, 8, Vec::new());
    while messages.len() < 3000 {
        match random.u8(..4) {
            0 => topic = topics[random.usize(..topics.len())],
            1 => qos = random.u8(..3),
            2 => len = [8, 100, 120, 1000, 16_370, 50_000, 65_520][random.usize(..7)] + random.usize(..16),
            _ if level == 5 && random.bool() => property = user_property("k", &"v".repeat(random.usize(..3))),
            _ => property.clear(),
        }
        for _ in 0..random.usize(1..if len > 2000 { 3 } else { 60 }) {
            messages.push(numbered(topic, messages.len(), len, qos).with(&property));
        }
    }
    messages
}

/// Sends `bytes` in pieces that end anywhere in a packet.
fn send_in_pieces(client: &mut Client, mut bytes: &[u8], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    while !bytes.is_empty() {
        let longest = [10, 1000, 200_000][random.usize(..3)];
        client.send(bytes.split_off(..random.usize(1..longest).min(bytes.len())).unwrap());
    }
}

#[test]
fn every_kind_of_subscriber_gets_each_message_whole_and_in_order() {
    // Eight or more subscribers are written to from one shared copy, and fewer from the read buffer.
    let kinds = [
        (4, 2, false),
        (5, 2, false),
        (4, 1, true),
        (5, 1, false),
        (5, 0, false),
        (4, 0, false),
        (3, 2, true),
        (5, 2, true),
    ];
    in_parallel([4, 5], |level| {
        on_each_setup("memory_limit 1GiB\nmax_inflight_messages 100", |weir| {
            for (seed, kinds) in [(1, &kinds[usize::from(level) - 4..][..1]), (2, &kinds[..3]), (3, &kinds)] {
                let messages = &runs(seed, level);
                let readers = kinds.iter().enumerate().map(|(index, &(level, granted, is_persistent))| {
                    let connect = connect_packet(&format!("reader{index}"), level);
                    let connect = if is_persistent { connect.persistent() } else { connect };
                    (weir.connect(&connect).subscribed("t/#", granted), granted)
                });
                let readers: Vec<_> = readers.collect();
                std::thread::scope(|scope| {
                    for (mut reader, granted) in readers {
                        scope.spawn(move || {
                            for sent in messages {
                                let received = reader.receive_and_ack();
                                let properties = if reader.level == 5 { sent.properties.clone() } else { Vec::new() };
                                let (qos, id) = (sent.qos.min(granted), received.id);
                                assert!(
                                    received == Message { qos, id, properties, ..sent.clone() },
                                    "seed {seed}, message {}",
                                    sent.number()
                                );
                            }
                            reader.disconnect();
                        });
                    }
                    let mut publisher = weir.client("publisher", level);
                    send_in_pieces(
                        &mut publisher,
                        &messages.iter().flat_map(|it| it.encode(level)).collect::<Vec<_>>(),
                        seed,
                    );
                    for sent in messages.iter().filter(|it| it.qos > 0) {
                        publisher.expect(&ack(if sent.qos == 1 { PUBACK } else { PUBREC }, sent.id));
                    }
                });
                // A clean session ends a persistent one, so that the next round starts without it.
                for index in 0..kinds.len() {
                    weir.client(&format!("reader{index}"), 4).disconnect();
                }
            }
        });
    });
}

fn in_a_row(messages: &[Message], level: u8) -> Vec<u8> {
    messages.iter().flat_map(|message| message.encode(level)).collect()
}

/// [MQTT-4.3.3-10]
#[test]
fn a_qos_2_identifier_that_is_repeated_within_a_burst_is_routed_once() {
    on_each_version("", |weir, level| {
        let (mut reader, mut publisher) =
            (weir.client("reader", level).subscribed("a", 2), weir.client("publisher", level));
        let numbers = [0, 1, 2, 1, 3, 3, 0, 4];
        publisher.send(&in_a_row(&numbers.map(|number| numbered("a", number, 8, 2)), level));
        for number in numbers {
            publisher.expect(&ack(PUBREC, number as u16 + 1));
        }
        assert_eq!([(); 5].map(|()| reader.receive_and_ack().number()), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn a_packet_that_breaks_a_rule_ends_a_burst_and_is_treated_as_usual() {
    let good = |number| numbered("a", number, 8, 1);
    // These have the identifier 0, a Subscription Identifier, and a property that does not exist.
    let cases = [good(2).with_id(0), good(2).with([0x0b, 1]), good(2).with([0x7f, 1])];
    on_each_setup("message_size_limit 100", |weir| {
        let mut reader = weir.client("reader", 5).subscribed("a", 1);
        for bad in &cases {
            let mut publisher = weir.client("publisher", 5);
            publisher.send(&in_a_row(&[good(0), good(1), bad.clone(), good(3)], 5));
            assert_eq!(publisher.packets_until_closed(), [PUBACK, PUBACK, 0xe0]);
            assert_eq!([(); 2].map(|()| reader.receive_and_ack().number()), [0, 1]);
        }
        for qos in [0, 1] {
            let lens = [8, 8, 101, 101, 100];
            let messages: Vec<_> =
                lens.iter().enumerate().map(|(number, len)| numbered("a", number, *len, qos)).collect();
            let mut publisher = weir.client("publisher", 5);
            publisher.send(&in_a_row(&messages, 5));
            assert_eq!([(); 3].map(|()| reader.receive_and_ack().number()), [0, 1, 4]);
        }
    });
}

/// [MQTT-3.3.4-9] [MQTT-2.2.1-4]
#[test]
fn a_burst_keeps_to_the_receive_maximum_and_uses_no_identifier_that_is_in_flight() {
    in_memory("max_inflight_messages 0", |weir| {
        let mut reader = weir.connect(&connect_packet("reader", 5).with(receive_maximum(200))).subscribed("a", 1);
        let mut publisher = weir.client("publisher", 5);
        let mut publish = |numbers: std::ops::Range<usize>| {
            let messages: Vec<_> = numbers.map(|number| numbered("a", number, 8, 1)).collect();
            publisher.send(&in_a_row(&messages, 5));
            messages.iter().for_each(|message| publisher.expect(&ack(PUBACK, message.id)));
        };
        publish(0..210);
        let ids: Vec<_> = (0..200).map(|_| reader.message().id).collect();
        reader.expect_nothing();
        reader.send(&ids[1..].iter().flat_map(|id| ack(PUBACK, *id)).collect::<Vec<_>>());
        (200..210).for_each(|number| assert_eq!(reader.receive_and_ack().number(), number));
        for first in (210..70_000).step_by(90) {
            publish(first..first + 90);
            let received: Vec<_> = (0..90).map(|_| reader.message()).collect();
            assert!(received.iter().zip(first..).all(|(it, number)| it.number() == number && it.id != ids[0]));
            reader.send(&received.iter().flat_map(|it| ack(PUBACK, it.id)).collect::<Vec<_>>());
        }
    });
}

#[test]
fn a_clean_session_keeps_no_message_in_flight_and_counts_those_that_it_never_acknowledged() {
    in_memory("max_inflight_messages 100\nsys_interval 1", |weir| {
        let (mut reader, mut publisher) = (weir.client("reader", 4).subscribed("a", 2), weir.client("publisher", 4));
        let before = weir.fresh_sys_value("heap/current");
        for number in 0..60 {
            publisher.publish(&numbered("a", number, [50_000, 200_000][number % 2], 1 + (number % 3 == 0) as u8));
            assert_eq!(reader.message().number(), number);
        }
        eventually("the buffers to be freed", || {
            (weir.fresh_sys_value("heap/current") < before + 200_000).then_some(())
        });
        // The first message was at QoS 2, and counts as delivered from its PUBREC on.
        reader.send(&ack(PUBREC, 1));
        reader.expect(&ack(PUBREL, 1));
        reader.drop_connection();
        weir.expect_drops("disconnected", 59);
    });
}

/// [MQTT-3.3.4-9]
#[test]
fn a_clean_sessions_window_counts_right_in_any_order_of_acknowledgements() {
    in_memory("sys_interval 1", |weir| {
        let connect = connect_packet("reader", 5).with(receive_maximum(18)).with(u32_property(0x27, 100));
        let (mut reader, mut publisher) = (weir.connect(&connect).subscribed("a", 2), weir.client("publisher", 5));
        let (mut random, mut open) = (fastrand::Rng::with_seed(1), Vec::<Message>::new());
        for number in 0..2000 {
            // Most rounds end with nothing open, and a message that is too large leaves a gap in the identifiers.
            while open.len() == 18 || (!open.is_empty() && (number % 25 == 0 || random.u8(..5) == 0)) {
                let message = open.remove(if random.u8(..8) == 0 { random.usize(..open.len()) } else { 0 });
                reader.send(&ack(if message.qos == 1 { PUBACK } else { PUBREC }, message.id));
                if message.qos == 2 {
                    reader.expect(&ack(PUBREL, message.id));
                    reader.send(&ack(PUBCOMP, message.id));
                }
            }
            let (len, qos) = (if random.u8(..40) == 0 { 200 } else { 8 }, 1 + u8::from(random.u8(..40) == 0));
            publisher.publish(&numbered("a", number, len, qos));
            if len == 8 {
                let message = reader.message();
                assert!(message.number() == number && open.iter().all(|it| it.id != message.id));
                open.push(message);
            }
        }
        (0..20).for_each(|number| publisher.publish(&numbered("a", number, 8, 1)));
        (open.len()..18).for_each(|_| _ = reader.message());
        reader.expect_nothing();
        reader.drop_connection();
        weir.expect_drops("disconnected", open.len() + 20);
    });
}
