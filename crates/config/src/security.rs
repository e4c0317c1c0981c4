//! The options that `per_listener_settings` gives a scope, and the files that they name, each read once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_core::{Acl, Passwords, Security};

use crate::{Keys, NamedFile, Place, Problems, parse_acl, parse_keys, parse_passwords};

#[derive(Clone, Default)]
pub struct SecurityOptions {
    pub allow_anonymous: Option<(bool, Option<Place>)>,
    pub allow_empty_client_id: Option<bool>,
    pub auto_id_prefix: Option<String>,
    pub password_file: Option<NamedFile>,
    pub acl_file: Option<NamedFile>,
    pub psk_file: Option<NamedFile>,
}

type Cache<T> = HashMap<PathBuf, Arc<T>>;

#[derive(Default)]
pub struct Files {
    pub reads: bool,
    passwords: Cache<Passwords>,
    acls: Cache<Acl>,
    keys: Cache<Keys>,
    scratch_bytes: usize,
}

/// A file that cannot be read counts as empty, and so admits nobody.
fn load<T>(
    cache: &mut Cache<T>,
    (file, reads): (&NamedFile, bool),
    problems: &mut Problems,
    parse: impl FnOnce(&Path, &[u8], &mut Problems) -> T,
) -> Arc<T> {
    Arc::clone(cache.entry(file.path.clone()).or_insert_with(|| {
        let bytes = reads.then(|| file.read(problems)).flatten().unwrap_or_default();
        Arc::new(parse(&file.path, &bytes, problems))
    }))
}

impl Files {
    pub fn security(
        &mut self,
        options: &SecurityOptions,
        allows_by_default: bool,
        problems: &mut Problems,
    ) -> Security {
        let (password_file, acl_file) = (options.password_file.as_ref(), options.acl_file.as_ref());
        Security {
            allow_anonymous: options.allow_anonymous.as_ref().map_or(allows_by_default, |(allows, _)| *allows),
            allow_empty_client_id: options.allow_empty_client_id.unwrap_or(true),
            passwords: password_file.map(|file| self.passwords(file, problems)),
            acl: acl_file.map(|file| load(&mut self.acls, (file, self.reads), problems, parse_acl)),
        }
    }

    pub fn passwords(&mut self, file: &NamedFile, problems: &mut Problems) -> Arc<Passwords> {
        load(&mut self.passwords, (file, self.reads), problems, |path, bytes, problems| {
            let (passwords, scratch_bytes) = parse_passwords(path, bytes, problems);
            self.scratch_bytes = self.scratch_bytes.max(scratch_bytes);
            passwords
        })
    }

    pub fn keys(&mut self, options: &SecurityOptions, problems: &mut Problems) -> Option<Arc<Keys>> {
        options.psk_file.as_ref().map(|file| load(&mut self.keys, (file, self.reads), problems, parse_keys))
    }

    pub fn has_acl(&self) -> bool {
        !self.acls.is_empty()
    }

    /// See [`weir_core::Settings::standing_bytes`].
    pub fn standing_bytes(&self) -> usize {
        let keys = self.keys.values().flat_map(|keys| &keys.0).map(|(name, key)| name.len() + key.len() + 128);
        let tables = self.passwords.values().map(|it| it.bytes()).chain(self.acls.values().map(|acl| acl.bytes()));
        tables.chain(keys).sum::<usize>().saturating_add(self.scratch_bytes)
    }
}
