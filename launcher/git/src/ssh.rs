//! Runs the user's own ssh, with its config, keys and agent, for one of git's commands on one of the user's remotes.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use bulkhead_canonical::{GitUrl, canonical_host};
use bulkhead_proto::Channel;
use bulkhead_proto::address::{Class, classify};
use bulkhead_proto::text::as_text;
use bulkhead_proto::v1::git_access_call::StartSsh;
use bulkhead_proto::v1::{ConnectInput, GitAccessReply, GitLogin, GitReply};
use serde::Deserialize;

use crate::GitAccess;
use crate::settings::SSH_COMMAND;
use bulkhead_preset::programs::{AccessError, Running};

const NAME: &str = "ssh";
const SERVICES: [&str; 3] = ["git-receive-pack", "git-upload-archive", "git-upload-pack"];
/// The box gets the one command's streams and nothing else of the connection, which ends with the command.
const OPTIONS: [&str; 7] = [
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ControlMaster=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "RequestTTY=no",
    "SendEnv=GIT_PROTOCOL",
];

/// Where the user's ssh config leads for a remote.
struct Destination {
    host: String,
    port: u32,
    /// It names a proxy or a jump host.
    is_relayed: bool,
}

impl GitAccess<'_> {
    /// The user's remote that git in the box means. Git LFS may write its path otherwise.
    pub(crate) fn ssh_remote(&self, wanted: &GitUrl) -> Option<GitUrl> {
        let is_same = |url: &GitUrl| {
            url.is_ssh
                && (&url.user, &url.written_host, url.port, &url.repository)
                    == (&wanted.user, &wanted.written_host, wanted.port, &wanted.repository)
        };
        self.urls().into_iter().filter(is_same).min_by_key(|url| url.path != wanted.path)
    }

    fn ssh_destination(&self, url: &GitUrl, caller: &Channel) -> Result<Destination, AccessError> {
        let output =
            self.programs.run(&mut self.ssh(url, &["-G".into()])?, NAME, b"", Some(caller))?;
        let setting = |name: &str| output.stdout.lines().find_map(|line| line.strip_prefix(name));
        let host = setting("hostname ").and_then(|name| canonical_host(name).ok());
        let port = setting("port ").and_then(|port| port.parse().ok());
        let (host, port) = host.zip(port).ok_or(AccessError::Failed(
            "`ssh -G`".into(),
            "it must be OpenSSH, with a valid config",
        ))?;
        let is_relayed = setting("proxycommand ").or(setting("proxyjump ")).is_some();
        Ok(Destination { host, port, is_relayed })
    }

    /// The connection that ssh will make: first by its name, then with each address that it may dial.
    pub(crate) fn ssh_servers(
        &self,
        url: &GitUrl,
        caller: &Channel,
    ) -> Result<Vec<ConnectInput>, AccessError> {
        let Destination { host, port, is_relayed } = self.ssh_destination(url, caller)?;
        let addresses = match self.config.network.hosts.iter().find(|it| it.name == host) {
            Some(mapped) => vec![mapped.ip],
            None if is_relayed => Vec::new(),
            None => (host.as_str(), 0)
                .to_socket_addrs()
                .into_iter()
                .flatten()
                .map(|it| it.ip())
                .collect(),
        };
        // The user has named this remote, so it may be on the host's loopback.
        if addresses.iter().any(|ip| classify(*ip).is_some_and(|class| class != Class::Loopback)) {
            return Err(AccessError::Failed(
                NAME.into(),
                "no policy may reach the address of that remote",
            ));
        }
        let ips = [None].into_iter().chain(addresses.iter().map(|ip| Some(ip.to_string())));
        Ok(ips.map(|ip| ConnectInput { host: host.clone(), port, ip }).collect())
    }

    /// Sends the caller a socket for ssh's streams, and returns once ssh has ended.
    pub(crate) fn run_ssh(
        &self,
        call: &StartSsh,
        caller: &Channel,
    ) -> Result<GitReply, AccessError> {
        let url = GitUrl::parse(&call.url).and_then(|url| self.ssh_remote(&url));
        let url = url
            .filter(|_| SERVICES.contains(&call.service.as_str()))
            .ok_or(AccessError::NotGranted)?;
        let mut ssh = self.connecting_ssh(&url, &call.service, "", caller)?;
        if call.protocol == "version=2" {
            ssh.env("GIT_PROTOCOL", &call.protocol);
        }
        let (near_end, far_end) = UnixStream::pair()?;
        let far_end = OwnedFd::from(far_end);
        let running = Running::start(&mut ssh, NAME, far_end.try_clone()?.into(), far_end.into())?;
        // Each holds an end of the socket, and would keep the other side from seeing it close.
        drop(ssh);
        caller
            .send_with(&GitAccessReply::default(), &[near_end.as_fd()])
            .map_err(std::io::Error::other)?;
        drop(near_end);
        let (status, message) = running.wait(Some(caller), None)?.unwrap_or((1, String::new()));
        Ok(GitReply { status: Some(status), message, ..GitReply::default() })
    }

    /// Asks an SSH remote where its LFS server is, and for a token. A remote that cannot say has it at the usual place.
    pub(crate) fn lfs_login(
        &self,
        url: &GitUrl,
        operation: &str,
        caller: &Channel,
    ) -> Result<GitLogin, AccessError> {
        #[derive(Deserialize)]
        struct Answer {
            href: String,
            #[serde(default)]
            header: HashMap<String, String>,
        }
        let operation = if operation == "upload" { " upload" } else { " download" };
        let mut ssh = self.connecting_ssh(url, "git-lfs-authenticate", operation, caller)?;
        let output = self.programs.run(&mut ssh, NAME, b"", Some(caller))?;
        let Ok(Answer { href, header }) = serde_json::from_str(&output.stdout) else {
            return Ok(GitLogin::default());
        };
        let secrets =
            header.values().filter_map(|value| value.rsplit(' ').next()).map(Into::into).collect();
        Ok(GitLogin { headers: header, secrets, lfs_url: Some(href), refused: None })
    }

    fn connecting_ssh(
        &self,
        url: &GitUrl,
        service: &str,
        rest: &str,
        caller: &Channel,
    ) -> Result<Command, AccessError> {
        let mut options: Vec<_> = OPTIONS.map(|option| format!("-o{option}")).into();
        let hosts = &self.config.network.hosts;
        // A proxy in the user's variables is for HTTP, and the user's own ssh does not take it either.
        let proxy = self
            .config
            .read_upstream_proxy()
            .ok()
            .filter(|_| self.config.names_an_upstream_proxy());
        if !hosts.is_empty() || proxy.is_some() {
            let Destination { host, port, is_relayed } = self.ssh_destination(url, caller)?;
            if let Some(mapped) = hosts.iter().find(|it| it.name == host) {
                // The host's key is still that of its name, as `known_hosts` writes it.
                let known_as = if port == 22 { host } else { format!("[{host}]:{port}") };
                options.extend([
                    format!("-oHostName={}", mapped.ip),
                    format!("-oHostKeyAlias={known_as}"),
                ]);
                options.extend(mapped.port.map(|port| format!("-oPort={port}")));
            }
            if proxy.is_some() && !is_relayed {
                let program = as_text(&self.tunnel_program).replace('%', "%%");
                options.push(format!(
                    "-oProxyCommand={} tunnel '%h' %p",
                    shlex::try_quote(&program).unwrap_or_default()
                ));
            }
        }
        let mut ssh = self.ssh(url, &options)?;
        ssh.envs(
            proxy.into_iter().flat_map(|it| [("https_proxy", it.https), ("no_proxy", it.except)]),
        );
        // A git server takes only this way of quoting.
        ssh.arg(format!(
            "{service} '{}'{rest}",
            url.path.replace('\'', r"'\''").replace('!', r"'\!'")
        ));
        Ok(ssh)
    }

    /// The command that the user's git would run, up to the destination. Of two values for an option, ssh takes the first.
    fn ssh(&self, url: &GitUrl, options: &[String]) -> Result<Command, AccessError> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let line = variable("GIT_SSH_COMMAND").or(self.settings.own(SSH_COMMAND).map(Into::into));
        let mut ssh = match line {
            Some(line) => {
                self.check_command(NAME, &line)?;
                let mut shell = self.programs.command("/bin/sh")?;
                shell.args(["-c", &format!("{line} \"$@\""), NAME]);
                shell
            }
            None => self.programs.command(variable("GIT_SSH").as_deref().unwrap_or(NAME))?,
        };
        let user = url.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        if let Some(key) = self.settings.local_identity() {
            ssh.args(["-oIdentitiesOnly=yes", "-i"]).arg(self.programs.trusted_paths.path(&key));
        }
        ssh.args(options)
            .args(url.port.map(|port| format!("-oPort={port}")))
            .arg(format!("{user}{}", url.written_host));
        Ok(ssh)
    }
}

/// The host by which rules know a remote whose ssh config leads to `server`. So a rule on `github.com` holds for an
/// alias, and for `ssh.github.com`, where it takes SSH on another port.
pub(crate) fn host_for_rules(url: &GitUrl, server: &str) -> String {
    let usual = server
        .strip_prefix("ssh.")
        .or(server.strip_prefix("altssh."))
        .filter(|rest| rest.contains('.'));
    if server.parse::<IpAddr>().is_ok() { url.host.clone() } else { usual.unwrap_or(server).into() }
}
