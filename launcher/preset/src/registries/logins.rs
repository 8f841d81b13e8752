//! Finds the passwords of registries, where each tool looks for them.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_proto::MASK;
use serde_json::Value;

use super::formats::Table;
use super::sources::Protocol;
use crate::host_files::variable;

/// It has no `Debug`, since it holds a secret.
pub(super) struct Login {
    pub protocol: Protocol,
    /// It is for this URL and all below it.
    pub url: String,
    /// The value of `Authorization` is these two.
    pub prefix: &'static str,
    pub secret: String,
}

pub(super) fn basic(protocol: Protocol, url: &str, user: &str, password: &str) -> Login {
    let secret = STANDARD.encode(format!("{user}:{password}"));
    Login { protocol, url: url.into(), prefix: "Basic ", secret }
}

/// A tree of settings, with a way to put the operator's variables into its values.
#[derive(Clone, Copy)]
pub(super) struct Settings<'a> {
    pub table: &'a Table,
    pub expand: &'a dyn Fn(&str) -> Option<String>,
}

impl<'a> Settings<'a> {
    fn text(self, key: &str) -> Option<String> {
        let value = self.table.get(key)?;
        (self.expand)(value.get(0).unwrap_or(value).as_str()?)
    }

    /// The tables to which the keys lead, through any lists.
    pub fn below(self, keys: &[&str]) -> Vec<Self> {
        let Some((first, rest)) = keys.split_first() else { return vec![self] };
        let Some(value) = self.table.get(*first) else { return Vec::new() };
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let tables = items.iter().filter_map(Value::as_object);
        tables.flat_map(|table| Self { table, ..self }.below(rest)).collect()
    }

    /// The tables in one table, with their names.
    fn named_in(self, key: &str) -> Vec<(&'a str, Self)> {
        let all = self.table.get(key).and_then(Value::as_object).into_iter().flatten();
        all.filter_map(|(name, it)| Some((name.as_str(), Self { table: it.as_object()?, ..self })))
            .collect()
    }

    /// In an `.npmrc` or a variable, each is named `//host/path/:_authToken` or the like.
    pub fn npm(self) -> Vec<Login> {
        let login = |key: &String| {
            let (scope, name) = key.split_at(key.rfind(':').map_or(0, |colon| colon + 1));
            let url = match scope.split_once("//") {
                Some((_, place)) => format!("https://{}", place.trim_end_matches(':')),
                None => self.text("registry")?,
            };
            let (prefix, secret) = match name {
                "_authToken" => ("Bearer ", self.text(key)?),
                "_auth" => ("Basic ", self.text(key)?),
                "_password" => {
                    let password =
                        String::from_utf8(STANDARD.decode(self.text(key)?).ok()?).ok()?;
                    let user = self.text(&format!("{scope}username"))?;
                    return Some(basic(Protocol::Npm, &url, &user, &password));
                }
                _ => return None,
            };
            Some(Login { protocol: Protocol::Npm, url, prefix, secret })
        };
        self.table.keys().filter_map(login).chain(self.yarn()).chain(self.bun()).collect()
    }

    /// Yarn has one for each scope, for each registry, and a default. One whose server is not named here goes nowhere,
    /// since the project may name a company's.
    fn yarn(self) -> Vec<Login> {
        let default =
            variable("YARN_NPM_REGISTRY_SERVER").or_else(|| self.text("npmRegistryServer"));
        let scopes = self.named_in("npmScopes").into_iter().filter_map(|(_, scope)| {
            Some((scope.text("npmRegistryServer").or_else(|| default.clone())?, scope))
        });
        let scopes: Vec<_> = scopes.collect();
        let inherited =
            scopes.iter().map(|(url, _)| url).chain(&default).map(|url| (url.clone(), self));
        let registries = self.named_in("npmRegistries").into_iter().map(|(url, registry)| {
            (if url.starts_with("//") { format!("https:{url}") } else { url.into() }, registry)
        });
        let login = |(url, settings): (String, Self)| {
            let (prefix, secret) = match settings.text("npmAuthToken") {
                Some(token) => ("Bearer ", token),
                None => {
                    let pair = settings.text("npmAuthIdent")?;
                    ("Basic ", if pair.contains(':') { STANDARD.encode(pair) } else { pair })
                }
            };
            Some(Login { protocol: Protocol::Npm, url, prefix, secret })
        };
        // Of two for one URL the later wins.
        inherited.chain(registries).chain(scopes.iter().cloned()).filter_map(login).collect()
    }

    /// Bun has one beside the URL of its default registry and of each scope.
    fn bun(self) -> Vec<Login> {
        let scopes = self.below(&["install"]).into_iter().flat_map(|it| it.named_in("scopes"));
        let login = |registry: Self| {
            let text = |key: &str| registry.text(key);
            let url = registry.text("url")?;
            match text("token") {
                Some(secret) => {
                    Some(Login { protocol: Protocol::Npm, url, prefix: "Bearer ", secret })
                }
                None => Some(basic(Protocol::Npm, &url, &text("username")?, &text("password")?)),
            }
        };
        scopes
            .map(|(_, scope)| scope)
            .chain(self.below(&["install", "registry"]))
            .filter_map(login)
            .collect()
    }

    /// uv takes the password of a named index from variables.
    pub fn uv(self) -> Vec<Login> {
        let in_file =
            self.below(&["index"]).into_iter().filter_map(|it| it.text("name").zip(it.text("url")));
        let lists =
            ["UV_DEFAULT_INDEX", "UV_INDEX"].map(|name| self.text(name).unwrap_or_default());
        let in_variables = lists
            .iter()
            .flat_map(|list| list.split_whitespace())
            .filter_map(|it| it.split_once('='));
        let login = |(name, url): (String, String)| {
            let start = format!("UV_INDEX_{}", variable_name(&name));
            let user = variable(&format!("{start}_USERNAME")).unwrap_or_default();
            Some(basic(Protocol::Python, &url, &user, &variable(&format!("{start}_PASSWORD"))?))
        };
        in_file
            .chain(in_variables.map(|(name, url)| (name.into(), url.into())))
            .filter_map(login)
            .collect()
    }

    /// A server's password belongs to the mirror or repository that has its id. One in braces is encrypted.
    pub fn maven(self) -> Vec<Login> {
        let places = [
            self.below(&["mirrors", "mirror"]),
            self.below(&["profiles", "profile", "repositories", "repository"]),
            self.below(&["profiles", "profile", "pluginRepositories", "pluginRepository"]),
        ];
        let servers = self.below(&["servers", "server"]);
        let login = |place: Self| {
            let id = place.text("id")?;
            let server = servers.iter().find(|it| it.text("id").as_ref() == Some(&id))?;
            let password = server.text("password").filter(|it| !it.starts_with('{'))?;
            Some(basic(Protocol::Maven, &place.text("url")?, &server.text("username")?, &password))
        };
        places.into_iter().flatten().filter_map(login).collect()
    }

    /// Cargo asks a private registry for nothing unless it has a token, so the box's `variables` get a placeholder.
    pub fn cargo(
        self,
        credentials: &Table,
        variables: &mut BTreeMap<String, String>,
    ) -> Vec<Login> {
        let in_file = self.named_in("registries").into_iter().filter_map(|(name, registry)| {
            let stored = || credentials.get("registries")?.get(name)?.get("token")?.as_str();
            let token = stored().map(String::from).or_else(|| registry.text("token"));
            Some((variable_name(name), registry.text("index")?, token))
        });
        let in_variables = self.table.keys().filter_map(|key| {
            let name = key.strip_prefix("CARGO_REGISTRIES_")?.strip_suffix("_INDEX")?;
            Some((name.into(), self.text(key)?, None))
        });
        let login = |(name, index, token): (String, String, Option<String>)| {
            let start = format!("CARGO_REGISTRIES_{name}");
            let secret = variable(&format!("{start}_TOKEN")).or(token)?;
            let url = index.strip_prefix("sparse+")?.into();
            variables.insert(format!("{start}_TOKEN"), MASK.into());
            variables.insert(format!("{start}_CREDENTIAL_PROVIDER"), "cargo:token".into());
            Some(Login { protocol: Protocol::Cargo, url, prefix: "", secret })
        };
        in_file.chain(in_variables).filter_map(login).collect()
    }
}

/// The user and password for each host of a `.netrc`. Its `default` is for no host in particular, and is left out.
pub(super) fn netrc(text: &str) -> BTreeMap<String, (String, String)> {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let mut words = lines.flat_map(str::split_whitespace).map(|word| word.trim_matches('"'));
    let mut hosts = BTreeMap::<String, (String, String)>::new();
    let mut host = None;
    while let Some(keyword) = words.next() {
        match keyword {
            "machine" => host = words.next().map(str::to_lowercase),
            "login" | "password" => {
                let Some((value, host)) = words.next().zip(host.clone()) else { continue };
                let (user, password) = hosts.entry(host).or_default();
                *(if keyword == "login" { user } else { password }) = value.into();
            }
            "account" => drop(words.next()),
            _ => host = None,
        }
    }
    hosts
}

fn variable_name(name: &str) -> String {
    name.to_uppercase().replace(|it: char| !it.is_ascii_alphanumeric(), "_")
}
