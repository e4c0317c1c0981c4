//! Feeds systemd's watchdog, but only when every loop and the journal have just taken a turn.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use weir_core::LogKind;

use crate::fleet::Fleet;
use crate::{control, process};

/// With no such supervisor, it starts nothing.
pub fn start(fleet: &Arc<Fleet>) -> Result<(), String> {
    let (Some(timeout), fleet) = (sd_notify::watchdog_enabled(), Arc::clone(fleet)) else { return Ok(()) };
    process::spawn("watchdog".into(), move || watch(&fleet, timeout)).map(drop)
}

fn watch(fleet: &Fleet, timeout: Duration) {
    let mut was_stuck = false;
    loop {
        let stuck = fleet.roll_call(timeout / 2, |_| {});
        match (stuck.is_empty(), was_stuck) {
            _ if fleet.is_stopping() => return,
            (true, true) => fleet.logger.log(LogKind::Warning, "Every thread answers again."),
            (false, false) => fleet
                .logger
                .log(LogKind::Error, &format!("Error: {}, so the watchdog is not fed.", stuck.join(", and "))),
            _ => {}
        }
        was_stuck = !stuck.is_empty();
        if !was_stuck {
            control::notify(NotifyState::Watchdog);
        }
        std::thread::sleep(timeout / if was_stuck { 32 } else { 4 });
    }
}
