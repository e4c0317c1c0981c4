//! Seeded runs of a bridge with a policy, through cuts, an outage and crashes of either broker. What the remote broker's
//! subscribers get is compared with a model that knows only what the publishers had acknowledged, and when.

mod seeds;

use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use seeds::seeds;
use weir_codec::{QoS, Version};
use weir_core::{
    Backoff, BridgeSettings, Direction, Instant, JournalSettings, Policies, Policy, Remote, Rule, Settings,
};
use weir_sim::{Pair, SimulatedDisk, Storage, World, settings};
use weir_store::Options;

const MEMORY_LIMIT: usize = 6 << 20;
/// A backlog that has waited this long for the newest messages gets a turn ahead of them.
const LONGEST_HOLD: Duration = Duration::from_secs(15);
const HOUR: Duration = Duration::from_secs(3600);

fn world(seed: u64, side: usize, bridge: Option<BridgeSettings>) -> World {
    let storage = Storage {
        disk: SimulatedDisk::new(seed, 1 << 30),
        journal: JournalSettings { disk_limit: 64 << 20, follows_free_space: false, sync_interval: None },
        options: Options { segment_bytes: 16 << 10, segment_entries: 1000, seed },
    };
    let settings = Settings { bridges: bridge.into_iter().map(Into::into).collect(), ..settings(MEMORY_LIMIT) };
    World::of_pair(2 * seed + side as u64, side, settings, storage)
}

/// One publisher's messages at QoS 1 or 2, and what one subscriber of the remote broker has got of them.
struct Stream {
    is_exactly_once: bool,
    accepted: Vec<u32>,
    /// The messages that were published and acknowledged in the outage: before its long pause, and after it.
    in_outage: [Vec<u32>; 2],
    received: Vec<u32>,
    /// After the outage, nothing arrived for [`LONGEST_HOLD`]. The simulated disk can be that slow.
    was_held_up: bool,
    /// How often the gateway has crashed.
    crashes: usize,
}

impl Stream {
    /// What was received, without the repeats that QoS 1 allows.
    fn firsts(&self) -> Vec<u32> {
        let mut seen = std::collections::BTreeSet::new();
        let firsts: Vec<u32> = self.received.iter().copied().filter(|number| seen.insert(*number)).collect();
        assert!(!self.is_exactly_once || firsts.len() == self.received.len(), "repeated: {:?}", self.received);
        firsts
    }

    fn count_received(&self, numbers: &[u32]) -> usize {
        numbers.iter().filter(|number| self.received.contains(number)).count()
    }
}

/// Finds the publishers of which nothing arrives for [`LONGEST_HOLD`] after an outage.
struct WaitAfterOutage {
    last_step: Instant,
    /// It is added up step by step, because a crash sets the gateway's clock back.
    elapsed: Duration,
    received_before: Vec<usize>,
    is_held_up: Vec<bool>,
}

impl WaitAfterOutage {
    fn new(pair: &Pair) -> Self {
        let received_before: Vec<_> = pair.worlds[1].devices[1].received.iter().map(Vec::len).collect();
        let is_held_up = vec![true; received_before.len()];
        Self { last_step: pair.worlds[0].now, elapsed: Duration::ZERO, received_before, is_held_up }
    }

    fn observe(&mut self, pair: &Pair) {
        self.elapsed += pair.worlds[0].now - std::mem::replace(&mut self.last_step, pair.worlds[0].now);
        for (at, received) in pair.worlds[1].devices[1].received.iter().enumerate() {
            self.is_held_up[at] &= self.elapsed >= LONGEST_HOLD || received.len() == self.received_before[at];
        }
    }
}

/// Takes random steps with faults, and returns how often the gateway has crashed. It calls `observe` after each step.
fn run_with_faults(pair: &mut Pair, rng: &mut Rng, mut observe: impl FnMut(&Pair)) -> usize {
    let mut crashes = 0;
    for _ in 0..[500, 1500, 4000][rng.usize(..3)] {
        pair.step(2000);
        observe(pair);
        if rng.u16(..600) == 0 {
            let side = rng.usize(..2);
            pair.worlds[side].crash();
            crashes += 1 - side;
        }
        assert!(pair.worlds.iter().all(|world| world.broker.memory_used() <= MEMORY_LIMIT));
    }
    crashes
}

/// `run_length` is how many messages in a row have the same payload.
fn run(seed: u64, policy: Policy, run_length: u32) -> Vec<Stream> {
    let (mut rng, mut bridge) = (Rng::with_seed(!seed), BridgeSettings::new("up"));
    bridge.addresses.push(Remote::new("far", 1883));
    bridge.rules.0.push(Rule::new("from/+", Direction::Both, QoS::ExactlyOnce, ["", ""]).unwrap());
    (bridge.remote_client_id, bridge.local_client_id) = ("up".into(), "local.up".into());
    (bridge.version, bridge.compresses) = (Version::ALL[rng.usize(..3)], rng.bool());
    (bridge.session_expiry_secs, bridge.keepalive_secs) = (u32::MAX, 5);
    bridge.backoff = Backoff { base: Duration::from_millis(20), cap: Duration::from_secs(1), stable: Duration::ZERO };
    bridge.send_delay = rng.bool().then_some(Duration::from_millis(50));
    bridge.policies = Policies(Arc::new(vec![("from/#".into(), policy)]));
    let mut pair = Pair::new(seed, [world(seed, 0, Some(bridge)), world(seed, 1, None)]);
    pair.worlds[0].devices.iter_mut().for_each(|device| device.run_length = run_length);

    let mut crashes = run_with_faults(&mut pair, &mut rng, |_| {});
    pair.run_until_idle(Pair::has_no_backlog);
    pair.set_outage(true);
    let accepted = |pair: &Pair| pair.worlds[0].devices.iter().map(|it| it.accepted.len()).collect::<Vec<_>>();
    let mut ends = vec![accepted(&pair)];
    for pause in [2 * HOUR, Duration::ZERO] {
        crashes += run_with_faults(&mut pair, &mut rng, |_| {});
        pair.run_until_idle(|_| true);
        ends.push(accepted(&pair));
        pair.pass_time(pause);
        // The store learns of the time from this, so a crash cannot take the pause back.
        pair.worlds[0].devices.iter_mut().filter(|_| !pause.is_zero()).for_each(|device| device.publish(0, false));
        pair.run_until_idle(|_| true);
    }
    pair.set_outage(false);
    let mut wait = WaitAfterOutage::new(&pair);
    // With new messages, those of the outage would not be the newest.
    if !policy.is_latest_only || rng.bool() {
        crashes += run_with_faults(&mut pair, &mut rng, |pair| wait.observe(pair));
    }
    while policy.is_live_first && wait.elapsed < LONGEST_HOLD {
        pair.run_without_faults(pair.worlds[0].devices.len());
        wait.observe(&pair);
    }
    pair.run_until_idle(Pair::has_no_backlog);

    let [gateway, cloud] = &pair.worlds;
    for (reader, at) in gateway.devices.iter().flat_map(|reader| (0..cloud.devices.len()).map(move |at| (reader, at))) {
        assert!(
            cloud.devices[at].qos != QoS::ExactlyOnce || reader.received[5 + at] == cloud.devices[at].accepted,
            "an echo"
        );
    }
    let publishers = gateway.devices.iter().enumerate().filter(|(_, publisher)| publisher.qos != QoS::AtMostOnce);
    let stream = |(at, publisher): (usize, &weir_sim::Device)| Stream {
        is_exactly_once: publisher.qos == QoS::ExactlyOnce,
        accepted: publisher.accepted.clone(),
        in_outage: [0, 1].map(|part| publisher.accepted[ends[part][at]..ends[part + 1][at]].to_vec()),
        received: cloud.devices[1].received[at].clone(),
        was_held_up: wait.is_held_up[at],
        crashes,
    };
    publishers.map(stream).collect()
}

/// `check` returns how many messages the policy has affected, which must be some.
fn check_policy(policy: Policy, run_length: u32, check: fn(&Stream) -> usize) {
    let run = |seed| catch_unwind(|| run(seed, policy, run_length).iter().map(check).sum::<usize>());
    assert!(seeds(12).map(|seed| run(seed).unwrap_or_else(|_| panic!("seed {seed} fails"))).sum::<usize>() > 0);
}

/// The messages that have arrived are in order, and end with the last. Returns how many were left out.
fn check_thinned(stream: &Stream) -> usize {
    let firsts = stream.firsts();
    assert!(!stream.is_exactly_once || (firsts.is_sorted() && firsts.last() == stream.accepted.last()), "{firsts:?}");
    assert!(stream.accepted.last().is_none_or(|last| firsts.contains(last)), "the last is lost");
    stream.accepted.len() - stream.count_received(&stream.accepted)
}

#[test]
fn latest_only_leaves_one_message_of_an_outage_and_always_the_last() {
    check_policy(Policy { is_latest_only: true, ..Policy::default() }, 1, |stream| {
        assert!(stream.count_received(&stream.in_outage.concat()) <= 1, "{:?} {:?}", stream.in_outage, stream.received);
        check_thinned(stream)
    });
}

#[test]
fn live_first_loses_nothing_and_leads_with_the_newest() {
    check_policy(Policy { is_live_first: true, ..Policy::default() }, 1, |stream| {
        let (firsts, outage) = (stream.firsts(), stream.in_outage.concat());
        assert_eq!(stream.count_received(&stream.accepted), stream.accepted.len(), "lost");
        let first_since = firsts.iter().find(|number| outage.first().is_some_and(|oldest| *number >= oldest));
        let is_checked = stream.is_exactly_once && !stream.was_held_up;
        assert!(!is_checked || first_since >= outage.last(), "{outage:?} {firsts:?}");
        usize::from(is_checked && !firsts.is_sorted())
    });
}

#[test]
fn min_interval_leaves_one_message_in_each_interval_and_always_the_last() {
    check_policy(Policy { min_interval: Some(Duration::from_secs(120)), ..Policy::default() }, 1, |stream| {
        // Each part of the outage is shorter than the interval, but may straddle two. A crash starts the interval afresh.
        assert!(stream.in_outage.iter().all(|part| stream.count_received(part) <= 3 + stream.crashes));
        check_thinned(stream)
    });
}

#[test]
fn max_age_drops_what_is_older_and_nothing_else() {
    check_policy(Policy { max_age: Some(HOUR), ..Policy::default() }, 1, |stream| {
        let old = &stream.in_outage[0];
        assert_eq!(
            (stream.count_received(old), stream.count_received(&stream.accepted)),
            (0, stream.accepted.len() - old.len())
        );
        assert!(stream.firsts().is_sorted());
        old.len()
    });
}

#[test]
fn on_change_sends_each_value_once_and_again_only_after_a_crash() {
    check_policy(Policy { heartbeat: Some(Duration::MAX), ..Policy::default() }, 4, |stream| {
        let mut values: Vec<u32> = stream.accepted.iter().map(|number| number - number % 4).collect();
        values.dedup();
        assert_eq!(stream.count_received(&values), values.len(), "lost");
        let is_once = stream.received.is_sorted() && stream.received.len() <= values.len() + stream.crashes;
        assert!(!stream.is_exactly_once || is_once, "{:?}", stream.received);
        stream.accepted.len().saturating_sub(stream.received.len())
    });
}
