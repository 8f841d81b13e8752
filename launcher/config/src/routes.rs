//! `[egress.<name>]`: which credential goes to which destinations.

use bulkhead_destination::Destination;
use http::HeaderName;

use crate::document::{Entry, MAX_ENTRIES, Table, Text, check_name, not_supported};
use crate::environment;
use crate::error::Problem;
use crate::load::MAX_LABEL_BYTES;
use crate::model::Route;
use crate::places::refusing;

const SECRET_KEYS: &[&str] =
    &["ref", "placement", "header", "prefix", "param", "inject", "phantom_prefix"];
const DEFAULT_HEADER: &str = "Authorization";
const DEFAULT_PHANTOM_PREFIX: &str = "strands_box_";
const MAX_PHANTOM_PREFIX_BYTES: usize = 64;

/// A destination that some route has taken.
struct Bound<'a> {
    destination: Destination,
    text: &'a str,
    route: &'a str,
}

pub(crate) fn read(egress: &Table<'_>, warnings: &mut Vec<String>) -> Result<Vec<Route>, Problem> {
    let mut routes: Vec<Route> = Vec::new();
    let mut bound = Vec::new();
    for entry in &egress.entries {
        let route = route(entry, &mut bound)?;
        let first = routes.iter().find(|earlier| earlier.variable == route.variable);
        if let Some(first) = first.filter(|first| first.phantom_prefix != route.phantom_prefix) {
            warnings.push(format!(
                "[egress.{}] shares {} with [egress.{}], whose `phantom_prefix` is the one used",
                route.name, route.variable, first.name
            ));
        }
        if route.inject_always {
            warnings.push(format!(
                "[egress.{}] adds its credential to every permitted request to its destinations, \
                 with or without the placeholder",
                route.name
            ));
        }
        routes.push(route);
    }
    Ok(routes)
}

fn route<'a>(entry: &Entry<'a>, bound: &mut Vec<Bound<'a>>) -> Result<Route, Problem> {
    check_name("egress label", &entry.key, MAX_LABEL_BYTES)?;
    let table = entry.table()?;
    table.allow_only(&["destinations", "protocol", "secret"], &[]).map_err(Problem::unquoted)?;
    let (secret, variable) = secret(&table).map_err(Problem::unquoted)?;
    choice(&table, "protocol", &["http"], &[])?;
    let header = header(&secret)?;
    let placement = placement(&secret)?;
    Ok(Route {
        basic_auth: placement == "basic_auth",
        param: secret.text("param")?.map(|text| text.value.into()),
        name: entry.key.value.to_owned(),
        destinations: destinations(entry.key.value, &table, bound)?,
        variable,
        prefix: prefix(&secret, header)?,
        header: header.to_owned(),
        inject_always: choice(&secret, "inject", &["phantom", "always"], &[])? == Some("always"),
        phantom_prefix: phantom_prefix(&secret)?,
    })
}

fn destinations<'a>(
    route: &'a str,
    table: &Table<'a>,
    bound: &mut Vec<Bound<'a>>,
) -> Result<Vec<String>, Problem> {
    let entry = table.require("destinations", "[\"api.example.com\"]")?;
    let texts = entry.texts()?;
    if texts.is_empty() || bound.len() + texts.len() > MAX_ENTRIES {
        let cause = format!("`{}` has {} entries", entry.full_key, texts.len());
        let fix = format!("name at least one host here, and at most {MAX_ENTRIES} in all");
        return Err(Problem::new(cause, fix).at(&entry.span()));
    }
    let key = format!("`[egress.{route}]` destination");
    for text in &texts {
        let destination = text.value.parse::<Destination>();
        let destination =
            destination.map_err(|error| refusing(&key, text, Problem::plain(error.to_string())))?;
        if let Some(other) = bound.iter().find(|other| other.destination.overlaps(&destination)) {
            let cause = format!("it overlaps \"{}\" of `[egress.{}]`", other.text, other.route);
            let fix = "narrow one of the two, so that a request has one credential";
            return Err(refusing(&key, text, Problem::new(cause, fix)));
        }
        bound.push(Bound { destination, text: text.value, route });
    }
    Ok(texts.iter().map(|text| text.value.to_owned()).collect())
}

/// The `secret` table and the variable that it refers to. No refusal here repeats a value, which
/// may be the secret itself.
fn secret<'a>(route: &Table<'a>) -> Result<(Table<'a>, String), Problem> {
    route.require("secret", "{ ref = \"env://NAME\" }")?;
    let secret = route.table("secret")?;
    if let Some(reference) = secret.text("ref")? {
        variable(&reference).map_err(|problem| problem.at(&reference.span))?;
    }
    secret.allow_only(SECRET_KEYS, &["holders"])?;
    let name = variable(&secret.require("ref", "\"env://NAME\"")?.text()?)?;
    Ok((secret, name.to_owned()))
}

pub(crate) fn variable<'a>(reference: &Text<'a>) -> Result<&'a str, Problem> {
    let fix = "keep the secret in an environment variable, and write \"env://NAME\"";
    match reference.value.split_once("://") {
        Some(("env", name)) if environment::is_valid_name(name) => {
            if environment::is_reserved(name) || environment::is_defaulted(name) {
                let cause = format!("`secret.ref` names {name}, which is set by the box itself");
                return Err(Problem::new(cause, "keep the secret in another variable"));
            }
            Ok(name)
        }
        Some((scheme @ ("aws" | "credsd" | "secret"), _)) => {
            Err(not_supported(&format!("{scheme}://"), fix))
        }
        _ => Err(Problem::new("`secret.ref` must refer to a secret, and not hold one", fix)),
    }
}

/// Each placement takes only its own keys.
fn placement<'a>(secret: &Table<'a>) -> Result<&'a str, Problem> {
    let placement = choice(secret, "placement", &["header", "basic_auth", "query_param"], &[])?
        .unwrap_or("header");
    for (key, owner) in [("header", "header"), ("prefix", "header"), ("param", "query_param")] {
        if let Some(entry) = secret.get(key).filter(|_| owner != placement) {
            let cause = format!("`secret.{key}` does not go with the placement \"{placement}\"");
            let fix = format!("remove it, or set `secret.placement = \"{owner}\"`");
            return Err(Problem::new(cause, fix).at(&entry.key.span).unquoted());
        }
    }
    if placement == "query_param" {
        let param = secret.require("param", "\"key\"").map_err(Problem::unquoted)?.text()?;
        if param.value.is_empty() {
            return Err(Problem::new(
                "`secret.param` is empty",
                "name the parameter, such as \"key\"",
            )
            .at(&param.span));
        }
    }
    Ok(placement)
}

pub(crate) fn header<'a>(secret: &Table<'a>) -> Result<&'a str, Problem> {
    let Some(text) = secret.text("header")? else { return Ok(DEFAULT_HEADER) };
    if HeaderName::from_bytes(text.value.as_bytes()).is_err() {
        let problem = Problem::new("it is not a header's name", "write one such as \"x-api-key\"");
        return Err(refusing("`secret.header`", &text, problem));
    }
    Ok(text.value)
}

pub(crate) fn prefix(secret: &Table<'_>, header: &str) -> Result<String, Problem> {
    let Some(text) = secret.text("prefix")? else {
        return Ok(if header.eq_ignore_ascii_case(DEFAULT_HEADER) { "Bearer " } else { "" }.into());
    };
    if text.value.contains(['{', '}']) || text.value.contains(char::is_control) {
        let fix = "write only the text that goes before the secret, such as \"token \"";
        let problem = Problem::new("it holds a brace or a control character", fix);
        return Err(refusing("`secret.prefix`", &text, problem));
    }
    Ok(text.value.to_owned())
}

fn phantom_prefix(secret: &Table<'_>) -> Result<String, Problem> {
    let Some(text) = secret.text("phantom_prefix")? else {
        return Ok(DEFAULT_PHANTOM_PREFIX.to_owned());
    };
    let plain = text.value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.~".contains(c));
    if !plain || !(1..=MAX_PHANTOM_PREFIX_BYTES).contains(&text.value.len()) {
        let reason = format!("write 1 to {MAX_PHANTOM_PREFIX_BYTES} of `A-Za-z0-9-_.~`");
        return Err(refusing("`secret.phantom_prefix`", &text, Problem::plain(reason)));
    }
    Ok(text.value.to_owned())
}

/// A key that takes one of a few words.
pub(crate) fn choice<'a>(
    table: &Table<'a>,
    key: &str,
    known: &[&str],
    unsupported: &[&str],
) -> Result<Option<&'a str>, Problem> {
    let Some(entry) = table.get(key) else { return Ok(None) };
    let Text { value, span } = entry.text()?;
    let fix = format!("write \"{}\"", known.join("\" or \""));
    if unsupported.contains(&value) {
        return Err(not_supported(&format!("{} = \"{value}\"", entry.full_key), &fix).at(&span));
    }
    if !known.contains(&value) {
        return Err(
            Problem::new(format!("`{}` has an unknown value", entry.full_key), fix).at(&span)
        );
    }
    Ok(Some(value))
}
