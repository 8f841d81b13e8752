//! Collects the settings and rules that a preset adds, and turns them into an optional layer over
//! the config.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use bulkhead_config::{Hidden, Layer, Route, SecretSource};
use serde_json::{Value, json};

use crate::Result;
use crate::host_files::{TrustedPaths, links_in};

/// Folders that every box can read without a grant.
const ALWAYS_READABLE: [&str; 5] = ["/bin", "/lib", "/lib64", "/sbin", "/usr"];

#[derive(Default)]
pub(crate) struct PresetOverlay {
    pub env: BTreeMap<String, String>,
    pub read: BTreeSet<PathBuf>,
    pub write: BTreeSet<PathBuf>,
    pub exec: BTreeSet<PathBuf>,
    pub from_host: Vec<&'static str>,
    pub deny: BTreeSet<PathBuf>,
    /// Granted folders in which a person may keep a secret, each with the depth that is searched for one.
    pub searched: BTreeMap<PathBuf, usize>,
    pub roots: BTreeSet<PathBuf>,
    pub labels: BTreeMap<String, BTreeSet<String>>,
    pub egress: BTreeMap<String, Value>,
    /// By the name of a route in `egress`.
    pub route_additions: BTreeMap<String, RouteAddition>,
    /// The routes for registries' passwords. They come after the config's, which therefore win.
    pub routes: Vec<Route>,
    pub hosts: BTreeMap<String, String>,
    pub ca_files: BTreeSet<String>,
    pub rules: String,
    pub warnings: Vec<String>,
}

/// What a config's text cannot say of a route.
pub(crate) struct RouteAddition {
    /// In place of the variable that its `secret.ref` names.
    pub source: SecretSource,
    pub placeholder_prefix: Option<String>,
    pub headers: Vec<(String, Hidden)>,
}

impl RouteAddition {
    pub fn apply(self, route: &mut Route) {
        route.is_for_a_model = true;
        route.headers = self.headers;
        route.source = self.source;
        if let Some(prefix) = self.placeholder_prefix {
            route.phantom_prefix = prefix;
        }
    }
}

impl PresetOverlay {
    /// Lets the box read `path` if that is safe, and returns whether it is.
    pub fn grant(&mut self, trusted_paths: &TrustedPaths<'_>, path: &Path) -> bool {
        let may = trusted_paths.may_grant(path);
        let is_readable_anyway = ALWAYS_READABLE.iter().any(|folder| path.starts_with(folder))
            && path.canonicalize().is_ok_and(|real| real.starts_with("/usr"));
        if may && !is_readable_anyway {
            self.read.insert(path.into());
        }
        may
    }

    /// A link in a granted folder leads nowhere unless its target is granted too.
    pub fn grant_links_in(&mut self, trusted_paths: &TrustedPaths<'_>, folder: &Path) {
        for link in links_in(folder) {
            self.grant(trusted_paths, &link);
        }
    }

    pub fn label(&mut self, name: &str, pattern: String) {
        self.labels.entry(name.into()).or_default().insert(pattern);
    }

    pub fn layer(&self, origin: String) -> Result<Layer> {
        let mut tables = json!({
            "agent": { "env": self.env, "filesystem": { "read": self.read, "write": self.write, "exec": self.exec, "deny": self.deny } },
            "files": { "roots": self.roots },
            "shell": { "from_host": self.from_host },
            "labels": self.labels,
            "egress": self.egress,
            "network": { "hosts": self.hosts, "ca_files": self.ca_files },
        });
        drop_empty(&mut tables);
        Ok(Layer {
            origin,
            tables: toml::to_string_pretty(&tables)?,
            rules: self.rules.clone(),
            is_optional: true,
        })
    }
}

fn drop_empty(value: &mut Value) {
    let Some(table) = value.as_object_mut() else { return };
    table.values_mut().for_each(drop_empty);
    table.retain(|_, value| *value != json!([]) && *value != json!({}));
}
