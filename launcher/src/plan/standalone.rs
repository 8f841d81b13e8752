//! The set-ups and sandboxes of a box, for a service that is started by hand.
//!
//! Such a service has `<box_dir>/run` as its working directory, and names each socket from there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bulkhead_config::{BoxDir, BoxVariables, Config, Credential, Engine, HostEnv, List, Process};
use bulkhead_proto::text::{as_text, path};
use bulkhead_proto::v1::{DeciderSetup, EgressSetup, FilesSetup, ShellSetup};
use bulkhead_sandbox::linux::{Confinement, LandlockAbi};
use bulkhead_sandbox::{Access, Backend, Network, Sandbox, SandboxKind};
use bulkhead_service_spec::Service;

use super::{Networks, Plan, System, lies_in, runners, services, setups};
use crate::authority::Authority;
use crate::context::{LaunchContext, OWN};
use crate::host::{Host, landlock_cap};
use crate::{Result, trust};

pub struct StandalonePlan<'a> {
    pub context: LaunchContext<'a>,
    pub system: System,
    pub landlock: LandlockAbi,
}

/// What one service is told, and what it can reach.
pub struct ServicePlan<Setup> {
    pub setup: Setup,
    pub sandbox: Sandbox,
}

/// A stdio MCP server.
pub struct ServerPlan {
    pub confinement: Confinement,
    /// It may not exist yet.
    pub cache: PathBuf,
    pub cache_variables: BTreeMap<String, String>,
}

impl<'a> StandalonePlan<'a> {
    /// Reads no secret.
    pub fn new(config: &'a Config, operator: &'a HostEnv) -> Result<Self> {
        let landlock = LandlockAbi::detect(landlock_cap()?)?;
        // The set-ups are a box's. Each path in the runtime directory is then made relative.
        let host = Host::with(Backend::Namespaces(landlock), Engine::Native)?;
        let system = System::inspect(host.backend);
        Ok(Self { context: LaunchContext::new(config, operator, host), system, landlock })
    }

    pub fn sandbox(&self, service: Service) -> Sandbox {
        services::sandbox(&self.context, &self.system, service)
    }

    pub fn decider(&self, box_dir: &BoxDir, run_id: &str) -> ServicePlan<DeciderSetup> {
        let mut setup = setups::decider_setup(&self.context, box_dir, run_id);
        setup.alone = true;
        setup.labels =
            crate::policy_input::search_git(self.context.config, self.context.operator).labels();
        setup.endpoints.iter_mut().for_each(|endpoint| endpoint.path = from_run(&endpoint.path));
        // The gateway tells every caller apart already, so no reload can need a restart for that.
        setup.callers.clear();
        ServicePlan { setup, sandbox: self.sandbox(Service::DECIDER) }
    }

    pub fn egress(
        &mut self,
        credentials: Vec<Credential>,
        authority: Authority,
        box_id: &str,
        run_id: &str,
    ) -> Result<ServicePlan<EgressSetup>> {
        let context = &mut self.context;
        self.system.check_secret_files(context.config)?;
        context.credentials = credentials;
        context.target_secrets = context.config.read_target_secrets()?;
        context.upstream_proxy = context.config.read_upstream_proxy()?;
        Ok(ServicePlan {
            setup: setups::egress_setup(context, authority, box_id, run_id),
            sandbox: self.sandbox(Service::EGRESS),
        })
    }

    /// All that a client of the gateway should trust, as PEM.
    pub fn roots(&self, authority: &Authority) -> String {
        trust::roots(&self.context.config.network, &authority.certificate_pem)
    }

    /// Paths that only the policy names are not among the roots.
    pub fn files(&self) -> Result<ServicePlan<FilesSetup>> {
        let plan = self.plan()?;
        let mut sandbox = services::files(&plan);
        // Without mounts, hiding one name would freeze its folder. The service's own hard denies cover these.
        sandbox.hidden.clear();
        sandbox.expose(Path::new("/proc"), Access::Read);
        Ok(ServicePlan { setup: plan.files_setup(), sandbox })
    }

    /// No table has a sandbox here, so its program is one like any other.
    pub fn shell(&self) -> Result<ServicePlan<ShellSetup>> {
        let mut setup = ShellSetup {
            alone: true,
            // `[checkpoint.shell]` has no effect here, so the service is Bulkhead's own.
            agent_utilities: Some(bulkhead_preset::agent_utilities()),
            tools: Vec::new(),
            mcp_servers: Vec::new(),
            ..self.plan()?.shell_setup()
        };
        // The command can put a link in any folder of the user's, so its name there proves nothing.
        let is_system = |folder: &[u8]| {
            setup.system_folders.iter().any(|system| path(folder).starts_with(path(system)))
        };
        setup
            .writable
            .extend(setup.path_folders.iter().filter(|folder| !is_system(folder)).cloned());
        let sandbox = services::without_mounts(&self.context, Service::SHELL);
        Ok(ServicePlan { setup, sandbox })
    }

    pub fn server(&self, name: &str, table: &Process) -> ServerPlan {
        let config = self.context.config;
        let kind = SandboxKind::Workload { reserved: Default::default() };
        let mut sandbox = Sandbox::new(kind, Network::Host);
        self.system.show_in(&mut sandbox, &self.context.runtime_dir);
        if table.contain_egress {
            sandbox.network = Network::None;
        }
        let cache = config.box_dir.join(runners::CACHES).join(name);
        sandbox.expose(&cache, Access::Full);
        let programs = [&table.program].into_iter().chain(&table.interpreters);
        let programs = programs.map(|file| file.path.clone());
        for path in programs.chain(runners::companion(&table.program.path)) {
            sandbox.expose(&path, Access::Read);
        }

        let mut written = Vec::new();
        for grant in table.grants.iter().filter(|grant| !lies_in(&grant.path, &table.deny)) {
            if grant.reads() {
                sandbox.expose(&grant.path, Access::Read);
            } else if grant.writes() {
                sandbox.expose(&grant.path, Access::WriteOnly);
                written.push(grant.path.clone());
            } else if grant.list == List::List {
                sandbox.expose(&grant.path, Access::List);
            }
        }
        sandbox.hidden.extend(self.hard_denies(table, &written));
        let confinement = Confinement::from(sandbox);

        let variables = runners::cache_variables(table, &as_text(&cache)).collect::<Vec<_>>();
        let split = |variable: &Vec<u8>| {
            let (name, value) = str::from_utf8(variable).ok()?.split_once('=')?;
            Some((name.into(), value.into()))
        };
        ServerPlan {
            confinement,
            cache,
            cache_variables: variables.iter().filter_map(split).collect(),
        }
    }

    fn plan(&self) -> Result<Plan<'_>> {
        let networks = Networks::new(&self.context.config.contained_callers(), &[])?;
        Ok(Plan::new(
            &self.context,
            System::inspect(self.context.host.backend),
            vec![BoxVariables::default()],
            networks,
            &[],
        ))
    }

    fn hard_denies(&self, table: &Process, written: &[PathBuf]) -> Vec<PathBuf> {
        let system = &self.system;
        let LaunchContext { config, operator, host, .. } = &self.context;
        let sources = config.rule_files();
        let is_granted = |path: &Path| lies_in(path, table.grants.iter().map(|grant| &grant.path));
        let private = (config.roots.iter().chain(&config.credential_stores))
            .chain([&config.workspace, &operator.home])
            .filter(|path| {
                system.holds(path) && !system.folders.contains(path) && !is_granted(path)
            });
        let closed = sources
            .chain(config.secret_files())
            .chain(config.targets.iter().filter_map(|target| target.file()))
            .chain([&config.box_dir])
            .chain(&table.cut_out)
            .chain(&table.deny)
            .chain(private);
        // The next start would trust whatever was written there.
        let trusted = host.binaries().chain(config.guarded_links.iter().cloned());
        closed.cloned().chain(trusted.filter(|path| lies_in(path, written))).collect()
    }
}

fn from_run(inside: &str) -> String {
    inside.strip_prefix(&format!("{OWN}/")).unwrap_or(inside).into()
}
