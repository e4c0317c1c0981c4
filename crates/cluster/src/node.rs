//! The envoy, as the thread's tasks share it.

use std::cell::RefCell;
use std::time::Duration;

use weir_core::{Chore, Envoy, Instant, LogKind, Position};

use crate::{Bell, Host};

pub struct Node {
    envoy: RefCell<Envoy>,
    host: RefCell<Box<dyn Host>>,
    bell: Bell,
    pub timeout: Duration,
}

impl Node {
    pub fn new(envoy: Envoy, timeout: Duration, bell: Bell, host: Box<dyn Host>) -> Self {
        Self { envoy: envoy.into(), host: host.into(), bell, timeout }
    }

    pub fn now(&self) -> Instant {
        self.host.borrow().now()
    }

    /// For what changes nothing that the shards see.
    pub fn look<T>(&self, look: impl FnOnce(&mut Envoy) -> T) -> T {
        let envoy = &mut *self.envoy.borrow_mut();
        envoy.set_time(self.now());
        look(envoy)
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Envoy) -> T) -> T {
        let result = self.look(work);
        self.envoy.borrow_mut().share(&mut **self.host.borrow_mut());
        result
    }

    /// Has every task that waits look again.
    pub fn ring(&self) {
        self.bell.ring();
    }

    pub fn is_stopping(&self) -> bool {
        *self.bell.0.borrow()
    }

    pub async fn until<T>(&self, mut look: impl FnMut(&mut Envoy) -> Option<T>) -> T {
        let mut rings = self.bell.0.subscribe();
        loop {
            if let Some(found) = self.look(&mut look) {
                return found;
            }
            _ = rings.changed().await;
        }
    }

    /// Returns where its first blob is, once it is in the log.
    pub async fn submit(&self, chore: Chore) -> Position {
        self.look(|envoy| envoy.submit(chore));
        self.ring();
        self.until(|envoy| envoy.chore_start()).await
    }

    pub fn log(&self, kind: LogKind, line: std::fmt::Arguments<'_>) {
        self.with(|envoy| envoy.log(kind, line));
    }
}
