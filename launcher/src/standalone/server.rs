//! How a stdio MCP server is started without a box.

use std::convert::Infallible;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use bulkhead_config::{BoxVariables, Config, HostEnv, Process};
use bulkhead_proto::text::{as_text, bytes};
use bulkhead_sandbox::Access;
use bulkhead_sandbox::linux::{Confinement, LandlockAbi, sys};

use super::client;
use super::persisted_state::GatewayState;
use crate::Result;
use crate::plan::standalone::{ServerPlan, StandalonePlan};

pub(super) struct Server {
    /// Completes the sentence "the server ...".
    pub network: String,
    confinement: Confinement,
    landlock: LandlockAbi,
    program: Vec<u8>,
    argv: Vec<Vec<u8>>,
    env: Vec<Vec<u8>>,
    cwd: PathBuf,
}

impl Server {
    pub fn plan(
        config: &Config,
        host_env: &HostEnv,
        plan: &StandalonePlan<'_>,
        name: &str,
        table: &Process,
    ) -> Result<Self> {
        if table.view {
            return Err(format!(
                "`{}` has `view = true`, and there is no governed view without a box\n  \
                 fix: give it `filesystem` lists instead, or use `bulkhead run`",
                table.table
            )
            .into());
        }
        let ServerPlan { mut confinement, cache, cache_variables } = plan.server(name, table);
        let scratch = cache.join("tmp");
        fs::create_dir_all(&scratch)
            .map_err(|error| format!("cannot make {}: {error}", scratch.display()))?;

        let gateway = GatewayState::read(config)?;
        let landlock = plan.landlock;
        let addresses =
            if table.contain_egress { gateway.by_caller.get(&format!("mcp.{name}")) } else { None };
        let (variables, mut environment, network) = match addresses {
            Some(&addresses) if landlock.guards_ports() => {
                let port = addresses.proxy.port();
                confinement.sandbox.dials = vec![port];
                confinement.sandbox.expose(&config.box_dir.join(client::CERTIFICATE), Access::Read);
                let environment = gateway.environment(config, host_env, Some(table), addresses);
                let network = format!(
                    "can connect only to TCP port {port}, where bulkhead-egress listens for it; that port of another host is not closed to it"
                );
                (gateway.variables(addresses), environment, network)
            }
            _ => {
                let network = match addresses {
                    _ if !table.contain_egress => "has the host's network, undecided",
                    Some(_) => {
                        "has no network, as Linux before 6.7 cannot hold it to the gateway's port"
                    }
                    None => "has no network; to give it one, start bulkhead-egress first",
                };
                let variables = BoxVariables::default();
                let direct = Process { contain_egress: false, ..table.clone() };
                let environment = config.environment(Some(&direct), host_env, &variables);
                (variables, environment, network.into())
            }
        };
        let named =
            table.workspace.iter().chain([&config.workspace]).find(|folder| folder.is_dir());
        let cwd = named.unwrap_or(&cache).clone();
        environment.extend(cache_variables);
        environment.entry("TMPDIR".into()).or_insert_with(|| as_text(scratch));
        environment.insert("PWD".into(), as_text(&cwd));

        let arguments = variables.arguments(table).into_iter().map(bytes);
        Ok(Self {
            network,
            confinement,
            landlock,
            program: bytes(&table.program.path),
            argv: [bytes(&table.program.found)].into_iter().chain(arguments).collect(),
            env: environment.iter().map(|(name, value)| format!("{name}={value}").into()).collect(),
            cwd,
        })
    }

    /// Gives this process the server's folder and no more than its rights.
    pub fn confine(&self) -> Result<()> {
        std::env::set_current_dir(&self.cwd)
            .map_err(|error| format!("cannot enter {}: {error}", self.cwd.display()))?;
        Ok(self.confinement.apply(self.landlock)?)
    }

    pub fn exec(&self, stdio: &[OwnedFd; 3]) -> Result<Infallible> {
        sys::reset_signals(0);
        let descriptors: Vec<_> = (0..).zip(stdio.iter().map(AsFd::as_fd)).collect();
        let ran = sys::exec(&self.program, &self.argv, &self.env, &descriptors, || ());
        Ok(ran.map_err(|error| {
            format!("cannot run {}: {error}", String::from_utf8_lossy(&self.program))
        })?)
    }
}
