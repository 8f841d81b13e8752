//! `[telemetry.<label>]`: where copies of the log go.

use std::net::IpAddr;
use std::path::{Component, Path, PathBuf};

use http::Uri;

use crate::context::LoadContext;
use crate::document::{Entry, MAX_LABEL_BYTES, Table, Text, check_name, refusing};
use crate::error::Diagnostic;
use crate::model::{Destination, Target, TargetSecret};
use crate::routes;

const MAX_TARGETS: usize = 16;
const SIGNALS: [&str; 5] = ["deny", "permit", "trace", "logs", "metrics"];
const OWN_LOG: &str = "private/telemetry/records.jsonl";

/// Returns the targets, and whether the box's own log is one of them. With no table, it is.
pub(crate) fn read(
    context: &mut LoadContext<'_>,
    tables: &Table<'_>,
) -> Result<(Vec<Target>, bool), Diagnostic> {
    if let Some(surplus) = tables.entries.get(MAX_TARGETS) {
        let cause = format!("there are more than {MAX_TARGETS} `[telemetry.*]` tables");
        return Err(Diagnostic::new(cause, "export to one collector, and fan out there")
            .at(&surplus.key.span));
    }
    let mut targets: Vec<Target> =
        tables.entries.iter().map(|entry| target(context, entry)).collect::<Result<_, _>>()?;
    // The box's own log is always written, so it needs no target.
    targets.retain(|target| target.file() != Some(&context.box_dir.join(OWN_LOG)));
    let names_own_log = targets.len() < tables.entries.len() || targets.is_empty();
    Ok((targets, names_own_log))
}

fn target(context: &mut LoadContext<'_>, entry: &Entry<'_>) -> Result<Target, Diagnostic> {
    check_name("telemetry label", &entry.key, MAX_LABEL_BYTES)?;
    let table = entry.table()?;
    table
        .allow_only(&["kind", "destination", "include", "secret"])
        .map_err(Diagnostic::unquoted)?;
    let secret = secret(&table).map_err(Diagnostic::unquoted)?;
    table.require("kind", "\"file\"")?;
    let is_file = table.choice("kind", &["file", "otlp"])? == Some("file");
    let text = table.require("destination", "\"~/decisions.jsonl\"")?.text()?;
    let label = format!("`[{}]`", entry.full_key);
    let key = format!("{label} destination");
    let destination = match (is_file, secret) {
        (true, None) => Destination::File(
            file(context, &key, &text).map_err(|diagnostic| refusing(&key, &text, diagnostic))?,
        ),
        (true, Some(_)) => {
            return Err(Diagnostic::new(
                format!("{label} has a secret, which a file does not use"),
                "remove `secret`",
            )
            .at(&entry.key.span));
        }
        (false, secret) => {
            // The value is not repeated, since a URL may hold a password.
            check_url(text.value, secret.is_some())
                .map_err(|diagnostic| diagnostic.refusing(&key).at(&text.span).unquoted())?;
            Destination::Otlp { url: text.value.into(), secret }
        }
    };
    let include =
        include(&table).map_err(|diagnostic| diagnostic.refusing(&format!("{label} include")))?;
    let denials = include.contains(&"deny");
    let permits = include.contains(&"permit");
    let traces = include.contains(&"trace");
    Ok(Target { name: entry.key.value.into(), destination, denials, permits, traces })
}

fn secret(target: &Table<'_>) -> Result<Option<TargetSecret>, Diagnostic> {
    let Some(entry) = target.get("secret") else { return Ok(None) };
    let secret = entry.table()?;
    secret.allow_only(&["ref", "header"])?;
    let reference = secret.require("ref", "\"env://NAME\"")?.text()?;
    let variable =
        routes::variable(&reference).map_err(|diagnostic| diagnostic.at(&reference.span))?.into();
    let header = routes::header(&secret)?;
    Ok(Some(TargetSecret {
        variable,
        prefix: routes::prefix(&secret, header)?,
        header: header.into(),
    }))
}

fn include<'a>(target: &Table<'a>) -> Result<Vec<&'a str>, Diagnostic> {
    let Some(entry) = target.get("include") else { return Ok(SIGNALS.into()) };
    let choices = format!("write one or more of: {}", SIGNALS.join(", "));
    let mut words = Vec::new();
    for Text { value, span } in entry.texts()? {
        if !SIGNALS.contains(&value) {
            return Err(Diagnostic::new(format!("\"{value}\" is not a signal"), choices).at(&span));
        } else if words.contains(&value) {
            return Err(
                Diagnostic::new(format!("the target names {value} twice"), "remove one").at(&span)
            );
        }
        words.push(value);
    }
    if words.is_empty() {
        let cause = format!("the target names no signal, so nothing would reach it; {choices}");
        return Err(Diagnostic::plain(cause).at(&entry.span()));
    }
    Ok(words)
}

fn file(context: &mut LoadContext<'_>, key: &str, text: &Text<'_>) -> Result<PathBuf, Diagnostic> {
    if Path::new(text.value).components().any(|part| part == Component::ParentDir) {
        return Err(Diagnostic::new("it carries a `..` component", "name the path that it means"));
    }
    let resolved = context.stack.bases(&text.span).resolve(text.value)?;
    let path = &resolved.path;
    let elsewhere = "name a file of its own";
    crate::forbidden::check_outside_kernel_trees(path)?;
    if resolved.written.is_symlink() || path.exists() && !path.is_file() {
        return Err(Diagnostic::new("it is a symbolic link, or not a regular file", elsewhere));
    }
    if context.policy.into_iter().chain([context.config]).any(|source| source.path == *path) {
        return Err(Diagnostic::new("it is this box's config or policy", elsewhere));
    }
    if let Ok(inside) = path.strip_prefix(context.box_dir) {
        let box_dir = context.box_dir.display();
        if !inside.starts_with("private") {
            let cause =
                format!("it is inside the box directory {box_dir} but outside its private tree");
            return Err(Diagnostic::new(cause, elsewhere));
        }
        let is_taken = inside.starts_with("private/history")
            || inside.to_string_lossy().starts_with("private/telemetry/records.");
        if inside != Path::new(OWN_LOG)
            && (is_taken || inside.extension() != Some("jsonl".as_ref()))
        {
            return Err(Diagnostic::new(
                "the box may need that name for its own files",
                "name a file such as private/export.jsonl",
            ));
        }
    }
    context.note_links(key, text, &resolved);
    Ok(resolved.path)
}

fn check_url(text: &str, has_secret: bool) -> Result<(), Diagnostic> {
    let url =
        text.parse::<Uri>().ok().filter(|url| url.query().is_none() && !text.contains(['@', '#']));
    let parts = url.as_ref().and_then(|url| {
        Some((url.scheme_str()?, bulkhead_canonical::canonical_host(url.host()?).ok()?))
    });
    match parts {
        Some(("https", _)) => Ok(()),
        Some(("http", host))
            if !has_secret
                || host == "localhost"
                || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) =>
        {
            Ok(())
        }
        Some(("http", _)) => Err(Diagnostic::new(
            "its secret would be sent in the clear",
            "use https, or a collector on loopback",
        )),
        _ => Err(Diagnostic::new(
            "it is not a plain http or https URL",
            "write a base such as \"https://collector.example:4318\"",
        )),
    }
}
