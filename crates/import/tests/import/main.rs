//! Imports files that the tests build, and reads the store back.

mod contents;
mod crashes;
mod db;
#[path = "../../../../fuzz/fuzz_targets/import_invariants.rs"]
mod invariants;
mod refusals;
mod stored;
