//! What a project points to: git's storage and packages elsewhere, and the links by which the user has come to it.

use super::allow::follow;
use super::test_box;
use crate::harness::{Output, Running, TestBox, binary, is_portable};

const ABSENT: &str = "warning: git will not work in the box";
const COMMIT: &str = "git add README.md && git commit -qm Start";
const WORK: &str = "git log --format=%s && echo more >>README.md && git commit -qam Work && git show HEAD~:README.md";

/// `shell -c` would print no warning about the host.
fn run(test_box: &TestBox, script: &str) -> Output {
    test_box.here(&["run", "bash", "-c", script])
}

/// Checks that the box lacks the storage until the user has pasted the warning's command, and then works as the host does.
#[track_caller]
fn assert_needs_a_grant(test_box: &TestBox, grant: &str) {
    test_box.script("true").never_shows(ABSENT);
    let before = run(test_box, "git show HEAD:README.md");
    before.says(ABSENT).never_shows("Tides").exits(128);
    assert_eq!(follow(test_box, &before.stderr), grant);
    let after = run(test_box, WORK);
    assert_eq!(after.never_shows(ABSENT).never_shows("denied").ok(), "Start\nTides\n");
    assert_eq!(
        test_box.outside("git fsck --no-dangling && git log --format=%s").ok(),
        "Work\nStart\n"
    );
}

#[test]
fn a_separate_git_folder_needs_a_grant_and_keeps_its_hooks_guarded() {
    let test_box = test_box();
    test_box
        .outside(&format!("mkdir ../all; git init -q --separate-git-dir ../all/store && {COMMIT}"))
        .ok();
    let attempts = "echo x >../all/store/hooks/pre-commit; git config core.fsmonitor x";
    let assert_guarded = || {
        assert!(
            !test_box.has("all/store/hooks/pre-commit")
                && !test_box.read("all/store/config").contains("fsmonitor")
        );
    };
    // The portable engine takes a new folder only at its next start.
    let running = (!is_portable()).then(|| test_box.start_here());
    if let Some(mut agent) = running {
        test_box.here(&["allow", "--write", "../all"]).ok();
        agent.ask(attempts);
        agent.finish().says("[policy: git_settings]");
        assert_guarded();
        test_box.here(&["undo"]).ok();
        test_box.here(&["revoke", "--all"]).ok();
    }
    assert_needs_a_grant(&test_box, "--write ~/all/store");
    test_box.script(attempts).says("[policy: git_settings]");
    assert_guarded();
}

#[test]
fn borrowed_objects_need_a_grant_and_cannot_be_changed() {
    let test_box = test_box();
    let clone = "cd ..; mv project first; git clone -q --shared first project";
    test_box.outside(&format!("git init -q && {COMMIT} && {clone}")).ok();
    assert_needs_a_grant(&test_box, "--read ~/first/.git/objects");
    test_box.script("touch ../first/.git/objects/new || cat ../first/README.md").exits(1);
    assert!(!test_box.has("first/.git/objects/new"));
}

#[test]
fn a_linked_folder_of_objects_needs_a_grant() {
    let test_box = test_box();
    let link = "mv .git/objects ../big; ln -s ../../big .git/objects";
    test_box.outside(&format!("git init -q && {COMMIT} && {link}")).ok();
    assert_needs_a_grant(&test_box, "--write ~/big");
    test_box.script("echo /etc >../big/info/alternates").says("[policy: git_settings]");
    assert!(!test_box.has("big/info/alternates"));
}

#[test]
fn every_store_is_named_and_none_is_opened_or_offered_against_the_rules() {
    let test_box = test_box();
    test_box.write(".ssh/key", "a").write("large/a", "a").write("second/a", "a");
    test_box.write("first/info/alternates", "../second\n../first\n");
    test_box
        .outside("git init -q; ln -s ../../.ssh .git/lfs; git config lfs.storage ../../large")
        .ok();
    test_box.write("project/.git/objects/info/alternates", "# None\n../../../first\n");
    let output = run(&test_box, "cat ../.ssh/key ../large/a ../second/a 2>/dev/null");
    assert_eq!(output.exits(1).stdout, "");
    output
        .says(".git/lfs leads to ~/.ssh, which the box cannot see; no grant can allow it\n")
        .says("allow --write ~/large\n")
        .says("allow --read ~/first\n")
        .says("allow --read ~/second\n");
}

#[test]
fn each_kind_of_local_package_is_named_and_needs_a_grant() {
    let test_box = test_box();
    let packages = [
        "crate/Cargo.toml",
        "js/package.json",
        "py/setup.py",
        "go/go.mod",
        "editable/pyproject.toml",
        "linked/package.json",
    ];
    for file in packages.iter().chain(&["editable/src/a.py", "photos/a.png"]) {
        test_box.write(file, "Inside\n");
    }
    test_box
        .write(
            "project/Cargo.toml",
            "[dependencies]\na = { path = '../crate' }\nb = { path = '../photos' }\n",
        )
        .write("project/package.json", r#"{ "dependencies": { "a": "file:../js" } }"#)
        .write("project/requirements.txt", "-e ../py # and not ../linked\n")
        .write("project/go.mod", "replace a.test/a => ../go\n")
        .write(
            "project/.venv/lib/python3.11/site-packages/a.pth",
            &test_box.at("editable/src").to_string_lossy(),
        );
    test_box.outside("mkdir -p node_modules/@a && ln -s ../../../linked node_modules/@a/b").ok();
    let script = "cat ../{crate,js,py,go,editable/src}/* node_modules/@a/b/* 2>/dev/null";
    let before = run(&test_box, script);
    before
        .never_shows("Inside")
        .says("absent: ~/project/node_modules/@a/b leads to ~/linked,")
        .exits(1);
    let warnings = before.stderr.lines().filter(|line| line.contains("a local package is absent"));
    let grants: Vec<_> = warnings.map(|line| follow(&test_box, line)).collect();
    assert_eq!(
        grants,
        ["crate", "js", "go", "py", "editable/src", "linked"].map(|it| format!("--read ~/{it}"))
    );
    assert_eq!(run(&test_box, script).never_shows("is absent").ok(), test_box.outside(script).ok());
}

/// Runs a script as a user does who has changed to `folder`: with no box, or else in one.
fn coming_by(test_box: &TestBox, folder: &str, script: &str, in_box: bool) -> Output {
    let mut command = test_box.host(if in_box { binary() } else { "bash".into() });
    command.current_dir(test_box.at(folder)).env("PWD", test_box.at(folder));
    Running::start(
        command.args(if in_box { ["run", "bash"].as_slice() } else { &[] }).args(["-c", script]),
    )
    .finish()
}

#[test]
fn the_path_that_the_user_came_by_works_and_so_does_a_virtual_environment_made_there() {
    let test_box = test_box();
    test_box
        .write("disk/app/README.md", "App\n")
        .write("disk/private", "a")
        .outside("ln -s disk ../code")
        .ok();
    coming_by(&test_box, "code/app", r#"python3 -m venv --without-pip "$PWD/.venv""#, false).ok();
    let script = r#". .venv/bin/activate; "$VIRTUAL_ENV/bin/python3" -c 'import os, sys; print(os.path.realpath(sys.prefix))'; cat ~/code/app/README.md"#;
    // The embedded shell always knows a folder by its real path, and has its own way to Python.
    let natively = "pwd; python3 -c 'import sys; print(sys.prefix)'";
    let script = if is_portable() { script.into() } else { format!("{script}; {natively}") };
    let [plain, boxed] =
        [false, true].map(|in_box| coming_by(&test_box, "code/app", &script, in_box));
    assert_eq!(boxed.never_shows("knows this folder").ok(), plain.ok());

    let beside = format!("cat '{}'", test_box.at("code/private").display());
    coming_by(&test_box, "code/app", &beside, true).exits(1);
    // A file in the project cannot make the box show a link of the host.
    coming_by(&test_box, "disk/app", "readlink ../../code", true)
        .says("warning: .venv knows this folder as ~/code/app")
        .exits(1);
}
