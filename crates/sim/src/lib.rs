//! Runs Weir's core against simulated devices, links and time. Internal to Weir: the API may change.
//!
//! Everything follows from one seed. Links deliver bytes in arbitrary pieces, stall and break, and shards
//! take their turns in any order.

mod device;
mod network;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use weir_codec::{QoS, Version};
use weir_core::{Broker, Instant, ListenerSettings, Settings};

pub use device::Device;
pub use network::Network;

const DEVICES: usize = 5;
/// A run that has not settled in this many steps after its faults stopped never will.
const STEPS_TO_SETTLE: usize = 200_000;

pub fn settings(memory_limit: usize) -> Settings {
    let listener = ListenerSettings { allow_anonymous: true, ..ListenerSettings::new(1883) };
    Settings { listeners: vec![listener], ..Settings::new(memory_limit) }
}

pub struct World {
    pub broker: Arc<Broker>,
    pub devices: Vec<Device>,
    network: Network,
    rng: Rng,
    now: Instant,
}

impl World {
    /// Every device is subscribed to every device's messages by the time that this returns.
    pub fn new(seed: u64, settings: Settings) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (broker, shards) = Broker::start(settings, rng.usize(1..=3), seed.into(), None);
        let device = |index| {
            let version = Version::ALL[rng.usize(1..3)];
            let qos = [QoS::AtMostOnce, QoS::AtLeastOnce, QoS::ExactlyOnce, QoS::ExactlyOnce][rng.usize(..4)];
            Device::new(index, DEVICES, version, qos)
        };
        let devices = (0..DEVICES).map(device).collect();
        let mut world = Self { broker, devices, network: Network::new(shards, DEVICES), rng, now: Instant::START };
        world.settle();
        world
    }

    /// One thing happens, which may be a new message of up to `longest` bytes, or a fault.
    pub fn step(&mut self, longest: usize) {
        let index = self.rng.usize(..DEVICES);
        match self.rng.u8(..100) {
            0..20 => {
                let longest = if self.rng.u8(..10) == 0 { longest } else { longest / 100 };
                self.devices[index].publish(self.rng.usize(..=longest));
            }
            20 => self.network.cut(index, self.rng.bool()),
            21 => self.now = self.now + Duration::from_millis(self.rng.u64(..400)),
            // The first device is often too busy to attend to its link.
            _ if index == 0 && self.rng.u8(..20) > 0 => {}
            _ => self.advance(index),
        }
    }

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
    }

    /// Runs without faults until nothing is left to do, and panics if that never happens.
    pub fn settle(&mut self) {
        let mut quiet = 0;
        for step in 0..STEPS_TO_SETTLE {
            self.now = self.now + Duration::from_millis(1);
            self.advance(step % DEVICES);
            self.network.link(step % DEVICES).output_capacity = 256 << 10;
            let is_quiet = self.network.is_idle() && self.devices.iter().all(Device::is_idle);
            quiet = if is_quiet { quiet + 1 } else { 0 };
            if quiet > 100 {
                return;
            }
        }
        panic!("the world does not settle:\n{}", self.network.last_log_lines().join("\n"));
    }

    /// Stops the broker, and returns its log.
    pub fn shut_down(self) -> Vec<String> {
        self.network.shut_down(self.now)
    }
}
