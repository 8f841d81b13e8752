//! `[network]`: how the gateway reaches servers, and which ports the host can reach.

use std::net::{IpAddr, SocketAddr};

use bulkhead_canonical::{Destination, canonical_host};
use bulkhead_proto::v1::egress_setup::Proxy;

use crate::context::LoadContext;
use crate::document::{Entry, Table, Text, refusing};
use crate::error::{ConfigError, Diagnostic};
use crate::model::{Config, Field, HostMapping, McpServers, Network, PublishedPort, Route};
use crate::paths::PathBases;
use crate::proxy;
use crate::source::{MAX_FILE_BYTES, read_text};

/// The limit on all of `ca_files` together, since they reach the gateway in one message.
const MAX_ROOTS_BYTES: usize = 4 * MAX_FILE_BYTES;
const MAX_PUBLISHED: usize = 64;

pub(crate) fn read(
    context: &mut LoadContext<'_>,
    network: &Table<'_>,
    routes: &[Route],
    fields: &[Field],
    mcp: &McpServers,
) -> Result<Network, Diagnostic> {
    network.allow_only(&[
        "hosts",
        "ca_files",
        "tunnels",
        "publish",
        "upstream_proxy",
        "ask_new_hosts",
    ])?;
    let mut hosts = Vec::new();
    for entry in &network.table("hosts")?.entries {
        hosts.push(mapping(entry, &hosts)?);
    }
    let tunnels = network.texts("tunnels")?;
    let tunnels = tunnels.iter().map(|text| tunnel(text, routes, fields, mcp));
    let tunnels = tunnels.collect::<Result<Vec<_>, _>>()?;
    for (text, _) in tunnels.iter().filter(|(_, port)| matches!(port, 80 | 443)) {
        context
            .warnings
            .push(format!("no `http:request` rule sees what goes to the tunnel {text}"));
    }
    Ok(Network {
        hosts,
        extra_roots_pem: roots(network, context)?,
        tunnels,
        published: network.get("publish").map_or(Ok(Vec::new()), published)?,
        asks_about_new_hosts: network.flag("ask_new_hosts")?.unwrap_or(false),
        upstream_proxy: proxy::read(network).map_err(Diagnostic::unquoted)?,
    })
}

impl Config {
    /// Refuses a tunnel that `[network] tunnels` could not list.
    pub fn check_tunnel(&self, value: &str) -> Result<(), ConfigError> {
        tunnel(&Text { value, span: 0..0 }, &self.routes, &self.fields, &self.mcp)?;
        Ok(())
    }

    /// The proxy that the gateway goes through, from the config and this process's environment.
    pub fn read_upstream_proxy(&self) -> Result<Proxy, ConfigError> {
        let proxy = self.network.upstream_proxy.resolve(|name| std::env::var(name).ok());
        proxy.map_err(|diagnostic| diagnostic.in_file(&self.source.as_typed, ""))
    }
}

fn tunnel(
    text: &Text<'_>,
    routes: &[Route],
    fields: &[Field],
    mcp: &McpServers,
) -> Result<(String, u16), Diagnostic> {
    let refuse = |diagnostic| refusing("`[network] tunnels` entry", text, diagnostic);
    let port = text.value.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
    let names_a_host = !text.value.contains('/') && !text.value.starts_with("*:");
    let port = match port {
        Some(port) if names_a_host => port,
        _ => {
            let fix = "write \"git.example.com:22\" or \"*.example.com:5432\"";
            return Err(refuse(Diagnostic::new("it is not a host with a port", fix)));
        }
    };
    let destination = text.value.parse::<Destination>();
    let destination = destination.map_err(|error| refuse(Diagnostic::plain(error.to_string())))?;
    mcp.check_host_is_free("network", &destination).map_err(refuse)?;
    let routes = routes.iter().map(|route| (route.name.clone(), &route.destinations));
    let fields = fields.iter().map(|field| (format!("fields.{}", field.name), &field.destinations));
    let overlaps = |other: &String| other.parse().is_ok_and(|other| destination.overlaps(&other));
    if let Some((table, _)) = routes.chain(fields).find(|(.., all)| all.iter().any(overlaps)) {
        let cause = format!("`[{table}]` needs to read the requests that would go through it");
        return Err(refuse(Diagnostic::new(cause, "remove one of the two")));
    }
    Ok((text.value.into(), port))
}

fn published(entry: &Entry<'_>) -> Result<Vec<PublishedPort>, Diagnostic> {
    let fix = "write a port, such as 3000, or the host's and then the box's, such as \"8080:3000\"";
    let mut ports = Vec::<PublishedPort>::new();
    for item in entry.items("an array of ports", fix)? {
        let word = item.text().map(|text| text.value.to_owned());
        let word = word.or_else(|_| item.number(1..=65535).map(|port| port.to_string()))?;
        let (host, inside) = word.split_once(':').unwrap_or((&word, &word));
        let port = |text: &str| text.parse().ok().filter(|port| *port != 0);
        let refuse = |cause: String, fix| Diagnostic::new(cause, fix).at(&item.span());
        let (host, inside) = port(host).zip(port(inside)).ok_or_else(|| {
            refuse(format!("`[network] publish` entry \"{word}\" is not a port"), fix)
        })?;
        if ports.iter().any(|earlier| earlier.host == host) {
            return Err(refuse(format!("the host's port {host} is published twice"), "keep one"));
        }
        if ports.len() == MAX_PUBLISHED {
            return Err(refuse(
                format!("more than {MAX_PUBLISHED} ports are published"),
                "keep fewer",
            ));
        }
        ports.push(PublishedPort { host, inside });
    }
    Ok(ports)
}

fn roots(network: &Table<'_>, context: &LoadContext<'_>) -> Result<Vec<String>, Diagnostic> {
    let mut roots = Vec::new();
    let mut bytes = 0;
    for text in network.texts("ca_files")? {
        let pem = certificates(&context.stack.bases(&text.span), &text)?;
        bytes += pem.len();
        if bytes > MAX_ROOTS_BYTES {
            let cause = format!("`ca_files` hold more than {} MiB", MAX_ROOTS_BYTES >> 20);
            let fix = "leave out the system's roots, which are trusted already";
            return Err(Diagnostic::new(cause, fix).at(&text.span));
        }
        roots.push(pem);
    }
    Ok(roots)
}

fn mapping(entry: &Entry<'_>, earlier: &[HostMapping]) -> Result<HostMapping, Diagnostic> {
    let refuse = |diagnostic| refusing("`[network] hosts` name", &entry.key, diagnostic);
    if entry.is_table() {
        let fix = "put the whole name in quotes: \"api.example.com\" = \"192.0.2.1\"";
        return Err(refuse(Diagnostic::new("TOML reads a name with dots as nested tables", fix)));
    }
    let name = canonical_host(entry.key.value);
    let name = name.map_err(|error| refuse(Diagnostic::plain(error.to_string())))?;
    if name.parse::<IpAddr>().is_ok() {
        return Err(refuse(Diagnostic::new("it is an address", "write name = \"address\"")));
    }
    if earlier.iter().any(|other| other.name == name) {
        return Err(refuse(Diagnostic::new(format!("{name} is mapped twice"), "keep one mapping")));
    }
    let text = entry.text()?;
    let (ip, port) = address(text.value).ok_or_else(|| {
        let fix = "write \"192.0.2.1\", \"192.0.2.1:8443\" or \"[2001:db8::1]:8443\"";
        let diagnostic = Diagnostic::new("it is not an IP address with an optional port", fix);
        refusing("`[network] hosts` address", &text, diagnostic)
    })?;
    Ok(HostMapping { name, ip: ip.to_canonical(), port })
}

fn address(text: &str) -> Option<(IpAddr, Option<u16>)> {
    if let Ok(socket) = text.parse::<SocketAddr>() {
        return (socket.port() != 0).then_some((socket.ip(), Some(socket.port())));
    }
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    Some((bare.parse().ok()?, None))
}

fn certificates(path_bases: &PathBases<'_>, text: &Text<'_>) -> Result<String, Diagnostic> {
    let refuse = |diagnostic| refusing("`[network] ca_files` entry", text, diagnostic);
    let path = path_bases.absolute(text.value).map_err(refuse)?;
    let pem =
        read_text("certificate file", &path).map_err(|diagnostic| diagnostic.at(&text.span))?;
    if !pem.contains("-----BEGIN CERTIFICATE-----") {
        let cause = format!("{} holds no PEM certificate", path.display());
        return Err(refuse(Diagnostic::new(
            cause,
            "name the authority's certificate, in PEM form",
        )));
    }
    Ok(pem)
}
