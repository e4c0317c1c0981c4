use crate::support::*;

#[test]
fn members_take_turns_in_the_order_they_subscribed() {
    on_any_version("", |weir, level| {
        let mut members = ["c", "a", "b"].map(|id| weir.client(id, level).subscribed("$share/g/jobs/+", 0));
        let mut everything =
            ["$share/h/jobs/+", "jobs/#"].map(|filter| weir.client(filter, level).subscribed(filter, 0));
        let burst: Vec<u8> = (0..9).flat_map(|number| numbered("jobs/x", number, 8, 0).encode(level)).collect();
        weir.client("publisher", level).send(&burst);
        for number in 0..9 {
            assert_eq!(members[number % 3].message().number(), number);
            everything.iter_mut().for_each(|reader| assert_eq!(reader.message().number(), number));
        }
        members.iter_mut().for_each(Client::expect_nothing);
    });
}

#[test]
fn a_member_without_room_or_connection_is_passed_over() {
    on_any_shards("", |weir| {
        weir.leave_session("away", "$share/g/a", 1);
        let mut full = weir.connect(&hello("full", 5).with(receive_maximum(1))).subscribed("$share/g/a", 1);
        let mut ready = weir.client("ready", 5).subscribed("$share/g/a", 1);
        let mut publisher = weir.client("publisher", 5);
        publisher.publish(&numbered("a", 0, 8, 1));
        assert_eq!(full.message().number(), 0);
        for number in 1..6 {
            publisher.publish(&numbered("a", number, 8, 1));
            assert_eq!(ready.take().number(), number);
        }
    });
}

#[test]
fn a_member_that_was_passed_over_has_its_turns_again_when_it_returns() {
    on_any_shards("", |weir| {
        weir.leave_session("away", "$share/g/a", 1);
        let mut steady = weir.client("steady", 5).subscribed("$share/g/a", 1);
        let mut publisher = weir.client("publisher", 5);
        for number in 0..2 {
            publisher.publish(&numbered("a", number, 8, 1));
            assert_eq!(steady.take().number(), number);
        }
        let mut returned = weir.connect(&hello("away", 5).lasting()).subscribed("other", 1);
        // It is busy while retained messages are looked for. By the UNSUBACK, every node knows that it is free.
        returned.unsubscribe(&["other"]);
        (2..4).for_each(|number| publisher.publish(&numbered("a", number, 8, 1)));
        assert_eq!([returned.take().number(), steady.take().number()], [2, 3]);
    });
}

#[test]
fn a_group_that_is_all_offline_keeps_its_messages() {
    on_any_shards("", |weir| {
        weir.leave_session("away", "$share/g/a", 1);
        weir.client("publisher", 5).publish(&message("a", "x", 1));
        assert_eq!(weir.connect(&hello("away", 5).lasting()).message().text(), "x");
    });
}

/// [MQTT-4.8.2-3] [MQTT-4.8.2-4] [MQTT-4.8.2-5] [MQTT-4.8.2-6]
#[test]
fn a_message_stays_with_the_member_that_was_chosen() {
    on_any_shards("", |weir| {
        let lasting = hello("chosen", 5).lasting();
        let mut chosen = weir.connect(&lasting).subscribed("$share/g/a", 2);
        let mut other = weir.client("other", 5).subscribed("$share/g/a", 0);
        let mut publisher = weir.client("publisher", 5);
        (0..3).for_each(|number| publisher.publish(&numbered("a", number, 8, 2)));
        assert_eq!(other.message(), numbered("a", 1, 8, 0));
        let (rejected, pending) = (chosen.message(), chosen.message());
        chosen.send(&packet(PUBREC, &[&rejected.id.to_be_bytes(), &[0x80]]));
        chosen.vanish();
        assert_eq!(weir.connect(&lasting).message(), pending.repeated());
        weir.client("chosen", 5).expect_nothing();
        other.expect_nothing();
    });
}

#[test]
fn a_shared_subscription_gets_no_retained_messages_and_can_be_left() {
    on_any_shards("", |weir| {
        let mut publisher = weir.client("publisher", 5);
        publisher.publish(&message("a", "x", 1).retained());
        let mut member = weir.client("member", 5).subscribed("$share/g/a", 0);
        assert_eq!(member.unsubscribe(&["a", "$share/g/a"]), [0x11, 0]);
        assert_eq!(publisher.offer(&message("a", "x", 1)), Some(0x10));
    });
}
