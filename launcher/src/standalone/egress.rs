//! Runs a standalone `bulkhead-egress`.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::ExitCode;

use bulkhead_config::{Config, Route, SecretSource};
use bulkhead_proto::text;
use bulkhead_proto::v1::{EgressSetup, egress_setup, setup};
use bulkhead_sandbox::{Access, Sandbox};
use bulkhead_service_spec::Service;
use clap::Parser;

use super::client::{self, CALLER};
use super::helper;
use super::persisted_state::{self, GatewayAddresses, GatewayState};
use super::run_dir::{self, ConfigOption};
use super::supervise::{Standalone, StopSignals};
use crate::Result;
use crate::grants::Grants;
use crate::plan::standalone::{ServicePlan, StandalonePlan};
use crate::secrets::Fetcher;
use crate::supervisor::prepare_dirs;
use crate::supervisor::single::SingleService;

const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Bulkhead's gateway: an HTTP proxy that has each request decided, and adds the real credentials
///
/// Started by hand, it is a policy proxy for any program. It needs `bulkhead-decider` with the same
/// config, and denies everything while that is absent. It prints the variables that a client needs,
/// and writes them to <box_dir>/gateway/client.env. It confines itself. The client is NOT confined,
/// and can go round it.
#[derive(Parser)]
#[command(name = "bulkhead-egress", version)]
pub(super) struct Options {
    #[command(flatten)]
    config: ConfigOption,
    /// Such as 127.0.0.1:3128 [default: the address of last time, else a free port on 127.0.0.1]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Allow an address that other machines can reach. The gateway asks its clients for no password
    #[arg(long)]
    allow_remote_clients: bool,
}

pub(super) fn run(options: &Options) -> Result<ExitCode> {
    let (config, host_env) = run_dir::load(&options.config)?;
    let mut plan = StandalonePlan::new(&config, &host_env)?;
    let box_id = run_dir::enter(&config, &plan)?;
    let last_start = GatewayState::read(&config)?;
    let address = options.address(&last_start)?;
    let mut fetcher = Fetcher::new(&config, &host_env, &plan.context.host, Grants::default())?;
    let mut credentials = fetcher.read_all()?;
    let signals = StopSignals::block()?;
    if config.routes.iter().any(Route::is_fetched) {
        // It keeps the operator's rights, which the programs that it runs need.
        plan.context.fetcher = Some(helper::fork(|supervisor| fetcher.serve(&supervisor))?);
    }
    let _lock = run_dir::lock(&config, Service::EGRESS)?;

    last_start.recall(&config, &mut credentials);
    let placeholders = config.placeholders(&credentials).into_iter().collect();
    let mut state = GatewayState { placeholders, ..GatewayState::default() };
    let run_id = text::random_hex::<16>()?;
    let authority = persisted_state::authority(&config, &run_id)?;
    let roots = plan.roots(&authority);
    let ServicePlan { mut setup, mut sandbox } =
        plan.egress(credentials, authority, &box_id, &run_id)?;
    check_environment(&setup, &last_start)?;

    let mut descriptors = Vec::new();
    // A listener is its caller's identity, so each stdio server has its own.
    let mut open = |caller: String, proxy: Option<SocketAddr>| -> Result<GatewayAddresses> {
        let last = last_start.by_caller.get(&caller);
        let (addresses, sockets) = listen(proxy, last)?;
        descriptors.extend(sockets);
        setup.networks.push(egress_setup::Network { caller: caller.clone(), ..Default::default() });
        state.by_caller.insert(caller, addresses);
        Ok(addresses)
    };
    let addresses = open(CALLER.into(), address)?;
    for server in config.contained_callers().into_iter().filter(|name| name.starts_with("mcp.")) {
        open(server, None)?;
    }
    descriptors.extend(prepare_dirs::open_targets(&config)?);

    let variables = state.for_client(&config, &host_env, addresses);
    let file = config.box_dir.join(client::VARIABLES);
    persisted_state::write(&config.box_dir.join(client::CERTIFICATE), &roots)?;
    persisted_state::write(&file, &variables)?;
    state.store(&config)?;

    setup.mcp_socket = run_dir::EXCHANGE_SOCKET.into();
    sandbox.expose(&run_dir::in_run(&config, run_dir::EXCHANGE_FOLDER), Access::Connect);
    show_resolvers_folder(&mut sandbox);
    let setup = setup::Service::Egress(setup);
    let single = SingleService { service: Service::EGRESS, sandbox, setup, descriptors };
    let mut standalone = Standalone::start(&plan, single, signals)?;
    show_secret_folders(&config, &mut standalone.own_sandbox);
    standalone.announce(&variables, &describe(&config, addresses, &file))?;
    standalone.serve(&[])?;
    Ok(ExitCode::SUCCESS)
}

impl Options {
    /// `None` if any port will do.
    fn address(&self, last_start: &GatewayState) -> Result<Option<SocketAddr>> {
        let address =
            self.listen.or(last_start.by_caller.get(CALLER).map(|addresses| addresses.proxy));
        match address {
            Some(address) if !address.ip().is_loopback() && !self.allow_remote_clients => Err(format!(
                "{address} is not a loopback address, and whoever reaches it could use the gateway\n  \
                 fix: pass `--listen 127.0.0.1:{}`, or `--allow-remote-clients` if that is meant",
                address.port()
            )
            .into()),
            _ => Ok(address),
        }
    }
}

/// Opens the sockets of one `Network`. An explicit `proxy` address must be free. A port from the last
/// start may have been taken since, and then any other is used.
fn listen(
    proxy: Option<SocketAddr>,
    last: Option<&GatewayAddresses>,
) -> Result<(GatewayAddresses, [OwnedFd; 3])> {
    let bind_preferring = |address: Option<SocketAddr>| {
        TcpListener::bind([address.unwrap_or(ANY_PORT), ANY_PORT].as_slice())
    };
    let proxy = match proxy {
        Some(address) => TcpListener::bind(address).map_err(|error| {
            format!(
                "cannot listen on {address}: {error}\n  fix: choose another address with `--listen`"
            )
        })?,
        None => bind_preferring(last.map(|last| last.proxy))?,
    };
    let receiver = bind_preferring(last.map(|last| last.receiver))?;
    // No traffic is captured, so the DNS socket has no use. It is connected to itself, and so hears nobody.
    let names = UdpSocket::bind(ANY_PORT)?;
    names.connect(names.local_addr()?)?;
    let addresses =
        GatewayAddresses { proxy: proxy.local_addr()?, receiver: receiver.local_addr()? };
    Ok((addresses, [proxy.into(), receiver.into(), names.into()]))
}

/// Refuses a gateway that was started with its own clients' variables.
fn check_environment(setup: &EgressSetup, last_start: &GatewayState) -> Result<()> {
    let fix = "start the gateway from a shell that has not loaded client.env";
    if let Some(route) = setup.routes.iter().find(|route| route.secret == route.placeholder) {
        return Err(format!(
            "the secret of `[{}]` is its own placeholder\n  fix: {fix}",
            route.name
        )
        .into());
    }
    let mut own = last_start.by_caller.values().map(|addresses| client::proxy_url(addresses.proxy));
    let is_upstream =
        |url: &String| setup.proxy.iter().any(|proxy| [&proxy.http, &proxy.https].contains(&url));
    match own.find(is_upstream) {
        Some(url) => Err(format!("the upstream proxy {url} is this gateway\n  fix: {fix}").into()),
        None => Ok(()),
    }
}

/// A secret file is renewed by putting another in its place, so its reader needs the whole folder. The
/// gateway, which strangers talk to, must not have that. So its supervisor reads the file, as in a box.
fn show_secret_folders(config: &Config, sandbox: &mut Sandbox) {
    for route in &config.routes {
        if let SecretSource::File(path) = &route.source {
            sandbox.expose_resolved(path.parent().unwrap_or(path));
        }
    }
}

/// A network manager replaces the resolver's settings whenever the network changes, so the whole folder is shown.
fn show_resolvers_folder(sandbox: &mut Sandbox) {
    let Ok(settings) = Path::new("/etc/resolv.conf").canonicalize() else { return };
    let is_its_own = |folder: &&Path| folder.starts_with("/run") && *folder != Path::new("/run");
    if let Some(folder) = settings.parent().filter(is_its_own) {
        sandbox.expose(folder, Access::Read);
    }
}

fn describe(config: &Config, addresses: GatewayAddresses, variables: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    if !config.mcp.http.is_empty() {
        let path = config.source.path.display();
        lines.push(format!(
            "HTTP MCP servers are reached only while `bulkhead-mcp --config {path}` runs"
        ));
    }
    if !config.network.published.is_empty() {
        lines.push("warning: `[network] publish` has no effect without a box".into());
    }
    let file = client::quoted(&text::as_text(variables));
    lines.extend([
        format!("listening on {}", addresses.proxy),
        format!("give a client its variables with: set -a; . {file}; set +a"),
        "the client is NOT confined: it can ignore these variables and go round the gateway".into(),
    ]);
    lines
}
