//! A deterministic simulation of Weir's core and journal, with simulated clients (devices), network, disk and time. It
//! is only for Weir's own tests.
//!
//! Every random choice follows from one seed. Connections deliver bytes in arbitrary pieces, stall and break. The
//! shards and the journal writer take their turns in any order. The broker may be killed or lose power at any change
//! that it makes to the disk.

#![deny(clippy::print_stderr, clippy::print_stdout, clippy::dbg_macro)]

mod device;
mod disk;
mod network;
mod pair;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use weir_codec::{QoS, Version};
use weir_core::{Broker, Instant, JournalSettings, JournalWriter, ListenerSettings, Security, Settings, Shard};
use weir_store::{Options, Store};

pub use device::Device;
pub use disk::SimulatedDisk;
pub use network::Network;
pub use pair::Pair;

/// The number of devices in a [`World`].
const DEVICES: usize = 5;
/// A run that is not idle this many steps after its faults have stopped is taken to be stuck.
const MAX_STEPS_TO_IDLE: usize = 200_000;

/// Settings with one listener that admits anonymous clients.
pub fn settings(memory_limit: usize) -> Settings {
    let listener = ListenerSettings {
        security: Security { allow_anonymous: true, ..Security::default() },
        ..ListenerSettings::new(1883)
    };
    Settings { listeners: vec![listener], ..Settings::new(memory_limit) }
}

/// The disk and store settings of a broker with persistence. They outlive a crash.
#[derive(Clone)]
pub struct Storage {
    pub disk: SimulatedDisk,
    pub journal: JournalSettings,
    pub options: Options,
}

/// One broker and its devices. Every device publishes numbered messages, and subscribes to those of all devices.
pub struct World {
    pub broker: Arc<Broker>,
    pub devices: Vec<Device>,
    pub rng: Rng,
    /// A cap on the payloads that the devices publish, whatever [`Self::step`] is given.
    pub longest_message: usize,
    storage: Option<Storage>,
    /// The journal writer, and when its next round is due.
    journal_writer: Option<(JournalWriter<SimulatedDisk>, Option<Instant>)>,
    /// The journal writer runs in one of this many steps, to simulate a slow disk.
    journal_writer_lag: u8,
    /// The first device runs in one of this many of its steps, to simulate a slow subscriber.
    first_device_lag: u8,
    /// Whether the devices publish retained messages. They do not in a [`Pair`], because a bridge sends retained
    /// messages again on each connection.
    has_retained: bool,
    network: Network,
    pub now: Instant,
}

/// The broker, its shards, and the journal writer if there is a store.
type Started = (Arc<Broker>, Vec<Shard>, Option<JournalWriter<SimulatedDisk>>);

/// Starts a broker with a random number of shards and size of turn. The store's recovery may itself crash, and is then begun again.
fn start(settings: &Settings, storage: Option<&Storage>, rng: &mut Rng) -> Started {
    let (shards, seed) = (rng.usize(1..=3), rng.u128(..));
    // With a slice of 4 steps, every match and fan-out takes several turns.
    let steps_per_slice = [4, 64, settings.steps_per_slice, settings.steps_per_slice][(seed % 4) as usize];
    let settings = &Settings { steps_per_slice, ..settings.clone() };
    let Some(Storage { disk, journal, options }) = storage else {
        let (broker, shards) = Broker::start(settings.clone(), shards, seed, None);
        return (broker, shards, None);
    };
    loop {
        disk.medium().is_slow = rng.bool();
        disk.medium().changes_until_crash = rng.bool().then(|| rng.u32(..8));
        let options = Options { seed: rng.u64(..), ..*options };
        // The store calls this when a read fails. It repairs the disk, and returns whether to try again.
        let wait_for_reads = || std::mem::take(&mut disk.medium().fails_reads);
        let (store, _) = Store::open(disk.clone(), options, wait_for_reads).expect("the store opens");
        if !disk.medium().has_crashed {
            disk.medium().changes_until_crash = None;
            assert!(store.in_memory().is_none(), "recovery needs no free space");
            let resumed = Broker::resume(settings.clone(), shards, seed, None, (store, *journal), 0);
            let (broker, shards, journal_writer) = resumed.expect("the store can be read");
            return (broker, shards, Some(journal_writer));
        }
        end_process(disk, journal, rng);
    }
}

/// Cuts the power or kills the process. With a `sync_interval` it only kills, since nothing is then promised about
/// power cuts.
fn end_process(disk: &SimulatedDisk, journal: &JournalSettings, rng: &mut Rng) {
    if journal.sync_interval.is_none() && rng.u8(..4) > 0 { disk.medium().cut_power() } else { disk.medium().kill() }
}

impl World {
    /// Every device is subscribed to every device's messages by the time that this returns.
    pub fn new(seed: u64, settings: Settings, storage: Option<Storage>) -> Self {
        let has_retained = storage.is_some();
        Self { has_retained, ..Self::with_devices(seed, 0, DEVICES, settings, storage) }
    }

    /// Creates a world for a [`Pair`]. `side` is 0 or 1.
    pub fn of_pair(seed: u64, side: usize, settings: Settings, storage: Storage) -> Self {
        Self::with_devices(seed, side * DEVICES, 2 * DEVICES, settings, Some(storage))
    }

    /// The devices are numbered from `first`, and expect messages from `publishers` devices in all.
    fn with_devices(seed: u64, first: usize, publishers: usize, settings: Settings, storage: Option<Storage>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (broker, shards, journal_writer) = start(&settings, storage.as_ref(), &mut rng);
        let device = |index| {
            let version = Version::ALL[rng.usize(1..3)];
            let qos = [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce, QoS::ExactlyOnce][rng.usize(..4)];
            Device::new(first + index, publishers, version, qos)
        };
        let mut world = Self {
            devices: (0..DEVICES).map(device).collect(),
            network: Network::new(shards, DEVICES),
            journal_writer: journal_writer.map(|journal_writer| (journal_writer, Some(broker.started))),
            journal_writer_lag: 1 << rng.u8(..5),
            first_device_lag: [20, 20, 255][rng.usize(..3)],
            has_retained: false,
            longest_message: usize::MAX,
            now: broker.started,
            broker,
            storage,
            rng,
        };
        world.run_until(|world| world.devices.iter().all(Device::is_idle));
        world
    }

    /// Takes one random step: a device publishes up to `longest` bytes, a connection breaks, time passes, or the system
    /// advances.
    pub fn step(&mut self, longest: usize) {
        let index = self.rng.usize(..DEVICES);
        match self.rng.u8(..100) {
            0..20 => {
                let longest = if self.rng.u8(..10) == 0 { longest } else { longest / 100 }.min(self.longest_message);
                self.devices[index].publish(self.rng.usize(..=longest), self.rng.u8(..8) == 0 && self.has_retained);
            }
            20 => self.network.cut(index, self.rng.bool()),
            21 => {
                let millis = self.rng.u64(..400);
                self.pass_time(millis);
            }
            _ if index == 0 && self.rng.u8(..self.first_device_lag) > 0 => {}
            _ => self.advance(index),
        }
    }

    fn pass_time(&mut self, millis: u64) {
        self.now = self.now + Duration::from_millis(millis);
    }

    /// Advances the devices in turn, with no faults and no new messages.
    fn step_without_faults(&mut self, step: usize) {
        self.pass_time(4);
        self.advance(step % DEVICES);
        self.network.enlarge_send_buffer(step % DEVICES);
    }

    fn is_idle(&self) -> bool {
        let is_disk_idle = self.storage.as_ref().is_none_or(|storage| !storage.disk.has_tasks());
        is_disk_idle && self.network.is_idle() && self.devices.iter().all(Device::is_idle)
    }

    /// Lets one device reconnect, read and write, and gives one shard and perhaps the journal writer a turn.
    fn advance(&mut self, index: usize) {
        let device = &mut self.devices[index];
        if !self.network.is_up(index) {
            self.network.dial(index, 1 << self.rng.u8(6..18));
            device.reconnect(self.rng.u16(1..30));
        }
        let link = self.network.link(index);
        let most = 1 << self.rng.u8(..20);
        device.receive(&link.take_output(most));
        link.send(device.take_output());
        self.network.turn(self.rng.usize(..), self.now, || 1 << self.rng.u8(..24));
        if let Some((journal_writer, due)) = &mut self.journal_writer
            && self.rng.u8(..self.journal_writer_lag) == 0
        {
            if self.storage.as_ref().is_some_and(|storage| storage.disk.finish_task()) {
                *due = Some(self.now);
            }
            self.network.run_journal_writer(journal_writer, due, self.now);
        }
        if self.storage.as_ref().is_some_and(|storage| storage.disk.medium().has_crashed) {
            self.crash();
        }
    }

    /// Ends the broker without warning, and starts it again, perhaps with another number of shards.
    pub fn crash(&mut self) {
        self.crash_and_restart_with(&Settings {
            steps_per_slice: settings(0).steps_per_slice,
            ..(*self.broker.settings()).clone()
        });
    }

    /// Like [`Self::crash`], but the broker restarts with `settings`.
    pub fn crash_and_restart_with(&mut self, settings: &Settings) {
        let storage = self.storage.as_ref().expect("without a store there is nothing to start again from");
        end_process(&storage.disk, &storage.journal, &mut self.rng);
        let (broker, shards, journal_writer) = start(settings, Some(storage), &mut self.rng);
        self.network.restart(shards);
        self.journal_writer = journal_writer.map(|journal_writer| (journal_writer, Some(broker.started)));
        self.now = broker.started;
        self.broker = broker;
    }

    /// Makes a device reconnect with a clean start, and runs until the broker has confirmed it.
    pub fn discard_session(&mut self, index: usize) {
        self.devices[index].discard_session();
        self.network.cut(index, true);
        self.run_until(|world| world.devices[index].has_discarded_session());
    }

    /// Runs without faults, and panics if `is_done` never holds.
    fn run_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) {
        for step in 0..MAX_STEPS_TO_IDLE {
            self.step_without_faults(step);
            if is_done(self) {
                return;
            }
        }
        let busy: Vec<String> = self.devices.iter().filter(|it| !it.is_idle()).map(Device::to_string).collect();
        panic!("the simulation is stuck: {busy:?}\n{}", self.network.last_log_lines().join("\n"));
    }

    /// Runs until nothing is left to do.
    pub fn run_until_idle(&mut self) {
        let mut quiet = 0;
        self.journal_writer_lag = 1;
        self.run_until(|world| {
            quiet = if world.is_idle() { quiet + 1 } else { 0 };
            quiet > 200
        });
    }

    /// Stops the broker, and returns its log.
    pub fn shut_down(self) -> Vec<String> {
        let log = self.network.shut_down(self.now);
        if let Some((mut journal_writer, _)) = self.journal_writer {
            journal_writer.finish(self.now, 0).expect("the disk works again");
        }
        log
    }
}
