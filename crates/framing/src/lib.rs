//! What wraps MQTT on the wire, without sockets. Internal to Weir: the API may change.
//!
//! An error is a few words for the log, and never quotes the peer.

#![deny(clippy::print_stderr, clippy::print_stdout, clippy::dbg_macro)]

pub mod api;
pub mod frames;
pub mod http;
pub mod proxy;

pub type Fault = &'static str;
