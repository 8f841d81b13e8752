//! All that is settled before a box has a process.

use std::path::{Path, PathBuf};

use bulkhead_config::{Config, Credential, HostEnv};
use bulkhead_preset::Preset;
use bulkhead_proto::text::as_text;
use bulkhead_proto::v1::{decider_setup, egress_setup};
use bulkhead_sandbox::{Access, Sandbox};

use crate::alone::RUN;
use crate::host::Host;

/// Where a sandbox with a root of its own finds what it is shown of the stage.
pub(crate) const OWN: &str = "/.bulkhead";

pub(crate) struct LaunchContext<'a> {
    pub config: &'a Config,
    pub operator: &'a HostEnv,
    pub host: Host,
    /// The folder of the box's sockets, which lasts for one run.
    pub stage: PathBuf,
    /// One for each of the config's routes.
    pub credentials: Vec<Credential>,
    /// One for each of the config's telemetry targets.
    pub target_secrets: Vec<Option<String>>,
    /// The config's, with the repositories that hold them once those have been searched.
    pub labels: Vec<decider_setup::Label>,
    pub upstream_proxy: egress_setup::Proxy,
    pub dialer: crate::scores::Dialer,
    /// The files that the operator has redirected the agent's streams to, where a sandbox must name them.
    pub streams: Vec<PathBuf>,
    pub with_agent: bool,
    pub verbose: bool,
    pub shadow: bool,
    pub preset: Option<&'a Preset>,
    /// `shell -c`, whose output a script may be reading.
    pub is_one_command: bool,
}

impl<'a> LaunchContext<'a> {
    /// With no secret and no agent.
    pub fn new(config: &'a Config, operator: &'a HostEnv, host: Host) -> Self {
        let (credentials, target_secrets, upstream_proxy, dialer, streams) = Default::default();
        let (with_agent, verbose, shadow, preset, is_one_command) = Default::default();
        let stage = config.box_dir.join(RUN);
        Self {
            config,
            operator,
            host,
            stage,
            credentials,
            target_secrets,
            labels: config.labels.iter().map(crate::policy::label_for_decider).collect(),
            upstream_proxy,
            dialer,
            streams,
            with_agent,
            verbose,
            shadow,
            preset,
            is_one_command,
        }
    }

    /// Where a sandbox finds something of the stage.
    pub fn inside(&self, name: &str) -> String {
        as_text(self.place_of(&self.stage.join(name), name))
    }

    pub fn show(&self, sandbox: &mut Sandbox, name: &str, access: Access) {
        self.show_as(sandbox, &self.stage.join(name), name, access);
    }

    /// Shows a file of the box's own, under this name if the sandbox has a root. Gives its path there.
    pub fn show_as(
        &self,
        sandbox: &mut Sandbox,
        source: &Path,
        name: &str,
        access: Access,
    ) -> PathBuf {
        let path = self.place_of(source, name);
        sandbox.expose_as(source, &path, access);
        path
    }

    pub fn place_of(&self, source: &Path, name: &str) -> PathBuf {
        if self.host.backend.are_in_place() { source.into() } else { Path::new(OWN).join(name) }
    }
}
