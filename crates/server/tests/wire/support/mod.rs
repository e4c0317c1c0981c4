//! What the tests of the `weir` binary share: starting brokers, a scripted MQTT client, and packets. This file has the
//! functions that run one test against several set-ups in parallel.

mod admin;
mod broker;
mod client;
mod deadline;
mod dynsec;
mod links;
mod packets;
mod proxy;
mod remote;
mod tls;

pub use admin::*;
pub use broker::*;
pub use client::*;
pub use deadline::*;
pub use dynsec::*;
pub use links::*;
pub use packets::*;
pub use proxy::*;
pub use remote::*;
pub use tls::*;

/// Runs `test` against a fresh broker with one shard, and against one with several.
pub fn on_each_shard_count(config: &str, test: impl Fn(Weir) + Sync) {
    in_parallel([1, 4], |shards| test(Weir::start(&format!("shards {shards}\n{config}"))));
}

/// Runs `test` against a broker with one shard, one with several, and one with a store. None may make a difference.
pub fn on_each_setup(config: &str, test: impl Fn(&Weir) + Sync) {
    let configs = ["shards 1\n".to_owned(), "shards 4\n".to_owned(), format!("shards 3\n{STORED}")];
    in_parallel([0, 1, 2], |case| test(&Weir::start(&(configs[usize::from(case)].clone() + config))));
}

/// Runs `test` with one shard and with several, but never with a store, for behaviour that a store would change.
pub fn in_memory(config: &str, test: impl Fn(&Weir) + Sync) {
    on_each_shard_count(config, |weir| test(&weir));
}

/// Like [`on_each_setup`], for each protocol level.
pub fn on_each_version(config: &str, test: impl Fn(&Weir, u8) + Sync) {
    in_parallel([3, 4, 5], |level| on_each_setup(config, |weir| test(weir, level)));
}

/// Runs `test` for each case on its own thread. The thread's name shows which case failed.
pub fn in_parallel<const N: usize>(cases: [u8; N], test: impl Fn(u8) + Sync) {
    let (test, parent) = (&test, std::thread::current());
    std::thread::scope(|scope| {
        for case in cases {
            let name = format!("{} [{case}]", parent.name().unwrap_or_default());
            std::thread::Builder::new().name(name).spawn_scoped(scope, move || test(case)).unwrap();
        }
    });
}

pub fn sleep_ms(millis: u64) {
    std::thread::sleep(std::time::Duration::from_millis(millis));
}
