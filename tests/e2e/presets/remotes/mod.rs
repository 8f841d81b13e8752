//! Fetching, pushing and signing in the default box, with only an ordinary user's set-up on the host.

mod configs;
mod credentials;
mod pushes;

use super::test_box;
use crate::clients::git::SSHD;
use crate::clients::servers::{Daemon, FOLDER, Fixture};
use crate::harness::{Output, Running, TestBox, certify, eventually};

const PASSWORD: &str = "git-password-51c8";
/// `tester:` and the password, in Base64.
const BASIC: &str = "dGVzdGVyOmdpdC1wYXNzd29yZC01MWM4";
const LFS_TOKEN: &str = "lfs-token-7d02";
const HTTPS: &str = "https://git.test/tides.git";
/// `work` is an alias in the user's ssh config.
const SSH: &str = "work:tides.git";
const AGENTS: &str = "--push=agent/*";

/// A project whose `origin` has `main` and `agent/old`. The server also has `charts.git`, which is no remote.
struct Remote {
    web: Fixture,
    _ssh: Option<(Daemon, Running)>,
    flags: Vec<String>,
    test_box: TestBox,
}

impl Remote {
    fn new(url: &str) -> Self {
        let mut test_box = test_box();
        let names = ["git.test", "lfs.test", "store.test", "api.github.com"];
        certify(&test_box, FOLDER, &names);
        let source = include_str!("../../../fixtures/servers/git_http.py");
        let web = Fixture::start(&test_box, "git_http", source, &[&format!("tester:{PASSWORD}")]);
        let mut flags =
            Vec::from(names.map(|name| format!("--map-host={name}=127.0.0.1:{}", web.port)));
        flags.push(format!("--ca-file={}", test_box.at(FOLDER).join("root.pem").display()));
        let ssh = (url == SSH).then(|| start_ssh(&mut test_box));
        if let Some((sshd, _)) = &ssh {
            flags.push(format!("--map-host=ssh.test=127.0.0.1:{}", sshd.port));
        } else {
            test_box.write(".git-credentials", &format!("https://tester:{PASSWORD}@git.test\n"));
            test_box.outside("git config --global credential.helper store").ok();
        }
        test_box
            .outside(&format!(
                "set -e; rm .env; git init -qb main; git add .; git commit -qm First; git commit -q --allow-empty -m Second
                 git branch agent/old; git clone -q --bare . ../servers/tides.git; git clone -q --bare . ../servers/charts.git
                 git remote add origin ../servers/tides.git; git fetch -q; git branch -qu origin/main
                 git remote set-url origin {url}"
            ))
            .ok();
        Self { web, _ssh: ssh, flags, test_box }
    }

    /// No run may show a credential.
    #[track_caller]
    fn run(&self, flags: &[&str], script: &str) -> Output {
        let mut command = self.test_box.in_folder("project", &["shell", "-c", script]);
        let output = Running::start(command.args(&self.flags).args(flags)).finish();
        for secret in [PASSWORD, BASIC, LFS_TOKEN, "PRIVATE KEY"] {
            output.never_shows(secret);
        }
        output
    }

    /// Runs a script in the server's repository.
    #[track_caller]
    fn on_server(&self, script: &str) -> String {
        self.test_box.outside(&format!("cd ../servers/tides.git && {script}")).ok().into()
    }

    fn refs(&self) -> String {
        self.on_server("git for-each-ref --format='%(refname:short) %(subject)'")
    }
}

/// Only the user's agent has the key.
fn start_ssh(test_box: &mut TestBox) -> (Daemon, Running) {
    test_box.write(
        ".ssh/config",
        "Host work\nHostName ssh.test\nUser git\nUserKnownHostsFile \"${HOME}/.ssh/known_hosts\"\n",
    );
    let answer = format!(
        r#"{{"href":"https://lfs.test/api/","header":{{"Authorization":"RemoteAuth {LFS_TOKEN}"}}}}"#
    );
    test_box.write(
        "servers/git-shell-commands/git-lfs-authenticate",
        &format!("#!/bin/sh\necho '{answer}'"),
    );
    let sshd = Daemon::start(test_box, &SSHD.replace("../project/", "../.ssh/"));
    let socket = test_box.at("agent");
    let agent = Running::start(test_box.host("ssh-agent").arg("-Da").arg(&socket));
    eventually("the agent listens", || test_box.has("agent"));
    test_box.set("SSH_AUTH_SOCK", socket.to_str().unwrap());
    // ssh looks for its config in the account's home, which is not the test's.
    let set_up = "ssh-add -q ~/.ssh/identity && rm ~/.ssh/identity && git config --global core.sshCommand 'ssh -F ~/.ssh/config'";
    test_box.outside(set_up).ok();
    (sshd, agent)
}
