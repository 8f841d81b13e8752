//! Programs, their interpreters and their environment.

use super::*;
use crate::{BoxVariables, Executable};

fn command(fixture: &Fixture, words: &str) -> Result<Config, ConfigError> {
    fixture.load(&format!("[agent]\ncommand = [{words}]"))
}

#[test]
fn a_program_is_found_by_path_or_on_the_tables_path() {
    let fixture = Fixture::new();
    let real = fixture.program("home/real", "");
    fixture.file("first/agent", "not executable");
    fixture.folder("second");
    let found = fixture.link("second/agent", "@/home/real");
    let agent_on_path = agent(fixture.load_agent("env.PATH = '.::@/first:@/second:@/bin'"));
    assert_eq!(agent_on_path.program, Executable { found, path: real.clone() });
    for name in ["~/real", "../home/real", "@/home/real"] {
        let agent = agent(command(&fixture, &format!("'{name}', '-x', ''")));
        assert_eq!((agent.program.path, agent.args), (real.clone(), vec!["-x".into(), "".into()]));
    }
}

#[test]
fn with_no_path_the_system_folders_are_searched() {
    let mut fixture = Fixture::new();
    fixture.host_env.path = None;
    assert_eq!(agent(command(&fixture, "'env'")).program.found, PathBuf::from("/usr/bin/env"));
}

#[test]
fn a_chain_of_interpreters_is_followed() {
    let fixture = Fixture::new();
    let script = fixture.program("bin/inner", "#! @/bin/agent -x\n");
    for line in ["inner", "-S A=1 inner -u", "-S inner\r"] {
        fixture.program("bin/outer", &format!("#!/usr/bin/env {line}\n"));
        let chain = agent(command(&fixture, "'outer'")).interpreters;
        let chain: Vec<_> = chain.into_iter().map(|file| file.found).collect();
        assert_eq!(chain, ["/usr/bin/env".into(), script.clone(), fixture.path("bin/agent")]);
    }
}

#[test]
fn a_script_that_cannot_start_is_refused() {
    let fixture = Fixture::new();
    for (text, expected) in [
        ("#!/bin/sh\r\n", "ends in a carriage return"),
        ("\u{feff}#!/bin/sh\n", "a byte order mark hides it"),
        ("#!sh\n", "\"sh\" is not an absolute path"),
        ("#!@/absent\n", "path does not exist: @/absent"),
        ("#!/usr/bin/env node\n", "\"node\" is not on PATH (@/bin)"),
        ("#!/usr/bin/env agent -x\n", "write `env -S`"),
        ("#!/usr/bin/env\n", "it gives `env` no program"),
        ("#!@/bin/script\n", "go on without end"),
    ] {
        fixture.program("bin/script", text);
        fixture.assert_refused(command(&fixture, "'script'"), expected);
    }
}

#[test]
fn a_wrong_command_is_refused() {
    let fixture = Fixture::new();
    fixture.program("bin/setgid", "");
    fixture.chmod("bin/setgid", 0o2755);
    for (words, expected) in [
        ("", "`command` names no program"),
        ("''", "`command` names no program"),
        ("'agent', 1", "`agent.command` must be an array of strings, not this integer"),
        ("'@/absent'", "containment config failed: path does not exist: @/absent"),
        ("'agent -x'", "give the program and each argument a string of its own"),
        ("'./box.toml'", "@/conf/box.toml is not an executable regular file"),
        ("'@/bin'", "@/bin is not an executable regular file"),
        ("'setgid'", "is a setuid or setgid program"),
        ("'agent', '${HOME}'", "`command` element 1 holds `${`"),
    ] {
        fixture.assert_refused(command(&fixture, words), expected);
    }
    fixture.assert_refused(fixture.load("[agent]"), "missing key `agent.command`");
    fixture.assert_refused(
        fixture.load_agent("filesystem.deny = ['@/bin']"),
        "which no grant reaches",
    );
}

#[test]
fn a_program_that_can_replace_itself_is_reported() {
    let fixture = Fixture::new();
    let expected = "[agent] command @/bin/agent lies inside the writable grant @/bin, so the process \
                    can replace the program it runs";
    let warnings = |list: &str| {
        fixture.load_agent(&format!("filesystem.{list} = ['@/bin']")).unwrap().warnings
    };
    assert_eq!(warnings("write"), [fixture.expand(expected)]);
    assert!(warnings("read").is_empty());
}

#[test]
fn tools_have_keys_of_their_own() {
    let fixture = Fixture::new();
    let config = fixture.load(
        "[tool.a]\ncommand = ['agent']\nnetwork.contain_egress = true\n\
         [tool.b]\ncommand = ['agent']\nview = true\ntrace = false\nworkspace = '.'",
    );
    let Config { tools, warnings, .. } = config.unwrap();
    let keys = |tool: &Process| (tool.table.clone(), tool.view, tool.trace, tool.workspace.clone());
    assert_eq!(keys(&tools["a"]), ("[tool.a]".into(), false, true, None));
    assert_eq!(keys(&tools["b"]), ("[tool.b]".into(), true, false, Some(fixture.path("conf"))));
    assert_eq!(warnings, ["[tool.a] and [tool.b] have one command, so one is never used"]);
    for key in ["view = true", "trace = true", "network.contain_egress = true"] {
        fixture.assert_refused(fixture.load_agent(key), "is refused on `[agent]`");
    }
}

#[test]
fn a_table_cannot_claim_the_variables_of_the_box() {
    let fixture = Fixture::new();
    for name in ["PWD", "USER", "https_proxy", "SSL_CERT_FILE", "ENV", "LD_PRELOAD", "PYTHONPATH"] {
        let expected =
            format!("`env` name \"{name}\" is set by the box itself, so a table cannot claim it");
        fixture.assert_refused(fixture.load_agent(&format!("env.{name} = 'x'")), &expected);
    }
    fixture.assert_refused(
        fixture.load_agent("env.OTEL_EXPORTER_OTLP_HEADERS = 'x'"),
        "set by the box",
    );
    fixture.assert_refused(fixture.load_agent("env.'A=B' = 'x'"), "is not a variable's name");
    fixture.assert_refused(fixture.load_agent("env.TMPDIR = 'tmp'"), "it must be absolute");
    fixture.assert_refused(
        fixture.load_agent("env.HOME = '~/.local'"),
        "in or above the box directory",
    );

    let env =
        agent(fixture.load_agent("env = { HOME = '~', TMPDIR = './tmp', ENVY = '~/$X' }")).env;
    assert_eq!(
        env.into_values().collect::<Vec<_>>().join(" "),
        fixture.expand("~/$X @/home @/conf/tmp")
    );
}

#[test]
fn the_environment_is_layered() {
    let fixture = Fixture::new();
    let config = fixture.load(
        "box_dir = 'state'\n[tool.t]\ncommand = ['@/bin/agent']\nworkspace = '.'\n\
         env = { HOME = '/h', PATH = '/p', KEY = 'own', PIP_CERT = '/c' }",
    );
    let config = config.unwrap();
    let placeholders = vec![("KEY".into(), "placeholder".into())];
    let variables =
        BoxVariables { receiver_port: 4318, proxy_port: 81, placeholders, ..Default::default() };
    let plain = config.environment(None, &fixture.host_env, &variables);
    let tool = config.environment(config.tools.get("t"), &fixture.host_env, &variables);
    let certificate = "@/conf/state/trust/cert.pem";
    for (name, for_agent, for_tool) in [
        ("KEY", "placeholder", "own"),
        ("HOME", "@/home", "/h"),
        ("PATH", "@/conf/state/bin:@/bin", "/p"),
        ("PWD", "@/project", "@/conf"),
        ("PIP_CERT", certificate, "/c"),
        ("GIT_SSL_CAINFO", certificate, certificate),
        ("https_proxy", "http://127.0.0.1:81", "http://127.0.0.1:81"),
    ] {
        assert_eq!(
            (&plain[name], &tool[name]),
            (&fixture.expand(for_agent), &fixture.expand(for_tool))
        );
    }
}

#[test]
fn a_replacement_takes_no_code_from_where_the_box_may_write() {
    let fixture = Fixture::new();
    fixture.file("conf/gateway.py", "");
    fixture.file("project/own.py", "");
    fixture.link("project/link.py", "@/conf/gateway.py");
    let load = |keys: &str| fixture.load(&format!("[checkpoint.egress]\n{keys}"));
    let args = load("command = ['agent', '-u', 'gateway.py']")
        .unwrap()
        .checkpoints
        .remove("egress")
        .unwrap()
        .args;
    assert_eq!(args, ["-u".into(), fixture.expand("@/conf/gateway.py")]);
    for keys in [
        "command = ['agent', '@/project/own.py']",
        "command = ['agent', '@/project/link.py']",
        "command = ['agent', 'gateway.py', '--plugins=@/project/absent']",
        "command = ['agent']\nenv.PATH = '@/project/.venv/bin:@/bin'",
    ] {
        fixture.assert_refused(load(keys), "which is in @/project, where the box may write");
    }
}
