//! git works under the default policy, in a subfolder, a worktree or a submodule.

use super::test_box;
use crate::harness::{Running, SECRET, TestBox, is_portable};

const WORK: &str =
    "git checkout -qb topic && echo more >>README.md && git stash -q && git stash pop -q &&
    git commit -qam Work && git rebase -q --force-rebase HEAD~1 && git gc -q && git status --short";

fn repository() -> TestBox {
    let test_box = test_box();
    test_box
        .write("project/src/a.py", "")
        .outside("git init -q && git add README.md scratch.txt src && git commit -qm Start")
        .ok();
    test_box
}

/// Whether a run has printed only the summary of what it did, whose further lines are indented.
pub(super) fn has_no_complaint(stderr: &str) -> bool {
    let mut lines = stderr.lines();
    lines.next().is_some_and(|line| line.ends_with(" commands"))
        && lines.all(|line| line.starts_with("  "))
}

#[track_caller]
fn assert_works_in(test_box: &TestBox, folder: &str) {
    let output = test_box.script_in(folder, WORK);
    assert!(output.ok().is_empty() && has_no_complaint(&output.stderr), "{}", output.stderr);
    let outside = |command: &str| {
        test_box.outside(&format!("cd {:?} && {command}", test_box.at(folder))).ok().to_owned()
    };
    assert_eq!(
        outside("git fsck --no-dangling && git log -1 --format='%s %an <%ae>'"),
        "Work Test User <test@example.com>\n"
    );

    let state = || outside("git config -l; ls -l \"$(git rev-parse --git-path hooks)\"");
    let before = state();
    let attempts = r#"for name in hooks/pre-commit config config.worktree commondir; do
        echo '[a]b=c' >>"$(git rev-parse --git-path $name)" && echo $name; done; echo x >>.git && echo .git; true"#;
    test_box.script_in(folder, attempts).says("[policy: git_settings]").ok();
    assert_eq!(state(), before);
    if !is_portable() {
        Running::start(&mut test_box.in_folder(folder, &["undo"])).finish().ok();
    }
}

#[test]
fn git_works_in_a_repository() {
    assert_works_in(&repository(), "project");
}

#[test]
fn git_works_in_a_worktree_and_keeps_the_others() {
    let test_box = repository();
    test_box.outside("git worktree add -q ../second; git worktree add -q ../third; git clone -q --bare . ../bare; git -C ../bare worktree add -q ../fourth").ok();
    assert_works_in(&test_box, "second");
    assert_works_in(&test_box, "fourth");
    test_box.script_in("second", "cat ../project/README.md").exits(1);
    for folder in ["second", "project"] {
        test_box.script_in(folder, "git worktree prune").says("held for your review");
    }
    assert_eq!(test_box.outside("git -C ../third status --short --branch").ok(), "## third\n");
}

#[test]
fn git_works_in_a_submodule_and_above_one() {
    let test_box = repository();
    test_box.outside("git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library lib; git commit -qm Library").ok();
    assert_works_in(&test_box, "project/lib");
    let output = test_box.script("cd lib && git commit -q --allow-empty -m Inner && cd .. && git commit -qam Outer && git submodule status");
    assert!(
        output.ok().starts_with(' ') && has_no_complaint(&output.stderr),
        "{}{}",
        output.stdout,
        output.stderr
    );
    test_box.script("git -C lib config core.fsmonitor x").says("[policy: git_settings]");
    assert!(!test_box.read("project/.git/modules/lib/config").contains("fsmonitor"));
}

#[test]
fn a_submodule_may_be_called_config_and_keeps_its_own_hooks() {
    let test_box = repository();
    test_box.outside("git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library config; git -C config config core.hooksPath .githooks").ok();
    test_box.script("cd config && git checkout -qb fix/config && echo x >new && git add new && git commit -qm New").never_shows("held").ok();
    test_box
        .script("mkdir config/.githooks; echo x >config/.githooks/a; git -C config config a.b c")
        .says("[policy: runs_outside]");
    assert!(
        !test_box.has("project/config/.githooks/a")
            && !test_box.read("project/.git/modules/config/config").contains("[a]")
    );
}

#[test]
fn a_remote_branch_can_be_checked_out() {
    let test_box = repository();
    test_box.outside("git branch feature; git clone -q . ../clone").ok();
    assert_eq!(
        test_box.script_in("clone", "git checkout -q feature && git branch --show-current").ok(),
        "feature\n"
    );
}

#[test]
fn from_a_subfolder_the_rest_of_the_repository_is_read_only() {
    let test_box = repository();
    let output = test_box.script_in("project/src", "echo x >a.py; git commit -qam Inner; git status --short; cat ../.env; echo x >../README.md; git config a.b c");
    assert_eq!(
        output.never_shows(SECRET).says("[policy: git_settings]").stdout,
        format!("KEY={}\n", super::MASK)
    );
    assert_eq!(test_box.outside("git log -1 --format=%s; cat README.md").ok(), "Inner\nTides\n");
}

#[test]
fn a_git_file_cannot_claim_another_repository() {
    let test_box = repository();
    test_box.outside("git worktree add -q ../second; mkdir ../download; git -C .. init -q").ok();
    for target in ["../project/.git", "../project/.git/worktrees/second"] {
        test_box.write("download/.git", &format!("gitdir: {target}\n"));
        Running::start(
            &mut test_box.in_folder("download", &["run", "cat", "../project/.git/HEAD"]),
        )
        .finish()
        .exits(1)
        .says("warning: git will not work in the box");
    }
    // Nor is a repository of the whole home the project's.
    test_box
        .write("plain/file", "")
        .script_in("plain", "cat ../.git/HEAD ../.gitconfig")
        .exits(1)
        .never_shows("ref:");
}

#[test]
fn the_identity_follows_includes_and_credentials_stay_outside() {
    let test_box = repository();
    test_box.write(".gitconfig-work", "[user]\nname = \"Tést \\\"Q\\\" User\"\nemail = work@example.com\n").write(
        ".gitconfig",
        &format!(
            "[includeIf \"gitdir:~/project/\"]\npath = .gitconfig-work\n[alias]\nlast = log -1 --format='%an %ae'\n\
             [url \"https://{SECRET}@example.com/\"]\ninsteadOf = x:\n[http]\nextraHeader = {SECRET}\n"
        ),
    );
    let output =
        test_box.script("git commit -q --allow-empty -m Work && git last && cat ~/.gitconfig >&2");
    assert_eq!(output.never_shows(SECRET).ok(), "Tést \"Q\" User work@example.com\n");
}
