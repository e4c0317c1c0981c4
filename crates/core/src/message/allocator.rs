//! One thread's access to memory: its account with the budget, and the blocks that it makes messages from.

use std::sync::Arc;

use super::SpareBlocks;
use crate::base::Priorities;
use crate::memory::{Account, Budget, Charge, Tier};

/// What a function needs in order to allocate anything that counts towards `memory_limit`.
pub struct Allocator {
    pub account: Account,
    pub spares: SpareBlocks,
    /// The large packet that is being handled, if it has a buffer of its own. Its message keeps that instead of a copy.
    pub large_packet: Option<Arc<Vec<u8>>>,
    /// A message looks up its priority once, when it is allocated.
    pub(super) priorities: Priorities,
}

impl Allocator {
    /// Up to `spare_bytes` of freed message blocks are kept for reuse.
    pub fn new(account: Account, priorities: Priorities, spare_bytes: usize) -> Self {
        Self { account, spares: SpareBlocks::new(spare_bytes), large_packet: None, priorities }
    }

    #[inline]
    pub fn budget(&self) -> &Budget {
        self.account.budget()
    }

    #[inline]
    pub fn has_room(&self, bytes: usize, tier: Tier) -> bool {
        self.account.has_room(bytes, tier)
    }

    /// See [`Account::charge`].
    #[inline]
    pub fn charge(&self, bytes: usize) -> Charge {
        self.account.charge(bytes)
    }
}
