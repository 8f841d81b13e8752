//! The set-ups and sandboxes of a box, for a service that is started by hand.
//!
//! Such a service has `<box_dir>/run` as its working directory, and names each socket from there.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use bulkhead_config::{BoxDir, BoxVariables, Config, Credential, Engine, HostEnv, List, Process};
use bulkhead_proto::text::{as_text, path};
use bulkhead_proto::v1::{DeciderSetup, EgressSetup, FilesSetup, McpSetup, ShellSetup};
use bulkhead_sandbox::linux::{Confinement, LandlockAbi};
use bulkhead_sandbox::{Access, Backend, Network, Sandbox, SandboxKind, Service};

use super::{Networks, Plan, System, lies_in, runners, services, setups};
use crate::context::{LaunchContext, OWN};
use crate::host::{Host, landlock_cap};
use crate::standalone::Authority;
use crate::supervisor::{RELOAD_SOCKET, prepare_dirs};
use crate::{Result, trust};

pub struct StandalonePlan<'a> {
    context: LaunchContext<'a>,
    landlock: LandlockAbi,
}

/// What one service is told, and what it can reach.
pub struct Part<Setup> {
    pub setup: Setup,
    pub sandbox: Sandbox,
}

/// A stdio MCP server.
pub struct Server {
    pub confinement: Confinement,
    /// It may not exist yet.
    pub cache: PathBuf,
    pub cache_variables: BTreeMap<String, String>,
}

impl<'a> StandalonePlan<'a> {
    pub const RELOAD_SOCKET: &'static str = RELOAD_SOCKET;
    pub const PRELUDE: &'static str = services::PRELUDE;
    pub const PYTHON_SOCKET: &'static str = services::PYTHON_SOCKET;
    pub const SERVER_LOGS: &'static str = services::SERVER_LOGS;

    /// Reads no secret.
    pub fn new(config: &'a Config, operator: &'a HostEnv) -> Result<Self> {
        let landlock = LandlockAbi::detect(landlock_cap()?)?;
        // The set-ups are a box's. Each path in the stage is then respelled from the working directory.
        let host = Host::with(Backend::Namespaces(landlock), Engine::Native)?;
        Ok(Self { context: LaunchContext::new(config, operator, host), landlock })
    }

    pub fn landlock(&self) -> LandlockAbi {
        self.landlock
    }

    pub fn program(&self, service: Service) -> PathBuf {
        self.context.host.service(service)
    }

    pub fn trace_level(&self) -> &str {
        &self.context.host.trace_level
    }

    /// Makes the folders that the sockets lie in. A Landlock rule holds on to a folder, so they are never removed.
    pub fn make_folders(&self) -> std::io::Result<()> {
        let bus =
            services::CHECKPOINTS.map(|(service, _)| Path::new(services::BUS).join(service.name()));
        bus.iter()
            .try_for_each(|folder| std::fs::create_dir_all(self.context.runtime_dir.join(folder)))
    }

    pub fn endpoint(checkpoint: Service) -> String {
        services::bus_socket(checkpoint)
    }

    pub fn decider(&self, box_dir: &BoxDir, run_id: &str) -> Part<DeciderSetup> {
        let mut setup = setups::decider_setup(&self.context, box_dir, run_id);
        setup.alone = true;
        setup.labels =
            crate::policy::search_git(self.context.config, self.context.operator).labels();
        setup.endpoints.iter_mut().for_each(|endpoint| endpoint.path = from_run(&endpoint.path));
        // The gateway tells every caller apart already, so no reload can need a restart for that.
        setup.callers.clear();
        Part { setup, sandbox: services::decider(&self.context) }
    }

    pub fn egress(
        &mut self,
        credentials: Vec<Credential>,
        authority: Authority,
        box_id: &str,
        run_id: &str,
    ) -> Result<Part<EgressSetup>> {
        let (system, context) = (System::inspect(self.context.host.backend), &mut self.context);
        system.check_secret_files(context.config)?;
        context.credentials = credentials;
        context.target_secrets = context.config.read_target_secrets()?;
        context.upstream_proxy = context.config.read_upstream_proxy()?;
        Ok(Part {
            setup: setups::egress_setup(context, authority, box_id, run_id),
            sandbox: services::egress(context, &system),
        })
    }

    /// The file of each telemetry target that has one.
    pub fn open_targets(&self) -> Result<Vec<OwnedFd>> {
        let files = self.context.config.targets.iter().filter_map(|target| target.file());
        files.map(|path| prepare_dirs::open_target(path)).collect()
    }

    /// All that a client of the gateway should trust, as PEM.
    pub fn roots(&self, authority: &Authority) -> String {
        trust::roots(&self.context.config.network, &authority.certificate_pem)
    }

    pub fn mcp(&self) -> Part<McpSetup> {
        let setup = setups::mcp_setup(self.context.config);
        Part { setup, sandbox: services::mcp(&self.context) }
    }

    /// Paths that only the policy names are not among the roots.
    pub fn files(&self) -> Result<Part<FilesSetup>> {
        let plan = self.plan()?;
        let mut sandbox = services::files(&plan);
        // Without mounts, hiding one name would freeze its folder. The service's own floors refuse these.
        sandbox.hidden.clear();
        sandbox.expose(Path::new("/proc"), Access::Read);
        Ok(Part { setup: plan.files_setup(), sandbox })
    }

    /// No table has a sandbox here, so its program is one like any other.
    pub fn shell(&self) -> Result<Part<ShellSetup>> {
        let (tools, mcp_servers) = Default::default();
        let mut setup =
            ShellSetup { alone: true, tools, mcp_servers, ..self.plan()?.shell_setup() };
        // The command can put a link in any folder of the user's, so its name there proves nothing.
        let is_system = |folder: &[u8]| {
            setup.system_folders.iter().any(|system| path(folder).starts_with(path(system)))
        };
        setup
            .writable
            .extend(setup.path_folders.iter().filter(|folder| !is_system(folder)).cloned());
        let sandbox = services::base(Service::Shell, Network::None, &self.context);
        Ok(Part { setup, sandbox })
    }

    /// With the socket that it listens on.
    pub fn score(&self) -> (Part<bulkhead_proto::v1::ScoreSetup>, String) {
        let sandbox = services::score(&self.context, &System::inspect(self.context.host.backend));
        (
            Part { setup: crate::scores::setup(self.context.config), sandbox },
            services::score_socket(),
        )
    }

    pub fn python(&self) -> Sandbox {
        services::python(&self.context)
    }

    pub fn server(&self, name: &str, table: &Process) -> Server {
        let config = self.context.config;
        let kind = SandboxKind::Workload { reserved: Default::default() };
        let (system, mut sandbox) =
            (System::inspect(self.context.host.backend), Sandbox::new(kind, Network::Host));
        system.show_in(&mut sandbox, &self.context.runtime_dir);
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
        sandbox.hidden.extend(self.floors(table, &system, &written));
        let confinement = Confinement::from(sandbox);

        let variables = runners::cache_variables(table, &as_text(&cache)).collect::<Vec<_>>();
        let split = |variable: &Vec<u8>| {
            let (name, value) = str::from_utf8(variable).ok()?.split_once('=')?;
            Some((name.into(), value.into()))
        };
        Server { confinement, cache, cache_variables: variables.iter().filter_map(split).collect() }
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

    fn floors(&self, table: &Process, system: &System, written: &[PathBuf]) -> Vec<PathBuf> {
        let LaunchContext { config, operator, host, .. } = &self.context;
        let sources = config.policy.iter().chain([&config.source]).map(|source| &source.path);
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
