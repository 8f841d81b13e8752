//! `record.toml`, which marks a folder as a box directory and holds the box's id.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use bulkhead_proto::text::random_hex;
use serde::{Deserialize, Serialize};

use super::{PrepareError, if_present};

const NAME: &str = "record.toml";
pub(super) const STAGED: &str = "record.new";
const VERSION: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub version: u32,
    pub id: String,
    /// An earlier run has made a history, so if none is there it has been lost.
    pub has_history: bool,
}

/// The one field that every version has.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Record {
    /// Returns `None` if the file is missing or damaged. The caller then refuses a folder that is not empty.
    pub fn read(private: &Path) -> Result<Option<Self>, PrepareError> {
        let Some(bytes) = if_present(fs::read(private.join(NAME)))? else { return Ok(None) };
        if let Ok(Versioned { version }) = toml::from_slice(&bytes)
            && version != VERSION
        {
            let reason =
                format!("its record has version {version}, and this Bulkhead reads {VERSION}");
            let fix = "use the Bulkhead that made it, or delete the directory to reset the box";
            return Err(PrepareError::Refused(reason, fix));
        }
        Ok(toml::from_slice(&bytes).ok().filter(Self::has_valid_id))
    }

    pub fn create(private: &Path) -> io::Result<Self> {
        let id = format!("box-{}", random_hex::<8>()?);
        let record = Self { version: VERSION, id, has_history: false };
        record.store(private)?;
        Ok(record)
    }

    /// Replaces the file in one step, and returns once that is on the disk.
    pub fn store(&self, private: &Path) -> io::Result<()> {
        let staged = private.join(STAGED);
        let mut file = File::create(&staged)?;
        file.write_all(toml::to_string(self).map_err(io::Error::other)?.as_bytes())?;
        file.sync_all()?;
        fs::rename(staged, private.join(NAME))?;
        File::open(private)?.sync_all()
    }

    fn has_valid_id(&self) -> bool {
        let digits = self.id.strip_prefix("box-").unwrap_or_default();
        digits.len() == 16 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
    }
}
