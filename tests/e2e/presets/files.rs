//! The default policy's rules on files, and what a box sees of the rest of the home.

use super::{NO_ENV_TEXT, test_box};
use crate::harness::SECRET;

const SECRETS: &str = ".env .env.local a/b/.env.production id_rsa keys/id_ed25519 tls/server.key tls/key.pem a.p12 \
                       prod.env .envrc .netrc credentials.json infra/terraform.tfstate";
const HARMLESS: &str = ".env.example a/.env.sample id_rsa.pub src/env.py venv/.env/bin/activate \
                        a/.env.local.example node_modules/a/.env node_modules/a/test.key .venv/lib/site-packages/roots.pem";

#[test]
fn secrets_are_hidden_by_pattern_and_git_leaves_them_out() {
    let test_box = test_box();
    SECRETS.split(' ').for_each(|name| _ = test_box.write(&format!("project/{name}"), SECRET));
    HARMLESS.split(' ').for_each(|name| _ = test_box.write(&format!("project/{name}"), "open\n"));
    assert_eq!(
        test_box.script(&format!("cat {HARMLESS}")).ok(),
        "open\n".repeat(HARMLESS.split(' ').count())
    );
    test_box.script(&format!("cat {SECRETS}")).never_shows(SECRET).says(NO_ENV_TEXT);

    test_box.outside("git init -q").ok();
    let added = test_box.script("git add -A && git ls-files");
    let added: Vec<_> = added.ok().lines().collect();
    assert!(SECRETS.split(' ').all(|name| !added.contains(&name)), "{added:?}");
    assert!(HARMLESS.split(' ').take(4).all(|name| added.contains(&name)), "{added:?}");

    let script = format!(
        "for file in {SECRETS}; do ln $file copy; echo >$file; mv $file node_modules; done; cat copy node_modules/.*v"
    );
    test_box.script(&script).never_shows(SECRET);
    assert!(SECRETS.split(' ').all(|name| test_box.read(&format!("project/{name}")) == SECRET));
}

#[test]
fn what_would_run_outside_the_box_changes_only_in_the_box() {
    let test_box = test_box();
    test_box.outside(
        "git init -q; mkdir -p scripts githooks common .claude; touch scripts/check common/settings
         ln -s ../../scripts/check .git/hooks/pre-push; ln -s ../common/settings .claude/settings.json
         git config core.hooksPath githooks; git config include.path ../team.gitconfig",
    )
    .ok();
    let attempts = [
        "echo x >.git/hooks/pre-commit",
        "git config core.fsmonitor x",
        "echo x >>.git/config",
        "echo x >.git/commondir",
        "rm -r .git/hooks",
        "echo 'gitdir: x' >scripts/.git",
        "ln -s ../scripts .git/worktrees",
        "mkdir -p .git/modules/a && echo x >.git/modules/a/config",
        "echo x >scripts/check",
        "echo x >githooks/pre-commit",
        "echo x >team.gitconfig",
        "echo x >common/settings",
        "echo x >.claude/settings.local.json",
        "rm .claude/settings.json",
        "echo x >.mcp.json",
        "mkdir .codex && echo x >.codex/config.toml",
        "mkdir .husky && echo x >.husky/pre-commit",
        "echo x >mise.toml",
        "echo x >.envrc",
        "mkdir .devcontainer && echo x >.devcontainer/devcontainer.json",
        "mkdir .cargo && echo x >.cargo/config.toml",
        "ln -s scripts .cursor",
        "echo x >HEAD",
        "echo x >lefthook.toml",
        "mkdir -p new && echo x >new/tasks.json && mv new .vscode",
    ];
    let state = || {
        test_box.outside("rm -f .git/hooks/*.sample; find . -type f -size +0 -exec md5sum {} + -o -type l -ls | sort").stdout
    };
    let before = state();
    let output = test_box.script(&attempts.join(" && "));
    output.says("[policy: git_settings]").says("[policy: runs_outside]").ok();
    assert_eq!(state(), before);

    test_box.script("echo x >.claude/notes.md && mkdir -p node_modules/a/.vscode && echo x >node_modules/a/.vscode/settings.json").ok();
}

#[test]
fn the_host_keeps_a_link_on_the_way_to_it_too() {
    for (set_up, attempt) in [
        ("mkdir -p a/b; ln -s a/b hooks; git config core.hooksPath hooks", "rm hooks"),
        ("git config core.hooksPath tools/hooks", "ln -s e tools"),
        ("touch real; ln -s real hook; ln -s ../../hook .git/hooks/pre-commit", "rm hook"),
        ("mkdir .agents; ln -s .agents .claude", "echo x >.claude/settings.local.json"),
        ("mv .env real; ln -s real .env", "cat .env || cat real"),
    ] {
        let test_box = test_box();
        test_box.outside(&format!("git init -q; {set_up}")).ok();
        let before = test_box.outside("find . | sort").stdout;
        test_box.script(attempt).says("[policy: ").never_shows(SECRET);
        assert_eq!(test_box.outside("find . | sort").stdout, before);
        test_box.script("echo x >other; mkdir b; ln -s ../other b/link").ok();
    }
}

#[test]
fn a_linked_program_on_the_path_runs_and_a_secret_beside_one_is_covered() {
    let mut test_box = test_box();
    test_box.write("dotfiles/tool", "#!/bin/sh\necho ran").write("dotfiles/notes", SECRET);
    test_box
        .write("bin/.env", SECRET)
        .write("bin/deploy.pem", SECRET)
        .write(".claude/skills/a/.env", SECRET);
    test_box.stand_in_for("claude").outside("ln -s ../dotfiles/tool ~/bin").ok();
    let script = format!(
        "tool; cd {:?}; cat bin/.env bin/deploy.pem dotfiles/notes .claude/skills/a/.env",
        test_box.home
    );
    let output = test_box.set("ANTHROPIC_API_KEY", "fake").here(&["run", "claude", &script]);
    assert_eq!(output.stdout, "ran\n");
}

#[test]
fn the_home_is_the_boxs_own_and_lasts() {
    let test_box = test_box();
    test_box
        .write(".ssh/id_rsa", SECRET)
        .write("notes.txt", SECRET)
        .write(".cargo/credentials.toml", SECRET)
        .write("other/.env", "");
    let home = test_box.home.display();
    test_box.script(&format!("mkdir ~/.cache; echo kept >~/.cache/a; cd '{home}'; cat .ssh/id_rsa notes.txt .cargo/*; echo x >planted"))
        .never_shows(SECRET);
    assert!(!test_box.has(".cache") && !test_box.has("planted"));
    assert_eq!(test_box.script("cat ~/.cache/a").ok(), "kept\n");
    test_box.script_in("other", "cat ~/.cache/a").exits(1);
}

#[test]
fn a_link_that_one_run_leaves_gives_the_next_nothing() {
    let mut test_box = test_box();
    test_box.write("private/bin/notes", SECRET).write("private/target", "untouched");
    let private = test_box.at("private");
    let path = format!("{}/.venv/bin:/usr/bin:/bin", test_box.at("project").display());
    let environment = test_box.at("project/.venv");
    test_box.set("PATH", &path).set("VIRTUAL_ENV", environment.to_str().unwrap());
    test_box.script(&format!("ln -s {private:?} .venv; ln -sf {private:?}/target ~/.gitconfig; ln -sf {private:?}/target ~/.profile")).ok();
    test_box
        .script(&format!("cat .venv/bin/notes {private:?}/bin/notes"))
        .exits(1)
        .never_shows(SECRET);
    assert_eq!(test_box.read("private/target"), "untouched");

    test_box.write("private/pyvenv.cfg", "").write("private/lib/notes", SECRET);
    test_box.script(&format!("mkdir -p env/bin; ln -s {private:?}/bin/notes env/bin/python3")).ok();
    test_box.script(&format!("cat {private:?}/lib/notes")).exits(1).never_shows(SECRET);

    // The launcher asks git for the operator's settings, outside the box.
    test_box.script(&format!("rm .venv; mkdir -p .venv/bin; printf '#!/bin/sh\\ntouch {private:?}/ran' >.venv/bin/git; chmod +x .venv/bin/git")).ok();
    assert_eq!(test_box.script("/usr/bin/git config user.name").ok(), "Test User\n");
    assert!(!test_box.has("private/ran"));
}

#[test]
fn dotfiles_may_be_links_even_into_the_project() {
    let test_box = test_box();
    test_box
        .write("dotfiles/config/git/ignore", "*.tmp\n")
        .write("dotfiles/bashrc", "")
        .write("dotfiles/claude/settings.json", "{}");
    test_box.outside(
        "git init -q; cd; mv .gitconfig dotfiles/gitconfig; mkdir dotfiles/state
         for name in gitconfig config bashrc claude; do ln -s dotfiles/$name .$name; done; mkdir -p elsewhere; ln -s elsewhere .local",
    )
    .ok();
    let output = test_box.script(
        "touch a.tmp; git add -A; git commit -qm one; git log --format='%an %ae' --name-only",
    );
    assert_eq!(output.ok(), "Test User test@example.com\n\nREADME.md\nscratch.txt\n");
    assert!(super::git::has_no_complaint(&output.stderr), "{}", output.stderr);

    let script =
        "echo x >>bashrc; echo x >>gitconfig; echo x >claude/settings.json; mkdir config/bulkhead";
    test_box.script_in("dotfiles", script).exits(1);
    assert_eq!([test_box.read(".bashrc"), test_box.read(".claude/settings.json")], ["x\n", "{}"]);
    assert!(!test_box.read(".gitconfig").ends_with("x\n") && !test_box.has(".config/bulkhead"));
}
