//! The user's log-ins and keys are used, and stay outside.

use super::{AGENTS, HTTPS, PASSWORD, Remote, SSH};
use crate::clients::proxy;
use crate::clients::servers::Fixture;

/// Prints all that the box can find of a credential.
const SEARCH: &str = r#"env; git config -l; cat ~/.git-credentials ~/../.git-credentials ~/../.ssh/* ; ssh-add -L
    printf 'url=https://git.test/tides.git\n\n' | git credential fill; GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git ls-remote"#;

fn fetches_and_pushes_a_signed_commit(remote: &Remote) {
    remote.on_server("git branch news $(git commit-tree -m News main^{tree})");
    let work = "git fetch -q && git log -1 --format=%s origin/news && git commit -q --allow-empty -m Signed &&
        git tag -sm One v1 && git push -q origin HEAD:agent/new v1";
    let output =
        remote.run(&[AGENTS, "--push=refs/tags/v*"], &format!("{work} && {{ {SEARCH}; }} >&2"));
    assert_eq!(output.says("refs/heads/agent/new").never_shows("ssh-ed25519 AAAA").ok(), "News\n");
    remote.on_server("git fsck --no-progress && git verify-commit agent/new && git verify-tag v1");
}

#[test]
fn over_https_with_a_stored_login_and_gpg() {
    let remote = Remote::new(HTTPS);
    let set_up =
        "gpg -q --batch --passphrase '' --quick-gen-key 'Test User <test@example.com>' ed25519 &&
        git config --global commit.gpgsign true";
    remote.test_box.outside(set_up).ok();
    fetches_and_pushes_a_signed_commit(&remote);
    let forged = "echo 'I owe you.' | $(git config gpg.openpgp.program) --status-fd=2 -bsau 'Test User <test@example.com>'";
    remote.run(&[], forged).exits(1).says("signs only commits and tags").never_shows("BEGIN PGP");
    remote.test_box.outside("gpgconf --kill all").ok();
}

#[test]
fn over_ssh_with_the_agents_key_for_both() {
    let remote = Remote::new(SSH);
    let set_up = r#"git config --global gpg.format ssh; git config --global commit.gpgsign true
        git config --global user.signingKey "key::$(ssh-add -L)"
        echo "test@example.com $(ssh-add -L)" >~/.ssh/signers; git config --global gpg.ssh.allowedSignersFile ~/.ssh/signers"#;
    remote.test_box.outside(set_up).ok();
    fetches_and_pushes_a_signed_commit(&remote);
    let other_command =
        r#"eval "$(git config core.sshCommand) work 'git-lfs-transfer tides.git upload'""#;
    remote.run(&[AGENTS], other_command).exits(1).says("only git's own commands");
}

#[test]
fn lfs_objects_go_both_ways_and_their_tokens_stay_outside() {
    for url in [HTTPS, SSH] {
        let remote = Remote::new(url);
        let set_up =
            "git lfs install && git lfs track '*.bin' && head -c 300000 /dev/urandom >chart.bin &&
            git add . && git commit -qm Chart && cp chart.bin ..";
        remote.test_box.outside(set_up).ok();
        let stored =
            || remote.test_box.outside("cmp ../chart.bin ../servers/lfs-*").status == Some(0);
        let trace = "export GIT_TRACE=1 GIT_CURL_VERBOSE=1 LFS_DEBUG_HTTP=1";
        remote
            .run(&[AGENTS], &format!("{trace}; git push origin main"))
            .exits(1)
            .says("--push main");
        assert!(!stored());
        let round_trip = "git push origin main:agent/chart && rm -r chart.bin .git/lfs/objects && git checkout -q chart.bin";
        remote.run(&[AGENTS], &format!("{trace}; {round_trip}")).says("/info/lfs/bulkhead/").ok();
        assert!(stored());
        remote.test_box.outside("cmp chart.bin ../chart.bin").ok();
    }
}

#[test]
fn the_login_goes_with_gits_requests_and_no_other() {
    let remote = Remote::new(HTTPS);
    let get = |path: &str| {
        format!("curl -si -u a:masked-by-bulkhead -H 'X-Original-URL: /b' https://git.test/{path};")
    };
    let others =
        ["charts.git/info/refs?service=git-upload-pack", "tides.git/config"].map(get).concat();
    remote.run(&[], &others).says("[default-deny]").ok();
    remote.web.assert_untouched();
    let own = get("tides.git/info/refs?service=git-upload-pack") + &get("tides.git/info/lfs/locks");
    let output = remote.run(&["--allow-host=git.test"], &(others + &own));
    assert!(output.ok().contains("No locks for Basic [REDACTED]"), "{}", output.stdout);
    let has_login = remote
        .web
        .header("authorization")
        .iter()
        .map(|it| it.contains(super::BASIC))
        .collect::<Vec<_>>();
    assert_eq!(has_login, [false, false, true, true]);
    assert_eq!(remote.web.header("x-original-url"), ["/b", "/b", "", ""]);
}

#[test]
fn a_helper_that_hangs_is_named_and_ended_and_one_of_the_projects_never_runs() {
    let mut remote = Remote::new(HTTPS);
    remote.test_box.set("BULKHEAD_HELPER_TIMEOUT", "2000");
    remote.test_box.write("bin/vault", "#!/bin/sh\necho $$ >\"$HOME/pid\"; exec sleep 60");
    let set_up = format!(
        r#"git config --global credential.helper '!~/bin/vault --token {PASSWORD}'
           git config credential.helper '!touch "$HOME/ran"; :'"#
    );
    remote.test_box.outside(&set_up).ok();
    let output = remote.run(&[], "GIT_TERMINAL_PROMPT=0 git fetch");
    output.exits(128).says("git's credential helper `~/bin/vault` did not answer within 2s");
    crate::harness::eventually("it has ended", || {
        remote.test_box.outside("kill -0 $(cat ../pid)").status == Some(1)
    });
    assert!(!remote.test_box.has("ran"));

    remote
        .test_box
        .write("project/vault", "#!/bin/sh\ntouch ~/ran")
        .outside("ln -sf ../project/vault ../bin/vault")
        .ok();
    remote
        .run(&[], "GIT_TERMINAL_PROMPT=0 git fetch")
        .exits(128)
        .says("the box can change")
        .never_shows("--token");
    assert!(!remote.test_box.has("ran"));
}

#[test]
fn gh_has_the_users_token_only_while_it_is_granted() {
    let mut remote = Remote::new(HTTPS);
    let github = Fixture::web(&remote.test_box);
    remote.flags.retain(|flag| !flag.contains("github"));
    remote.flags.push(format!("--map-host=api.github.com=127.0.0.1:{}", github.port));
    remote.test_box.write(
        ".config/gh/hosts.yml",
        &format!("github.com:\n  user: me\n  oauth_token: {PASSWORD}\n"),
    );
    remote.test_box.write("servers/files/user", &format!("you sent {PASSWORD}"));
    let call = "GH_NO_UPDATE_NOTIFIER=1 gh api files/user";
    remote
        .run(
            &["--allow-host=api.github.com"],
            &format!("GH_TOKEN=masked-by-bulkhead {call} --silent"),
        )
        .ok();
    assert_eq!(github.header("authorization"), ["token masked-by-bulkhead"]);
    let output = remote.run(&["--gh"], &format!("gh auth token && {call}"));
    assert_eq!(
        output.says("all that your gh log-in can").ok(),
        "masked-by-bulkhead\nyou sent [REDACTED]"
    );
    assert_eq!(github.header("authorization")[1], format!("Bearer {PASSWORD}"));
}

#[test]
fn both_kinds_of_remote_are_reached_through_the_configs_proxy() {
    for url in [HTTPS, SSH] {
        let remote = Remote::new(url);
        let tinyproxy = proxy::tinyproxy(&remote.test_box);
        let with_password = |password| {
            let config =
                format!("[network]\nupstream_proxy = '{}'", proxy::url(&tinyproxy, password));
            remote.test_box.write(".config/bulkhead/box.toml", &config);
            remote.run(&[AGENTS], "git push -q origin main:agent/new")
        };
        with_password("wrong").exits(128).says("upstream proxy");
        assert!(!remote.refs().contains("agent/new"));
        with_password(proxy::PASSWORD).never_shows(proxy::PASSWORD).ok();
        assert!(remote.refs().contains("agent/new"));
    }
}
