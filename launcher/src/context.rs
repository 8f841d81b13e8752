//! Everything that is settled before a box has a process.

use std::path::{Path, PathBuf};

use bulkhead_changes::{Kind, Run};
use bulkhead_config::{Config, Credential, HostEnv};
use bulkhead_preset::Preset;
use bulkhead_proto::Channel;
use bulkhead_proto::text::as_text;
use bulkhead_proto::v1::{decider_setup, egress_setup};
use bulkhead_sandbox::{Access, Sandbox};
use bulkhead_service_spec::Service;

use crate::grants::{Grants, InForce};
use crate::host::Host;
use crate::paths::{RUN, SIBLINGS_FOLDER};

/// The folder in which a sandbox with a root of its own sees files of the runtime directory.
pub(crate) const OWN: &str = "/.bulkhead";

pub(crate) struct LaunchContext<'a> {
    pub config: &'a Config,
    pub operator: &'a HostEnv,
    pub host: Host,
    /// The folder of the box's sockets, which lasts for one run.
    pub runtime_dir: PathBuf,
    /// One for each of the config's routes.
    pub credentials: Vec<Credential>,
    /// Leads to the process that gets a secret for which a program must run.
    pub fetcher: Option<Channel>,
    /// One for each of the config's telemetry targets.
    pub target_secrets: Vec<Option<String>>,
    /// The config's labels, with the repositories that hold labelled content once those have been searched.
    pub labels: Vec<decider_setup::Label>,
    pub upstream_proxy: egress_setup::Proxy,
    pub dialer: crate::scores::Dialer,
    /// The files that the operator has redirected the agent's streams to, where a sandbox must name them.
    pub streams: Vec<PathBuf>,
    pub with_agent: bool,
    pub verbose: bool,
    pub shadow: bool,
    pub preset: Option<&'a Preset>,
    /// The job is `shell -c`, whose output a script may be reading.
    pub is_one_command: bool,
    /// Its entry in the list of runs. A standalone service has none.
    pub run: Option<Run>,
    /// The files checkpoint's end of a channel to the reviewer, if that checkpoint is to keep substitutes.
    pub reviewer: Option<Channel>,
    /// The git remotes that the user has set, as the gateway knows them.
    pub git_remotes: Vec<String>,
    /// What git in the box needs, beyond the settings in its home.
    pub git_variables: Vec<(String, String)>,
    pub git_warnings: Vec<String>,
    pub grants: Grants,
    /// What `grants` gave when the config was loaded.
    pub first_grants: InForce,
    /// The job has the terminal, where someone can be asked.
    pub has_a_person: bool,
}

impl<'a> LaunchContext<'a> {
    /// A context with no secret and no agent.
    pub fn new(config: &'a Config, operator: &'a HostEnv, host: Host) -> Self {
        let runtime_dir = config.box_dir.join(RUN);
        Self {
            config,
            operator,
            host,
            runtime_dir,
            credentials: Vec::new(),
            fetcher: None,
            target_secrets: Vec::new(),
            labels: config.labels.iter().map(bulkhead_preset::label_for_decider).collect(),
            upstream_proxy: egress_setup::Proxy::default(),
            dialer: Default::default(),
            streams: Vec::new(),
            with_agent: false,
            verbose: false,
            shadow: false,
            preset: None,
            is_one_command: false,
            run: None,
            reviewer: None,
            git_remotes: Vec::new(),
            git_variables: Vec::new(),
            git_warnings: Vec::new(),
            grants: Grants::default(),
            first_grants: InForce::default(),
            has_a_person: false,
        }
    }

    /// Whether other runs may share its history and its log. `--config` may name a project's config too.
    pub fn has_siblings(&self) -> bool {
        let config = self.config;
        self.run.is_some()
            && (config.checkout.is_some() || config.shared_dir.join(SIBLINGS_FOLDER).exists())
    }

    /// Whether a folder that is granted during the run can be mounted in its sandboxes.
    pub fn can_extend_the_view(&self) -> bool {
        self.config.checkout.is_some() && self.config.has_its_own_view()
    }

    /// The run, if the files checkpoint is to save its changes.
    pub fn saved_run(&self) -> Option<&Run> {
        self.run.as_ref().filter(|run| self.config.undo.is_enabled && run.record.kind == Kind::Box)
    }

    /// The store of substitutes, if the files checkpoint is to keep any.
    pub fn substitutes(&self) -> Option<bulkhead_substitutes::Store> {
        self.reviewer.as_ref().map(|_| bulkhead_substitutes::Store::of_box(&self.config.box_dir))
    }

    /// The path under which a sandbox sees a file of the runtime directory.
    pub fn inside(&self, name: &str) -> String {
        as_text(self.place_of(&self.runtime_dir.join(name), name))
    }

    pub fn show(&self, sandbox: &mut Sandbox, name: &str, access: Access) {
        self.show_as(sandbox, &self.runtime_dir.join(name), name, access);
    }

    pub fn show_public_sockets(&self, sandbox: &mut Sandbox) {
        for socket in Service::public_sockets() {
            self.show(sandbox, socket, Access::Connect);
        }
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
        if self.host.backend.is_in_place() { source.into() } else { Path::new(OWN).join(name) }
    }
}
