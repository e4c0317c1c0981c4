//! A reconnect leaves out the retained messages that the remote broker has, and sends those that it may have lost.

use std::collections::BTreeSet;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use super::*;

const COUNT: usize = 300;

fn set_all(gateway: &Weir, qos: u8) {
    let mut publisher = gateway.client("", 5);
    for number in 0..COUNT {
        publisher.publish(&numbered(&format!("data/{number}"), number, 100, qos).retained());
    }
}

/// Reads until a message that is published now has come, and returns how many came before it.
fn count_arrivals(gateway: &Weir, reader: &mut Client) -> usize {
    gateway.client("", 5).publish(&message("data/end", "", 1));
    repeat_until("the end", || reader.receive_and_ack()).take_while(|it| it.topic != "data/end").count()
}

/// Waits until the bridge has connected so many times since the start.
fn await_connections(gateway: &Weir, count: usize) {
    eventually("the connection", || (gateway.log().matches("is connected").count() >= count).then_some(()));
}

#[test]
fn values_that_the_remote_broker_has_are_not_sent_again() {
    in_parallel([0, 1], |case| {
        let version = ["mqttv311", "mqttv50"][usize::from(case)];
        let cloud = Weir::start("");
        let (relay, mut reader) = (Relay::to(cloud.port, LinkState::Down), cloud.client("", 5).subscribed("site/#", 1));
        let lines =
            format!("bridge_protocol_version {version}\nbridge_session_expiry_interval 600\ntopic # out 1 \"\" site/");
        let mut gateway = Weir::with_store(&bridge_to(relay.port, &lines));
        set_all(&gateway, 1);
        relay.set(LinkState::Up);
        let mut expect = |gateway: &Weir, most: usize| {
            gateway.client("", 5).publish(&message("end", "", 1));
            let count =
                repeat_until("the end", || reader.receive_and_ack()).take_while(|it| it.topic != "site/end").count();
            assert!(count <= most, "{count} messages");
            gateway.wait_for_bridge_value("backlog/messages", 0);
        };
        await_connections(&gateway, 1);
        expect(&gateway, 2 * COUNT);
        sleep_ms(2500);

        // The relay closes connections before their CONNACK, which leaves the session in doubt.
        relay.set(LinkState::Down);
        gateway.wait_for_log(&["lost its connection"]);
        sleep_ms(1200);
        gateway.client("", 5).publish(&message("data/7", "changed", 0).retained());
        relay.set(LinkState::Up);
        await_connections(&gateway, 2);
        expect(&gateway, 1);
        for signal in [SIGTERM, SIGKILL] {
            gateway = gateway.restart(signal);
            await_connections(&gateway, 1);
            expect(&gateway, 1);
        }
        assert_eq!(cloud.client("", 5).subscribed("site/data/7", 0).message().text(), "changed");
    });
}

#[test]
fn values_are_sent_again_to_a_remote_broker_that_may_have_lost_them() {
    in_parallel([0, 1], |case| {
        let mut cloud = Weir::start("");
        let relay = Relay::to(cloud.port, LinkState::Up);
        let gateway = Weir::start(&bridge_to(relay.port, "topic data/# out 1"));
        set_all(&gateway, 1);
        gateway.wait_for_bridge_value("backlog/messages", 0);
        sleep_ms(1500);
        relay.set(LinkState::Down);
        cloud = cloud.restart(SIGKILL);
        let mut reader = cloud.client("", 5).subscribed("data/#", 1);
        relay.set_target(cloud.port);
        if case == 1 {
            // This CONNECT makes the session, so the next CONNACK says that it is present.
            relay.set(LinkState::DropsReplies);
            cloud.wait_for_log(&[" connected from ", " as gw "]);
        }
        relay.set(LinkState::Up);
        let numbers: std::collections::BTreeSet<_> = (0..COUNT).map(|_| reader.receive_and_ack().number()).collect();
        assert_eq!(numbers.len(), COUNT);
    });
}

#[test]
fn only_the_unacknowledged_rest_of_a_replay_follows_a_cut() {
    let remote = FakeRemote::new();
    let gateway = Weir::start(&remote.bridge_config("topic other out 1"));
    set_all(&gateway, 1);
    gateway.append_config("bridge_reload_type immediate\ntopic data/# out 1");
    let old = remote.accept_connect();
    gateway.reload();
    let mut link = remote.accept();
    drop(old);
    (0..100).for_each(|_| _ = link.receive_and_ack_from_bridge());
    (0..20).for_each(|_| _ = link.receive_from_bridge());
    drop(link);
    let mut link = remote.accept_with(true, &[]);
    (100..COUNT).for_each(|_| _ = link.receive_and_ack_from_bridge());
    gateway.client("", 5).publish(&message("data/end", "", 1));
    assert_eq!(link.receive_and_ack_from_bridge().topic, "data/end");
}

#[test]
fn values_are_sent_on_each_connection_if_the_option_says_so_or_nothing_has_confirmed_them() {
    in_parallel([0, 1], |qos| {
        let cloud = Weir::start("");
        let (relay, mut reader) = (Relay::to(cloud.port, LinkState::Up), cloud.client("", 5).subscribed("data/#", 1));
        let gateway =
            Weir::start(&bridge_to(relay.port, &format!("bridge_resend_retained {}\ntopic data/# out 1", qos == 1)));
        await_connections(&gateway, 1);
        set_all(&gateway, qos);
        assert_eq!(count_arrivals(&gateway, &mut reader), COUNT);
        gateway.wait_for_bridge_value("backlog/messages", 0);
        relay.cut();
        await_connections(&gateway, 2);
        // The cut may come before the last acknowledgement, so the earlier end may be sent again.
        gateway.client("", 5).publish(&message("data/second-end", "", 1));
        let values = reader.receive_until("data/second-end").into_iter().filter(|it| it.topic != "data/end");
        assert_eq!(values.map(|it| it.number()).collect::<BTreeSet<_>>().len(), COUNT);
    });
}
