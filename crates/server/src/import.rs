//! Brings Mosquitto's file into a new store, and tells the operator what came of that.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use weir_config::Storage;
use weir_core::{LogKind, Settings};
use weir_import::{Error, Readiness, Terms};
use weir_store::Folder;

use crate::logger::Logger;
use crate::storage;

/// It is opened before root is given up, because only Mosquitto's user may read it.
pub struct OldFile {
    path: PathBuf,
    /// A failure matters only if the store turns out to be new.
    file: io::Result<File>,
}

fn refusal(path: &Path, error: &Error) -> String {
    let (path, remedy) = (path.display(), error.remedy());
    format!("cannot import {path}: {error}. {remedy}, or move the file away to start without its data")
}

impl OldFile {
    pub fn beside(store: &Path) -> Self {
        let path = store.with_extension("");
        // Opening a pipe would otherwise wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path).and_then(|file| {
            if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
        });
        Self { path, file }
    }

    /// Writes nothing. A file that this user may not read is left for the start.
    pub fn rehearse(self, storage: &Storage, settings: &Settings) -> Result<(), String> {
        let Some(file) = self.file.ok().filter(|file| file.metadata().is_ok_and(|it| it.len() > 0)) else {
            return Ok(());
        };
        let disk_limit = storage.disk_limit.unwrap_or(1 << 50);
        let terms = Terms { settings, disk_limit, wall_millis: storage::wall_millis(), seed: 0 };
        weir_import::check(file, &terms).map_err(|error| refusal(&self.path, &error))
    }

    pub fn import(
        self,
        mut folder: Folder,
        storage: &Storage,
        (settings, seed): (&Settings, u64),
        logger: &Logger,
    ) -> Result<Folder, String> {
        let (path, store) = (self.path.display(), storage.folder.display());
        let complaint = |error| storage::complaint(&storage.folder, error);
        let readiness = weir_import::prepare(&mut folder).map_err(complaint)?;
        if readiness == Readiness::Interrupted {
            logger.log(
                LogKind::Warning,
                &format!("Warning: discarded what an interrupted import of {path} had written."),
            );
        }
        let file = match self.file {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(folder),
            _ if readiness == Readiness::InUse => {
                logger.log(LogKind::Information, &format!("Not reading {path}, which only a new store imports."));
                return Ok(folder);
            }
            file => file.map_err(Error::Unreadable),
        };
        if file.as_ref().is_ok_and(|file| file.metadata().is_ok_and(|it| it.len() == 0)) {
            let line = format!(
                "Warning: {path} is empty, so nothing was imported. If it should hold data, stop the broker, put \
                 back a copy and remove {store}."
            );
            logger.log(LogKind::Warning, &line);
            return Ok(folder);
        }
        let disk_limit = storage::disk_limit(&mut folder, storage).map_err(complaint)?;
        let terms = Terms { settings, disk_limit, wall_millis: storage::wall_millis(), seed };
        let imported = file.and_then(|file| weir_import::import(file, folder, &terms));
        let (folder, report) = imported.map_err(|error| refusal(&self.path, &error))?;
        let kind = if report.skipped.is_empty() { LogKind::Information } else { LogKind::Warning };
        logger.log(kind, &format!("Imported {path}: {report}."));
        Ok(folder)
    }
}
