//! Splits files into options and their values, and follows `include_dir`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::draft::Draft;
use crate::value::{Value, quoted};
use crate::{Place, Problem, options};

/// Keeps a wrong path, such as a device's, from filling memory.
const MAX_FILE_BYTES: u64 = 16 << 20;

pub fn read(path: &Path, draft: &mut Draft) -> Result<(), Problem> {
    read_file(path, draft, false)
}

fn read_file(path: &Path, draft: &mut Draft, is_included: bool) -> Result<(), Problem> {
    let unreadable = |error| problem(draft, format!("cannot read {}: {error}", path.display()));
    let bytes = contents(path).map_err(unreadable)?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    for (index, line) in bytes.split(|byte| *byte == b'\n').enumerate() {
        draft.place = Some(Place { file: path.into(), line: index + 1 });
        apply(line.trim_ascii(), draft).map_err(|message| problem(draft, message))?;
        match draft.include.take() {
            Some(_) if is_included => draft.warn("include_dir is skipped in an included file, as in Mosquitto"),
            Some(directory) => include(&directory, draft)?,
            None => {}
        }
    }
    Ok(())
}

fn problem(draft: &Draft, message: String) -> Problem {
    Problem { place: draft.place.clone(), message }
}

fn contents(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(bytes)
}

fn apply(line: &[u8], draft: &mut Draft) -> Result<(), String> {
    // A comment may be in any encoding.
    if line.is_empty() || line.starts_with(b"#") {
        return Ok(());
    }
    let line = str::from_utf8(line).map_err(|_| "the line is not UTF-8 text; save the file as UTF-8")?;
    if line.contains('\r') {
        return Err("the line holds a carriage return; end lines with LF or CRLF".into());
    } else if line.contains(|c: char| c.is_control() && c != '\t') {
        return Err("the line holds a control character; save the file as UTF-8 text".into());
    }
    let mut value = Value::new(line);
    let name = value.word()?;
    let option = options::find(name).ok_or_else(|| format!("{} is not an option that Weir supports", quoted(name)))?;
    (option.apply)(draft, &mut value).map_err(|message| format!("{name}: {message}"))?;
    if let Some(rest) = value.leftover() {
        draft.warn(format!("{name}: {} is ignored", quoted(rest)));
    }
    Ok(())
}

fn include(directory: &Path, draft: &mut Draft) -> Result<(), Problem> {
    let unreadable = |error| problem(draft, format!("include_dir: cannot read {}: {error}", directory.display()));
    let paths = conf_files(directory).map_err(unreadable)?;
    let (place, current) = (draft.place.clone(), draft.current);
    for path in paths {
        (draft.place, draft.current) = (place.clone(), None);
        read_file(&path, draft, true)?;
    }
    draft.current = current;
    Ok(())
}

/// In Mosquitto's order: A, a, B, b.
fn conf_files(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = directory.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "conf"));
    paths.sort_by_cached_key(|path| {
        let bytes = path.as_os_str().as_encoded_bytes();
        bytes.iter().map(|byte| (byte.to_ascii_uppercase(), *byte)).collect::<Vec<_>>()
    });
    Ok(paths)
}
