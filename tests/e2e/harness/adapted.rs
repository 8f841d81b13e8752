//! Runs a test that was written for the native engine under the portable one, if `E2E_ENGINE` says so.
//!
//! The config is changed as a user's would have to be: the host's programs get `exec` entries and the project. And the
//! agent hands its script to its shell, as a real one does. `tests/portable.skip` lists what cannot be so adapted.

/// The agent's whole script. The test's own is its `$0`.
pub const HAND_OVER: &str = r#"exec bash -c "$0""#;

/// For an agent that keeps its descriptors from line to line, and so hands over only these.
pub const HAND_OVER_SOME: &str = r#"for name in cat rm touch; do eval "$name() { bash -c '$name \"\$@\"' bash \"\$@\"; }"; done; "#;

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
    // Only the tests of Python itself mean the embedded one. The rest use it for its threads and sockets.
    if !std::thread::current().name().is_some_and(|test| test.starts_with("python::")) {
        config.entry("shell").or_insert(toml::toml! { from_host = ["python3"] }.into());
    }
    config.to_string()
}

/// Without the warnings that those grants draw, and with the engine's name as the test expects it.
pub fn stderr(stderr: String) -> String {
    let test = std::thread::current();
    if !is_portable() || test.name().is_some_and(|name| name.starts_with("portable::")) {
        return stderr;
    }
    let is_ours = |line: &&str| {
        line.starts_with("bulkhead: warning: ") && line.contains("project with no decision")
    };
    let kept: String = stderr.split_inclusive('\n').filter(|line| !is_ours(line)).collect();
    kept.replace(" · portable engine", " · native engine")
}
