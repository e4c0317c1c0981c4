//! Messages that the remote broker or the gateway cannot accept, for now or for ever.

use super::*;

#[test]
fn a_message_that_is_too_large_for_the_remote_broker_does_not_block_the_rest() {
    for (version, store) in [("mqttv311", STORED), ("mqttv311", ""), ("mqttv50", "")] {
        let cloud = Weir::start("max_packet_size 1000");
        let (mut reader, relay) = (cloud.client("", 5).subscribed("a", 1), Relay::to(cloud.port, LinkState::Down));
        let bridge = bridge_to(relay.port, &format!("bridge_protocol_version {version}\ntopic a out 1"));
        let gateway = Weir::start(&format!("{store}{bridge}"));
        publish_numbered(&gateway, "a", 0..5, 100, 1);
        publish_numbered(&gateway, "a", 99..100, 5000, 1);
        publish_numbered(&gateway, "a", 5..50, 100, 1);
        relay.set(LinkState::Up);
        expect_numbers(&mut reader, 0..50);
        gateway.wait_for_log(&["a message of 5000 bytes to 'a' is kept for a retry"]);

        let larger = Weir::start("");
        let mut reader = larger.client("", 5).subscribed("a", 1);
        relay.set_target(larger.port);
        relay.cut();
        repeat_until("the last message", || reader.receive_and_ack()).find(|it| it.number() == 99);
        gateway.wait_for_bridge_value("lost", 0);
    }
}

#[test]
fn a_remote_broker_that_hangs_up_on_every_message_for_a_while_gets_them_all_in_order() {
    let remote = FakeRemote::new();
    let gateway = Weir::start(&remote.bridge_config("topic a out 1"));
    publish_numbered(&gateway, "a", 0..50, 100, 1);
    for _ in 0..7 {
        assert_eq!(remote.accept().receive_from_bridge().unwrap().number(), 0);
    }
    let mut link = remote.accept();
    for number in 0..50 {
        assert_eq!(link.receive_and_ack_from_bridge().number(), number);
    }
}

#[test]
fn a_message_that_the_gateway_cannot_accept_does_not_come_back_for_ever() {
    let remote = FakeRemote::new();
    let gateway = Weir::start(&format!("max_packet_size 1000\n{}", remote.bridge_config("topic # in 1")));
    let mut reader = gateway.client("", 5).subscribed("#", 0);
    let invalid = message("not/#/valid", "", 1);
    let mut link = remote.accept();
    link.packet();
    link.send_publish(&invalid);
    assert_eq!(link.packet(), None);

    let mut link = remote.accept();
    link.packet();
    for message in [invalid.with_dup(), numbered("large", 1, 300_000, 1), message("good", "", 1)] {
        link.publish(&message);
    }
    assert_eq!(reader.message().topic, "good");
    gateway.expect_drops("too-large", 1);
    gateway.wait_for_log(&["a message from the remote broker is dropped", "oversize packet"]);
}

#[test]
fn a_retained_message_that_is_too_large_for_the_remote_broker_lets_the_others_cross_and_follows_later() {
    for qos in [0, 1] {
        let cloud = Weir::start("max_packet_size 1000");
        let relay = Relay::to(cloud.port, LinkState::Down);
        let gateway = Weir::start(&bridge_to(relay.port, &format!("topic a/# out {qos}")));
        let mut publisher = gateway.client("", 5);
        publisher.publish(&numbered("a/large", 0, 5000, qos).retained());
        publisher.publish(&numbered("a/small", 1, 10, qos).retained());
        relay.set(LinkState::Up);
        gateway.wait_for_log(&["to 'a/large' is kept for a retry: the remote broker closes the connection over it"]);
        cloud.client("", 5).subscribed("a/small", 0).message();

        let larger = Weir::start("");
        // Option 8 is Retain As Published.
        let mut reader = larger.client("", 5).subscribed("a/large", 8);
        relay.set_target(larger.port);
        relay.cut();
        assert!(reader.message().retain);
    }
}

#[test]
fn a_remote_broker_that_is_full_gets_everything_later() {
    for version in ["mqttv311", "mqttv50"] {
        // At a smaller limit the program's resident code decides when the broker is full, and that comes and goes.
        let cloud = Weir::start("memory_limit 16MiB\noverflow_policy refuse");
        cloud.create_offline_session("reader", "a/#", 1);
        let mut filler = cloud.client("", 5);
        repeat_until("a refusal", || filler.try_publish(&numbered("a/filler", 0, 1000, 1))).find(|it| *it != Some(0));
        let mut beats = cloud.client("", 5).subscribed("beat", 0);
        let gateway = Weir::start(&bridge_to(cloud.port, &format!("bridge_protocol_version {version}\ntopic # out 1")));
        // The message is larger than the room that spare buffers give back.
        publish_numbered(&gateway, "a/reading", 0..1, 200_000, 1);
        for _ in 0..10 {
            publish_numbered(&gateway, "beat", 0..1, 10, 1);
            sleep_ms(1000);
        }
        beats.message();
        gateway.wait_for_log(&["to 'a/reading' is kept for a retry: the remote broker has no room for it"]);
        let mut reader = cloud.connect(&connect_packet("reader", 5).persistent());
        reader.receive_until("a/reading");
        gateway.wait_for_bridge_value("lost", 0);
    }
}

#[test]
fn a_message_that_takes_longer_than_a_connection_lasts_is_kept_while_others_pass() {
    let mut cloud = ScriptedRemote::new();
    let gateway = Weir::start(&cloud.remote.bridge_config("topic a out 1"));
    publish_numbered(&gateway, "a", 30..31, 5000, 1);
    publish_numbered(&gateway, "a", 0..30, 10, 1);
    cloud.serve_until(30, |message| if message.payload.len() > 10 { Response::HangUp } else { Response::Accept });
    cloud.serve_until(31, |_| Response::Accept);
    assert_eq!(cloud.numbers_on("a"), Vec::from_iter(0..31));
}

#[test]
fn a_full_gateway_sends_its_backlog_over_a_slow_link_though_it_must_refuse_an_inbound_message() {
    let remote = FakeRemote::new();
    let bridge = remote.bridge_config("topic a out 1\ntopic command in 1");
    let gateway = Weir::start(&format!("memory_limit 4MiB\noverflow_policy refuse\n{bridge}"));
    gateway.create_offline_session("actuator", "command", 1);
    let mut filler = gateway.client("", 5);
    repeat_until("a refusal", || filler.try_publish(&numbered("a", 0, 1000, 1))).find(|it| *it != Some(0));
    let mut link = remote.accept();
    link.send_publish(&numbered("command", 0, 2000, 1));
    link.packet();
    let first = link.message();
    sleep_ms(2500);
    assert!(!gateway.log().contains("lost its connection"));
    link.send(&ack(PUBACK, first.id));
    gateway.wait_for_log(&["lost its connection", "its message was refused"]);
}

#[test]
fn messages_that_the_gateway_skips_leave_the_connection_working() {
    let remote = FakeRemote::new();
    let bridge = remote.bridge_config("bridge_protocol_version mqttv50\ntopic # in 1 \"\" site/");
    let gateway = Weir::start(&format!("max_packet_size 1000\nmessage_size_limit 100\n{bridge}"));
    let (mut reader, mut link) = (gateway.client("", 5).subscribed("#", 0), remote.accept());
    link.packet();
    link.publish(&message("site/", "has no name here", 1));
    link.publish(&message("site/#", "is invalid", 1).retained());
    assert_eq!(link.try_publish(&numbered("site/b", 0, 500, 1)), Some(0x83));
    // Property 0x23 is Topic Alias. This message is too large and is skipped, but its alias must still be set.
    link.publish(&numbered("site/a", 0, 5000, 1).with(u16_property(0x23, 1)));
    link.publish(&message("", "by its alias", 1).with(u16_property(0x23, 1)));
    assert_eq!(reader.message().topic, "a");
    gateway.wait_for_log(&["dropped: it is above message_size_limit"]);
}
