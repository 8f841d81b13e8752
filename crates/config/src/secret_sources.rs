//! `[secret-source.<scheme>]`: a program that prints a secret, such as a password manager.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::context::LoadContext;
use crate::document::{Entry, MAX_LABEL_BYTES, Table, check_name, refusing};
use crate::error::Diagnostic;
use crate::model::{Route, SecretCommand, SecretSource};
use crate::paths::Resolved;
use crate::{environment, program};

const KEYS: &[&str] =
    &["protocol", "command", "output", "pass-env", "pass-secret-env", "reads", "deny"];
const PROTOCOL: &str = "box.secret-source.v1";
const REFERENCE: &str = "{ref}";
const OWN_SCHEMES: [&str; 3] = ["aws", "env", "file"];
/// Every source gets these. Few programs find their own settings without them.
const USUAL_VARIABLES: [&str; 3] = ["HOME", "PATH", "USER"];

/// By scheme: its command with `{ref}` still in it, and whether that prints JSON.
pub(crate) struct SecretSources(BTreeMap<String, (SecretCommand, bool)>);

impl SecretSources {
    pub fn read(context: &mut LoadContext<'_>, top: &Table<'_>) -> Result<Self, Diagnostic> {
        // Strands Box needs this switch. Here the tables work without it.
        let features = top.table("experimental-features")?;
        features.allow_only(&["secret-sources"])?;
        features.flag("secret-sources")?;
        let tables = top.table("secret-source")?;
        let sources = tables
            .entries
            .iter()
            .map(|entry| Ok((entry.key.value.into(), source(context, entry)?)));
        sources.collect::<Result<_, _>>().map(Self)
    }

    /// The command for `scheme://reference`, if there is such a source. No error quotes the reference.
    pub fn command_for(
        &self,
        scheme: &str,
        reference: &str,
    ) -> Option<Result<SecretCommand, Diagnostic>> {
        let (command, is_json) = self.0.get(scheme)?;
        let (name, field) = match reference.rsplit_once('#') {
            Some((name, field)) => (name, Some(field.to_owned())),
            None => (reference, None),
        };
        let refuse = |cause: &str, fix: &str| Some(Err(Diagnostic::new(cause, fix)));
        if name.is_empty() || name.starts_with('-') || name.contains(char::is_control) {
            let cause = "the secret's name is empty, starts with `-` or holds a control character";
            return refuse(cause, &format!("write \"{scheme}://NAME\""));
        }
        if *is_json && field.is_none() {
            return refuse(
                "its source prints JSON",
                &format!("name a field, as in \"{scheme}://NAME#FIELD\""),
            );
        }
        let words = command.words.iter().map(|word| word.replace(REFERENCE, name)).collect();
        Some(Ok(SecretCommand { words, field, ..command.clone() }))
    }
}

fn source(
    context: &mut LoadContext<'_>,
    entry: &Entry<'_>,
) -> Result<(SecretCommand, bool), Diagnostic> {
    check_name("secret source", &entry.key, MAX_LABEL_BYTES)?;
    if OWN_SCHEMES.contains(&entry.key.value) {
        let cause = format!("{}:// is built in", entry.key.value);
        return Err(Diagnostic::new(cause, "give the source another name").at(&entry.key.span));
    }
    let table = entry.table()?;
    table.allow_only(KEYS)?;
    table.choice("protocol", &[PROTOCOL])?;
    let command = table.require("command", "[\"/usr/bin/pass\", \"show\", \"{ref}\"]")?;
    let texts = command.texts()?;
    let Some((first, arguments)) =
        texts.split_first().filter(|(_, rest)| rest.iter().any(|it| it.value.contains(REFERENCE)))
    else {
        let cause = format!("no argument of `{}` holds {REFERENCE}", command.full_key);
        return Err(
            Diagnostic::new(cause, "put it where the secret's name goes").at(&command.span())
        );
    };
    let find = || {
        if !first.value.starts_with(['/', '~']) {
            return Err(Diagnostic::new(
                "it is not an absolute path",
                "write the program's whole path",
            ));
        }
        let found = context.stack.bases(&first.span).resolve(first.value)?;
        program::check_runnable(&found.path).map(|()| found.written)
    };
    let program = find().map_err(|diagnostic| refusing("the program", first, diagnostic))?;
    let words = [program.display().to_string()]
        .into_iter()
        .chain(arguments.iter().map(|it| it.value.into()));
    let words: Vec<_> = words.collect();

    let mut variables = Vec::from(USUAL_VARIABLES.map(String::from));
    for text in [table.texts("pass-env")?, table.texts("pass-secret-env")?].concat() {
        if !environment::is_valid_name(text.value.strip_suffix('*').unwrap_or(text.value)) {
            let diagnostic = Diagnostic::new(
                "it does not name a variable",
                "write a name, which may end in `*`",
            );
            return Err(refusing("the entry", &text, diagnostic));
        }
        variables.push(text.value.into());
    }
    for text in [table.texts("reads")?, table.texts("deny")?].concat() {
        let path = context.stack.bases(&text.span).resolve(text.value);
        context
            .secret_files
            .push(path.map_err(|diagnostic| refusing("the path", &text, diagnostic))?);
    }
    let command = SecretCommand {
        name: format!("`[{}]`", entry.full_key),
        files: words.iter().map(PathBuf::from).filter(|path| path.is_absolute()).collect(),
        words,
        field: None,
        variables,
        lasts: None,
    };
    Ok((command, table.choice("output", &["text", "json"])? == Some("json")))
}

/// Refuses a command whose program or script the box could change, since that runs with the operator's rights.
pub(crate) fn check_not_writable(
    routes: &[Route],
    writable: &[&PathBuf],
) -> Result<(), Diagnostic> {
    for route in routes {
        let SecretSource::Command(command) = &route.source else { continue };
        for file in command.files.iter().filter_map(|path| Resolved::new(path.clone()).ok()) {
            let reaches = |place: &Path| {
                file.links.iter().chain([&file.path]).any(|part| part.starts_with(place))
            };
            if let Some(place) = writable.iter().find(|place| reaches(place)) {
                let cause = format!(
                    "{} runs {} outside the box, and the box can change that",
                    command.name,
                    file.written.display()
                );
                return Err(Diagnostic::new(cause, format!("move it out of {}", place.display())));
            }
        }
    }
    Ok(())
}
