//! `[egress.<name>]` and the secrets of `[mcp.<name>]`: which credential goes to which destinations.

use bulkhead_canonical::Destination;
use http::HeaderName;

use crate::context::LoadContext;
use crate::credentials::AWS_SECRET_KEY_VARIABLE;
use crate::document::{
    Entry, MAX_ENTRIES, MAX_LABEL_BYTES, Table, Text, check_name, not_supported, refusing,
};
use crate::environment;
use crate::error::Diagnostic;
use crate::model::{McpServers, Route, SecretSource};
use crate::secret_sources::SecretSources;

const SECRET_KEYS: &[&str] = &[
    "ref",
    "holders",
    "env",
    "placement",
    "header",
    "prefix",
    "or_bearer",
    "param",
    "inject",
    "phantom_prefix",
];
/// An `aws://` secret signs the request, so it has none of the keys that say where a secret
/// goes.
const AWS_KEYS: &[&str] = &["ref", "holders"];
const DEFAULT_HEADER: &str = "Authorization";
const DEFAULT_PHANTOM_PREFIX: &str = "strands_box_";
const MAX_PHANTOM_PREFIX_BYTES: usize = 64;

/// A destination that some route has taken.
pub(crate) struct BoundDestination<'a> {
    destination: Destination,
    text: &'a str,
    route: String,
}

/// Reads every route. `callers` lists the names that `secret.holders` may use.
pub(crate) fn read(
    context: &mut LoadContext<'_>,
    top: &Table<'_>,
    mcp: &McpServers,
    callers: &[String],
) -> Result<Vec<Route>, Diagnostic> {
    let mut routes: Vec<Route> = Vec::new();
    let mut bound = Vec::new();
    let sources = SecretSources::read(context, top)?;
    let egress = top.table("egress")?;
    let servers = top.table("mcp")?;
    for entry in &egress.entries {
        check_name("egress label", &entry.key, MAX_LABEL_BYTES)?;
        let table = entry.table()?;
        table.allow_only(&["destinations", "protocol", "secret"]).map_err(Diagnostic::unquoted)?;
        table.require("secret", "{ ref = \"env://NAME\" }")?;
    }
    let has_secret =
        |entry: &&Entry<'_>| entry.table().is_ok_and(|table| table.get("secret").is_some());
    for entry in egress.entries.iter().chain(servers.entries.iter().filter(has_secret)) {
        let route = route(context, entry, &sources, &mut bound, mcp, callers);
        let Some(route) = context.skip_if_optional(&entry.key.span, route)? else { continue };
        let warnings = &mut context.warnings;
        let first = routes.iter().find(|earlier| earlier.variable == route.variable);
        if let Some(first) = first.filter(|first| first.phantom_prefix != route.phantom_prefix) {
            warnings.push(format!(
                "[{}] shares {} with [{}], whose `phantom_prefix` is the one used",
                route.name, route.variable, first.name
            ));
        }
        if route.inject_always {
            warnings.push(format!(
                "[{}] adds its credential to every permitted request to its destinations, \
                 with or without the placeholder",
                route.name
            ));
        }
        routes.push(route);
    }
    Ok(routes)
}

fn route<'a>(
    context: &mut LoadContext<'_>,
    entry: &Entry<'a>,
    sources: &SecretSources,
    bound: &mut Vec<BoundDestination<'a>>,
    mcp: &McpServers,
    callers: &[String],
) -> Result<Route, Diagnostic> {
    let table = entry.table()?;
    let secret = table.table("secret").map_err(Diagnostic::unquoted)?;
    let (source, variable) =
        source(context, entry.full_key.trim_start_matches("egress."), &secret, sources)
            .map_err(Diagnostic::unquoted)?;
    table.choice("protocol", &["http"])?;
    let header = header(&secret)?;
    let placement = placement(&secret)?;
    Ok(Route {
        basic_auth: placement == "basic_auth",
        param: secret.text("param")?.map(|text| text.value.into()),
        name: entry.full_key.clone(),
        destinations: destinations(&entry.full_key, &table, bound, mcp)?,
        source,
        variable,
        holders: holders(&secret, callers)?,
        prefix: prefix(&secret, header)?,
        header: header.to_owned(),
        or_bearer: secret.flag("or_bearer").map_err(Diagnostic::unquoted)?.unwrap_or(false),
        inject_always: secret.choice("inject", &["phantom", "always"])? == Some("always"),
        phantom_prefix: phantom_prefix(&secret)?,
        headers: Vec::new(),
        is_for_a_model: false,
        download_paths: None,
    })
}

/// Reads the `destinations` of the table whose key is `route`, and adds them to `bound`.
/// Refuses one that overlaps an earlier one.
pub(crate) fn destinations<'a>(
    route: &str,
    table: &Table<'a>,
    bound: &mut Vec<BoundDestination<'a>>,
    mcp: &McpServers,
) -> Result<Vec<String>, Diagnostic> {
    let entry = table.require("destinations", "[\"api.example.com\"]")?;
    let texts = entry.texts()?;
    if texts.is_empty() || bound.len() + texts.len() > MAX_ENTRIES {
        let cause = format!("`{}` has {} entries", entry.full_key, texts.len());
        let fix = format!("name at least one host here, and at most {MAX_ENTRIES} in all");
        return Err(Diagnostic::new(cause, fix).at(&entry.span()));
    }
    let key = format!("`[{route}]` destination");
    for text in &texts {
        let destination = text.value.parse::<Destination>();
        let destination = destination
            .map_err(|error| refusing(&key, text, Diagnostic::plain(error.to_string())))?;
        if let Some(other) = bound.iter().find(|other| other.destination.overlaps(&destination)) {
            let cause = format!("it overlaps \"{}\" of `[{}]`", other.text, other.route);
            let fix = "narrow one of the two, so that a request has one credential";
            return Err(refusing(&key, text, Diagnostic::new(cause, fix)));
        }
        mcp.check_host_is_free(route, &destination)
            .map_err(|diagnostic| refusing(&key, text, diagnostic))?;
        bound.push(BoundDestination { destination, text: text.value, route: route.into() });
    }
    Ok(texts.iter().map(|text| text.value.to_owned()).collect())
}

/// Where the secret is kept, and the box's variable for its placeholder. No refusal here repeats a
/// value, which may be the secret itself.
fn source(
    context: &mut LoadContext<'_>,
    label: &str,
    secret: &Table<'_>,
    sources: &SecretSources,
) -> Result<(SecretSource, String), Diagnostic> {
    // Without `ref`, the keys are checked first so that a misspelt `ref` is reported as such.
    // With it they are checked last, so that an unsupported scheme is reported before its own
    // keys.
    if secret.get("ref").is_none() {
        secret.allow_only(SECRET_KEYS)?;
    }
    let reference = secret.require("ref", "\"env://NAME\"")?.text()?;
    let at_reference = |diagnostic: Diagnostic| diagnostic.at(&reference.span);
    let found = match reference.value.split_once("://") {
        Some(("aws", profile)) => {
            only_keys(secret, "an `aws://` secret", |key| AWS_KEYS.contains(&key))?;
            let profile = (!profile.is_empty()).then(|| profile.into());
            (SecretSource::Aws { profile }, AWS_SECRET_KEY_VARIABLE.into())
        }
        Some((scheme, name)) if let Some(command) = sources.command_for(scheme, name) => {
            secret.require("env", "\"API_KEY\"")?;
            (SecretSource::Command(command.map_err(at_reference)?), file_variable(label, secret)?)
        }
        Some(("file", path)) if !path.is_empty() => {
            let file = context.stack.bases(&reference.span).resolve(path).map_err(at_reference)?;
            let source = SecretSource::File(file.path.clone());
            context.secret_files.push(file);
            (source, file_variable(label, secret)?)
        }
        _ => {
            let name = variable(&reference).map_err(at_reference)?;
            only_keys(secret, "an `env://` secret", |key| key != "env")?;
            (SecretSource::Variable, name.into())
        }
    };
    secret.allow_only(SECRET_KEYS)?;
    Ok(found)
}

fn only_keys(
    secret: &Table<'_>,
    kind: &str,
    takes: impl Fn(&str) -> bool,
) -> Result<(), Diagnostic> {
    let mut keys = secret.entries.iter().map(|entry| &entry.key);
    match keys.find(|key| SECRET_KEYS.contains(&key.value) && !takes(key.value)) {
        Some(key) => {
            let cause = format!("`secret.{}` does not go with {kind}", key.value);
            Err(Diagnostic::new(cause, "remove it").at(&key.span))
        }
        None => Ok(()),
    }
}

fn file_variable(label: &str, secret: &Table<'_>) -> Result<String, Diagnostic> {
    match secret.text("env")? {
        Some(name) => free_variable("env", name.value)
            .map(String::from)
            .map_err(|diagnostic| diagnostic.at(&name.span)),
        None => {
            Ok(format!("BULKHEAD_SECRET_{}", label.to_ascii_uppercase().replace(['.', '-'], "_")))
        }
    }
}

fn free_variable<'a>(key: &str, name: &'a str) -> Result<&'a str, Diagnostic> {
    if !environment::is_valid_name(name) {
        let cause = format!("`secret.{key}` does not name a variable");
        return Err(Diagnostic::new(cause, "write a name without '=' or spaces"));
    }
    if environment::is_reserved(name) || environment::is_defaulted(name) {
        let cause = format!("`secret.{key}` names {name}, which is set by the box itself");
        return Err(Diagnostic::new(cause, "keep the secret in another variable"));
    }
    Ok(name)
}

/// The name in an `env://` reference.
pub(crate) fn variable<'a>(reference: &Text<'a>) -> Result<&'a str, Diagnostic> {
    let fix = "keep the secret in an environment variable, and write \"env://NAME\"";
    match reference.value.split_once("://") {
        Some(("env", name)) if environment::is_valid_name(name) => free_variable("ref", name),
        Some((scheme @ ("credsd" | "secret"), _)) => {
            Err(not_supported(&format!("{scheme}://"), fix))
        }
        _ => Err(Diagnostic::new("`secret.ref` must refer to a secret, and not hold one", fix)),
    }
}

fn holders(secret: &Table<'_>, callers: &[String]) -> Result<Vec<String>, Diagnostic> {
    let Some(entry) = secret.get("holders") else { return Ok(Vec::new()) };
    let texts = entry.texts()?;
    let fix = format!("name any of {}", callers.join(", "));
    if texts.is_empty() {
        return Err(Diagnostic::new("`secret.holders` is empty", fix).at(&entry.span()));
    }
    if let Some(text) = texts.iter().find(|text| !callers.iter().any(|name| name == text.value)) {
        let diagnostic = Diagnostic::new("no caller of that name goes through the gateway", fix);
        return Err(refusing("`secret.holders` entry", text, diagnostic));
    }
    Ok(texts.iter().map(|text| text.value.into()).collect())
}

/// Reads `secret.placement`, and refuses the keys that belong to another placement.
fn placement<'a>(secret: &Table<'a>) -> Result<&'a str, Diagnostic> {
    let placement =
        secret.choice("placement", &["header", "basic_auth", "query_param"])?.unwrap_or("header");
    for (key, owner) in [
        ("header", "header"),
        ("prefix", "header"),
        ("or_bearer", "header"),
        ("param", "query_param"),
    ] {
        if let Some(entry) = secret.get(key)
            && owner != placement
        {
            let cause = format!("`secret.{key}` does not go with the placement \"{placement}\"");
            let fix = format!("remove it, or set `secret.placement = \"{owner}\"`");
            return Err(Diagnostic::new(cause, fix).at(&entry.key.span).unquoted());
        }
    }
    if placement == "query_param" {
        let param = secret.require("param", "\"key\"").map_err(Diagnostic::unquoted)?.text()?;
        if param.value.is_empty() {
            return Err(Diagnostic::new(
                "`secret.param` is empty",
                "name the parameter, such as \"key\"",
            )
            .at(&param.span));
        }
    }
    Ok(placement)
}

pub(crate) fn header<'a>(secret: &Table<'a>) -> Result<&'a str, Diagnostic> {
    let Some(text) = secret.text("header")? else { return Ok(DEFAULT_HEADER) };
    if HeaderName::from_bytes(text.value.as_bytes()).is_err() {
        let diagnostic =
            Diagnostic::new("it is not a header's name", "write one such as \"x-api-key\"");
        return Err(refusing("`secret.header`", &text, diagnostic));
    }
    Ok(text.value)
}

pub(crate) fn prefix(secret: &Table<'_>, header: &str) -> Result<String, Diagnostic> {
    let Some(text) = secret.text("prefix")? else {
        return Ok(if header.eq_ignore_ascii_case(DEFAULT_HEADER) { "Bearer " } else { "" }.into());
    };
    if text.value.contains(['{', '}']) || text.value.contains(char::is_control) {
        let fix = "write only the text that goes before the secret, such as \"token \"";
        let diagnostic = Diagnostic::new("it holds a brace or a control character", fix);
        return Err(refusing("`secret.prefix`", &text, diagnostic));
    }
    Ok(text.value.to_owned())
}

fn phantom_prefix(secret: &Table<'_>) -> Result<String, Diagnostic> {
    let Some(text) = secret.text("phantom_prefix")? else {
        return Ok(DEFAULT_PHANTOM_PREFIX.to_owned());
    };
    let plain = text.value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.~".contains(c));
    if !plain || !(1..=MAX_PHANTOM_PREFIX_BYTES).contains(&text.value.len()) {
        let reason = format!("write 1 to {MAX_PHANTOM_PREFIX_BYTES} of `A-Za-z0-9-_.~`");
        return Err(refusing("`secret.phantom_prefix`", &text, Diagnostic::plain(reason)));
    }
    Ok(text.value.to_owned())
}

impl McpServers {
    /// Refuses a destination of `table` that shares its host with another table's MCP server,
    /// since the gateway recognises a server's requests by their host alone.
    pub(crate) fn check_host_is_free(
        &self,
        table: &str,
        destination: &Destination,
    ) -> Result<(), Diagnostic> {
        let shares =
            |other: &String| other.parse().is_ok_and(|other| destination.shares_a_host(&other));
        let mut others =
            self.http.iter().filter(|(name, _)| table.strip_prefix("mcp.") != Some(name));
        match others.find(|(_, destinations)| destinations.iter().any(shares)) {
            Some((name, _)) => Err(Diagnostic::new(
                format!("its host is that of `[mcp.{name}]`"),
                "remove one of the two; every request to a server's host is read as MCP",
            )),
            None => Ok(()),
        }
    }
}
