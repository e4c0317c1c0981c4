//! Who may connect, and what each may read and write.

mod acl;
mod login;

use std::collections::HashMap;
use std::sync::Arc;

pub use acl::{Access, Acl, Asker, Holder};
pub use login::Login;

use crate::budget::block;

/// The rules of one listener. Listeners that share a file share its contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Security {
    pub allow_anonymous: bool,
    pub allow_empty_client_id: bool,
    pub passwords: Option<Arc<Passwords>>,
    pub acl: Option<Arc<Acl>>,
}

impl Default for Security {
    fn default() -> Self {
        Self { allow_anonymous: false, allow_empty_client_id: true, passwords: None, acl: None }
    }
}

/// Each user's hash as the file has it. Only the thread that checks passwords looks inside one.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Passwords {
    hashes: HashMap<Box<str>, Arc<str>>,
    decoy: Option<Arc<str>>,
}

impl std::fmt::Debug for Passwords {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} users", self.hashes.len())
    }
}

impl Passwords {
    /// Returns the hash that it replaces.
    pub fn insert(&mut self, username: &str, hash: &str) -> Option<Arc<str>> {
        self.hashes.insert(username.into(), Arc::clone(self.decoy.insert(hash.into())))
    }

    pub fn hash_of(&self, username: &str) -> Option<&Arc<str>> {
        self.hashes.get(username)
    }

    /// An unknown user's password is hashed against this, so that the time taken does not tell who exists.
    pub fn decoy(&self) -> Option<&Arc<str>> {
        self.decoy.as_ref()
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.hashes.iter().map(|(username, hash)| block(username.len()) + block(16 + hash.len()) + 80).sum()
    }
}
