//! The models that a box can reach, and the keys that the gateway adds for them.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bulkhead_canonical::Destination;
use bulkhead_config::Config;
use serde_json::{Value, json};

use crate::catalog::{Agent, Endpoints, Key, Provider};
use crate::host_files::{TrustedPaths, variable};
use crate::overlay::PresetOverlay;
use crate::rules::{self, Host, Server};
use crate::state::AgentState;
use crate::{Result, quoting, shown};

/// The box's name for the host's loopback, since `localhost` is the box's own.
const LOCAL_MODEL: &str = "model.bulkhead.internal";
/// The Strands SDK's own default.
const DEFAULT_AWS_REGION: &str = "us-west-2";

pub(crate) struct Models {
    pub hosts: BTreeSet<Host>,
    pub uses_login: bool,
    /// If the agent cannot work because it has no key, a line that says so.
    pub lack: Option<String>,
}

/// Collects the models' hosts, and adds their credentials to the overlay.
struct ModelFinder<'a, 'g> {
    overlay: &'a mut PresetOverlay,
    trusted_paths: &'a TrustedPaths<'g>,
    config: &'a Config,
    hosts: BTreeSet<Host>,
}

pub(crate) fn add_to_overlay(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    config: &Config,
    agent: &Agent,
    state: Option<&AgentState<'_>>,
    all: &[Provider],
    is_the_operators_choice: bool,
) -> Result<Models> {
    let is_supported = |provider: &&Provider| {
        agent.providers.is_empty() || agent.providers.contains(&provider.name)
    };
    let providers: Vec<_> = all.iter().filter(is_supported).collect();
    let mut finder = ModelFinder { overlay, trusted_paths, config, hosts: BTreeSet::new() };
    let own = state.and_then(|state| Some((state, state.data.endpoints.as_ref()?)));
    let custom = own
        .map(|(state, endpoints)| finder.add_custom_providers(state, endpoints, &providers))
        .unwrap_or_default();
    for provider in providers.iter().filter(|provider| !custom.contains(&provider.name)) {
        finder.provider(provider, agent, state)?;
    }

    let has_key =
        !finder.overlay.egress.is_empty() || finder.hosts.iter().any(|host| finder.is_bound(host));
    let login = match state {
        Some(state) if !has_key => {
            state.data.login.as_ref().and_then(|login| Some((login, state.login(trusted_paths)?)))
        }
        _ => None,
    };
    let mut variables =
        providers.iter().flat_map(|provider| &provider.keys).map(|key| key.variable.as_str());
    let advised = variables.find(|name| name.ends_with("_API_KEY")).unwrap_or_default();
    if let Some((login, (path, content))) = &login {
        let named = providers.iter().filter(|provider| content.get(&provider.name).is_some());
        let urls = login
            .hosts
            .iter()
            .map(|host| format!("https://{host}"))
            .chain(named.map(|provider| provider.url.clone()));
        finder.hosts.extend(urls.filter_map(|url| Some(Server::of(&url)?.host)));
        let title = &agent.title;
        let path = shown(path, trusted_paths.host_env);
        finder.overlay.warnings.push(format!(
            "{title} uses your log-in, so the box, with every command in it, can read and renew {path}, whose real tokens \
             act as your account. With {advised} set, it would hold only a placeholder"
        ));
    }
    if finder.hosts.is_empty() && agent.uses_aws_profile && is_the_operators_choice {
        for provider in providers.iter().filter(|provider| provider.is_aws) {
            finder.add_aws_profile(provider);
        }
    }

    let ModelFinder { overlay, hosts, .. } = finder;
    overlay.rules += &rules::permit("preset_model", &hosts, "");
    let lack = (hosts.is_empty() && config.routes.is_empty() && !agent.needs_no_model).then(|| {
        let other = if providers.len() > 1 { " or another provider's key" } else { "" };
        let can_log_in = state.is_some_and(|state| state.data.login.is_some());
        let program = if can_log_in { agent.programs.first() } else { None };
        let login =
            program.map(|program| format!(", or log in by running `{program}` outside the box"));
        let profile = (agent.uses_aws_profile && !is_the_operators_choice)
            .then(|| format!(", or pass `--preset {}` to use your AWS profile", agent.name));
        let otherwise = login.or(profile).unwrap_or_default();
        format!("{} needs a key: set {advised}{other} in your environment{otherwise}", agent.title)
    });
    Ok(Models { hosts, uses_login: login.is_some(), lack })
}

impl ModelFinder<'_, '_> {
    fn provider(
        &mut self,
        provider: &Provider,
        agent: &Agent,
        state: Option<&AgentState<'_>>,
    ) -> Result<()> {
        let key = provider.keys.iter().find(|key| variable(&key.variable).is_some());
        let setting = state.and_then(|state| state.url_of(self.trusted_paths, &provider.name));
        let uses_variable = !agent.ignores_url_variables && setting.is_none();
        let name = if uses_variable { provider.url_variable.as_ref() } else { None };
        let named = name.and_then(|name| Some((name, variable(name)?)));
        let has_custom_url = setting.is_some() || named.is_some();
        let url = named
            .as_ref()
            .map(|(_, url)| url.clone())
            .or(setting)
            .unwrap_or_else(|| default_url(provider));
        let server =
            match (Server::of(&url), &named) {
                (Some(server), _) => server,
                (None, Some((name, _))) => return Err(format!(
                    "{name} is not an http or https URL without a password; correct it or unset it"
                )
                .into()),
                (None, None) => return Ok(()),
            };
        if key.is_none() && !has_custom_url && !self.is_bound(&server.host) {
            return Ok(());
        }
        self.overlay.pass(&provider.pass);
        if provider.is_aws {
            self.overlay.env.insert("AWS_REGION".into(), aws_region());
        }
        match named {
            Some((name, url)) if server.host.is_loopback() => {
                self.add_local_model(name, &url, &server, key)?
            }
            named => {
                if let Some((name, url)) = named {
                    self.overlay.env.insert(name.clone(), url);
                }
                self.add(&provider.name, server, key);
            }
        }
        Ok(())
    }

    /// Adds the custom providers in the operator's settings for the agent, and returns their
    /// names.
    fn add_custom_providers(
        &mut self,
        state: &AgentState<'_>,
        fields: &Endpoints,
        providers: &[&Provider],
    ) -> Vec<String> {
        let settings =
            self.trusted_paths.settings(&state.outside.join(&fields.file)).unwrap_or_default();
        let mut names = Vec::new();
        for (name, endpoint) in
            settings.get(&fields.table).and_then(Value::as_object).into_iter().flatten()
        {
            let text = |field: &str| endpoint.get(field).and_then(Value::as_str);
            let Some(server) = text(&fields.url).and_then(Server::of) else { continue };
            let header = text(&fields.kind).and_then(|kind| fields.headers.get(kind)).cloned();
            let named = text(&fields.key)
                .map(|key| key.trim_start_matches(['$', '{']).trim_end_matches('}'));
            let own = named.map(|variable| Key { variable: variable.into(), header });
            let default_keys = providers
                .iter()
                .filter(|provider| provider.name == *name)
                .flat_map(|provider| &provider.keys);
            let key = own.iter().chain(default_keys).find(|key| {
                !key.variable.contains(['=', '\0']) && variable(&key.variable).is_some()
            });
            // A provider whose key is in a variable that is not set cannot be in use.
            if key.is_none()
                && text(&fields.key).is_some_and(crate::secrets::names_a_variable)
                && !self.is_bound(&server.host)
            {
                continue;
            }
            names.push(name.clone());
            self.add(name, server, key);
        }
        names
    }

    fn add(&mut self, name: &str, server: Server, key: Option<&Key>) {
        let host = &server.host;
        if host.is_loopback() {
            return self.overlay.warnings.push(format!(
                "the model {name} is at {host}, which in the box is the box itself. Give it a name in the agent's \
                 settings, and pass --map-host NAME=127.0.0.1"
            ));
        }
        match key {
            Some(key) if server.is_plain => self.withhold(key, host),
            Some(key) if !self.hosts.contains(host) => {
                let reference = format!("env://{}", key.variable);
                // A provider's clients differ in which header they send, even from one version to the next.
                let secret = match &key.header {
                    Some(header) => {
                        json!({ "ref": reference, "header": header, "or_bearer": true })
                    }
                    None => json!({ "ref": reference }),
                };
                self.bind(host, secret);
            }
            _ => {}
        }
        self.hosts.insert(server.host);
    }

    /// Adds a model that runs on this machine, such as Ollama, under the name `LOCAL_MODEL`.
    fn add_local_model(
        &mut self,
        name: &str,
        url: &str,
        server: &Server,
        key: Option<&Key>,
    ) -> Result<()> {
        let host = &server.host;
        let port = host.port();
        if !server.is_plain {
            return Err(format!(
                "{name} names {host}, which in the box is the box itself; use a name in its certificate, with --map-host NAME=127.0.0.1"
            )
            .into());
        }
        let path = url.parse::<http::Uri>()?.path().trim_end_matches('/').to_owned();
        let url = format!("http://{LOCAL_MODEL}:{port}{path}");
        let ip = host.name().parse().unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST));
        self.overlay.hosts.insert(LOCAL_MODEL.into(), SocketAddr::new(ip, port).to_string());
        if let Some(server) = Server::of(&url) {
            self.hosts.insert(server.host);
        }
        self.overlay.env.insert(name.into(), url);
        if let Some(key) = key {
            self.withhold(key, host);
        }
        Ok(())
    }

    /// Gives the box a dummy in place of a key that would travel over plain HTTP. A client will
    /// not start without some key, and a local model accepts any.
    fn withhold(&mut self, key: &Key, host: &Host) {
        self.overlay.env.insert(key.variable.clone(), "withheld-by-bulkhead".into());
        self.overlay.warnings.push(format!(
            "{} is not sent to {host}, which is reached by plain HTTP",
            key.variable
        ));
    }

    fn add_aws_profile(&mut self, provider: &Provider) {
        let named =
            provider.url_variable.as_ref().and_then(|name| Some((name.clone(), variable(name)?)));
        let server = Server::of(
            &named.as_ref().map_or_else(|| default_url(provider), |(_, url)| url.clone()),
        );
        let Some(server) = server else { return };
        if !self.trusted_paths.path("~/.aws/credentials").exists() {
            return;
        }
        let profile = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
        self.overlay.env.extend(named.into_iter().chain([("AWS_REGION".into(), aws_region())]));
        self.bind(&server.host, json!({ "ref": format!("aws://{profile}") }));
        self.hosts.insert(server.host);
    }

    fn bind(&mut self, host: &Host, secret: Value) {
        let label = format!("preset-{}", self.overlay.egress.len() + 1);
        self.overlay
            .egress
            .insert(label, json!({ "destinations": [host.to_string()], "secret": secret }));
    }

    /// Whether the config has a credential of its own for this host.
    fn is_bound(&self, host: &Host) -> bool {
        let mut destinations = self.config.routes.iter().flat_map(|route| &route.destinations);
        destinations.any(|text| {
            text.parse::<Destination>().is_ok_and(|destination| destination.has_host(host.name()))
        })
    }
}

fn default_url(provider: &Provider) -> String {
    quoting::expand(&provider.url, |_| Some(aws_region())).unwrap_or_default()
}

fn aws_region() -> String {
    variable("AWS_REGION")
        .or_else(|| variable("AWS_DEFAULT_REGION"))
        .unwrap_or_else(|| DEFAULT_AWS_REGION.into())
}
