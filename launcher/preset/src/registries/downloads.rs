//! Permits downloads from the operator's registries, and tells the gateway which of them get a password.
//!
//! A registry's password often opens more than its packages: the account's other tokens, or a whole code host's API.
//! So it goes only with requests whose path has the shape of a download in the registry's protocol.

use std::collections::BTreeMap;

use bulkhead_config::{Hidden, Route};

use super::copy::Found;
use super::logins::{self, Login};
use super::sources::Protocol;
use crate::overlay::PresetOverlay;
use crate::rules::{self, Server};

/// A character of a name. It is never `;` or an escaped slash, with which a server could read the path differently.
const C: &str = r"(?:[\w.+~!-]|%2B|%21)";
/// Only their scoped packages can be private. The others come without a password, and so compressed.
const PUBLIC_NPM: [&str; 2] = ["registry.npmjs.org", "registry.yarnpkg.com"];

pub(super) fn add_to_overlay(overlay: &mut PresetOverlay, found: &Found, netrc: &str) {
    let parse = |url: &str| Server::of(url).filter(|server| !server.host.is_loopback());
    let logins: Vec<_> = found.logins.iter().filter_map(|it| Some((parse(&it.url)?, it))).collect();
    let named: Vec<_> = found
        .registries
        .iter()
        .filter_map(|(protocol, url)| Some((*protocol, parse(url)?)))
        .collect();
    let netrc = logins::netrc(netrc);

    let mut permitted = BTreeMap::new();
    let mut permit = |protocol: Protocol, Server { host, path, .. }: &Server| {
        // The others may keep their files anywhere on the host.
        let is_self_contained =
            matches!(protocol, Protocol::Files | Protocol::Go | Protocol::Maven);
        let path = if is_self_contained { path.clone() } else { String::new() };
        let server = Server { host: host.clone(), is_plain: false, path: path.clone() };
        permitted.insert((host.clone(), path), server);
    };
    for (protocol, registry) in &named {
        permit(*protocol, registry);
        let covering = logins
            .iter()
            .filter(|(scope, login)| login.protocol == *protocol && covers(scope, registry));
        // Of two for one URL the later wins, as the user's own file does over the machine's.
        let own = covering.max_by_key(|(scope, _)| scope.path.len());
        let is_public = PUBLIC_NPM.contains(&registry.host.name());
        if let Some((scope, login)) = own {
            overlay.routes.extend(route(registry, login, &scope.path, is_public));
        } else if let Some((user, password)) = netrc.get(registry.host.name())
            && [Protocol::Go, Protocol::Maven, Protocol::Python].contains(protocol)
        {
            let login = logins::basic(*protocol, "", user, password);
            overlay.routes.extend(route(registry, &login, "", false));
        }
    }
    // A project's own `.npmrc` often names the registry, and the user's has only the token.
    for (scope, login) in logins.iter().rev().filter(|(_, it)| it.protocol == Protocol::Npm) {
        permit(Protocol::Npm, scope);
        // At these two places a name with no scope may be a page of the account's, as Artifactory's `auth` is.
        let is_above_registries = scope.path.is_empty() || scope.path.ends_with("/api/npm");
        overlay.routes.extend(route(scope, login, &scope.path, is_above_registries));
    }
    for (number, route) in overlay.routes.iter_mut().enumerate() {
        route.name = format!("egress.registry-{}", number + 1);
    }
    let permitted: Vec<_> = permitted.into_values().collect();
    overlay.rules += &rules::permit_paths("preset_mirror", &permitted, rules::DOWNLOADS_ONLY);
}

fn covers(scope: &Server, registry: &Server) -> bool {
    scope.host == registry.host
        && format!("{}/", registry.path).starts_with(&format!("{}/", scope.path))
}

/// `scope` is the path below which the tool would send the password. No password travels without TLS.
fn route(registry: &Server, login: &Login, scope: &str, is_scoped_only: bool) -> Option<Route> {
    let secret = login.secret.trim();
    if registry.is_plain || secret.is_empty() || !secret.chars().all(|it| matches!(it, ' '..='~')) {
        return None;
    }
    let paths = paths(login.protocol, &registry.path, scope, is_scoped_only)?;
    let destination = registry.host.with_port();
    Some(Route::for_downloads(destination, paths, login.prefix, Hidden(secret.into())))
}

/// A regular expression for the whole path of a download.
fn paths(protocol: Protocol, registry: &str, scope: &str, is_scoped_only: bool) -> Option<String> {
    let beside = |ends: &[&str]| {
        regex::escape(ends.iter().find_map(|end| registry.strip_suffix(end)).unwrap_or(registry))
    };
    let (base, scope) = (regex::escape(registry), regex::escape(scope));
    let folders = format!("(?:/(?:{C}|@)+)*");
    Some(match protocol {
        Protocol::Files => return None,
        Protocol::Cargo => format!(
            r"{base}/(?:config\.json|(?:1|2|3/{C}|{C}{{2}}/{C}{{2}})/{C}+)|{}{folders}/(?:\d+\.\d+\.{C}+/download|{C}+\.crate)",
            beside(&["/index"])
        ),
        Protocol::Go => {
            format!(r"{base}(?:(?:/{C}+)+/(?:@latest|@v/{C}+)|/sumdb/{C}+\.{C}+(?:/(?:{C}|@)+)+)")
        }
        Protocol::Maven => format!(
            r"{base}{folders}/(?:maven-metadata\.xml|{C}+-{C}+\.(?:aar|exe|jar|klib|module|pom|tar\.gz|war|zip))(?:\.(?:asc|md5|sha1|sha256|sha512))?"
        ),
        Protocol::Npm => {
            let scoped = format!("(?:@|%40){C}+(?:/|%2F){C}+");
            let name = if is_scoped_only {
                scoped.clone()
            } else {
                format!("(?:{scoped}|[a-zA-Z0-9]{C}*)")
            };
            // Corepack asks for one version, and GitHub's registry has `download`.
            let versioned =
                if is_scoped_only { scoped.clone() } else { format!("(?:{scoped}|npm|pnpm|yarn)") };
            format!(
                r"{base}/(?:{name}|{versioned}/(?:latest|\d{C}*)|download/{scoped}/\d{C}*/[0-9a-f]+)|{scope}{folders}/{name}/-/(?:@{C}+/)?{C}+-\d+\.\d+\.{C}+\.tgz"
            )
        }
        // A wheel may lie anywhere. Other archives could be a code host's, unless they lie beside the index.
        Protocol::Python => format!(
            r"{base}/(?:{C}+/?)?|(?:{folders}/{C}+\.whl|(?:{}|{folders}/pypi/download){folders}/{C}+-\d{C}*\.(?:tar\.gz|zip))(?:\.metadata)?",
            beside(&["/simple", "/+simple"])
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_goes_with_packages_and_not_with_the_accounts_pages() {
        let cases: [(_, _, &[&str], &[&str]); 6] = [
            (
                Protocol::Npm,
                "/artifactory/api/npm/all",
                &[
                    "~/tides",
                    "~/@corp%2Ftides",
                    "~/pnpm/10.0.0",
                    "~/tides/-/tides-1.0.0.tgz",
                    "/p/1/@c/t/-/@c/t-1.0.0.tgz",
                ],
                &[
                    "~/auth/1",
                    "~/-/npm/v1/tokens",
                    "/artifactory/api/npm/auth",
                    "/g/p/-/archive/v1/p-1.0.0.tgz",
                    "/key;/t/-/t-1.0.0.tgz",
                ],
            ),
            (
                Protocol::Npm,
                "",
                &["/download/@corp/tides/1.0.0/0af3"],
                &["/-/whoami", "/api/v4/user", "/a%2Fb"],
            ),
            (
                Protocol::Python,
                "/api/v4/groups/1/-/packages/pypi/simple",
                &[
                    "~/",
                    "~/tides/",
                    "/api/v4/groups/1/-/packages/pypi/files/0a/tides-1.0.tar.gz",
                    "/a/t-1-py3-none-any.whl.metadata",
                ],
                &["/api/v4/groups/1/variables", "/g/p/-/archive/v1/p-1.0.tar.gz"],
            ),
            (
                Protocol::Go,
                "/go",
                &["~/corp.test/%21tides/@v/list", "~/sumdb/sum.golang.org/supported"],
                &["~/settings", "/a/@v/list"],
            ),
            (
                Protocol::Maven,
                "/artifactory",
                &["~/corp/tides/1/tides-1.pom", "~/corp/maven-metadata.xml.sha1"],
                &["~/api/security/apiKey", "~/api/security/apiKey;a-1.jar", "~/settings.xml"],
            ),
            (
                Protocol::Cargo,
                "/c/index",
                &["~/config.json", "~/ti/de/tides", "/c/v1/crates/tides/1.0.0/download"],
                &["/c/api/v1/me/tokens", "~/me"],
            ),
        ];
        for (protocol, base, downloads, others) in cases {
            let pattern = format!("(?-u)^(?:{})$", paths(protocol, base, "", false).unwrap());
            let pattern = regex::bytes::Regex::new(&pattern).unwrap();
            for path in downloads.iter().chain(others) {
                let is_match = pattern.is_match(path.replace('~', base).as_bytes());
                assert_eq!(is_match, downloads.contains(path), "{path}");
            }
        }
    }
}
