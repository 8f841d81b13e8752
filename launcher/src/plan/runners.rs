//! What a server that is started through `npx` or `uvx` needs besides its grants.

use std::path::{Path, PathBuf};

use bulkhead_config::Process;

use super::{Caller, Plan};

/// The cache's name among the box's own files in a sandbox.
pub(super) const CACHE: &str = "cache";
/// In the box directory, with a folder for each server. The MCP checkpoint does not see it.
pub const CACHES: &str = "private/mcp-cache";

/// Each variable is set to a folder in the cache, unless the server's table sets it.
const CACHE_VARIABLES: [(&str, &str); 5] = [
    ("UV_CACHE_DIR", "uv"),
    ("UV_PYTHON_INSTALL_DIR", "uv-python"),
    ("UV_TOOL_DIR", "uv-tools"),
    ("XDG_CACHE_HOME", "xdg"),
    ("npm_config_cache", "npm"),
];

impl Plan<'_> {
    /// A server's cache lasts from run to run, and nothing else in the box can put code in it.
    pub fn cache_of(&self, caller: &Caller<'_>) -> Option<PathBuf> {
        Some(self.context.config.box_dir.join(CACHES).join(caller.name.strip_prefix("mcp.")?))
    }
}

pub(super) fn cache_variables(server: &Process, cache: &str) -> impl Iterator<Item = Vec<u8>> {
    let is_set = |name: &str| server.env.keys().any(|own| own.eq_ignore_ascii_case(name));
    let unset = CACHE_VARIABLES.into_iter().filter(move |(name, _)| !is_set(name));
    unset.map(move |(name, folder)| format!("{name}={cache}/{folder}").into())
}

/// The rest of the runner's own installation.
pub(super) fn companion(program: &Path) -> Option<PathBuf> {
    let path = match program.file_name()?.to_str()? {
        "npx-cli.js" | "npm-cli.js" => {
            program.ancestors().nth(2).filter(|top| top.ends_with("npm"))?.into()
        }
        "uvx" => program.with_file_name("uv"),
        _ => return None,
    };
    // A link there could lead anywhere.
    path.canonicalize().ok().filter(|real| *real == path)
}
