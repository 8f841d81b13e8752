//! `bulkhead init`, and a config that names a preset.

use super::{Web, test_box};
use crate::harness::{KEY, Running, SECRET, TestBox, forbid_program};

/// Runs `bulkhead init`, and returns the paths of the config and the policy, relative to the home.
pub fn init(test_box: &TestBox, args: &[&str]) -> [String; 2] {
    let output = test_box.here(&[&["init"], args].concat());
    let mut files =
        output.ok().lines().filter_map(|line| Some(line.strip_prefix("  ~/")?.to_owned()));
    [(); 2].map(|()| files.next().unwrap())
}

pub fn append(test_box: &TestBox, file: &str, text: &str) {
    test_box.write(file, &format!("{}\n{text}", test_box.read(file)));
}

#[test]
fn later_runs_use_the_files_and_init_never_replaces_them() {
    let test_box = test_box();
    test_box.write("project/src/a", "").script("ls README.md").ok();
    let before = test_box.outside("find . -ls").stdout;
    let [config, policy] = init(&test_box, &[]);
    assert!(
        config.starts_with(".config/bulkhead/projects/project-")
            && test_box.outside("find . -ls").stdout == before
    );
    assert_eq!(test_box.here(&["run", "cat", "README.md"]).stderr.lines().count(), 1);
    test_box.script("cat .env").never_shows(SECRET).says(super::NO_ENV_TEXT);

    append(&test_box, &policy, &forbid_program("rm"));
    test_box.here(&["init"]).exits(1).says("is there already");
    test_box
        .here(&["run", "rm", "scratch.txt"])
        .exits(126)
        .says(&format!("{policy}.\n    to allow: change no_rm in that file\n"));
    test_box.here(&["run", "--config", &format!("../{config}"), "rm", "scratch.txt"]).exits(126);
    test_box.script(&format!("cat {0:?} || echo >{0:?}", test_box.at(&policy))).exits(1);
    assert!(test_box.has("project/scratch.txt") && test_box.read(&policy).contains("no_rm"));
    // The log of the runs before `init` is still the box's.
    assert!(test_box.here(&["log"]).ok().contains("ls README.md"));
    test_box.script_in("project/src", "rm a").says("[policy: no_rm]");
    assert!(test_box.has("project/src/a"));

    append(&test_box, &config, "[netwrok]");
    test_box.script("true").exits(1).says(&format!("{config}:")).says("did you mean `network`?");
}

#[test]
fn init_can_name_the_command_and_every_commented_example_loads() {
    let mut test_box = test_box();
    test_box.here(&["init", "--", "claude"]).exits(1).says("claude is not found");
    test_box.stand_in_for("claude").set("ANTHROPIC_API_KEY", KEY).set("GITHUB_TOKEN", KEY);
    let [config, policy] = init(&test_box, &["--", "claude", "echo $RUST_LOG"]);
    let text = test_box.read(&config);
    assert!(
        text.contains("env://ANTHROPIC_API_KEY")
            && !text.contains(KEY)
            && test_box.read(&policy).contains("api.anthropic.com")
    );
    assert_eq!(test_box.here(&["run"]).says("preset claude").ok(), "\n");
    assert_eq!(test_box.here(&["run", "echo", "other"]).says("preset general").ok(), "other\n");

    let is_example = |line: &str| {
        line.starts_with('[') || line.split_once(" = ").is_some_and(|(key, _)| !key.contains(' '))
    };
    let lines = text
        .lines()
        .map(|line| line.strip_prefix("# ").filter(|line| is_example(line)).unwrap_or(line));
    let (_reservation, port) = crate::clients::servers::reserve_port();
    let uncommented = lines
        .collect::<Vec<_>>()
        .join("\n")
        .replace("5173", &port.to_string())
        .replace("\"npx\"", "\"cat\"")
        .replace("\"~/bin\"", "\"~/other-bin\"");
    crate::harness::certify(&test_box, "ca", &["a.test"]);
    test_box
        .write(&config, &uncommented)
        .write("datasets/a", "")
        .write("other-project/a", "")
        .write("company-root.pem", &test_box.read("ca/root.pem"));
    assert_eq!(test_box.here(&["run"]).ok(), "debug\n");
}

#[test]
fn the_files_own_values_win_over_the_presets_and_flags_over_both() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    test_box
        .write("token", "from-the-file")
        .write("tools/hello", "#!/bin/sh\necho hello")
        .write("bin/own", "");
    let path = format!(
        "{}:{}:/usr/bin:/bin",
        test_box.at("tools").display(),
        test_box.at("bin").display()
    );
    test_box.set("PATH", &path).set("ANTHROPIC_API_KEY", KEY).set("TZ", "UTC");
    assert_eq!(test_box.script("hello").ok(), "hello\n");

    let [config, _] = init(&test_box, &[]);
    let own = "[agent]\nenv.TZ = 'Own'\nfilesystem = { deny = ['~/tools'], read = ['~/bin'] }";
    test_box.write(&config, &test_box.read(&config).replacen("\n[agent]", &format!("\n{own}"), 1));
    append(
        &test_box,
        &config,
        "[network]\nhosts.'api.anthropic.com' = '127.0.0.1:1'\n[egress.own]\ndestinations = ['api.anthropic.com']\nsecret.ref = 'file://~/token'",
    );
    let script = r#"hello; curl -s -H "authorization: Bearer $BULKHEAD_SECRET_OWN" -d $TZ https://api.anthropic.com/echo"#;
    assert_eq!(web.script(&test_box, script).ok(), "Own");
    assert_eq!(web.server.header("authorization"), ["Bearer from-the-file"]);
}

#[test]
fn a_reload_keeps_what_the_run_added() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    let [_, policy] = init(&test_box, &[]);
    let script = "echo up; read; curl -s -d kept https://other.test/echo; rm scratch.txt";
    let mut running = Running::start(
        test_box
            .in_folder("project", &["run", "--allow-host=other.test"])
            .args(&web.flags)
            .args(["bash", "-c", script]),
    );
    running.expect("up\n");
    append(&test_box, &policy, &format!("{} // no line ending", forbid_program("rm")));
    test_box.here(&["policy", "reload"]).ok();
    assert_eq!(running.finish().exits(126).stdout, "up\nkept");
}

#[test]
fn the_flags_adjust_a_config_that_names_no_preset() {
    let test_box = TestBox::new();
    let web = Web::start(&test_box);
    let call = |flags: &[&str]| {
        Running::start(
            test_box
                .command("shell", flags)
                .args(&web.flags)
                .args(["-c", "curl -s -d a https://other.test/echo"]),
        )
        .finish()
    };
    assert_eq!(call(&["--allow-host=other.test"]).ok(), "a");
    assert_eq!(call(&[]).says("[default-deny]").stdout, "");
    test_box
        .agent("cat .env")
        .says("to allow: change no_env in ~/policy.dw")
        .says("`bulkhead log --config box.toml`");
}
