//! Far ends that refuse messages, forget, or answer as they should not.

use super::*;

#[test]
fn what_the_far_ends_acl_refuses_is_counted_and_logged() {
    let cloud = Weir::with_files("acl_file {dir}/acl", &[("acl", "topic good")]);
    let mut reader = cloud.client("", 5).subscribed("good", 1);
    let gateway = Weir::start(&bridge_to(cloud.port, "bridge_protocol_version mqttv50\ntopic # out 2"));
    [1, 2].into_iter().for_each(|qos| fill(&gateway, "bad", 0..1, 10, qos));
    fill(&gateway, "good", 0..1, 10, 1);
    reader.take();
    gateway.expect_drops("rejected", 2);
    gateway.logged(&["bridge up: a message of 10 bytes to 'bad' is set aside: the far end says not authorised (0x87)"]);
    assert!(!gateway.log().contains("lost its connection"));
}

#[test]
fn a_message_that_is_too_large_for_the_far_end_does_not_block_the_rest() {
    for (version, reason, store) in
        [("mqttv311", "rejected", STORED), ("mqttv311", "rejected", ""), ("mqttv50", "too-large", "")]
    {
        let cloud = Weir::start("max_packet_size 1000");
        let (mut reader, relay) = (cloud.client("", 5).subscribed("a", 1), Relay::to(cloud.port, Weather::Down));
        let bridge = bridge_to(relay.port, &format!("bridge_protocol_version {version}\ntopic a out 1"));
        let gateway = Weir::start(&format!("{store}{bridge}"));
        fill(&gateway, "a", 0..5, 100, 1);
        fill(&gateway, "a", 99..100, 5000, 1);
        fill(&gateway, "a", 5..50, 100, 1);
        relay.set(Weather::Clear);
        expect_numbers(&mut reader, 0..50);
        gateway.expect_drops(reason, 1);
        gateway.logged(&["a message of 5000 bytes to 'a' is set aside"]);
        gateway.bridge_shows("backlog/messages", 0);
    }
}

#[test]
fn a_far_end_that_hangs_up_on_every_message_for_a_while_gets_them_all_in_order() {
    let far = FarEnd::new();
    let gateway = Weir::start(&far.plain_bridge("topic a out 1"));
    fill(&gateway, "a", 0..50, 100, 1);
    (0..7).for_each(|_| assert_eq!(far.accept().next_upstream().unwrap().number(), 0));
    let mut link = far.accept();
    (0..50).for_each(|number| assert_eq!(link.take_upstream().number(), number));
}

#[test]
fn odd_acknowledgements_do_no_harm() {
    let far = FarEnd::new();
    let gateway = Weir::stored(&far.plain_bridge("topic a out 2"));
    let mut link = far.accept();
    link.send(&[ack(PUBACK, 900), ack(PUBCOMP, 901), vec![0x90, 3, 0, 9, 0], vec![0xd0, 0]].concat());
    fill(&gateway, "a", 0..1, 10, 2);
    let id = link.message().id;
    link.send(&[ack(PUBCOMP, id), ack(PUBACK, id)].concat());
    fill(&gateway, "a", 1..2, 10, 1);
    let id = link.message().id;
    link.send(&ack(PUBREC, id));
    link.expect(&ack(PUBREL, id));
    link.send(&ack(PUBCOMP, id));
    link.expect_nothing();
    gateway.bridge_shows("backlog/messages", 0);
}

#[test]
fn a_far_end_that_answers_only_pings_is_dialled_again() {
    let far = FarEnd::new();
    let gateway = Weir::start(&far.plain_bridge("bridge_protocol_version mqttv50\ntopic a out 1"));
    let mut link = far.accept_with(false, &u16_property(0x13, 1));
    fill(&gateway, "a", 0..1, 10, 1);
    assert!(link.next_upstream().is_some() && link.next_upstream().is_none());
    gateway.logged(&["has stopped acknowledging"]);
    assert_eq!(far.accept().take_upstream().number(), 0);
}

#[test]
fn a_far_end_that_has_lost_its_session_may_use_its_identifiers_again() {
    let far = FarEnd::new();
    let gateway = Weir::stored(&far.plain_bridge("topic a in 2"));
    let mut reader = gateway.client("", 5).subscribed("a", 0);
    for (is_present, text) in [(false, "first"), (true, "repeat"), (false, "new")] {
        let mut link = far.accept_with(is_present, &[]);
        assert_eq!(link.packet().unwrap().0, 0x82);
        link.post(&message("a", text, 2));
        link.expect(&ack(PUBREC, 1));
    }
    assert_eq!([reader.message().text(), reader.message().text()], ["first", "new"]);
}

#[test]
fn it_sends_within_what_the_far_end_announces() {
    for max_qos in [0, 1] {
        let far = FarEnd::new();
        let gateway = Weir::stored(&far.plain_bridge("bridge_protocol_version mqttv50\ntopic a out 2"));
        let mut publisher = gateway.client("", 5);
        publisher.publish(&message("a", "in flight", 2));
        far.accept().message();
        gateway.sys("bridge/up/error", |it| it.starts_with("lost its connection"));
        publisher.publish(&message("a", "queued", 2).retained());
        let mut link = far.accept_with(false, &[0x24, max_qos, 0x25, 0]);
        for text in ["in flight", "queued", "queued"] {
            let message = link.take_upstream();
            assert_eq!((message.text(), message.qos, message.retain), (text, max_qos, false));
        }
        gateway.bridge_shows("backlog/messages", 0);
    }
}

#[test]
fn a_message_that_this_end_cannot_take_does_not_come_back_for_ever() {
    let far = FarEnd::new();
    let gateway = Weir::start(&format!("max_packet_size 1000\n{}", far.plain_bridge("topic # in 1")));
    let mut reader = gateway.client("", 5).subscribed("#", 0);
    let invalid = message("not/#/valid", "", 1);
    let mut link = far.accept();
    link.packet();
    link.post(&invalid);
    assert_eq!(link.packet(), None);

    let mut link = far.accept();
    link.packet();
    for message in [invalid.repeated(), numbered("large", 1, 300_000, 1), message("good", "", 1)] {
        link.publish(&message);
    }
    assert_eq!(reader.message().topic, "good");
    gateway.expect_drops("too-large", 1);
    gateway.logged(&["a message from the far end is set aside", "oversize packet"]);
}

#[test]
fn a_far_end_that_hangs_up_on_the_notification_is_spared_it() {
    let far = FarEnd::new();
    let gateway = Weir::start(&bridge_to(far.port, "topic a out 1"));
    fill(&gateway, "a", 0..1, 10, 1);
    let first_of_each = std::iter::repeat_with(|| far.accept().next_upstream().unwrap().topic);
    let state = "$SYS/broker/connection/gw/state";
    assert_eq!(first_of_each.take(4).collect::<Vec<_>>(), [state, state, state, "a"]);
    gateway.logged(&["set notifications_local_only true"]);
}

#[test]
fn a_subscription_that_is_refused_is_logged() {
    let far = FarEnd::new();
    let gateway = Weir::start(&far.plain_bridge("topic secret/# in"));
    let mut link = far.accept();
    let (_, body) = link.packet().unwrap();
    link.send(&packet(0x90, &[&body[..2], &[0x80]]));
    gateway.logged(&["the far end refuses its subscription to secret/#"]);
    link.expect_nothing();
}
