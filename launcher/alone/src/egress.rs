//! `bulkhead-egress`.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::ExitCode;

use bulkhead_checkpoint::proto::{EgressSetup, ReadSecret, egress_setup, setup};
use bulkhead_checkpoint::{Channel, text};
use bulkhead_config::{Config, SecretSource};
use bulkhead_launcher::alone::{Part, StandalonePlan};
use bulkhead_sandbox::linux::Confinement;
use bulkhead_sandbox::{Access, Network, Sandbox, SandboxKind, Service};
use clap::Parser;

use crate::attendant::{Attendant, Signals, Start};
use crate::client::{self, CALLER};
use crate::keepsake::{self, Entrance, Entrances};
use crate::{BoxOptions, Result, Serve, helper, place};

const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Bulkhead's gateway: an HTTP proxy that has each request decided, and adds the real credentials
///
/// Started by hand, it is a policy proxy for any program. It needs `bulkhead-decider` with the same
/// config, and denies everything while that is absent. It prints the variables that a client needs,
/// and writes them to <box_dir>/gateway/client.env. It confines itself. The client is NOT confined,
/// and can go round it.
#[derive(Parser)]
#[command(name = "bulkhead-egress", version)]
struct Options {
    #[command(flatten)]
    of_box: BoxOptions,
    /// Such as 127.0.0.1:3128 [default: the address of last time, else a free port on 127.0.0.1]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Allow an address that other machines can reach. The gateway asks its clients for no password
    #[arg(long)]
    allow_remote_clients: bool,
}

pub fn main(serve: Serve) -> ExitCode {
    crate::main(Service::Egress, serve, |options: Options| run(&options, serve))
}

fn run(options: &Options, serve: Serve) -> Result<ExitCode> {
    let (config, operator) = place::load(&options.of_box)?;
    let mut outfit = StandalonePlan::new(&config, &operator)?;
    let box_id = place::enter(&config, &outfit)?;
    let kept = Entrances::read(&config)?;
    let address = options.address(&kept)?;
    let signals = Signals::hold()?;
    let mut descriptors = vec![fork_secret_reader(&config, &outfit)?];
    let _lock = place::lock(&config, Service::Egress)?;

    let mut credentials = config.read_secrets()?;
    kept.recall(&config, &mut credentials);
    let placeholders = config.placeholders(&credentials).into_iter().collect();
    let mut entrances = Entrances { placeholders, ..Entrances::default() };
    let run_id = text::random_hex::<16>()?;
    let authority = keepsake::authority(&config, &run_id)?;
    let roots = outfit.roots(&authority);
    let Part { mut setup, mut sandbox } =
        outfit.egress(credentials, authority, &box_id, &run_id)?;
    check_environment(&setup, &kept)?;

    // A listener is its caller's identity, so each stdio server has its own.
    let mut open = |caller: String, proxy: Option<SocketAddr>| -> Result<Entrance> {
        let last = kept.by_caller.get(&caller);
        let (entrance, sockets) = listen(proxy, last)?;
        descriptors.extend(sockets);
        setup.networks.push(egress_setup::Network { caller: caller.clone(), ..Default::default() });
        entrances.by_caller.insert(caller, entrance);
        Ok(entrance)
    };
    let entrance = open(CALLER.into(), address)?;
    for server in config.contained_callers().into_iter().filter(|name| name.starts_with("mcp.")) {
        open(server, None)?;
    }
    descriptors.extend(outfit.open_targets()?);

    let variables = entrances.for_client(&config, &operator, entrance);
    let file = config.box_dir.join(client::VARIABLES);
    keepsake::write(&config.box_dir.join(client::CERTIFICATE), &roots)?;
    keepsake::write(&file, &variables)?;
    entrances.store(&config)?;

    setup.mcp_socket = place::EXCHANGE_SOCKET.into();
    sandbox.expose(&place::in_run(&config, place::EXCHANGE_FOLDER), Access::Connect);
    show_resolvers_folder(&mut sandbox);
    let (service, setup) = (Service::Egress, setup::Service::Egress(setup));
    let start = Start { service, name: service.name().into(), setup, descriptors, sandbox, serve };
    let mut attendant = Attendant::start(&config, &outfit, signals, start)?;

    // They are in the file too, so a closed output loses nothing.
    let _ = std::io::stdout().write_all(variables.as_bytes());
    attendant.attend(&describe(&config, entrance, &file), &[])?;
    attendant.stop().map(|()| ExitCode::SUCCESS)
}

impl Options {
    /// `None` if any port will do.
    fn address(&self, kept: &Entrances) -> Result<Option<SocketAddr>> {
        let address = self.listen.or(kept.by_caller.get(CALLER).map(|entrance| entrance.proxy));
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

/// The sockets of one `Network`. Only `proxy` is insisted on: a port of last time may have been taken since.
fn listen(proxy: Option<SocketAddr>, last: Option<&Entrance>) -> Result<(Entrance, [OwnedFd; 3])> {
    let again = |address: Option<SocketAddr>| {
        TcpListener::bind([address.unwrap_or(ANY_PORT), ANY_PORT].as_slice())
    };
    let proxy = match proxy {
        Some(address) => TcpListener::bind(address).map_err(|error| {
            format!(
                "cannot listen on {address}: {error}\n  fix: choose another address with `--listen`"
            )
        })?,
        None => again(last.map(|last| last.proxy))?,
    };
    let receiver = again(last.map(|last| last.receiver))?;
    // With no traffic captured, its DNS has no use. Connected to itself, it hears nobody.
    let names = UdpSocket::bind(ANY_PORT)?;
    names.connect(names.local_addr()?)?;
    let entrance = Entrance { proxy: proxy.local_addr()?, receiver: receiver.local_addr()? };
    Ok((entrance, [proxy.into(), receiver.into(), names.into()]))
}

/// Refuses a gateway that was started with its own clients' variables.
fn check_environment(setup: &EgressSetup, kept: &Entrances) -> Result<()> {
    let fix = "start the gateway from a shell that has not loaded client.env";
    if let Some(route) = setup.routes.iter().find(|route| route.secret == route.placeholder) {
        return Err(format!(
            "the secret of `[{}]` is its own placeholder\n  fix: {fix}",
            route.name
        )
        .into());
    }
    let mut own = kept.by_caller.values().map(|entrance| client::proxy_url(entrance.proxy));
    let is_upstream =
        |url: &String| setup.proxy.iter().any(|proxy| [&proxy.http, &proxy.https].contains(&url));
    match own.find(is_upstream) {
        Some(url) => Err(format!("the upstream proxy {url} is this gateway\n  fix: {fix}").into()),
        None => Ok(()),
    }
}

/// A file is renewed by putting another in its place, so its reader needs the whole folder. The
/// gateway, which strangers talk to, must not have that.
fn fork_secret_reader(config: &Config, outfit: &StandalonePlan<'_>) -> Result<OwnedFd> {
    // It has the system calls of a checkpoint that has no network and changes no file.
    let mut sandbox = Sandbox::new(SandboxKind::Service(Service::Shell), Network::None);
    for route in &config.routes {
        match &route.source {
            SecretSource::Variable => {}
            SecretSource::File(path) => sandbox.expose_resolved(path.parent().unwrap_or(path)),
            SecretSource::Aws { folder, .. } => {
                sandbox.expose_resolved(folder);
                // Either may be a link that leads out of the folder.
                ["config", "credentials"]
                    .iter()
                    .for_each(|name| sandbox.expose_resolved(&folder.join(name)));
            }
        }
    }
    let reader = if sandbox.mounts.is_empty() {
        Channel::pair()?.0
    } else {
        let reader = helper::fork(|gateway| {
            let confined = Confinement::from(sandbox).apply(outfit.landlock());
            if helper::report(&gateway, confined.map_err(Into::into)).is_some() {
                while let Ok(ReadSecret { route }) = gateway.receive()
                    && gateway.send(&config.renewed_secret(&route)).is_ok()
                {}
            }
        })?;
        helper::confirm(&reader).map(|()| reader)?
    };
    Ok(std::os::unix::net::UnixStream::from(reader).into())
}

/// A network manager puts a new file there whenever the network changes.
fn show_resolvers_folder(sandbox: &mut Sandbox) {
    let Ok(settings) = Path::new("/etc/resolv.conf").canonicalize() else { return };
    let is_its_own = |folder: &&Path| folder.starts_with("/run") && *folder != Path::new("/run");
    settings.parent().filter(is_its_own).inspect(|folder| sandbox.expose(folder, Access::Read));
}

fn describe(config: &Config, entrance: Entrance, variables: &Path) -> Vec<String> {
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
        format!("listening on {}", entrance.proxy),
        format!("give a client its variables with: set -a; . {file}; set +a"),
        "the client is NOT confined: it can ignore these variables and go round the gateway".into(),
    ]);
    lines
}
