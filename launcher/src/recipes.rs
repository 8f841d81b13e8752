//! `bulkhead policy add`: appends a recipe to a policy, and gives the config the labels and fields that it reads.

use std::path::Path;
use std::process::ExitCode;

use bulkhead_config::{ConfigFile, HostEnv};
use bulkhead_preset::{KnownBox, Project, replace, shown};
use toml_edit::{DocumentMut, Item, Table};

use crate::options::Which;
use crate::{Result, output};

macro_rules! recipes {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../../examples/recipes/", $name, ".dw")))),*]
    };
}

const RECIPES: [(&str, &str); 10] = recipes![
    "ask-before-push",
    "ask-for-new-hosts",
    "no-secrets-out",
    "offline-after-sensitive",
    "protected-git-hooks",
    "read-only-api",
    "spending-cap",
    "tests-before-push",
    "token-budget",
    "write-budget",
];
/// Has every label and field that a recipe reads.
const CONFIG: &str = include_str!("../../examples/recipes/box.toml");

pub(crate) fn add(which: &Which, name: Option<&str>) -> Result<ExitCode> {
    let Some(name) = name else { return list() };
    let (_, recipe) = RECIPES.iter().find(|(known, _)| *known == name).ok_or_else(|| {
        format!("there is no recipe {name:?}\n  fix: `bulkhead policy add` lists them")
    })?;
    let operator = HostEnv::from_environment()?;
    if which.config.is_none() {
        let project = Project::current(&operator)?;
        if !project.is_initialised() {
            project.initialise(&project.own_config(), &[])?;
        }
        project.remember()?;
    }
    let KnownBox { file, .. } = &which.find(&operator)?;
    let config = bulkhead_config::read_placement(file, &operator)?.config;
    // The file keeps the project's paths as they are written.
    let policy = bulkhead_config::read_policy(&ConfigFile::named(&file.path), &operator)?;
    let policy = policy.ok_or("the config names no policy\n  fix: add `policy = \"policy.dw\"`")?;
    let show = |path: &Path| shown(path, &operator);
    let own = bulkhead_policy_schema::statements(&policy.text);
    let mut own = own.into_iter().filter_map(|span| policy.text.get(span));
    let ids: Vec<_> = recipe.lines().filter(|line| line.starts_with("@id(")).collect();
    if let Some(id) = own.find_map(|rule| ids.iter().find(|id| rule.contains(**id))) {
        return Err(format!(
            "{} has a rule with {id} already\n  fix: edit that one",
            show(&policy.path)
        )
        .into());
    }

    let [labels, fields, _] = bulkhead_config::read_names(file, &operator)?;
    let mut document: DocumentMut = config.text.parse()?;
    let mut lines = vec![format!("Added {name} to {}.", show(&policy.path))];
    for (table, known) in [("labels", labels), ("fields", fields)] {
        let offered: DocumentMut = CONFIG.parse()?;
        for (key, value) in offered.get(table).and_then(Item::as_table).into_iter().flatten() {
            let is_read = recipe.split(|c: char| !c.is_alphanumeric() && !"._".contains(c));
            let is_read = is_read.into_iter().any(|word| word.ends_with(&format!("{table}.{key}")));
            // A default label of that name lacks the recipe's patterns, and is added to.
            let is_a_default = bulkhead_config::DEFAULT_CONFIG.contains(&format!("\n{key} = "));
            let is_own = document.get(table).is_some_and(|it| it.get(key).is_some());
            if !is_read || is_own || !is_a_default && known.iter().any(|name| name == key) {
                continue;
            }
            let mut empty = Table::new();
            empty.set_implicit(true);
            let into = document.entry(table).or_insert(Item::Table(empty)).as_table_like_mut();
            into.ok_or("the config is damaged")?.insert(key, without_position(value));
            lines.push(format!(
                "Added {table}.{key} to {}. Change it to fit your project.",
                show(&config.path)
            ));
        }
    }
    // The config goes first, since the policy would not load without it.
    if lines.len() > 1 {
        replace(&config.path, &document.to_string())?;
    }
    replace(&policy.path, &format!("{}\n\n{recipe}", policy.text.trim_end()))?;
    lines.push("Read it there: it may name a host or a limit for you to change. It holds from the next run.".into());
    let lines: Vec<_> =
        lines.iter().map(|line| bulkhead_proto::text::printable(line) + "\n").collect();
    output::write_stdout(lines.concat().as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// A table remembers its place in the file that it came from.
fn without_position(item: &Item) -> Item {
    let Some(table) = item.as_table() else { return item.clone() };
    Item::Table(table.iter().map(|(key, value)| (key, value.clone())).collect())
}

fn list() -> Result<ExitCode> {
    let line = |(name, recipe): (&str, &str)| {
        let comment = recipe.lines().map_while(|line| line.strip_prefix("// "));
        let comment = comment.collect::<Vec<_>>().join(" ");
        format!(
            "{name:25}{}.\n",
            comment.split(". ").next().unwrap_or_default().trim_end_matches('.')
        )
    };
    output::write_stdout(RECIPES.map(line).concat().as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
