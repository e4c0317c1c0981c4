//! The operator's side of the broker: the HTTP listeners and the control socket, which serve the same routes.
//!
//! The `desk` accepts, and gives each request a thread for its `exchange`. The `guard` says who is asking, and
//! `routes` picks the work. That reaches the shards only by short visits, so no request holds up traffic.

mod actions;
mod desk;
mod exchange;
mod guard;
mod history;
mod lists;
mod metrics;
mod mosquitto;
mod page;
mod reply;
mod routes;
mod status;
pub mod views;

use std::sync::{Arc, Mutex};

use crate::control::Control;
use crate::fleet::Fleet;
use crate::listen::Listener;
use crate::process;

pub struct Admin {
    fleet: Arc<Fleet>,
    control: Arc<Mutex<Control>>,
    history: Arc<history::History>,
    logins: guard::Logins,
    stock_taken: Mutex<Option<std::time::Instant>>,
}

/// With neither kind of listener, it starts nothing.
pub fn start(
    http: Vec<Listener>,
    socket: Option<Listener>,
    fleet: &Arc<Fleet>,
    control: &Arc<Mutex<Control>>,
) -> Result<(), String> {
    if http.is_empty() && socket.is_none() {
        return Ok(());
    }
    let (fleet, control, (history, logins, stock_taken)) = (Arc::clone(fleet), Arc::clone(control), Default::default());
    let admin = Arc::new(Admin { fleet, control, history, logins, stock_taken });
    process::spawn("admin".into(), move || desk::run(&admin, http, socket)).map(drop)
}
