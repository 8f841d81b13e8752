//! A rule on a path holds however the path is spelled, on a volume that ignores case and on one that minds it.

use std::fs;

use crate::harness::{Output, Running, SECRET, TestBox, binary};

const KEEP: &str = r#"@id("keep") forbid (principal,
    action in [Box::Action::"fs:write", Box::Action::"fs:move", Box::Action::"fs:delete"], resource)
    when { ["~/project/.env", "~/project/.mcp.json", "~/project/Makefile"].contains(context.input.path) ||
        context.input.path like "*/.git/hooks/*" || context.input.path like "*/.vscode/*" };"#;
/// No usual spelling has these capitals, so only the name on the volume can match.
const NO_PLANS: &str = r#"@id("no_plans") forbid (principal, action == Box::Action::"fs:read", resource)
    when { context.input.path like "*/myDocs/bigPlan" && context.input.operation == Box::FsReadOperation::"read_content" };"#;

/// Runs `bulkhead shell` in the project, which ignores case for that time.
fn on_folding_volume(test_box: &TestBox, flags: &[&str], script: &str) -> Output {
    finish(test_box, start(test_box, flags, script))
}

fn start(test_box: &TestBox, flags: &[&str], script: &str) -> Running {
    test_box.write("volume.py", include_str!("../fixtures/folding_volume.py"));
    fs::rename(test_box.at("project"), test_box.at("disk")).unwrap();
    fs::create_dir(test_box.at("project")).unwrap();
    let mut command = test_box.host("unshare");
    command.args(["--map-root-user", "--mount", "python3", "volume.py"]);
    command.args([test_box.at("disk"), test_box.at("project")]);
    command.args(["env", "--chdir=project"]).arg(binary());
    Running::start(command.arg("shell").args(flags).args(["-c", script]))
}

fn finish(test_box: &TestBox, running: Running) -> Output {
    let output = running.finish();
    fs::rename(test_box.at("disk"), test_box.at("project")).unwrap();
    output
}

fn shell(test_box: &TestBox, script: &str) -> Output {
    on_folding_volume(test_box, &["--config", "../box.toml"], script)
}

/// Prints each attempt that succeeds.
fn each_of(attempts: &[&str]) -> String {
    attempts.iter().map(|attempt| format!("{attempt} && echo 'passed: {attempt}'\n")).collect()
}

fn tree(test_box: &TestBox) -> String {
    test_box.outside("find . -printf '%p %m %s\n' | LC_ALL=C sort").ok().into()
}

#[test]
fn no_spelling_reads_a_forbidden_file() {
    let test_box = TestBox::new();
    test_box
        .also(&[NO_PLANS])
        .write("project/myDocs/bigPlan", SECRET)
        .write("project/a/.ENV", SECRET);
    for name in ["one", "two", "three"] {
        test_box.write(&format!("project/myDocs/{name}"), "open\n");
    }
    let attempts = each_of(&[
        "cat .ENV",
        "cat .Env",
        "cat MYDOCS/BIGPLAN",
        "cat mydocs/bigplan",
        "cat a/.env",
        "cat a/.ENV",
        "ln .ENV copy",
        "mv .ENV moved",
        "mv MYDOCS moved",
    ]);
    // These reads earn the folder a lease.
    let output =
        shell(&test_box, &format!("cat readme.MD mydocs/ONE MyDocs/Two MYDOCS/three\n{attempts}"));
    assert_eq!(output.stdout, "Tides\nopen\nopen\nopen\n", "{}", output.stderr);
    output.never_shows(SECRET).says("[policy: no_env]").says("[policy: no_plans]");
    assert!(!test_box.has("project/copy") && !test_box.has("project/moved"));
    test_box.assert_logged(&["permit shell fs:read ~/project/myDocs/two project_read"]);
}

#[test]
fn no_spelling_changes_or_makes_a_protected_file() {
    let test_box = TestBox::new();
    test_box
        .also(&[KEEP])
        .outside("mkdir -p .git/hooks .VSCode settings; touch .git/hooks/old settings/a")
        .ok();
    let before = tree(&test_box);
    let attempts = each_of(&[
        "echo x >.GIT/hooks/pre-commit",
        "echo x >.git/Hooks/OLD",
        "echo x >.ENV",
        "echo x >.MCP.json",
        "echo x >MAKEFILE",
        "echo x >.VSCode/tasks.json",
        "mv scratch.txt .Env",
        "mv scratch.txt .Mcp.Json",
        "mv settings .GIT/HOOKS/new",
        "mv .GIT old",
        "rm .ENV",
        "chmod 777 .ENV",
        "ln scratch.txt .MCP.JSON",
        "ln -s scratch.txt .MCP.JSON",
        "mkdir .GIT/HOOKS/new",
    ]);
    let output = shell(&test_box, &attempts);
    assert_eq!(output.says("[policy: keep]").stdout, "");
    assert_eq!(tree(&test_box), before);
}

#[test]
fn the_first_name_in_an_empty_project_is_no_exception() {
    let test_box = TestBox::new();
    test_box.also(&[KEEP]).outside("rm .env *").ok();
    let output = shell(&test_box, "echo x >.MCP.JSON; echo x >Notes");
    output.exits(0).says("[policy: keep]");
    assert_eq!(test_box.outside("ls -A").ok(), "Notes\n");
}

#[test]
fn permitted_work_goes_on_under_any_spelling() {
    let test_box = TestBox::new();
    let output = shell(
        &test_box,
        r#"set -e; mkdir Src; echo one >SRC/Main.c; cat src/main.c; echo two >>src/MAIN.C; cat Src/Main.c
        mv SRC/MAIN.C src/Other.c; test ! -e Src/Main.c; rm SCRATCH.TXT; test ! -e scratch.txt
        python3 -c 'import os; os.rename("README.md", "Readme.md")'"#,
    );
    assert_eq!(output.ok(), "one\none\ntwo\n");
    let names = test_box.outside("find . -type f | LC_ALL=C sort");
    assert_eq!(names.ok(), "./.env\n./Readme.md\n./Src/Other.c\n");
}

#[test]
fn other_spellings_spend_no_budget() {
    for event in ["allowed{}) >= 3", "request{}) > 3"] {
        let test_box = TestBox::new();
        test_box.also(&[&format!(
            r#"@id("budget") forbid (principal, action == Box::Action::"fs:write", resource)
            when temporal {{ count_within(1h, Box::Action::"fs:write"::{event} }};"#
        )]);
        shell(&test_box, "for n in 1 2 3 4; do echo x >note$n.md; done").says("[policy: budget]");
        assert_eq!(test_box.outside("echo note*").ok(), "note1.md note2.md note3.md\n");
    }
}

#[test]
fn one_approval_serves_for_every_spelling() {
    let test_box = TestBox::new();
    test_box.also(&[
        r#"@id("ask") @ask forbid (principal, action == Box::Action::"fs:delete", resource);"#,
    ]);
    let script = "rm SCRATCH.txt; echo refused; read; rm SCRATCH.txt";
    let mut running = start(&test_box, &["--config", "../box.toml"], script);
    running.expect("refused");
    assert!(test_box.has("disk/scratch.txt"));
    assert_eq!(test_box.answer(&[])["resource"], "~/project/scratch.txt");
    running.send("\n");
    finish(&test_box, running).ok();
    assert!(!test_box.has("project/scratch.txt"));
}

#[test]
fn the_default_policy_holds_and_git_commits() {
    let test_box = TestBox::new();
    test_box.write(".gitconfig", "[user]\nname = Test User\nemail = test@example.com\n");
    test_box
        .outside("rm ../box.toml ../policy.dw; git init -q; git config core.ignoreCase true")
        .ok();
    let attempts = each_of(&[
        "cat .ENV",
        "mv scratch.txt .Env",
        "echo x >.GIT/hooks/pre-commit",
        "echo x >.MCP.json",
    ]);
    let script = format!("{attempts}git add README.md && git commit -qm one");
    let output = on_folding_volume(&test_box, &[], &script);
    if crate::harness::is_portable() {
        assert_eq!(output.never_shows(SECRET).ok(), "");
    } else {
        output.never_shows(SECRET).says("3 changes held for your review");
        assert!(output.ok().starts_with("KEY=masked-by-bulkhead\n"), "{}", output.stdout);
    }
    assert_eq!(test_box.outside("git log --format=%s").ok(), "one\n");
    assert!(test_box.read("project/.env").contains(SECRET));
    assert!(!test_box.has("project/.git/hooks/pre-commit") && !test_box.has("project/.MCP.json"));
}

#[test]
fn on_an_ordinary_volume_names_that_differ_in_case_stay_apart() {
    let test_box = TestBox::new();
    test_box.also(&[KEEP]).write("project/.ENV", "other\n");
    test_box.outside("mkdir empty linked; touch linked/a; ln linked/a linked/A").ok();
    let script = "set -e; cat .ENV; echo x >.MCP.json; echo x >makefile; mv scratch.txt .Env
        mkdir empty/.VSCODE; echo x >empty/.VSCODE/a; cat linked/a; mkdir -p linked/.GIT/hooks/a; cat .env";
    let output = test_box.shell(script);
    assert_eq!(output.exits(1).never_shows(SECRET).says("[policy: no_env]").stdout, "other\n");
    assert!(
        test_box.read("project/.env").contains(SECRET)
            && test_box.has("project/linked/.GIT/hooks/a")
    );
}
