mod broker;
mod client;
mod packets;

pub use broker::*;
pub use client::*;
pub use packets::*;

/// Runs `test` against a fresh broker with one shard, and against one with several.
pub fn on_any_shards(config: &str, test: impl Fn(&Weir) + Sync) {
    side_by_side([1, 4], |shards| test(&Weir::start(&format!("shards {shards}\n{config}"))));
}

/// The same, for each protocol level.
pub fn on_any_version(config: &str, test: impl Fn(&Weir, u8) + Sync) {
    side_by_side([3, 4, 5], |level| on_any_shards(config, |weir| test(weir, level)));
}

/// Each thread's name says which case failed.
fn side_by_side<const N: usize>(cases: [u8; N], test: impl Fn(u8) + Sync) {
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
