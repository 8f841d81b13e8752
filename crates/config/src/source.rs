//! Bounded reading of the text files that a box is made from.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::error::Diagnostic;

/// Far above any real config, policy or bundle of certificates.
pub(crate) const MAX_FILE_BYTES: usize = 1 << 20;

/// A file that this run loaded.
#[derive(Debug, Clone)]
pub struct Source {
    pub as_typed: PathBuf,
    pub path: PathBuf,
    /// The file's text, without a byte order mark.
    pub text: String,
}

/// Opens a regular file. Anything else, such as a pipe with no writer, is refused without a wait.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    Ok(file)
}

/// The file's text, without a byte order mark. `kind` names the file in a refusal.
pub(crate) fn read_text(kind: &str, path: &Path) -> Result<String, Diagnostic> {
    let refuse = |cause: String, fix: &str| {
        Diagnostic::new(format!("{kind} {} will not load: {cause}", path.display()), fix)
    };
    let mut bytes = Vec::new();
    open_regular(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(error.to_string(), "name a file that you can read"))?;
    if bytes.len() > MAX_FILE_BYTES {
        let cause = format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20);
        return Err(refuse(cause, "check that this is the right file, or shorten it"));
    }
    let text = str::from_utf8(&bytes).map_err(|error| {
        let valid = bytes.iter().take(error.valid_up_to());
        let line = valid.filter(|byte| **byte == b'\n').count() + 1;
        refuse(format!("line {line} is not UTF-8 text"), "save the file as UTF-8")
    })?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text).to_owned())
}
