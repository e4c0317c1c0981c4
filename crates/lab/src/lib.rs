//! The parts of `weir-lab`. This crate is internal: its interface changes without notice.
//!
//! A [`scenario`] is read into cells. The [`session`] checks them and runs each as a [`trial`], which starts a
//! [`broker`], puts [`load`] on it and [`watch`]es it. [`results`] keeps what was measured, and [`report`] draws it.
//! A [`study`] is a file of several scenarios, with the figures and findings that are to be drawn from each.
//! With [`agents`], the load comes from other hosts.

pub mod agents;
pub mod broker;
pub mod cli;
pub mod clock;
pub mod compare;
pub mod cores;
pub mod counter;
pub mod interrupt;
pub mod link;
pub mod load;
pub mod net;
pub mod report;
pub mod results;
pub mod scenario;
pub mod search;
pub mod session;
pub mod sides;
pub mod stats;
pub mod study;
pub mod text;
pub mod trial;
pub mod units;
pub mod watch;
