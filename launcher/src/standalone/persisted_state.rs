//! What a gateway keeps from one start to the next, so that a restart changes nothing for its clients.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use bulkhead_config::{Config, Credential};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::authority::Authority;

/// Relative to the box directory. The key has a file of its own, which a broker never reads.
const AUTHORITY: &str = "private/gateway/authority.json";
const GATEWAY_STATE: &str = "private/gateway/entrances.json";

/// The format of both files.
const VERSION: u32 = 1;

/// A certificate authority lasts a year, and is replaced at this age.
const RENEWAL_AGE: Duration = Duration::from_secs(270 * 24 * 60 * 60);

/// All that a client is told.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct GatewayState {
    pub by_caller: BTreeMap<String, GatewayAddresses>,
    /// Keyed by the variable's name.
    pub placeholders: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct GatewayAddresses {
    pub proxy: SocketAddr,
    pub receiver: SocketAddr,
}

#[derive(Serialize, Deserialize)]
struct StoredAuthority {
    created: SystemTime,
    certificate_pem: String,
    key_pem: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

impl GatewayState {
    /// Empty if no gateway has run alone in this box.
    pub fn read(config: &Config) -> Result<Self> {
        Ok(read(&config.box_dir.join(GATEWAY_STATE))?.unwrap_or_default())
    }

    pub fn store(&self, config: &Config) -> Result<()> {
        store(&config.box_dir.join(GATEWAY_STATE), self)
    }

    /// Gives each credential the placeholder that its variable had before.
    pub fn recall(&self, config: &Config, credentials: &mut [Credential]) {
        for (route, credential) in config.routes.iter().zip(credentials) {
            // Routes that share a variable have the prefix of the first.
            let first = config.routes.iter().find(|other| other.variable == route.variable);
            let prefix = &first.unwrap_or(route).phantom_prefix;
            let kept = self.placeholders.get(&route.variable);
            if let Some(kept) = kept.filter(|kept| kept.starts_with(prefix)) {
                credential.placeholder.clone_from(kept);
            }
        }
    }
}

/// Gives the stored certificate authority, or a new one if that will soon expire.
pub(super) fn authority(config: &Config, run_id: &str) -> Result<Authority> {
    let path = config.box_dir.join(AUTHORITY);
    let is_young =
        |kept: &StoredAuthority| kept.created.elapsed().unwrap_or_default() < RENEWAL_AGE;
    let StoredAuthority { certificate_pem, key_pem, .. } = match read(&path)?.filter(is_young) {
        Some(kept) => kept,
        None => {
            let Authority { certificate_pem, key_pem } = Authority::generate(run_id)?;
            let new = StoredAuthority { created: SystemTime::now(), certificate_pem, key_pem };
            store(&path, &new)?;
            new
        }
    };
    Ok(Authority { certificate_pem, key_pem })
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let shown = path.display();
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(format!("cannot read {shown}: {error}").into()),
    };
    // The parser's own error could quote the key.
    let damaged = |_| {
        format!("{shown} is damaged\n  fix: delete it, then restart the gateway and its clients")
    };
    let Versioned::<IgnoredAny> { version, .. } =
        serde_json::from_slice(&bytes).map_err(damaged)?;
    if version != VERSION {
        return Err(format!(
            "{shown} has format {version}, and this release reads format {VERSION}\n  \
             fix: use the release that wrote it, or a later one"
        )
        .into());
    }
    Ok(Some(serde_json::from_slice::<Versioned<T>>(&bytes).map_err(damaged)?.content))
}

fn store(path: &Path, content: &impl Serialize) -> Result<()> {
    write(path, &serde_json::to_string(&Versioned { version: VERSION, content })?)
}

/// Replaces the file in one step. A file that would not change is left alone, since a
/// running server's Landlock rule names its inode.
pub(super) fn write(path: &Path, text: &str) -> Result<()> {
    let write = || -> io::Result<()> {
        if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        let staged = path.with_added_extension("new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&staged)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(staged, path)
    };
    Ok(write().map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}
