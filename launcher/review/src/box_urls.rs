//! Remembers the URLs that a box has put into a git config, so that no later run takes one for the user's.
//!
//! A record belongs to a git folder, and is kept under both its path and its inode. So it outlasts a rename, and a
//! folder that an undo has made anew.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_config::HostEnv;
use bulkhead_proto::text::hex;
use ring::digest::{SHA256, digest};

/// In the operator's state folder. Each line of a record is the version, a space and a URL's digest.
const FOLDER: &str = "remotes";
const VERSION: u32 = 1;

pub struct BoxUrls {
    folder: PathBuf,
}

impl BoxUrls {
    pub fn new(host_env: &HostEnv) -> Self {
        Self { folder: host_env.state_home.join(FOLDER) }
    }

    /// Whether a box has put this URL into this config. If that cannot be known, it has.
    pub fn has(&self, config: &Path, url: &str) -> bool {
        self.records(config).any(|record| match fs::read_to_string(record) {
            Ok(text) => text.contains(&line(url)),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        })
    }

    pub(crate) fn note(&self, config: &Path, urls: &BTreeSet<String>) -> io::Result<()> {
        if urls.is_empty() {
            return Ok(());
        }
        bulkhead_preset::make_folder(&self.folder)
            .map_err(|error| io::Error::other(error.to_string()))?;
        for record in self.records(config) {
            let known = fs::read_to_string(&record).unwrap_or_default();
            let lines: String =
                urls.iter().map(|url| line(url)).filter(|it| !known.contains(it)).collect();
            let mut file = File::options().append(true).create(true).open(record)?;
            file.write_all(lines.as_bytes())?;
            file.sync_data()?;
        }
        Ok(())
    }

    fn records(&self, config: &Path) -> impl Iterator<Item = PathBuf> {
        let folder = config.parent().unwrap_or(config);
        let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
        // A device's number may change at a boot, so it is left out. A clash only withholds a credential.
        let by_inode = folder.metadata().ok().map(|it| format!("inode-{}", it.ino()));
        let names = [bulkhead_config::folder_name("git", &folder)].into_iter().chain(by_inode);
        names.map(|name| self.folder.join(name))
    }
}

/// A URL may hold a token.
fn line(url: &str) -> String {
    format!("{VERSION} {}\n", hex(digest(&SHA256, url.as_bytes())))
}
