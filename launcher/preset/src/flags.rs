//! The flags that adjust one run, each as a layer over the config.

use std::path::{Path, PathBuf};

use bulkhead_config::{HostEnv, Layer};
use bulkhead_proto::text::as_text;

use crate::{Budget, Host, quoting, rules};

#[derive(Debug, Default)]
pub struct Flags {
    pub preset: Option<String>,
    pub allow_hosts: Vec<Host>,
    /// Each host name, with the address that it is mapped to.
    pub map_hosts: Vec<(String, String)>,
    pub ca_files: Vec<PathBuf>,
    pub publish: Vec<String>,
    pub no_undo: bool,
    pub budget: Option<Budget>,
    /// The files and folders that the operator has granted, for this run or for the project.
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
}

impl Flags {
    pub fn are_given(&self) -> bool {
        self.preset.is_some() || !self.layers_from(Path::new("/")).is_empty()
    }

    pub(crate) fn layers(&self, host_env: &HostEnv) -> Vec<Layer> {
        self.layers_from(&host_env.cwd)
    }

    fn layers_from(&self, cwd: &Path) -> Vec<Layer> {
        let network = |flag: &str, setting: String| Layer {
            origin: flag.into(),
            tables: format!("network.{setting}"),
            ..Layer::default()
        };
        let hosts = self.map_hosts.iter().map(|(name, address)| {
            network(
                "--map-host",
                format!("hosts.{} = {}", quoting::toml(name), quoting::toml(address)),
            )
        });
        let roots = self.ca_files.iter().map(|file| {
            network(
                "--ca-file",
                format!("ca_files = [{}]", quoting::toml(&as_text(cwd.join(file)))),
            )
        });
        let ports = self
            .publish
            .iter()
            .map(|port| network("--publish", format!("publish = [{}]", quoting::toml(port))));
        let rules =
            rules::permit("allow_host_flag", &self.allow_hosts.iter().cloned().collect(), "");
        let permit = (!rules.is_empty()).then(|| Layer {
            origin: "--allow-host".into(),
            rules,
            ..Layer::default()
        });
        let undo = self.no_undo.then(|| Layer {
            origin: "--no-undo".into(),
            tables: "undo.enabled = false".into(),
            ..Layer::default()
        });
        let budget = self.budget.as_ref().map(|it| Layer {
            origin: "--budget".into(),
            rules: it.rule(),
            ..Layer::default()
        });
        hosts.chain(roots).chain(ports).chain(permit).chain(budget).chain(undo).collect()
    }
}
