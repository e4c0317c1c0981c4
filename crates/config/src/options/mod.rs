//! The table of options, a file for each section of the reference.

/// Declares a section's options: `"name" "VALUE" ["default"] "help" => |draft, value| effect;`.
macro_rules! options {
    ($($name:literal $form:literal [$default:literal] $help:literal => |$draft:pat_param, $value:pat_param| $effect:expr;)*) => {
        pub const OPTIONS: &[super::Entry] = &[$(super::Entry {
            name: $name,
            form: $form,
            default: $default,
            help: $help,
            apply: |$draft, $value| {
                $effect;
                Ok(())
            },
        }),*];
    };
}

mod limits;
mod listeners;
mod logging;
mod process;
mod storage;

use crate::draft::Draft;
use crate::value::{Parsed, Value};

pub struct Entry {
    name: &'static str,
    form: &'static str,
    default: &'static str,
    help: &'static str,
    pub apply: fn(&mut Draft, &mut Value<'_>) -> Parsed<()>,
}

const SECTIONS: [(&str, &[Entry]); 5] = [
    ("Process", process::OPTIONS),
    ("Listeners", listeners::OPTIONS),
    ("Memory and limits", limits::OPTIONS),
    ("Storage", storage::OPTIONS),
    ("Logging", logging::OPTIONS),
];

pub fn find(name: &str) -> Option<&'static Entry> {
    SECTIONS.iter().flat_map(|(_, entries)| *entries).find(|entry| entry.name == name)
}

/// The tables of `docs/configuration.md`.
pub fn reference() -> String {
    let row = |entry: &Entry| {
        format!("| `{} {}` | {} | {} |\n", entry.name, entry.form.replace('|', "\\|"), entry.default, entry.help)
    };
    let section = |(title, entries): (&str, &[Entry])| {
        let rows: String = entries.iter().map(row).collect();
        format!("## {title}\n\n| Option | Default | Effect |\n|---|---|---|\n{rows}")
    };
    SECTIONS.map(section).join("\n")
}

/// For an option that Mosquitto refuses to see twice.
fn set_once(slot: &mut Option<String>, value: &mut Value<'_>) -> Parsed<()> {
    match slot.replace(value.text()?.into()) {
        Some(_) => Err("it is set twice".into()),
        None => Ok(()),
    }
}
