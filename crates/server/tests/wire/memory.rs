//! Whatever clients do, resident memory stays under `memory_limit` plus 8 MiB, and the others are served.

use std::io::Write;
use std::time::Duration;

use crate::support::*;

const LIMIT_KIB: usize = 16 << 10;

/// Runs `abuse`, and then checks the peak of resident memory and that another client is still served. The clients that
/// `abuse` returns stay connected during the check.
fn within_the_limit(abuse: impl Fn(&Weir) -> Vec<Client> + Sync) {
    on_each_setup(&format!("memory_limit {LIMIT_KIB}KiB\nsys_interval 1\nconnection_messages false"), |weir| {
        let mut bystander = weir.client("bystander", 5).subscribed("bystander", 1);
        let _still_there = abuse(weir);
        bystander.publish(&numbered("bystander", 7, 100, 1));
        assert_eq!(bystander.receive_and_ack().number(), 7);
        let peak = weir.proc_status("VmHWM");
        assert!(peak <= LIMIT_KIB + (8 << 10), "the peak was {peak} KiB");
    });
}

/// Checks that a backlog has outgrown memory: it has gone to the store if there is one, and has been shed if not.
fn expect_overflow(weir: &Weir) {
    if weir.store().exists() {
        eventually("a backlog larger than memory", || (weir.store_bytes() > LIMIT_KIB as u64 * 1024).then_some(()));
    } else {
        weir.expect_at_least("publish/messages/dropped/shed", 1);
    }
}

/// Writes until the broker stops reading. Returns whether all of `bytes` were written.
fn push(client: &Client, bytes: &[u8]) -> bool {
    client.socket().set_write_timeout(Some(Duration::from_millis(20))).unwrap();
    client.socket().write_all(bytes).is_ok()
}

/// Publishes to a subscriber that has stopped reading, and to a healthy one that must get everything.
fn dead_link(weir: &Weir, qos: u8, count: usize, size: usize) -> Vec<Client> {
    let dead = connect_packet("dead", 5).persistent().keepalive(65_535).with(receive_maximum(65_535));
    let dead = weir.connect(&dead).subscribed("a", qos);
    let (mut healthy, mut publisher) = (weir.client("healthy", 5).subscribed("a", qos), weir.client("publisher", 5));
    for number in 0..count {
        publisher.publish(&numbered("a", number, size, qos));
        assert_eq!(healthy.receive_and_ack().number(), number);
    }
    vec![dead]
}

#[test]
fn a_dead_link_at_qos_0() {
    within_the_limit(|weir| {
        let dead = dead_link(weir, 0, 3000, 20_000);
        weir.wait_for_log(&["Messages dropped for client dead so far: slow-reader"]);
        dead
    });
}

#[test]
fn a_dead_link_at_qos_1_costs_only_the_oldest_of_its_backlog() {
    within_the_limit(|weir| {
        let _dead = dead_link(weir, 1, 3000, 20_000);
        expect_overflow(weir);
        let mut back = weir.connect(&connect_packet("dead", 5).persistent());
        let kept: Vec<usize> = repeat_until("the last message", || back.receive_and_ack().number())
            .take_while(|number| *number < 2999)
            .collect();
        assert!(kept.len() > 400 && kept.is_sorted());
        weir.expect_drops("shed", 2999 - kept.len());
        Vec::new()
    });
}

#[test]
fn a_dead_link_with_the_largest_messages() {
    within_the_limit(|weir| {
        let dead = dead_link(weir, 1, 30, 4_000_000);
        expect_overflow(weir);
        dead
    });
}

#[test]
fn a_subscriber_that_reads_and_never_acknowledges() {
    within_the_limit(|weir| {
        // A clean session keeps its messages in flight only for a share group.
        let mute =
            |id, filter| weir.connect(&connect_packet(id, 5).with(receive_maximum(65_535))).subscribed(filter, 1);
        let mut mutes = vec![mute("mute", "a"), mute("member", "$share/group/a")];
        let mut publisher = weir.client("publisher", 5);
        for number in 0..3000 {
            publisher.publish(&numbered("a", number, 20_000, 1));
            for mute in &mut mutes {
                assert_eq!(mute.message().number(), number);
            }
        }
        // Messages that are shed in flight are not counted unless they have to be sent again.
        if weir.store().exists() {
            expect_overflow(weir);
        } else {
            weir.expect_at_least("heap/maximum", (LIMIT_KIB << 10) / 100 * 78);
        }
        mutes
    });
}

#[test]
fn many_subscribers_that_never_read_and_tiny_messages() {
    within_the_limit(|weir| {
        let deaf = (0..50).map(|number| weir.client(&format!("deaf{number}"), 4).subscribed("a", 0)).collect();
        for number in 0..50 {
            weir.create_offline_session(&format!("away{number}"), "b", 1);
        }
        let mut publisher = weir.client("publisher", 4);
        publisher.send(&message("a", [0; 30], 0).encode(4).repeat(60_000));
        for _ in 0..20 {
            publisher.send(&message("b", "", 1).encode(4).repeat(1000));
            for _ in 0..1000 {
                publisher.expect(&ack(PUBACK, 1));
            }
        }
        weir.expect_at_least("publish/messages/dropped/slow-reader", 1);
        if weir.store().exists() {
            weir.expect_at_least("disk/queued", 50 * 20_000);
        } else {
            weir.expect_at_least("publish/messages/dropped/shed", 1);
        }
        deaf
    });
}

#[test]
fn clients_that_stop_in_the_middle_of_a_packet() {
    within_the_limit(|weir| {
        let most_of_it = &message("a", vec![0; 1_000_000], 0).encode(4)[..950_000];
        let cameras: Vec<Client> = (0..60).map(|number| weir.client(&format!("camera{number}"), 4)).collect();
        for camera in cameras.iter() {
            _ = push(camera, most_of_it);
        }
        // Reservations for partial packets may take a quarter of the limit. Once they have, the other packets are left
        // unread.
        weir.expect_at_least("heap/maximum", 4 * 1_000_000);
        assert!(weir.fresh_sys_value("bytes/received") < (cameras.len() * most_of_it.len() / 2) as u64);
        cameras
    });
}

#[test]
fn large_packets_that_together_exceed_the_limit_all_get_through() {
    within_the_limit(|weir| {
        // Every packet has begun before any can end, and there is room to reserve only one of them.
        let (picture, mut cameras) = (numbered("a", 0, 3_000_000, 1).encode(5), Vec::new());
        let (start, rest) = picture.split_at(1000);
        for number in 0..20 {
            cameras.push(weir.client(&format!("camera{number}"), 5));
        }
        for camera in &mut cameras {
            camera.send(start);
        }
        std::thread::scope(|scope| {
            for mut camera in cameras {
                scope.spawn(move || {
                    camera.send(rest);
                    camera.expect(&packet(PUBACK, &[&[0, 1, 0x10]]));
                });
            }
        });
        weir.expect_at_least("heap/maximum", picture.len());
        Vec::new()
    });
}

#[test]
fn a_stalled_packet_loses_its_reservation_to_one_that_is_arriving() {
    within_the_limit(|weir| {
        let mut stalled = weir.client("stalled", 5);
        stalled.send(&numbered("a", 0, 4_000_000, 1).encode(5)[..3_000_000]);
        // The stalled packet must have its memory reserved before the other asks for it.
        weir.expect_at_least("heap/maximum", 4_000_000);
        weir.client("moving", 5).publish(&numbered("a", 1, 4_000_000, 1));
        stalled.expect_closed(0x97);
        Vec::new()
    });
}

#[test]
fn clients_that_never_read_their_replies() {
    within_the_limit(|weir| {
        let clients: Vec<Client> = (0..8).map(|number| weir.client(&format!("deaf{number}"), 4)).collect();
        let pings = [0xc0, 0].repeat(50_000);
        for client in &clients {
            repeat_until("the broker to stop reading", || push(client, &pings)).find(|is_taken| !is_taken);
        }
        // The sockets are full, and replies wait in the broker.
        eventually("replies to back up", || {
            for client in clients.iter() {
                _ = push(client, &pings);
            }
            (weir.fresh_sys_value("packet/out/bytes") > 0).then_some(())
        });
        clients
    });
}

#[test]
fn endless_subscriptions() {
    within_the_limit(|weir| {
        let subscribe_until_refused = |mut client: Client| {
            let is_refused = (0..10_000).any(|batch| {
                let filters: Vec<String> =
                    (0..50).map(|number| format!("{}/{batch}/{number}/+/a/b/c", client.address())).collect();
                let requests: Vec<(&str, u8)> = filters.iter().map(|filter| (filter.as_str(), 0)).collect();
                client.subscribe_all(&[], &requests).contains(&0x97)
            });
            assert!(is_refused);
            client
        };
        let greedy = (0..9).map(|number| weir.connect(&connect_packet(&format!("greedy{number}"), 5).persistent()));
        greedy.collect::<Vec<_>>().into_iter().map(subscribe_until_refused).collect()
    });
}

#[test]
fn endless_sessions_with_large_ids_and_wills() {
    within_the_limit(|weir| {
        let will = message("will", vec![0; 10_000], 0).with(u32_property(0x18, 3600));
        let refusal = (0..2000).find_map(|number| {
            let mut client = weir.dial(5);
            client.send(&connect_packet(&format!("{number:010000}"), 5).persistent().will(will.clone()).encode());
            Some(client.packet().unwrap().1[1]).filter(|reason| *reason != 0)
        });
        assert_eq!(refusal, Some(0x97));
        weir.client("passing through", 5).expect_nothing();
        Vec::new()
    });
}

#[test]
fn a_backlog_that_fragments_the_heap() {
    within_the_limit(|weir| {
        weir.create_offline_session("away", "a", 1);
        let mut publisher = weir.client("publisher", 5);
        for (round, size) in [2_000, 9_000, 40_000, 200_000, 1_000_000].into_iter().enumerate() {
            for number in 0..15_000_000 / size {
                assert!(matches!(publisher.try_publish(&numbered("a", number, size, 1)), Some(0 | 0x97)));
                publisher.send_publish(&message(&format!("pin/{round}/{number}"), "x", 0).retained());
            }
        }
        expect_overflow(weir);
        Vec::new()
    });
}

#[test]
fn memory_returns_to_the_system_after_a_burst() {
    in_memory("memory_limit 256MiB\nsys_interval 0", |weir| {
        weir.create_offline_session("away", "a", 1);
        let (mut publisher, before) = (weir.client("publisher", 5), weir.proc_status("RssAnon"));
        for number in 0..6000 {
            publisher.publish(&numbered("a", number, 10_000, 1));
        }
        publisher.publish(&message("newest", "x", 1).retained());
        assert!(weir.proc_status("RssAnon") > before + 50_000);
        let mut reader = weir.connect(&connect_packet("away", 5).persistent());
        for number in 0..6000 {
            assert_eq!(reader.receive_and_ack().number(), number);
        }
        eventually("memory to return", || (weir.proc_status("RssAnon") < before + 4000).then_some(()));
    });
}

#[test]
fn large_properties_that_must_be_sorted() {
    within_the_limit(|weir| {
        weir.create_offline_session("away", "a", 1);
        let mut publisher = weir.client("publisher", 5);
        for number in 0..90 {
            publisher.publish(&numbered("a", number, 100_000, 1));
        }
        let bulky = message("b", "", 1).with(message_expiry(9)).with(user_property("", &"x".repeat(60_000)).repeat(65));
        for number in 0..12 {
            let mut client = weir.client(&format!("bulky{number}"), 5);
            client.send_publish(&bulky);
            assert!(client.packet().is_some());
        }
        // With a store the backlog is on disk, so there is room for the packet and its sorted copy. Without one there
        // is not.
        if weir.store().exists() {
            weir.expect_at_least("heap/maximum", 2 * bulky.properties.len());
        } else {
            weir.expect_at_least("publish/messages/dropped/refused", 1);
        }
        Vec::new()
    });
}
