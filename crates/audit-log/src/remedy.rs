//! The narrowest `bulkhead allow` command for a refusal. A person may paste it, so an agent's text in it is quoted.

use bulkhead_proto::address::is_closed;
use bulkhead_proto::text::printable;

/// A longer resource may have been cut.
const MAX_RESOURCE_BYTES: usize = 512;

/// Why a request was refused, if a grant can mend that.
#[derive(Clone, Copy, PartialEq)]
pub enum Lack {
    Permit,
    /// The file is masked.
    Unmasking,
    /// The client does not speak HTTP.
    Tunnel,
}

/// `action` and `resource` are as the log has them.
pub fn allow_command(
    lack: Lack,
    action: &str,
    resource: &str,
    method: Option<&str>,
) -> Option<String> {
    if resource.len() > MAX_RESOURCE_BYTES
        || resource.contains('\\')
        || printable(resource) != resource
    {
        return None;
    }
    let (flag, word) = match (action, method) {
        ("fs:read", _) => ("--read ".into(), resource.into()),
        ("fs:write" | "fs:move" | "fs:delete", _) if lack == Lack::Permit => {
            ("--write ".into(), resource.into())
        }
        ("net:connect", _) if lack == Lack::Tunnel => ("--tunnel ".into(), server(resource, &[])?),
        ("net:connect", _) => (String::new(), server(resource, &["80", "443"])?),
        ("http:request", Some(method)) => {
            let (authority, path) = resource.split_once('/')?;
            (
                format!("--method {} ", quoted(method)),
                format!("{}/{path}", server(authority, &["443"])?),
            )
        }
        ("git:push", _) => ("--push ".into(), push_pattern(resource)?.into()),
        _ => return None,
    };
    (!word.starts_with('-')).then(|| format!("bulkhead allow {flag}{}", quoted(&word)))
}

/// What `--push` takes for the resource of a `git:push`. No grant permits a forced push or a deletion.
pub fn push_pattern(resource: &str) -> Option<&str> {
    let (rest, name) = resource.rsplit_once(' ')?;
    let branch = name.strip_prefix("refs/heads/").filter(|it| !it.starts_with("refs/"));
    let can_be_granted = rest.ends_with(" create") || rest.ends_with(" update");
    (can_be_granted && !name.contains('*')).then_some(branch.unwrap_or(name))
}

/// `host:port`, or only the host if its port is one of `usual`.
fn server(authority: &str, usual: &[&str]) -> Option<String> {
    let (host, port) = authority.rsplit_once(':')?;
    let can_be_granted = !is_closed(host.trim_matches(['[', ']'])) && !host.contains('*');
    can_be_granted.then(|| if usual.contains(&port) { host } else { authority }.into())
}

fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "~/._-:@%+".contains(c);
    if word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_narrow_and_quoted_and_no_closed_address_gets_one() {
        let command =
            |action, resource, method| allow_command(Lack::Permit, action, resource, method);
        for (action, resource, method, expected) in [
            ("net:connect", "a.test:443", None, "a.test"),
            ("net:connect", "a.test:8080", None, "a.test:8080"),
            ("http:request", "a.test:443/$(x)'", Some("POST"), r"--method POST 'a.test/$(x)'\'''"),
            ("fs:write", "~/a b", None, "--write '~/a b'"),
            ("git:push", "a.test/b update refs/heads/$x", None, "--push '$x'"),
            ("git:push", "a.test/b create refs/tags/v1", None, "--push refs/tags/v1"),
            ("git:push", "a.test/b create refs/heads/refs/x", None, "--push refs/heads/refs/x"),
        ] {
            assert_eq!(
                command(action, resource, method),
                Some(format!("bulkhead allow {expected}"))
            );
        }
        for closed in
            ["169.254.169.254:80", "[fd00:ec2::254]:80", "localhost:1", "*.test:443", "-x:443"]
        {
            assert_eq!(command("net:connect", closed, None), None, "{closed}");
        }
        assert_eq!(command("git:push", "a.test/b force refs/heads/main", None), None);
        assert_eq!(command("fs:read", "~/\u{1b}[2J", None), None);
    }
}
