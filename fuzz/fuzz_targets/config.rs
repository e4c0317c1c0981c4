//! Any text gives one line for each problem, and reloading it over itself changes nothing.
#![no_main]

use weir_config::Config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (running, mut again) = (Config::of_text(bytes), Config::of_text(bytes));
    let problems = running.problems.errors.iter().chain(&running.problems.warnings);
    problems.for_each(|problem| assert!(!problem.to_string().contains(['\n', '\r'])));
    if running.problems.errors.is_empty() {
        again.follow(&running);
        assert!(again.settings == running.settings && again.problems == running.problems);
    }
});
