//! The models that a box can reach, and the keys that the gateway adds for them.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bulkhead_canonical::Destination;
use bulkhead_config::Config;
use serde_json::{Value, json};

use crate::catalog::{Agent, Endpoints, Key, Provider};
use crate::ground::{Ground, variable};
use crate::offer::Offer;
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
    /// Why the agent could not work, in one line.
    pub lack: Option<String>,
}

struct Finder<'a, 'g> {
    offer: &'a mut Offer,
    ground: &'a Ground<'g>,
    config: &'a Config,
    hosts: BTreeSet<Host>,
}

pub(crate) fn offer(
    offer: &mut Offer,
    ground: &Ground<'_>,
    config: &Config,
    agent: &Agent,
    state: Option<&AgentState<'_>>,
    all: &[Provider],
    is_the_operators_choice: bool,
) -> Result<Models> {
    let is_its = |provider: &&Provider| {
        agent.providers.is_empty() || agent.providers.contains(&provider.name)
    };
    let providers: Vec<_> = all.iter().filter(is_its).collect();
    let mut finder = Finder { offer, ground, config, hosts: BTreeSet::new() };
    let own = state.and_then(|state| Some((state, state.data.endpoints.as_ref()?)));
    let moved = own
        .map(|(state, endpoints)| finder.own_endpoints(state, endpoints, &providers))
        .unwrap_or_default();
    for provider in providers.iter().filter(|provider| !moved.contains(&provider.name)) {
        finder.provider(provider, agent, state)?;
    }

    let has_key =
        !finder.offer.egress.is_empty() || finder.hosts.iter().any(|host| finder.is_bound(host));
    let login =
        state.filter(|_| !has_key).and_then(|state| Some((state, state.data.login.as_ref()?)));
    let login = login.and_then(|(state, login)| Some((login, state.login(ground)?)));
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
        let (title, path) = (&agent.title, shown(path, ground.operator));
        finder.offer.warnings.push(format!(
            "{title} uses your log-in, so the box, with every command in it, can read and renew {path}, whose real tokens \
             act as your account. With {advised} set, it would hold only a placeholder"
        ));
    }
    if finder.hosts.is_empty() && agent.uses_aws_profile && is_the_operators_choice {
        providers
            .iter()
            .filter(|provider| provider.is_aws)
            .for_each(|provider| finder.aws_profile(provider));
    }

    let Finder { offer, hosts, .. } = finder;
    offer.rules += &rules::permit("preset_model", &hosts, "");
    let lack = (hosts.is_empty() && config.routes.is_empty() && !agent.needs_no_model).then(|| {
        let other = if providers.len() > 1 { " or another provider's key" } else { "" };
        let program = agent
            .programs
            .first()
            .filter(|_| state.is_some_and(|state| state.data.login.is_some()));
        let login =
            program.map(|program| format!(", or log in by running `{program}` outside the box"));
        let profile = (agent.uses_aws_profile && !is_the_operators_choice)
            .then(|| format!(", or pass `--preset {}` to use your AWS profile", agent.name));
        let otherwise = login.or(profile).unwrap_or_default();
        format!("{} needs a key: set {advised}{other} in your environment{otherwise}", agent.title)
    });
    Ok(Models { hosts, uses_login: login.is_some(), lack })
}

impl Finder<'_, '_> {
    fn provider(
        &mut self,
        provider: &Provider,
        agent: &Agent,
        state: Option<&AgentState<'_>>,
    ) -> Result<()> {
        let key = provider.keys.iter().find(|key| variable(&key.variable).is_some());
        let setting = state.and_then(|state| state.url_of(self.ground, &provider.name));
        let name = provider
            .url_variable
            .as_ref()
            .filter(|_| !agent.ignores_url_variables && setting.is_none());
        let named = name.and_then(|name| Some((name, variable(name)?)));
        let is_moved = setting.is_some() || named.is_some();
        let url = named
            .as_ref()
            .map(|(_, url)| url.clone())
            .or(setting)
            .unwrap_or_else(|| usual_url(provider));
        let server =
            match (Server::of(&url), &named) {
                (Some(server), _) => server,
                (None, Some((name, _))) => return Err(format!(
                    "{name} is not an http or https URL without a password; correct it or unset it"
                )
                .into()),
                (None, None) => return Ok(()),
            };
        if key.is_none() && !is_moved && !self.is_bound(&server.host) {
            return Ok(());
        }
        self.offer.pass(&provider.pass);
        if provider.is_aws {
            self.offer.env.insert("AWS_REGION".into(), aws_region());
        }
        match named {
            Some((name, url)) if server.host.is_loopback() => {
                self.local(name, &url, &server, key)?
            }
            named => {
                self.offer.env.extend(named.map(|(name, url)| (name.clone(), url)));
                self.add(&provider.name, server, key);
            }
        }
        Ok(())
    }

    /// Returns the names that the operator's settings define.
    fn own_endpoints(
        &mut self,
        state: &AgentState<'_>,
        fields: &Endpoints,
        providers: &[&Provider],
    ) -> Vec<String> {
        let settings = self.ground.settings(&state.outside.join(&fields.file)).unwrap_or_default();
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
            let usual = providers
                .iter()
                .filter(|provider| provider.name == *name)
                .flat_map(|provider| &provider.keys);
            let key = own.iter().chain(usual).find(|key| {
                !key.variable.contains(['=', '\0']) && variable(&key.variable).is_some()
            });
            // It names a variable that is not set, so it cannot be in use.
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
            return self.offer.warnings.push(format!(
                "the model {name} is at {host}, which in the box is the box itself. Give it a name in the agent's \
                 settings, and pass --map-host NAME=127.0.0.1"
            ));
        }
        match key {
            Some(key) if server.is_plain => self.withhold(key, host),
            Some(key) if !self.hosts.contains(host) => {
                let reference = format!("env://{}", key.variable);
                // A provider's clients differ in this, even from one version to the next.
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

    /// A model on this machine, such as Ollama.
    fn local(&mut self, name: &str, url: &str, server: &Server, key: Option<&Key>) -> Result<()> {
        let (host, port) = (&server.host, server.host.port());
        if !server.is_plain {
            return Err(format!(
                "{name} names {host}, which in the box is the box itself; use a name in its certificate, with --map-host NAME=127.0.0.1"
            )
            .into());
        }
        let path = url.parse::<http::Uri>()?.path().trim_end_matches('/').to_owned();
        let url = format!("http://{LOCAL_MODEL}:{port}{path}");
        let ip = host.name().parse().unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST));
        self.offer.hosts.insert(LOCAL_MODEL.into(), SocketAddr::new(ip, port).to_string());
        self.hosts.extend(Server::of(&url).map(|server| server.host));
        self.offer.env.insert(name.into(), url);
        key.inspect(|key| self.withhold(key, host));
        Ok(())
    }

    /// A client will not start without some key, and a local model takes any.
    fn withhold(&mut self, key: &Key, host: &Host) {
        self.offer.env.insert(key.variable.clone(), "withheld-by-bulkhead".into());
        self.offer.warnings.push(format!(
            "{} is not sent to {host}, which is reached by plain HTTP",
            key.variable
        ));
    }

    fn aws_profile(&mut self, provider: &Provider) {
        let named =
            provider.url_variable.as_ref().and_then(|name| Some((name.clone(), variable(name)?)));
        let server =
            Server::of(&named.as_ref().map_or_else(|| usual_url(provider), |(_, url)| url.clone()));
        let Some(server) = server.filter(|_| self.ground.path("~/.aws/credentials").exists())
        else {
            return;
        };
        let profile = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
        self.offer.env.extend(named.into_iter().chain([("AWS_REGION".into(), aws_region())]));
        self.bind(&server.host, json!({ "ref": format!("aws://{profile}") }));
        self.hosts.insert(server.host);
    }

    fn bind(&mut self, host: &Host, secret: Value) {
        let label = format!("preset-{}", self.offer.egress.len() + 1);
        self.offer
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

fn usual_url(provider: &Provider) -> String {
    quoting::expand(&provider.url, |_| Some(aws_region())).unwrap_or_default()
}

fn aws_region() -> String {
    variable("AWS_REGION")
        .or_else(|| variable("AWS_DEFAULT_REGION"))
        .unwrap_or_else(|| DEFAULT_AWS_REGION.into())
}
