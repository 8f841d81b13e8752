//! One thing that the operator allows, and the rule that permits it.

use std::path::{Path, PathBuf};

use bulkhead_canonical::GitUrl;
use bulkhead_config::{HostEnv, literal};
use bulkhead_preset::{Host, shown};
use bulkhead_proto::GH_HOSTS;
use bulkhead_proto::address::is_closed;
use bulkhead_proto::programs::is_plain_name;

use crate::Result;

const NETWORK: &str = r#"[Box::Action::"net:connect", Box::Action::"http:request"]"#;
const CONNECT: &str = r#"[Box::Action::"net:connect"]"#;
const FETCH: &str = r#"[Box::Action::"git:fetch"]"#;
const PUSH: &str = r#"[Box::Action::"git:fetch", Box::Action::"git:push"]"#;
const READ: &str = r#"[Box::Action::"fs:read"]"#;
const WRITE: &str = r#"[Box::Action::"fs:read", Box::Action::"fs:write", Box::Action::"fs:move", Box::Action::"fs:delete"]"#;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Grant {
    /// HTTP to a host: on ports 80 and 443 unless it names another, and perhaps with only one method or path.
    Requests {
        host: Host,
        method: Option<String>,
        path: Option<String>,
    },
    Tunnel(Host),
    Read(PathBuf),
    Write(PathBuf),
    HostPort(u16),
    Variable(String),
    /// Creating and updating the branches, or the refs, that this pattern matches.
    Push(String),
    /// A URL with no password, which is then taken as one of the user's remotes.
    Remote(String),
    Gh,
    /// A program, by the name of its file, that may trace what it starts.
    Debugger(String),
    Gpu,
}

impl Grant {
    /// Reads what follows `bulkhead allow`. A path is made absolute, and is not looked at.
    pub fn parse(words: &[&str], host_env: &HostEnv) -> Result<Self> {
        let path = |text: &str| -> PathBuf {
            let below_home = Path::new(text).strip_prefix("~").map(|rest| host_env.home.join(rest));
            below_home.unwrap_or_else(|_| host_env.cwd.join(text)).components().collect()
        };
        Ok(match *words {
            ["--read", text] => Self::Read(path(text)),
            ["--write", text] => Self::Write(path(text)),
            ["--host-port", port] => Self::HostPort(
                port.parse()
                    .ok()
                    .filter(|port| *port > 0)
                    .ok_or("a port is a number from 1 to 65535")?,
            ),
            ["--env", name] => Self::Variable(variable(name)?),
            ["--push", pattern] => Self::Push(ref_pattern(pattern)?),
            ["--remote", url] => Self::Remote(
                GitUrl::parse(url)
                    .ok_or("write a remote as https://example.com/me/app.git or git@example.com:me/app.git")?
                    .to_string(),
            ),
            ["--gh"] => Self::Gh,
            ["--debugger", name] if is_plain_name(name) => Self::Debugger(name.into()),
            ["--debugger", _] => return Err("--debugger takes a program's name without its folder, such as gdb".into()),
            ["--gpu"] => Self::Gpu,
            ["--tunnel", text] => {
                match host(text)? {
                    host if host.has_a_port() && ![80, 443].contains(&host.port()) => {
                        Self::Tunnel(host)
                    }
                    _ => return Err(
                        "a tunnel needs a port other than 80 and 443, as in db.example.com:5432"
                            .into(),
                    ),
                }
            }
            ["--method", method, text] => requests(text, Some(method))?,
            [text] => requests(text, None)?,
            _ => return Err("that is no grant".into()),
        })
    }

    pub fn words(&self, host_env: &HostEnv) -> Vec<String> {
        let (flag, value) = match self {
            Self::Requests { host, method, path } => {
                let flag = method.iter().flat_map(|method| ["--method".into(), method.clone()]);
                let port = if host.has_a_port() && host.port() == 443 { ":443" } else { "" };
                let url = format!("{host}{port}{}", path.as_deref().unwrap_or_default());
                return flag.chain([url]).collect();
            }
            Self::Tunnel(host) => ("--tunnel", host.to_string()),
            Self::Read(path) => ("--read", shown(path, host_env)),
            Self::Write(path) => ("--write", shown(path, host_env)),
            Self::HostPort(port) => ("--host-port", port.to_string()),
            Self::Variable(name) => ("--env", name.clone()),
            Self::Push(pattern) => ("--push", pattern.clone()),
            Self::Remote(url) => ("--remote", url.clone()),
            Self::Gh => return vec!["--gh".into()],
            Self::Debugger(name) => ("--debugger", name.clone()),
            Self::Gpu => return vec!["--gpu".into()],
        };
        vec![flag.into(), value]
    }

    /// Its words as a shell would take them.
    pub fn typed(&self, host_env: &HostEnv) -> String {
        let quote = |word: &String| match word.strip_prefix("~/") {
            Some(rest) => Some(format!("~/{}", shlex::try_quote(rest).ok()?)),
            None => Some(shlex::try_quote(word).ok()?.into()),
        };
        self.words(host_env).iter().filter_map(quote).collect::<Vec<_>>().join(" ")
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Read(path) | Self::Write(path) => Some(path),
            _ => None,
        }
    }

    pub fn remote(&self) -> Option<GitUrl> {
        if let Self::Remote(url) = self { GitUrl::parse(url) } else { None }
    }

    /// What the operator may not expect it to cover.
    pub fn caveat(&self) -> Option<&'static str> {
        match self {
            Self::Gh => Some(
                "--gh lets the box do on github.com all that your gh log-in can, in every repository. That includes \
                 merging and moving branches through the API, which no rule on git:push sees.",
            ),
            Self::Debugger(_) => Some(
                "the programs that a debugger starts are not decided or logged, though their files, requests and pushes are. \
                 The grant does nothing under a rule that they would escape.",
            ),
            Self::Gpu => {
                Some("--gpu lets the box call the GPU's driver in the kernel, which no rule sees.")
            }
            _ => None,
        }
    }

    pub fn with_path(self, change: impl FnOnce(&Path) -> PathBuf) -> Self {
        match self {
            Self::Read(path) => Self::Read(change(&path)),
            Self::Write(path) => Self::Write(change(&path)),
            other => other,
        }
    }

    /// The same with the real path, if that is one that can be granted.
    pub fn checked(self, host_env: &HostEnv) -> Result<Self> {
        let Some(path) = self.path() else { return Ok(self) };
        let real = bulkhead_config::grantable(path, host_env)?;
        let programs = std::env::split_paths(host_env.path.as_deref().unwrap_or_default());
        let mut programs =
            programs.filter(|it| it.is_absolute()).filter_map(|it| it.canonicalize().ok());
        if matches!(self, Self::Write(_))
            && let Some(folder) =
                programs.find(|it| it.starts_with(&real) || real.parent() == Some(it))
        {
            return Err(format!(
                "the box could then change the programs in {}, which is on your PATH\n  fix: name a folder beside it",
                folder.display()
            )
            .into());
        }
        Ok(self.with_path(|_| real))
    }

    /// `is_a_file` says that its path is a regular file, which a grant for reading also unmasks.
    pub fn rule(&self, is_a_file: bool, host_env: &HostEnv) -> String {
        let (actions, conditions) = match self {
            Self::Requests { host, method, path } => {
                let ports = if host.has_a_port() {
                    ""
                } else {
                    " && [80, 443].contains(context.input.port)"
                };
                let only = |(field, value): (&str, &Option<String>)| {
                    let value = escaped(value.as_ref()?);
                    Some(format!(
                        "\nunless {{ context.input has {field} && context.input.{field} != \"{value}\" }}"
                    ))
                };
                let only: String =
                    [("method", method), ("path", path)].into_iter().filter_map(only).collect();
                (NETWORK, format!("when {{ {}{ports} }}{only}", host.condition()))
            }
            Self::Tunnel(host) => (CONNECT, format!("when {{ {} }}", host.condition())),
            Self::HostPort(port) => (
                CONNECT,
                format!(
                    "when {{ context.input.host == \"localhost\" && context.input.port == {port} }}"
                ),
            ),
            Self::Read(path) | Self::Write(path) => {
                let exact = literal(path, &host_env.home);
                let below =
                    format!(" || context.input.path like \"{}/*\"", exact.replace('*', r"\*"));
                let below = if is_a_file { "" } else { &below };
                let actions = if matches!(self, Self::Read(_)) { READ } else { WRITE };
                (actions, format!("when {{ context.input.path == \"{exact}\"{below} }}"))
            }
            Self::Push(pattern) => {
                let prefix = if pattern.starts_with("refs/") { "" } else { "refs/heads/" };
                let condition = format!(
                    "context.input.ref like \"{prefix}{}\" && [\"create\", \"update\"].contains(context.input.operation)",
                    escaped(pattern)
                );
                (PUSH, format!("when {{ action == Box::Action::\"git:fetch\" || {condition} }}"))
            }
            Self::Remote(_) => {
                let Some(GitUrl { is_ssh, host, repository, .. }) = self.remote() else {
                    return String::new();
                };
                let repository = escaped(&repository);
                // The host of an SSH URL may be an alias, which rules do not see.
                let at_host = if is_ssh {
                    String::new()
                } else {
                    format!("context.input.host == \"{host}\" && ")
                };
                (FETCH, format!("when {{ {at_host}context.input.repository == \"{repository}\" }}"))
            }
            Self::Gh => (
                NETWORK,
                format!(
                    "when {{ context.input.port == 443 && {GH_HOSTS:?}.contains(context.input.host) }}"
                ),
            ),
            Self::Variable(_) | Self::Debugger(_) | Self::Gpu => return String::new(),
        };
        let id = escaped(&self.words(host_env).join(" "));
        let unmask = if is_a_file && matches!(self, Self::Read(_)) { " @unmask" } else { "" };
        format!(
            "@id(\"allow {id}\"){unmask}\npermit (principal, action in {actions}, resource)\n{conditions};\n"
        )
    }
}

fn requests(text: &str, method: Option<&str>) -> Result<Grant> {
    let url = text.strip_prefix("https://").or(text.strip_prefix("http://"));
    let url = url.map(|rest| rest.strip_suffix('/').filter(|it| !it.contains('/')).unwrap_or(rest));
    let text = url.unwrap_or(text);
    let (authority, path) = text.split_at(text.find('/').unwrap_or(text.len()));
    if path.contains(|c: char| c.is_control() || "?#".contains(c)) {
        return Err("write the path without a query, as in example.com/api/items".into());
    }
    if method
        .is_some_and(|it| it.is_empty() || !it.chars().all(|c| c.is_ascii_alphabetic() || c == '-'))
    {
        return Err("write one method, such as POST".into());
    }
    Ok(Grant::Requests {
        host: host(authority)?,
        method: method.map(str::to_ascii_uppercase),
        path: (!path.is_empty()).then(|| path.into()),
    })
}

fn host(text: &str) -> Result<Host> {
    let host: Host = text.parse().map_err(|cause| {
        format!(
            "{text:?} is no host: {cause}\n  fix: for a file or a folder, pass --read or --write"
        )
    })?;
    if is_closed(host.name()) {
        return Err(format!(
            "{host} is this machine, or a link-local or metadata address, which no permit opens\n  \
             fix: for a server on this machine, pass --host-port PORT"
        )
        .into());
    }
    Ok(host)
}

fn ref_pattern(text: &str) -> Result<String> {
    let is_in_no_ref = |c: char| c.is_control() || " ~^:?[\\".contains(c);
    if text.is_empty() || text.starts_with(['-', '+', '/']) || text.contains(is_in_no_ref) {
        return Err(
            "--push takes a branch or a pattern, such as main, 'agent/*' or 'refs/tags/v*'".into(),
        );
    }
    Ok(text.into())
}

fn variable(name: &str) -> Result<String> {
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Err(
            "--env takes only a variable's name, and passes the value that it has in your shell"
                .into(),
        );
    }
    if bulkhead_config::is_the_boxs_own(name) {
        return Err(format!("the box sets {name} itself, so yours cannot be passed in").into());
    }
    Ok(name.into())
}

fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_is_accepted_is_read_back_and_is_one_rule() {
        let host_env = HostEnv::from_environment().unwrap();
        let flags: [&[&str]; 10] = [
            &["--debugger"],
            &["--push"],
            &["--remote"],
            &[],
            &["--read"],
            &["--write"],
            &["--tunnel"],
            &["--host-port"],
            &["--env"],
            &["--method", "post"],
        ];
        let pieces = [
            "a", ".test", ":", "443", "22", "/", "~/", "*", "*.", "\"", "\\", "'", " ", ";", "é",
            "//",
        ];
        let mut random = fastrand::Rng::with_seed(20);
        let mut accepted = 0;
        for _ in 0..5000 {
            let value: String =
                (0..random.usize(1..5)).map(|_| random.choice(pieces).unwrap()).collect();
            let words = [random.choice(flags).unwrap(), &[&value]].concat();
            let Ok(grant) = Grant::parse(&words, &host_env) else { continue };
            accepted += 1;
            let typed = shlex::split(&grant.typed(&host_env)).unwrap();
            let typed: Vec<_> = typed.iter().map(String::as_str).collect();
            assert_eq!(Grant::parse(&typed, &host_env).unwrap(), grant);
            let rule = grant.rule(random.bool(), &host_env);
            let spans = bulkhead_policy_schema::statements(&rule);
            assert!(
                rule.is_empty() || spans.len() == 1 && spans[0].end == rule.len() - 1,
                "{rule}"
            );
        }
        assert!(accepted > 1000);
    }

    #[test]
    fn no_closed_address_can_be_granted() {
        let host_env = HostEnv::from_environment().unwrap();
        for host in
            ["169.254.169.254", "[::ffff:a9fe:a9fe]:22", "localhost:22", "127.0.0.1:22", "*"]
        {
            assert!(Grant::parse(&[host], &host_env).is_err(), "{host}");
            assert!(Grant::parse(&["--tunnel", host], &host_env).is_err(), "{host}");
        }
    }
}
