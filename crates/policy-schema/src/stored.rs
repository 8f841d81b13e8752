//! The tools that a server has listed, kept from run to run: one file for each server.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Record, namespace, tool_actions};

const VERSION: u64 = 1;

/// By a tool's name, its definition as the server wrote it.
pub type Definitions = BTreeMap<String, String>;

#[derive(Debug, thiserror::Error)]
pub enum DefinitionsError {
    #[error("the list of tools {} cannot be read: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("the list of tools {} is damaged: {cause}", path.display())]
    Damaged { path: PathBuf, cause: serde_json::Error },
    #[error(
        "the list of tools {} has format {found}, and this release reads format {VERSION}",
        path.display()
    )]
    Version { path: PathBuf, found: u64 },
    #[error("cannot write the list of tools {}: {cause}", path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
}

#[derive(Deserialize)]
struct Header {
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u64,
    tools: T,
}

/// The Cedar namespace of the server's tools, unless it has never listed any.
pub fn stored_tools(
    history_folder: &Path,
    server: &str,
) -> Result<Option<String>, DefinitionsError> {
    Ok(read_definitions(history_folder, server)?.map(|definitions| {
        let arguments: Vec<_> = definitions.values().map(|text| Record::of_tool(text)).collect();
        tool_actions(&namespace(server), definitions.keys().map(String::as_str).zip(&arguments))
    }))
}

pub fn read_definitions(
    folder: &Path,
    server: &str,
) -> Result<Option<Definitions>, DefinitionsError> {
    let path = path(folder, server);
    let bytes = match std::fs::read(&path) {
        Ok(bytes) => bytes,
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(DefinitionsError::Unreadable { path, cause }),
    };
    let damaged = |cause| DefinitionsError::Damaged { path: path.clone(), cause };
    let Header { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if version != VERSION {
        return Err(DefinitionsError::Version { path, found: version });
    }
    let stored: Stored<Definitions> = serde_json::from_slice(&bytes).map_err(damaged)?;
    Ok(Some(stored.tools))
}

/// After a crash the file is the old one or the new one.
pub fn write_definitions(
    folder: &Path,
    server: &str,
    tools: &Definitions,
) -> Result<(), DefinitionsError> {
    let path = path(folder, server);
    let write = || {
        let draft = path.with_extension("new");
        let mut options = File::options();
        let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(&Stored { version: VERSION, tools })?)?;
        file.sync_data()?;
        std::fs::rename(&draft, &path)
    };
    write().map_err(|cause| DefinitionsError::Unwritable { path, cause })
}

fn path(folder: &Path, server: &str) -> PathBuf {
    folder.join(format!("tools-{}.json", namespace(server)))
}
