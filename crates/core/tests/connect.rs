//! A CONNECT that has to wait. The test answers the login checks itself, so it decides what happens during the wait.

use std::io::{IoSlice, Read};
use std::sync::Arc;

use weir_codec::{Connect, Packet, Properties, QoS, TopicName, Version, Will};
use weir_core::{
    Broker, ConnectionId, Dial, Instant, Io, ListenerSettings, LogKind, LoginAnswer, LoginJob, MovedConnection,
    Passwords, Peer, Security, Settings, Shard, ShardId,
};

const ACCEPTED: [u8; 4] = [0x20, 2, 0, 0];
const NOT_AUTHORISED: [u8; 4] = [0x20, 2, 0, 5];
const PINGREQ: [u8; 2] = [0xc0, 0];
const PINGRESP: [u8; 2] = [0xd0, 0];

/// What the shards have asked of the outside world.
#[derive(Default)]
struct Effects {
    written: Vec<u8>,
    moved: Vec<(ShardId, MovedConnection)>,
    jobs: Vec<LoginJob>,
    log: String,
}

impl Io for Effects {
    fn now(&self) -> Instant {
        Instant::START
    }

    fn write(&mut self, _: ConnectionId, slices: &[IoSlice<'_>]) -> std::io::Result<usize> {
        let before = self.written.len();
        self.written.extend(slices.iter().flat_map(|slice| slice.iter()));
        Ok(self.written.len() - before)
    }

    fn hand_over(&mut self, _: ConnectionId, shard: ShardId, moved: MovedConnection) {
        self.moved.push((shard, moved));
    }

    fn check_login(&mut self, job: LoginJob) {
        self.jobs.push(job);
    }

    fn log(&mut self, _: LogKind, line: String) {
        self.log += &(line + "\n");
    }

    fn close(&mut self, _: ConnectionId) {}
    fn resume(&mut self, _: ConnectionId) {}
    fn wake(&mut self, _: ShardId) {}
    fn wake_backend(&mut self) {}
    fn dial(&mut self, _: Dial) {}
    fn compress_output(&mut self, _: ConnectionId, _: usize) {}
    fn decompress_input(&mut self, _: ConnectionId, _: Vec<u8>) {}

    fn traffic(&mut self, _: ConnectionId) -> weir_core::Traffic {
        Default::default()
    }

    fn wall_millis(&self) -> u64 {
        0
    }
}

/// A broker with two shards. Every socket is accepted by the first.
struct Rig {
    broker: Arc<Broker>,
    shards: Vec<Shard>,
    effects: Effects,
}

/// Settings that allow anonymous clients, and give the user `ann` this password hash.
fn settings(hash: &str) -> Settings {
    let mut passwords = Passwords::default();
    passwords.insert("ann", hash);
    let security = Security { allow_anonymous: true, plugins: vec![Arc::new(passwords)], ..Security::default() };
    Settings {
        listeners: vec![ListenerSettings { security, ..ListenerSettings::new(1883) }],
        ..Settings::new(64 << 20)
    }
}

fn connect_packet(client_id: &str, username: Option<&str>, will: Option<Will<'_>>) -> Vec<u8> {
    let connect = Connect {
        version: Version::V311,
        is_bridge: false,
        clean_start: true,
        keepalive_secs: 0,
        properties: Properties::default(),
        client_id,
        will,
        username,
        password: username.map(|_| &b"secret"[..]),
    };
    let mut bytes = Vec::new();
    Packet::Connect(connect).encode(Version::V311, &mut bytes);
    bytes
}

fn will(payload: &[u8]) -> Will<'_> {
    let topic = TopicName::trusted(b"gone");
    Will { qos: QoS::AtMostOnce, retain: false, properties: Properties::default(), topic, payload }
}

impl Rig {
    fn new() -> Self {
        let (broker, shards) = Broker::start(settings("old"), 2, 1, None);
        Self { broker, shards, effects: Effects::default() }
    }

    /// A client id that belongs to the shard with this index.
    fn client_id_on(&self, shard: usize) -> String {
        (0..).map(|number| format!("c{number}")).find(|id| self.broker.shard_of(id).index() == shard).unwrap()
    }

    fn open_and_send(&mut self, mut bytes: &[u8]) {
        let id = self.shards[0].open(Peer::new(None, 0)).unwrap();
        while !bytes.is_empty() {
            let buffer = self.shards[0].read_buffer(id);
            let len = bytes.read(buffer).unwrap();
            assert!(len > 0, "the shard has stopped reading");
            self.shards[0].receive(id, len);
            self.run();
        }
    }

    /// Runs enough turns for a connection to move, and for mail to go from one shard to the other.
    fn run(&mut self) {
        for _ in 0..3 {
            for (shard, moved) in std::mem::take(&mut self.effects.moved) {
                self.shards[shard.index()].adopt(moved);
            }
            for shard in &mut self.shards {
                shard.begin_turn(Instant::START);
                shard.finish_turn(&mut self.effects);
            }
        }
    }

    fn reload(&mut self, settings: Settings) {
        self.broker.reconfigure(settings);
        self.run();
    }

    /// Answers the one login check that is waiting.
    fn answer(&mut self, answer: LoginAnswer) {
        assert_eq!(self.effects.jobs.len(), 1);
        self.effects.jobs.remove(0).finish(&self.broker, answer, Instant::START);
        self.run();
    }

    fn take_written(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.effects.written)
    }
}

#[test]
fn the_will_and_the_packets_behind_a_connect_survive_a_move_and_a_login() {
    let mut rig = Rig::new();
    let subscribe = b"\x82\x09\x00\x01\x00\x04gone\x00";
    rig.open_and_send(&[&connect_packet("watcher", None, None)[..], subscribe].concat());
    assert_eq!(rig.take_written(), [&ACCEPTED[..], b"\x90\x03\x00\x01\x00"].concat());

    let (connect, reserved_packet_type) =
        (connect_packet(&rig.client_id_on(1), Some("ann"), Some(will(b"bye"))), [0, 0]);
    rig.open_and_send(&[&connect[..], &PINGREQ, &reserved_packet_type].concat());
    assert_eq!(rig.take_written(), []);
    rig.answer(Ok(None));
    assert_eq!(rig.take_written(), [&ACCEPTED[..], &PINGRESP, b"\x30\x09\x00\x04gonebye"].concat());
}

#[test]
fn a_reload_during_a_wait_applies_its_limits() {
    let mut rig = Rig::new();
    rig.open_and_send(&connect_packet("sensor", Some("ann"), None));
    rig.reload(Settings { client_id_prefix: Some("plant-".into()), ..settings("old") });
    rig.answer(Ok(None));
    assert_eq!(rig.take_written(), NOT_AUTHORISED);
    assert!(rig.effects.log.contains("Client sensor [unix:0] disconnected: not authorised (its id does not start"));
}

#[test]
fn an_answer_counts_only_for_the_hash_that_it_was_asked_about() {
    let mut rig = Rig::new();
    rig.open_and_send(&connect_packet("first", Some("ann"), None));
    rig.reload(settings("old"));
    rig.answer(Ok(None));
    assert_eq!(rig.take_written(), ACCEPTED);
    rig.reload(settings("old"));
    assert!(rig.effects.jobs.is_empty(), "an unchanged hash is not checked again");

    let mut rig = Rig::new();
    rig.open_and_send(&connect_packet("second", Some("ann"), None));
    rig.reload(settings("new"));
    rig.answer(Ok(None));
    assert_eq!(rig.take_written(), []);
    rig.answer(Err("wrong password".into()));
    assert_eq!(rig.take_written(), NOT_AUTHORISED);
}

#[test]
fn a_reload_during_a_wait_can_change_the_client_id_and_so_the_shard() {
    let mut rig = Rig::new();
    let other_shard = 1 - rig.broker.shard_of("ann").index();
    rig.open_and_send(&connect_packet(&rig.client_id_on(other_shard), Some("ann"), None));
    let mut reloaded = settings("old");
    reloaded.listeners[0].use_username_as_client_id = true;
    rig.reload(reloaded);
    rig.answer(Ok(None));
    assert_eq!(rig.take_written(), ACCEPTED);
    rig.open_and_send(&connect_packet("any", Some("ann"), None));
    rig.answer(Ok(None));
    assert!(rig.effects.log.contains("Client ann [unix:0] disconnected: session taken over"));
}

#[test]
fn a_waiting_connect_is_charged_once_until_it_is_answered() {
    const CLIENTS: usize = 100;
    let (mut rig, payload) = (Rig::new(), vec![0; 60_000]);
    let before = rig.broker.memory_used();
    for _ in 0..CLIENTS {
        rig.open_and_send(&connect_packet("", Some("ann"), Some(will(&payload))));
    }
    assert!((58_000..66_000).contains(&((rig.broker.memory_used() - before) / CLIENTS)));
    for job in std::mem::take(&mut rig.effects.jobs) {
        job.finish(&rig.broker, Err("wrong password".into()), Instant::START);
    }
    rig.run();
    assert!(rig.broker.memory_used() < before + CLIENTS * 3000);
}
