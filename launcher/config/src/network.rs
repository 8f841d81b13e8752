//! `[network]`: fixed addresses for names, and extra roots for upstream certificates.

use std::net::{IpAddr, SocketAddr};

use bulkhead_destination::canonical_host;

use crate::document::{Entry, Table, Text};
use crate::error::Problem;
use crate::model::HostMapping;
use crate::paths::Anchors;
use crate::places::refusing;
use crate::source::{MAX_FILE_BYTES, read_text};

/// All of `ca_files` together, since they reach the gateway in one message.
const MAX_ROOTS_BYTES: usize = 4 * MAX_FILE_BYTES;

/// The mappings, and the content of each of `ca_files`.
pub(crate) fn read(
    network: &Table<'_>,
    anchors: &Anchors<'_>,
) -> Result<(Vec<HostMapping>, Vec<String>), Problem> {
    network.allow_only(&["hosts", "ca_files"], &["publish", "upstream_proxy"])?;
    let mut hosts = Vec::new();
    for entry in &network.table("hosts")?.entries {
        hosts.push(mapping(entry, &hosts)?);
    }
    let mut roots = Vec::new();
    let mut bytes = 0;
    for text in network.texts("ca_files")? {
        let pem = certificates(anchors, &text)?;
        bytes += pem.len();
        if bytes > MAX_ROOTS_BYTES {
            let cause = format!("`ca_files` hold more than {} MiB", MAX_ROOTS_BYTES >> 20);
            let fix = "leave out the system's roots, which are trusted already";
            return Err(Problem::new(cause, fix).at(&text.span));
        }
        roots.push(pem);
    }
    Ok((hosts, roots))
}

fn mapping(entry: &Entry<'_>, earlier: &[HostMapping]) -> Result<HostMapping, Problem> {
    let refuse = |problem| refusing("`[network] hosts` name", &entry.key, problem);
    if entry.is_table() {
        let fix = "put the whole name in quotes: \"api.example.com\" = \"192.0.2.1\"";
        return Err(refuse(Problem::new("TOML reads a name with dots as nested tables", fix)));
    }
    let name = canonical_host(entry.key.value);
    let name = name.map_err(|error| refuse(Problem::plain(error.to_string())))?;
    if name.parse::<IpAddr>().is_ok() {
        return Err(refuse(Problem::new("it is an address", "write name = \"address\"")));
    }
    if earlier.iter().any(|other| other.name == name) {
        return Err(refuse(Problem::new(format!("{name} is mapped twice"), "keep one mapping")));
    }
    let text = entry.text()?;
    let (ip, port) = address(text.value).ok_or_else(|| {
        let fix = "write \"192.0.2.1\", \"192.0.2.1:8443\" or \"[2001:db8::1]:8443\"";
        let problem = Problem::new("it is not an IP address with an optional port", fix);
        refusing("`[network] hosts` address", &text, problem)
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

fn certificates(anchors: &Anchors<'_>, text: &Text<'_>) -> Result<String, Problem> {
    let refuse = |problem| refusing("`[network] ca_files` entry", text, problem);
    let path = anchors.absolute(text.value).map_err(refuse)?;
    let pem = read_text("certificate file", &path).map_err(|problem| problem.at(&text.span))?;
    if !pem.contains("-----BEGIN CERTIFICATE-----") {
        let cause = format!("{} holds no PEM certificate", path.display());
        return Err(refuse(Problem::new(cause, "name the authority's certificate, in PEM form")));
    }
    Ok(pem)
}
