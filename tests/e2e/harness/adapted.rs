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

pub fn tables(text: &str) -> String {
    const PROJECT: &str = "workspace = \"project\"\n";
    const LISTS: &str =
        "filesystem = { exec = ['/usr', 'project'], read = ['project'], write = ['project'] }\n";
    let Ok(mut config) = text.parse::<toml::Table>() else { return text.into() };
    let shell = match config.contains_key("shell") {
        true => String::new(),
        false => format!("shell.from_host = {:?}\n", from_host()),
    };
    let agent = config.get_mut("agent").and_then(|agent| agent.as_table_mut());
    let is_in_project = |agent: &toml::Table| {
        agent.contains_key("command") && agent.get("workspace") == Some(&"project".into())
    };
    // Services that run alone have no engine, and their tests take the agent's table out.
    let is_alone = std::thread::current().name().is_some_and(|test| test.starts_with("alone::"));
    let Some(agent) = agent.filter(|_| !is_alone).filter(|agent| is_in_project(agent)) else {
        return text.into();
    };
    // The text is kept where it can be, since some tests go on to edit it.
    if !agent.contains_key("filesystem") && text.contains(PROJECT) {
        return shell + text.replacen(PROJECT, &[PROJECT, LISTS].concat(), 1).as_str();
    }
    let lists = agent.entry("filesystem").or_insert(toml::Table::new().into());
    let read = lists.get("read").and_then(|read| read.as_array()).cloned().unwrap_or_default();
    let runtimes =
        read.iter().filter_map(|path| path.as_str()).filter(|path| path.starts_with('/'));
    let usual = [("exec", "/usr"), ("exec", "project"), ("read", "project"), ("write", "project")];
    for (list, path) in usual.into_iter().chain(runtimes.map(|path| ("exec", path))) {
        let entries = lists
            .as_table_mut()
            .map(|lists| lists.entry(list).or_insert(toml::Value::Array(Vec::new())));
        let is_inside =
            |entry: &toml::Value| entry.as_str().is_some_and(|entry| entry.starts_with(path));
        let entries = entries.and_then(|entries| entries.as_array_mut());
        entries
            .filter(|entries| !entries.iter().any(is_inside))
            .into_iter()
            .for_each(|entries| entries.push(path.into()));
    }
    shell + config.to_string().as_str()
}

fn from_host() -> &'static [&'static str] {
    let test = std::thread::current();
    match test.name().and_then(|name| name.split("::").next()) {
        // Only these mean the embedded Python. The rest use one for its threads and sockets.
        Some("python") => &[],
        // These look for the process.
        Some("terminal") => &["head", "python3", "sleep", "tr"],
        _ => &["python3"],
    }
}

/// Without the warnings that those grants draw, and with the engine's name as the test expects it.
pub fn stderr(stderr: String) -> String {
    let test = std::thread::current();
    if !is_portable() || test.name().is_some_and(|name| name.starts_with("portable::")) {
        return stderr;
    }
    let is_ours = |line: &&str| {
        line.starts_with("bulkhead: warning: ")
            && !line.contains("[tool.")
            && line.contains("project with no decision")
    };
    let kept: String = stderr.split_inclusive('\n').filter(|line| !is_ours(line)).collect();
    kept.replace(" · portable engine", " · native engine")
}
