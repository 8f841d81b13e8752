//! Reads and replaces the document in which an agent keeps its log-in.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use bulkhead_config::login::Store;
use bulkhead_proto::text::hex;
use serde_json::Value;
use tempfile::NamedTempFile;

const SECURITY: &str = "security";
/// `security -i` cuts a longer line. On a command line, other users could read the tokens.
const MAX_KEYCHAIN_LINE: usize = 4095;
/// Room for tokens that are longer than those which they replace.
const SPARE_BYTES: usize = 128;
const SPARE_FILE_BYTES: usize = 16 << 10;

/// A store that is ready to be written. It is prepared before the refresh token is spent, since a renewal that cannot
/// be stored logs the user out.
pub(crate) enum Writer<'a> {
    File { staged: NamedTempFile, path: PathBuf },
    Keychain { service: &'a str, account: &'a str },
}

/// Returns `null` if there is none, or if it is not JSON.
pub(crate) fn read(store: &Store) -> Value {
    let bytes = match store {
        Store::File(path) => fs::read(path),
        Store::Keychain { service, account } => Command::new(SECURITY)
            .args(Store::find_in_keychain(service, account))
            .output()
            .map(|it| it.stdout),
    };
    let bytes = bytes.unwrap_or_default();
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .unwrap_or_default()
}

impl<'a> Writer<'a> {
    pub fn prepare(store: &'a Store, old: &Value) -> io::Result<Self> {
        match store {
            Store::File(path) => {
                // A link, as a dotfile manager makes one, stays a link.
                let path = path.canonicalize()?;
                let mut staged = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
                staged.write_all(&vec![b' '; format!("{old:#}").len() + SPARE_FILE_BYTES])?;
                staged.as_file().sync_data()?;
                Ok(Self::File { staged, path })
            }
            Store::Keychain { service, account } => {
                if keychain_line(service, account, old).len() + 2 * SPARE_BYTES > MAX_KEYCHAIN_LINE
                {
                    return Err(io::Error::other(
                        "its keychain item is too large to be written safely",
                    ));
                }
                Ok(Self::Keychain { service, account })
            }
        }
    }

    pub fn write(self, new: &Value) -> io::Result<()> {
        match self {
            Self::File { mut staged, path } => {
                let text = format!("{new:#}\n");
                staged.rewind()?;
                staged.write_all(text.as_bytes())?;
                staged.as_file().set_len(text.len() as u64)?;
                staged.as_file().sync_data()?;
                staged.persist(&path)?;
                File::open(path.parent().unwrap_or(&path))?.sync_all()
            }
            Self::Keychain { service, account } => {
                let mut security = Command::new(SECURITY)
                    .arg("-i")
                    .stdin(Stdio::piped())
                    .stdout(Stdio::null())
                    .spawn()?;
                if let Some(mut input) = security.stdin.take() {
                    input.write_all(keychain_line(service, account, new).as_bytes())?;
                }
                if security.wait()?.success() {
                    Ok(())
                } else {
                    Err(io::Error::other("`security` has failed"))
                }
            }
        }
    }
}

fn keychain_line(service: &str, account: &str, document: &Value) -> String {
    format!(
        "add-generic-password -U -s {service:?} -a {account:?} -X {}\n",
        hex(document.to_string())
    )
}
