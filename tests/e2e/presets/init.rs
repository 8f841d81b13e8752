//! `bulkhead init`, and a config that names a preset.

use super::{Web, site};
use crate::harness::{KEY, Running, SECRET, TestBox, forbid_program};

/// Returns the config and the policy, relative to the home.
pub fn init(site: &TestBox, args: &[&str]) -> [String; 2] {
    let ran = site.here(&[&["init"], args].concat());
    let mut files = ran.ok().lines().filter_map(|line| Some(line.strip_prefix("  ~/")?.to_owned()));
    [(); 2].map(|()| files.next().unwrap())
}

pub fn append(site: &TestBox, file: &str, text: &str) {
    site.write(file, &format!("{}\n{text}", site.read(file)));
}

#[test]
fn later_runs_use_the_files_and_init_never_replaces_them() {
    let site = site();
    site.write("project/src/a", "").script("ls README.md").ok();
    let before = site.outside("find . -ls").stdout;
    let [config, policy] = init(&site, &[]);
    assert!(
        config.starts_with(".config/bulkhead/projects/project-")
            && site.outside("find . -ls").stdout == before
    );
    assert_eq!(site.here(&["run", "cat", "README.md"]).stderr.lines().count(), 1);
    site.script("cat .env")
        .never_shows(SECRET)
        .says(&format!("to allow: change no_env in ~/{policy}\n"));

    append(&site, &policy, &forbid_program("rm"));
    site.here(&["init"]).exits(1).says("is there already");
    site.here(&["run", "rm", "scratch.txt"]).exits(126);
    site.here(&["run", "--config", &format!("../{config}"), "rm", "scratch.txt"]).exits(126);
    site.script(&format!("cat {0:?} || echo >{0:?}", site.at(&policy))).exits(1);
    assert!(site.has("project/scratch.txt") && site.read(&policy).contains("no_rm"));
    // The log of the runs before `init` is still the box's.
    assert!(site.here(&["log"]).ok().contains("ls README.md"));
    site.script_in("project/src", "true").says("the default rules, and not those of ~/project");

    append(&site, &config, "[netwrok]");
    site.script("true").exits(1).says(&format!("{config}:")).says("did you mean `network`?");
}

#[test]
fn init_can_name_the_command_and_every_commented_example_loads() {
    let mut site = site();
    site.here(&["init", "--", "claude"]).exits(1).says("claude is not found");
    site.stand_in_for("claude").set("ANTHROPIC_API_KEY", KEY).set("GITHUB_TOKEN", KEY);
    let [config, policy] = init(&site, &["--", "claude", "echo $RUST_LOG"]);
    let text = site.read(&config);
    assert!(
        text.contains("env://ANTHROPIC_API_KEY")
            && !text.contains(KEY)
            && site.read(&policy).contains("api.anthropic.com")
    );
    assert_eq!(site.here(&["run"]).says("preset claude").ok(), "\n");
    assert_eq!(site.here(&["run", "echo", "other"]).says("preset general").ok(), "other\n");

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
    crate::harness::certify(&site, "ca", &["a.test"]);
    site.write(&config, &uncommented)
        .write("datasets/a", "")
        .write("other-project/a", "")
        .write("company-root.pem", &site.read("ca/root.pem"));
    assert_eq!(site.here(&["run"]).ok(), "debug\n");
}

#[test]
fn the_files_own_values_win_over_the_presets_and_flags_over_both() {
    let mut site = site();
    let web = Web::start(&site);
    site.write("token", "from-the-file")
        .write("tools/hello", "#!/bin/sh\necho hello")
        .write("bin/own", "");
    let path = format!("{}:{}:/usr/bin:/bin", site.at("tools").display(), site.at("bin").display());
    site.set("PATH", &path).set("ANTHROPIC_API_KEY", KEY).set("TZ", "UTC");
    assert_eq!(site.script("hello").ok(), "hello\n");

    let [config, _] = init(&site, &[]);
    let own = "[agent]\nenv.TZ = 'Own'\nfilesystem = { deny = ['~/tools'], read = ['~/bin'] }";
    site.write(&config, &site.read(&config).replacen("\n[agent]", &format!("\n{own}"), 1));
    append(
        &site,
        &config,
        "[network]\nhosts.'api.anthropic.com' = '127.0.0.1:1'\n[egress.own]\ndestinations = ['api.anthropic.com']\nsecret.ref = 'file://~/token'",
    );
    let script = r#"hello; curl -s -H "authorization: Bearer $BULKHEAD_SECRET_OWN" -d $TZ https://api.anthropic.com/echo"#;
    assert_eq!(web.script(&site, script).ok(), "Own");
    assert_eq!(web.server.header("authorization"), ["Bearer from-the-file"]);
}

#[test]
fn a_reload_keeps_what_the_run_added() {
    let site = site();
    let web = Web::start(&site);
    let [_, policy] = init(&site, &[]);
    let script = "echo up; read; curl -s -d kept https://other.test/echo; rm scratch.txt";
    let mut running = Running::start(
        site.in_folder("project", &["run", "--allow-host=other.test"])
            .args(&web.flags)
            .args(["bash", "-c", script]),
    );
    running.expect("up\n");
    append(&site, &policy, &format!("{} // no line ending", forbid_program("rm")));
    site.here(&["policy", "reload"]).ok();
    assert_eq!(running.finish().exits(126).stdout, "up\nkept");
}

#[test]
fn the_flags_adjust_a_config_that_names_no_preset() {
    let site = TestBox::new();
    let web = Web::start(&site);
    let call = |flags: &[&str]| {
        Running::start(
            site.command("shell", flags)
                .args(&web.flags)
                .args(["-c", "curl -s -d a https://other.test/echo"]),
        )
        .finish()
    };
    assert_eq!(call(&["--allow-host=other.test"]).ok(), "a");
    assert_eq!(call(&[]).says("[default-deny]").stdout, "");
    site.agent("cat .env")
        .says("to allow: change no_env in ~/policy.dw")
        .says("`bulkhead log --config box.toml`");
}
