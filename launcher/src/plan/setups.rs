//! What each service is told when it starts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_config::{BoxDir, Config, Field, Grant, List, PROJECTS, Process, SecretSource};
use bulkhead_proto::text::{as_text, bytes};
use bulkhead_proto::v1::{
    DeciderSetup, EgressSetup, FilesSetup, GitSetup, McpSetup, PythonSetup, ShellSetup,
    decider_setup, egress_setup, files_setup, mcp_setup, shell_setup,
};
use bulkhead_service_spec::decider::{HISTORY_FOLDER, LOG_FOLDER};
use bulkhead_service_spec::{Service, files, git, mcp, python, shell};

use super::access::Kind;
use super::{BIN, CERTIFICATE, Caller, Plan, overlap, runners, services};
use crate::authority::Authority;
use crate::context::LaunchContext;
use crate::paths::{SIBLINGS, granted_file};
use crate::policy_input::for_decider;

/// These programs would run any script even under a utility's name, so their name must not be believed.
const RUNTIMES: &[&str] = &["bun", "deno", "java", "node", "perl", "php", "python", "ruby"];

pub(crate) fn decider_setup(
    context: &LaunchContext<'_>,
    box_dir: &BoxDir,
    run_id: &str,
) -> DeciderSetup {
    let config = context.config;
    let endpoints = Service::checkpoints().map(|(service, checkpoint)| decider_setup::Endpoint {
        role: checkpoint.role.into(),
        path: services::endpoint(context, service),
    });
    DeciderSetup {
        endpoints: endpoints.collect(),
        policy: Some(decider_setup::Policy {
            grants: context.first_grants.rules.clone(),
            ..for_decider(config.policy.as_ref(), &config.shared_rules, &config.added_rules)
        })
        .filter(|policy| {
            config.policy.is_some() || !policy.text.is_empty() || !policy.grants.is_empty()
        }),
        home: as_text(&context.operator.home),
        box_id: box_dir.id().into(),
        run_id: run_id.into(),
        history_folder: as_text(config.shared_dir.join(HISTORY_FOLDER)),
        log_folder: as_text(config.shared_dir.join(LOG_FOLDER)),
        has_history: box_dir.has_history(),
        labels: context.labels.clone(),
        roots: config.roots.iter().chain([&config.workspace]).map(as_text).collect(),
        fields: config.fields.iter().map(|field| field.name.clone()).collect(),
        scores: config.scores.iter().map(crate::scores::for_decider).collect(),
        placeholders: context.credentials.iter().map(|it| it.placeholder.clone()).collect(),
        callers: config.contained_callers(),
        holders: config.routes.iter().flat_map(|route| route.holders.clone()).collect(),
        mcp_servers: config.mcp.names().cloned().collect(),
        boot_id: context.host.boot_id.clone(),
        siblings_folder: if context.has_siblings() {
            context.inside(SIBLINGS)
        } else {
            String::new()
        },
        slot: config.slot,
        asks_about_new_hosts: config.network.asks_about_new_hosts && context.has_a_person,
        alone: false,
        shadow: context.shadow,
        exports: !config.targets.is_empty(),
        clock_ahead_seconds: context.host.clock_ahead.as_secs(),
    }
}

pub(crate) fn egress_setup(
    context: &LaunchContext<'_>,
    authority: Authority,
    box_id: &str,
    run_id: &str,
) -> EgressSetup {
    let config = context.config;
    let rules = config.rules() + &config.added_rules;
    // A replacement must refuse a field that it does not know, so it gets only those that the rules need.
    let has_prices =
        !config.checkpoints.contains_key(Service::EGRESS.name) || rules.contains("cost_micros");
    let routes = config.routes.iter().zip(&context.credentials).map(|(route, credential)| {
        egress_setup::Route {
            name: route.name.clone(),
            destinations: route.destinations.clone(),
            header: route.header.clone(),
            prefix: route.prefix.clone(),
            placeholder: credential.placeholder.clone(),
            secret: credential.secret.clone(),
            inject_always: route.inject_always,
            basic_auth: route.basic_auth,
            or_bearer: route.or_bearer,
            param: route.param.clone(),
            holders: route.holders.clone(),
            renewed: route.is_fetched() || matches!(route.source, SecretSource::File(_)),
            is_for_a_model: has_prices && route.is_for_a_model,
            download_paths: route.download_paths.clone(),
            is_login: matches!(route.source, SecretSource::Login(_)),
            headers: route
                .headers
                .iter()
                .map(|(name, value)| (name.clone(), value.0.clone()))
                .collect(),
            aws: matches!(route.source, SecretSource::Aws { .. }),
        }
    });
    let hosts = config.network.hosts.iter().map(|host| egress_setup::Host {
        name: host.name.clone(),
        ip: host.ip.to_string(),
        port: host.port.map(u32::from),
    });
    let targets = config.targets.iter().zip(&context.target_secrets).map(|(target, secret)| {
        egress_setup::Target {
            name: target.name.clone(),
            url: target.otlp().map(|(url, _)| url.into()),
            header: target
                .otlp()
                .and_then(|(_, secret)| Some(secret?.header.clone()))
                .unwrap_or_default(),
            header_value: secret.clone().unwrap_or_default(),
            denials: target.denials,
            permits: target.permits,
            traces: target.traces,
        }
    });
    let fields =
        config.fields.iter().cloned().map(|Field { name, destinations, json, form, scale }| {
            egress_setup::Field { name, destinations, json, form, scale }
        });
    let granted_file = granted_file_of(context, Service::EGRESS);
    EgressSetup {
        fields: fields.collect(),
        prices: if has_prices { config.all_prices() } else { Vec::new() },
        targets: targets.collect(),
        relays_to_log: config.logs_agent_telemetry,
        box_id: box_id.into(),
        run_id: run_id.into(),
        ca_certificate_pem: authority.certificate_pem,
        ca_key_pem: authority.key_pem,
        routes: routes.collect(),
        hosts: hosts.collect(),
        extra_roots_pem: config.network.extra_roots_pem.clone(),
        tunnels: config.network.tunnels.iter().map(|(text, _)| text.clone()).collect(),
        proxy: Some(context.upstream_proxy.clone()),
        networks: Vec::new(),
        mcp_servers: (config.mcp.http.clone().into_iter())
            .map(|(name, destinations)| egress_setup::McpServer { name, destinations })
            .collect(),
        mcp_socket: context.inside(mcp::HTTP_SOCKET),
        // A gateway that runs alone has no git checkpoint to ask, and so refuses what a rule on git could forbid.
        git_socket: if !granted_file.is_empty() || rules.contains("\"git:push\"") {
            context.inside(git::HTTP_SOCKET)
        } else {
            String::new()
        },
        git_logins_socket: if granted_file.is_empty() {
            String::new()
        } else {
            context.inside(git::LOGINS_SOCKET)
        },
        granted_file,
    }
}

pub(crate) fn git_setup(context: &LaunchContext<'_>) -> GitSetup {
    GitSetup {
        spool_folder: as_text(context.config.box_dir.join(git::SPOOL_FOLDER)),
        access_socket: context.inside(git::ACCESS_SOCKET),
        timeout_ms: crate::secrets::helper_timeout().as_millis() as u64,
    }
}

/// It is empty for a replacement, and for a service that runs without a box.
fn granted_file_of(context: &LaunchContext<'_>, checkpoint: Service) -> String {
    let is_own = context.run.is_some() && !context.config.checkpoints.contains_key(checkpoint.name);
    if is_own { context.inside(&granted_file(checkpoint)) } else { String::new() }
}

pub(crate) fn python_setup(context: &LaunchContext<'_>) -> PythonSetup {
    let prelude = context.inside(python::PRELUDE_FOLDER);
    PythonSetup { prelude_folder: prelude.clone(), prelude_path: prelude }
}

pub(crate) fn mcp_setup(config: &Config) -> McpSetup {
    let server = |name: &String| mcp_setup::Server {
        name: name.clone(),
        timeout_ms: config
            .mcp
            .stdio
            .get(name)
            .map_or(0, |server| server.timeout.as_millis() as u64),
    };
    McpSetup {
        servers: config.mcp.names().map(server).collect(),
        log_folder: as_text(config.box_dir.join(mcp::SERVER_LOGS)),
    }
}

/// The ports that are captured on a kernel that cannot capture all.
pub(crate) fn usual_ports(config: &Config) -> Vec<u16> {
    let tunnels = config.network.tunnels.iter().map(|(_, port)| *port);
    tunnels.chain([80, 443]).collect::<BTreeSet<_>>().into_iter().collect()
}

impl Plan<'_> {
    pub fn files_setup(&self) -> FilesSetup {
        FilesSetup {
            roots: self.served.iter().map(|root| files_setup::Root { path: bytes(root) }).collect(),
            callers: self
                .callers
                .iter()
                .map(|(name, caller)| self.files_caller(name, caller))
                .collect(),
            protected: self.protected(),
            top: None,
            ahead_names: self.ahead_names(),
            ahead_globs: self.left_out.clone(),
            undo: self.context.saved_run().map(|run| files_setup::Undo {
                store: bytes(self.context.place_of(run.store().folder(), services::STORE)),
                run: run.record.name.clone(),
                roots: all(&self.governed),
                left_out: self.left_out.clone(),
                max_bytes: self.context.config.undo.max_size.0,
                steps_file: self.steps_file(),
            }),
            substitutes: self.context.substitutes().zip(self.context.run.as_ref()).map(
                |(store, run)| {
                    let store = bytes(self.context.place_of(store.folder(), services::SUBSTITUTES));
                    let unreviewed =
                        self.context.preset.and_then(|it| it.unreviewed.as_ref()).map(|it| {
                            files_setup::Unreviewed {
                                git_folder: it.git_folder.as_ref().map(bytes),
                                cargo_targets: it.cargo_targets.iter().map(bytes).collect(),
                            }
                        });
                    files_setup::Substitutes { store, run: run.record.name.clone(), unreviewed }
                },
            ),
            interpreters: if self.context.host.is_portable() {
                files::INTERPRETER_SOCKETS.map(|(caller, _)| caller.to_string()).into()
            } else {
                Vec::new()
            },
        }
    }

    pub fn shell_setup(&self) -> ShellSetup {
        let LaunchContext { config, operator, host, with_agent, .. } = self.context;
        let on_path = std::env::split_paths(operator.path.as_deref().unwrap_or_default());
        let on_path = on_path
            .filter(|folder| folder.is_absolute())
            .filter_map(|folder| folder.canonicalize().ok());
        let scratch = [self.tmp(), "/dev/shm"].map(PathBuf::from);
        let agent = config.agent.as_ref();
        let agent_to_start = if *with_agent { agent } else { None };
        ShellSetup {
            agent: agent_to_start.map(|agent| shell_setup::Agent {
                program: bytes(&self.first_words(agent).0.path),
                argv: (self.first_words(agent).1.into_iter())
                    .chain(self.variables_for(Some(agent)).arguments(agent).iter().map(bytes))
                    .collect(),
                interpreters: all(agent.interpreters.iter().map(|file| &file.path)),
                exec: all(agent
                    .grants
                    .iter()
                    .filter(|grant| grant.list == List::Exec)
                    .map(|grant| &grant.path)),
            }),
            env: self.variables_of(agent),
            workspace: bytes(&config.workspace),
            tools: config.tools.iter().map(|(name, tool)| self.tool(name, tool)).collect(),
            system_folders: all(self.system.folder_names()),
            path_folders: all(on_path.chain([config.box_dir.join(BIN)])),
            writable: all(self.writable().chain(&scratch)),
            bash: bytes(if host.is_portable() { self.interpreter() } else { host.bash.clone() }),
            portable: host.is_portable().then(|| self.portable_setup()),
            mcp_servers: config
                .mcp
                .stdio
                .iter()
                .map(|(name, server)| self.server(name, &server.process))
                .collect(),
            // A replacement must refuse a field that it does not know.
            agent_utilities: (!config.checkpoints.contains_key("shell"))
                .then(bulkhead_preset::agent_utilities),
            steps_file: self.steps_file(),
            granted_file: granted_file_of(self.context, Service::SHELL),
            python_joins_shell: self.python_joins_shell(),
            alone: false,
            alias_folder: bytes(config.box_dir.join(BIN)),
            python_socket: self.context.inside(python::SOCKET),
            mcp_socket: self.context.inside(mcp::STDIO_SOCKET),
            agent_binary: agent
                .filter(|agent| self.is_own_binary(agent))
                .map(|agent| bytes(&agent.program.path))
                .unwrap_or_default(),
        }
    }

    /// It is empty unless changes are saved and the shell checkpoint is Bulkhead's own.
    fn steps_file(&self) -> String {
        let context = self.context;
        if context.saved_run().is_none() || context.config.checkpoints.contains_key("shell") {
            return String::new();
        }
        context.inside(&format!("{}/notes", shell::STEPS_FOLDER))
    }

    pub(super) fn granted(&self) -> impl Iterator<Item = &PathBuf> {
        self.callers.values().flat_map(|caller| &caller.grants).map(|grant| &grant.path)
    }

    fn files_caller(&self, name: &str, caller: &Caller<'_>) -> files_setup::Caller {
        let config = self.context.config;
        let direct = |grant: &&Grant| {
            let mut excluded: Vec<_> = caller.cut_out().iter().collect();
            if caller.kind == Kind::Shell {
                excluded.extend(&caller.governed);
            }
            let inside = excluded.into_iter().filter(|path| path.starts_with(&grant.path));
            files_setup::Grant {
                path: bytes(&grant.path),
                metadata: true,
                list: grant.list == List::List,
                read: grant.reads(),
                write: grant.writes(),
                except: all(inside),
            }
        };
        let tools = caller.tools(config).map(|tool| tool.program.path.clone());
        let implicit = self.essentials(caller).into_iter().chain(tools);
        let implicit = implicit.map(|path| files_setup::Grant {
            path: bytes(path),
            read: true,
            ..Default::default()
        });
        files_setup::Caller {
            name: name.into(),
            grants: caller.grants.iter().map(direct).chain(implicit).collect(),
            deny: all(caller.deny()),
            governed: all(&caller.governed),
        }
    }

    pub(super) fn protected(&self) -> Vec<files_setup::Protected> {
        let config = self.context.config;
        let hard_deny = |path: &Path, reason: &str| files_setup::Protected {
            path: bytes(path),
            reason: reason.into(),
            ..Default::default()
        };
        let read_only = all([BIN, CERTIFICATE].map(|name| config.box_dir.join(name)));
        let mut hard_denies = vec![
            files_setup::Protected {
                read_only,
                ..hard_deny(&config.box_dir, "belongs to the box itself")
            },
            hard_deny(&config.source.path, "is this box's config"),
        ];
        hard_denies.extend(
            config.policy.iter().map(|policy| hard_deny(&policy.path, "is this box's policy")),
        );
        hard_denies.extend(
            config.shared_files.iter().map(|path| hard_deny(path, "holds rules for your boxes")),
        );
        // A box's home lies there, and is granted.
        let projects = bulkhead_config::resolve(&self.context.operator.state_home.join(PROJECTS));
        for state in projects.iter().chain([&config.shared_dir]).filter(|it| **it != config.box_dir)
        {
            let reason = "holds the state of your boxes";
            hard_denies
                .push(files_setup::Protected { unless_granted: true, ..hard_deny(state, reason) });
        }
        let exports = config.targets.iter().filter_map(|target| target.file());
        hard_denies.extend(exports.map(|path| hard_deny(path, "is a copy of this box's log")));
        hard_denies.extend(
            config.secret_files().map(|path| hard_deny(path, "holds a secret of the gateway's")),
        );
        let fixed = |path: &Path, reason| files_setup::Protected {
            read_only: all([path]),
            ..hard_deny(path, reason)
        };
        hard_denies
            .extend(self.context.host.binaries().map(|path| fixed(&path, "is a part of Bulkhead")));
        let reason = "is a link to this box's own files or to a credential store";
        hard_denies.extend(config.guarded_links.iter().map(|link| fixed(link, reason)));
        for store in &config.credential_stores {
            let reason = "holds credentials that box.toml does not grant for this";
            hard_denies
                .push(files_setup::Protected { unless_granted: true, ..hard_deny(store, reason) });
        }
        hard_denies.retain(|hard_deny| {
            self.served
                .iter()
                .any(|root| overlap(root, bulkhead_proto::text::path(&hard_deny.path)))
        });
        hard_denies
    }

    fn tool(&self, name: &str, tool: &Process) -> shell_setup::Tool {
        let stores = tool.grants.iter().filter_map(|grant| grant.credential_store.as_ref());
        shell_setup::Tool {
            name: name.into(),
            program: bytes(&tool.program.path),
            found: bytes(&tool.program.found),
            fixed_args: self.variables_for(Some(tool)).arguments(tool).iter().map(bytes).collect(),
            env: self.variables_of(Some(tool)),
            credential_reads: stores.map(as_text).collect::<BTreeSet<_>>().into_iter().collect(),
            workspace: tool.workspace.as_ref().map(bytes),
            folders: all(tool
                .grants
                .iter()
                .filter(|grant| grant.is_folder)
                .map(|grant| &grant.path)),
        }
    }

    fn server(&self, name: &str, table: &Process) -> shell_setup::McpServer {
        let mut process = self.tool(name, table);
        let cache = self.context.place_of(
            &self.context.config.box_dir.join(runners::CACHES).join(name),
            runners::CACHE,
        );
        process.env.extend(runners::cache_variables(table, &as_text(cache)));
        shell_setup::McpServer {
            process: Some(process),
            found: bytes(&table.program.found),
            owns_its_program: self.owns_its_program(table),
        }
    }

    fn variables_of(&self, process: Option<&Process>) -> Vec<Vec<u8>> {
        self.environment(process)
            .iter()
            .map(|(name, value)| format!("{name}={value}").into())
            .collect()
    }

    pub(super) fn is_own_binary(&self, agent: &Process) -> bool {
        let name = as_text(agent.program.path.file_name().unwrap_or_default());
        let stem =
            name.trim_end_matches(|character: char| character.is_ascii_digit() || character == '.');
        agent.interpreters.is_empty() && !RUNTIMES.contains(&stem)
    }
}

pub(super) fn all<P: AsRef<Path>>(paths: impl IntoIterator<Item = P>) -> Vec<Vec<u8>> {
    paths.into_iter().map(|path| bytes(path.as_ref())).collect()
}
