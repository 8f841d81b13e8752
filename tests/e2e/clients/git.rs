//! git, over HTTPS to `git http-backend` and over SSH to OpenSSH.

use super::servers::{Daemon, Fixture};
use super::{DENIED, connect, denial, permit, site};
use crate::harness::TestBox;

const LOGIN: &str = "tester:git-password-51c8";
const CREDENTIAL: &str = "[egress.git]\ndestinations = ['git.test']\nsecret.ref = 'env://GIT_LOGIN'\n\
    secret.placement = 'basic_auth'\nsecret.inject = 'always'\n";
const GIT: &str = "git -c user.name=Test -c user.email=test@git.test";

/// `servers/tides.git` has one commit.
fn site_with_repository() -> TestBox {
    let site = site();
    site.outside(&format!(
        "set -e; cd ../servers; git init -qb main seed; echo high >seed/tides; git -C seed add .
         {GIT} -C seed commit -qm First; git clone -q --bare seed tides.git"
    ))
    .ok();
    site
}

/// The commit is larger than git's `http.postBuffer`, so it is sent without a length.
fn clone_and_push(url: &str) -> String {
    format!(
        "set -e; git clone -q {url} work; cd work; cat tides
         head -c 3000000 /dev/urandom >chart; git add chart; {GIT} commit -qm Second; git push -q"
    )
}

fn commits(site: &TestBox) -> String {
    site.outside("cd ../servers/tides.git && git fsck --no-progress && git log --format=%s")
        .ok()
        .into()
}

fn https_site(more: &str) -> (TestBox, Fixture) {
    let mut site = site_with_repository();
    let source = include_str!("../../fixtures/servers/git_http.py");
    let server = Fixture::start(&site, "git_http", source, &[LOGIN]);
    site.variables.push(("GIT_LOGIN".into(), LOGIN.into()));
    connect(&site, &[("git.test", server.port), ("other.test", server.port)], more);
    (site, server)
}

fn pushes_over_https(version: &str, trace: &str) {
    let (site, _server) = https_site(CREDENTIAL);
    let ran = site.shell(&format!(
        "export GIT_CONFIG_PARAMETERS=\"'http.version={version}'\" GIT_TRACE_CURL=1 GIT_TRACE_CURL_NO_DATA=1
         {}",
        clone_and_push("https://git.test/tides.git")
    ));
    assert_eq!(ran.never_shows(LOGIN).says(trace).ok(), "high\n");
    assert_eq!(commits(&site), "Second\nFirst\n");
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
    let (site, server) = https_site(CREDENTIAL);
    site.shell("GIT_TERMINAL_PROMPT=0 git clone https://other.test/tides.git")
        .exits(128)
        .says("could not read Username");
    assert_eq!(server.header("authorization"), [""]);
}

#[test]
fn a_rule_stops_the_push_and_leaves_the_clone() {
    let no_push = r#"@id("no_push") @description("A person pushes.")
        forbid (principal, action == Box::Action::"http:request", resource)
        when { context.input.path like "*/git-receive-pack" };"#;
    let (site, server) = https_site(CREDENTIAL);
    permit(&site, &[no_push]);
    let ran = site.shell(&clone_and_push("https://git.test/tides.git"));
    assert_eq!(ran.exits(1).says("[policy: no_push]: A person pushes.").stdout, "high\n");
    assert!(!server.paths().contains(&"/tides.git/git-receive-pack".into()));
    assert_eq!(commits(&site), "First\n");
}

#[test]
fn the_example_gives_the_login_to_git_alone_and_a_push_needs_the_tests() {
    let (site, server) = https_site("");
    let here = |text: &str| {
        text.replace("github.com", "git.test").replace("/me/", "/").replace("GITHUB_", "GIT_")
    };
    let network = format!("[network]{}", site.read("box.toml").split_once("[network]").unwrap().1);
    site.write(
        "box.toml",
        &(here(include_str!("../../../examples/git-credential/box.toml")) + network.as_str()),
    );
    site.policy(&[&here(include_str!("../../../examples/git-credential/policy.dw"))]);
    site.write("project/Makefile", "test:\n\t@true\n");

    site.shell("curl -s https://git.test/tides.git/info/refs").says("does not name this caller");
    assert!(server.paths().is_empty());
    site.shell(&clone_and_push("https://git.test/tides.git"))
        .exits(1)
        .says("[policy: push_needs_tests]");
    assert_eq!(commits(&site), "First\n");
    site.shell("make test && git -C work push").never_shows(LOGIN).ok();
    assert_eq!(commits(&site), "Second\nFirst\n");
}

/// In namespaces of its own, sshd is an ordinary user named `git`, and knows none of the host's accounts.
const SSHD: &str = r#"set -e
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

fn ssh_site(more: &str) -> (TestBox, Daemon) {
    let site = site_with_repository();
    let sshd = Daemon::start(&site, SSHD);
    connect(&site, &["git.test", "other.test", DENIED].map(|name| (name, sshd.port)), more);
    (site, sshd)
}

#[test]
fn clone_and_push_over_ssh_through_a_tunnel() {
    let (site, sshd) = ssh_site("tunnels = ['git.test:22']");
    let ran = site.shell(&format!("{SSH} {}", clone_and_push("git@git.test:tides.git")));
    assert_eq!(ran.ok(), "high\n");
    assert_eq!(commits(&site), "Second\nFirst\n");
    assert_eq!(sshd.logged("Accepted publickey").len(), 2);
    site.assert_logged(&["permit agent net:connect git.test:22 git.test"]);
}

#[test]
fn ssh_is_refused_unless_it_is_both_listed_and_permitted() {
    let (site, sshd) = ssh_site(&format!("tunnels = ['git.test:22', '{DENIED}:22']"));
    let list = |url: &str| site.shell(&format!("{SSH} git ls-remote {url}"));
    list(&format!("git@{DENIED}:tides.git")).exits(128).says(&denial(22));
    list("git@other.test:tides.git").exits(128).says("tunnels");
    list("ssh://git@git.test:2222/~/tides.git").exits(128).says("tunnels");
    list("git@git.test:tides.git").ok();
    // The other connection is the test's own, which waited for the server to listen.
    assert_eq!(sshd.logged("Connection from").len(), 2);
    assert_eq!(sshd.logged("Accepted publickey").len(), 1);
}
