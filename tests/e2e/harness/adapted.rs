//! Runs a test that was written for the native engine under the portable one, if `E2E_ENGINE` says
//! so.
//!
//! The config is changed as a user's would have to be: the agent is granted the project, and `exec`
//! on the host's programs. The agent also hands its script to its shell, as a real one does.
//! `tests/portable.skip` lists the tests that cannot be adapted.

use super::test_name;

/// The agent's whole script. It passes the test's script, which is its `$0`, to the box's shell.
pub const HAND_OVER: &str = r#"exec bash -c "$0""#;

/// Makes only `cat`, `rm` and `touch` go to the box's shell. This is for an agent that keeps its
/// descriptors from line to line, and so must run the rest itself.
pub const HAND_OVER_SOME: &str = r#"for name in cat rm touch; do eval "$name() { bash -c '$name \"\$@\"' bash \"\$@\"; }"; done; "#;

pub fn is_portable() -> bool {
    !cfg!(target_os = "linux")
        || std::env::var("E2E_ENGINE").is_ok_and(|engine| engine == "portable")
}

/// Adds to a config what the portable engine needs.
pub fn adapt_config(text: &str) -> String {
    const PROJECT: &str = "workspace = \"project\"\n";
    const LISTS: &str =
        "filesystem = { exec = ['/usr', 'project'], read = ['project'], write = ['project'] }\n";
    // Standalone services have no engine, and their tests take the agent's table out.
    if test_name().starts_with("alone::") {
        return text.into();
    }
    let Ok(mut config) = text.parse::<toml::Table>() else { return text.into() };
    let shell = if config.contains_key("shell") {
        String::new()
    } else {
        format!("shell.from_host = {:?}\n", programs_from_host())
    };
    let Some(agent) = config.get_mut("agent").and_then(toml::Value::as_table_mut) else {
        return text.into();
    };
    if !agent.contains_key("command") || agent.get("workspace") != Some(&"project".into()) {
        return text.into();
    }
    // The text is kept where it can be, since some tests go on to edit it.
    if !agent.contains_key("filesystem") && text.contains(PROJECT) {
        return shell + text.replacen(PROJECT, &[PROJECT, LISTS].concat(), 1).as_str();
    }
    let lists = agent.entry("filesystem").or_insert(toml::Table::new().into());
    if let Some(lists) = lists.as_table_mut() {
        add_grants(lists);
    }
    shell + config.to_string().as_str()
}

/// Grants the project and `/usr`. An absolute path that the agent may read holds a runtime, such as
/// Node, so it may be run too.
fn add_grants(lists: &mut toml::Table) {
    let read = lists.get("read").and_then(toml::Value::as_array).cloned().unwrap_or_default();
    let runtimes = read.iter().filter_map(toml::Value::as_str).filter(|path| path.starts_with('/'));
    let usual = [("exec", "/usr"), ("exec", "project"), ("read", "project"), ("write", "project")];
    for (list, path) in usual.into_iter().chain(runtimes.map(|path| ("exec", path))) {
        let entries = lists.entry(list).or_insert(toml::Value::Array(Vec::new()));
        let is_inside =
            |entry: &toml::Value| entry.as_str().is_some_and(|entry| entry.starts_with(path));
        if let Some(entries) = entries.as_array_mut()
            && !entries.iter().any(is_inside)
        {
            entries.push(path.into());
        }
    }
}

/// The programs that the shell takes from the host in place of its embedded ones.
fn programs_from_host() -> &'static [&'static str] {
    match test_name().split("::").next() {
        // Only these tests are about the embedded Python. The rest need a real one, for its threads
        // and sockets.
        Some("python") => &[],
        // These tests look for the program's process, which an embedded one does not have.
        Some("terminal") => &["head", "python3", "sleep", "tr"],
        _ => &["python3"],
    }
}

/// Removes the warnings that the added grants cause, and gives the engine the name that the test
/// expects.
pub fn adapt_stderr(stderr: String) -> String {
    if !is_portable() || test_name().starts_with("portable::") {
        return stderr;
    }
    let is_about_added_grant = |line: &&str| {
        line.starts_with("bulkhead: warning: ")
            && !line.contains("[tool.")
            && line.contains("project with no decision")
    };
    let kept: String =
        stderr.split_inclusive('\n').filter(|line| !is_about_added_grant(line)).collect();
    kept.replace(" · portable engine", " · native engine")
}
