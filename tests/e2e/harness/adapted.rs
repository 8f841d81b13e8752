//! Runs a test that was written for the native engine under the portable one, if `E2E_ENGINE` says so.
//!
//! The config is changed as a user's would have to be: the host's programs get `exec` entries and the project. And the
//! agent hands its script to its shell, as a real one does. `tests/portable.skip` lists what cannot be so adapted.

/// The agent's whole script. The test's own is its `$0`.
pub const HAND_OVER: &str = r#"exec bash -c "$0""#;

pub fn is_portable() -> bool {
    !cfg!(target_os = "linux")
        || std::env::var("E2E_ENGINE").is_ok_and(|engine| engine == "portable")
}

pub fn tables(tables: &str) -> String {
    let Ok(mut config) = tables.parse::<toml::Table>() else { return tables.into() };
    let Some(agent) = config.get_mut("agent").and_then(|agent| agent.as_table_mut()) else {
        return tables.into();
    };
    let Some(project) =
        agent.get("workspace").filter(|folder| folder.as_str() == Some("project")).cloned()
    else {
        return tables.into();
    };
    let lists = agent.entry("filesystem").or_insert(toml::Table::new().into());
    for (list, path) in [
        ("exec", "/usr".into()),
        ("exec", project.clone()),
        ("read", project.clone()),
        ("write", project),
    ] {
        let entries = lists
            .as_table_mut()
            .map(|lists| lists.entry(list).or_insert(toml::Value::Array(Vec::new())));
        let entries = entries.and_then(|entries| entries.as_array_mut());
        let is_inside = |entry: &toml::Value| {
            entry.as_str().zip(path.as_str()).is_some_and(|(entry, path)| entry.starts_with(path))
        };
        entries
            .filter(|entries| !entries.iter().any(is_inside))
            .into_iter()
            .for_each(|entries| entries.push(path.clone()));
    }
    config.to_string()
}

/// Without the warnings that those grants draw.
pub fn stderr(stderr: String) -> String {
    let is_ours = |line: &&str| {
        is_portable()
            && line.starts_with("bulkhead: warning: [agent] `")
            && line.contains("/project with no decision")
    };
    stderr.split_inclusive('\n').filter(|line| !is_ours(line)).collect()
}
