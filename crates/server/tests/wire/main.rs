//! Tests of the `weir` binary over real sockets, with an MQTT client that shares no code with the broker. `support` has
//! the client and the helpers that start brokers.
//!
//! Labels such as [MQTT-3.1.2-4] are the numbered requirements of MQTT 5.0, and [3.1.1 MQTT-…] those of 3.1.1. A
//! `level` is a protocol level: 3 for MQTT 3.1, 4 for 3.1.1 and 5 for 5.0.

mod support;

mod access;
mod bridges;
mod bursts;
mod connect;
mod ctl;
mod delivery;
mod disk;
mod dynamic_security;
mod formats;
mod http_api;
mod limits;
mod login_storm;
mod malformed;
mod memory;
mod overflow;
mod passwd;
mod plugins;
mod process;
mod properties;
mod recovery;
mod reload;
#[cfg(feature = "remote-logins")]
mod remote_logins;
mod replay_restart;
mod restart;
mod retained;
mod rumqttc_client;
mod sessions;
mod shared;
mod shared_backlog;
mod slow_handshakes;
mod stored_wills;
mod subscriptions;
mod sys;
mod tls_memory;
mod transports;
mod watchdog;
mod wills;
