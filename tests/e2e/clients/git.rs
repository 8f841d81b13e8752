//! git, over HTTPS to `git http-backend` and over SSH to OpenSSH.

use super::servers::{Daemon, Fixture};
use super::{DENIED, connect, denial, permit, test_box};
use crate::harness::TestBox;

const LOGIN: &str = "tester:git-password-51c8";
const CREDENTIAL: &str = "[egress.git]\ndestinations = ['git.test']\nsecret.ref = 'env://GIT_LOGIN'\n\
    secret.placement = 'basic_auth'\nsecret.inject = 'always'\n";
const GIT: &str = "git -c user.name=Test -c user.email=test@git.test";

/// `servers/tides.git` has one commit.
fn box_with_repository() -> TestBox {
    let test_box = test_box();
    test_box
        .outside(&format!(
        "set -e; cd ../servers; git init -qb main seed; echo high >seed/tides; git -C seed add .
         {GIT} -C seed commit -qm First; git clone -q --bare seed tides.git"
    ))
        .ok();
    test_box
}

/// The commit is larger than git's `http.postBuffer`, so it is sent without a length.
fn clone_and_push(url: &str) -> String {
    format!(
        "set -e; git clone -q {url} work; cd work; cat tides
         head -c 3000000 /dev/urandom >chart; git add chart; {GIT} commit -qm Second; git push -q"
    )
}

fn commits(test_box: &TestBox) -> String {
    test_box
        .outside("cd ../servers/tides.git && git fsck --no-progress && git log --format=%s")
        .ok()
        .into()
}

fn https_box(more: &str) -> (TestBox, Fixture) {
    let mut test_box = box_with_repository();
    let source = include_str!("../../fixtures/servers/git_http.py");
    let server = Fixture::start(&test_box, "git_http", source, &[LOGIN]);
    test_box.variables.push(("GIT_LOGIN".into(), LOGIN.into()));
    connect(&test_box, &[("git.test", server.port), ("other.test", server.port)], more);
    (test_box, server)
}

fn pushes_over_https(version: &str, trace: &str) {
    let (test_box, _server) = https_box(CREDENTIAL);
    let output = test_box.shell(&format!(
        "export GIT_CONFIG_PARAMETERS=\"'http.version={version}'\" GIT_TRACE_CURL=1 GIT_TRACE_CURL_NO_DATA=1
         {}",
        clone_and_push("https://git.test/tides.git")
    ));
    assert_eq!(output.never_shows(LOGIN).says(trace).ok(), "high\n");
    assert_eq!(commits(&test_box), "Second\nFirst\n");
}

#[test]
fn clone_and_chunked_push_over_http1_with_a_login_that_git_never_has() {
    pushes_over_https("HTTP/1.1", "Send header: Transfer-Encoding: chunked");
}

#[test]
fn clone_and_push_over_http2() {
    pushes_over_https("HTTP/2", "Recv header: HTTP/2 200");
}

#[test]
fn the_login_goes_to_no_other_host() {
    let (test_box, server) = https_box(CREDENTIAL);
    test_box
        .shell("GIT_TERMINAL_PROMPT=0 git clone https://other.test/tides.git")
        .exits(128)
        .says("could not read Username");
    assert_eq!(server.header("authorization"), [""]);
}

#[test]
fn a_rule_stops_the_push_and_leaves_the_clone() {
    let no_push = r#"@id("no_push") @description("A person pushes.")
        forbid (principal, action == Box::Action::"http:request", resource)
        when { context.input.path like "*/git-receive-pack" };"#;
    let (test_box, server) = https_box(CREDENTIAL);
    permit(&test_box, &[no_push]);
    let output = test_box.shell(&clone_and_push("https://git.test/tides.git"));
    assert_eq!(output.exits(1).says("[policy: no_push]: A person pushes.").stdout, "high\n");
    assert!(!server.paths().contains(&"/tides.git/git-receive-pack".into()));
    assert_eq!(commits(&test_box), "First\n");
}

#[test]
fn a_forbid_on_git_push_stops_a_push_that_the_gateway_permits() {
    let not_main = r#"@id("not_main") forbid (principal, action == Box::Action::"git:push", resource)
        when { context.input.repository == "tides" && context.input.ref == "refs/heads/main" };"#;
    // It names no action, and does not fit the fields of git's.
    let unscoped = r#"forbid (principal, action, resource) when { context.input has host && context.input.port == 1 };"#;
    let (test_box, server) = https_box(CREDENTIAL);
    permit(&test_box, &[not_main, unscoped]);
    let output = test_box.shell(&clone_and_push("https://git.test/tides.git"));
    output.exits(1).says("[remote rejected] main -> main").says("[policy: not_main]");
    assert_eq!(commits(&test_box), "First\n");
    // Git's empty request, with which it tries its log-in before a large push.
    assert_eq!(server.header("content-length").last().unwrap(), "4");
    test_box.shell("git -C work push -q origin main:other").ok();
    test_box.outside("git -C ../servers/tides.git rev-parse other").ok();
}

#[test]
fn the_example_gives_the_login_to_git_alone_and_a_push_needs_the_tests() {
    let (test_box, server) = https_box("");
    let here = |text: &str| {
        text.replace("github.com", "git.test").replace("/me/", "/").replace("GITHUB_", "GIT_")
    };
    let network =
        format!("[network]{}", test_box.read("box.toml").split_once("[network]").unwrap().1);
    test_box.write(
        "box.toml",
        &(here(include_str!("../../../examples/git-credential/box.toml")) + network.as_str()),
    );
    test_box.policy(&[&here(include_str!("../../../examples/git-credential/policy.dw"))]);
    test_box.write("project/Makefile", "test:\n\t@true\n");

    test_box
        .shell("curl -s https://git.test/tides.git/info/refs")
        .says("does not name this caller");
    assert!(server.paths().is_empty());
    test_box
        .shell(&clone_and_push("https://git.test/tides.git"))
        .exits(1)
        .says("[policy: push_needs_tests]");
    assert_eq!(commits(&test_box), "First\n");
    test_box.shell("make test && git -C work push").never_shows(LOGIN).ok();
    assert_eq!(commits(&test_box), "Second\nFirst\n");
}

/// In namespaces of its own, sshd is an ordinary user named `git`, and knows none of the host's accounts.
pub const SSHD: &str = r#"set -e
ssh-keygen -qN '' -t ed25519 -f host; ssh-keygen -qN '' -t ed25519 -f ../project/identity
echo "*.test $(cat host.pub)" >../project/known_hosts; cp ../project/identity.pub authorized
cat >sshd_config <<END
ListenAddress 127.0.0.1:$PORT
HostKey "$PWD/host"
AuthorizedKeysFile "$PWD/authorized"
AuthenticationMethods publickey
ForceCommand git shell -c "\$SSH_ORIGINAL_COMMAND"
LogLevel VERBOSE
PidFile none
StrictModes no
END
echo "git:*:1000:1000::$PWD:/bin/sh" >passwd
named='mount --bind passwd /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@"'
unshare --map-root-user --mount sh -c "$named" - /usr/sbin/sshd -De -f sshd_config"#;

const SSH: &str = r#"cp identity known_hosts /tmp; export GIT_SSH_COMMAND='ssh -F none -i /tmp/identity \
    -o UserKnownHostsFile=/tmp/known_hosts -o BatchMode=yes';"#;

fn ssh_box(more: &str) -> (TestBox, Daemon) {
    let test_box = box_with_repository();
    let sshd = Daemon::start(&test_box, SSHD);
    connect(&test_box, &["git.test", "other.test", DENIED].map(|name| (name, sshd.port)), more);
    (test_box, sshd)
}

#[test]
fn clone_and_push_over_ssh_through_a_tunnel() {
    let (test_box, sshd) = ssh_box("tunnels = ['git.test:22']");
    let output = test_box.shell(&format!("{SSH} {}", clone_and_push("git@git.test:tides.git")));
    assert_eq!(output.ok(), "high\n");
    assert_eq!(commits(&test_box), "Second\nFirst\n");
    assert_eq!(sshd.logged("Accepted publickey").len(), 2);
    test_box.assert_logged(&["permit agent net:connect git.test:22 git.test"]);
}

#[test]
fn ssh_is_refused_unless_it_is_both_listed_and_permitted() {
    let (test_box, sshd) = ssh_box(&format!("tunnels = ['git.test:22', '{DENIED}:22']"));
    let list = |url: &str| test_box.shell(&format!("{SSH} git ls-remote {url}"));
    list(&format!("git@{DENIED}:tides.git")).exits(128).says(&denial(22));
    list("git@other.test:tides.git").exits(128).says("tunnels");
    list("ssh://git@git.test:2222/~/tides.git").exits(128).says("tunnels");
    list("git@git.test:tides.git").ok();
    // The other connection is the test's own, which waited for the server to listen.
    assert_eq!(sshd.logged("Connection from").len(), 2);
    assert_eq!(sshd.logged("Accepted publickey").len(), 1);
}
