//! The models that a box can reach, and the credentials that the gateway adds for them.
//!
//! INVARIANT: a setting that chooses where prompts go is honoured, or the agent does not start.

mod clouds;
mod custom;
mod routes;
mod stored;

use std::collections::BTreeSet;

use bulkhead_canonical::Destination;
use bulkhead_config::{Config, Hidden, SecretSource};
use serde_json::Value;

use crate::catalog::{Agent, Key, Provider};
use crate::contents::Substitutions;
use crate::host_files::{TrustedPaths, variable};
use crate::overlay::PresetOverlay;
use crate::rules::{self, Host, Server};
use crate::state::{AgentState, flag_value};
use crate::variables::Variables;
use crate::{Result, shown};

#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub trusted_paths: &'a TrustedPaths<'a>,
    pub config: &'a Config,
    pub agent: &'a Agent,
    pub state: Option<&'a AgentState<'a>>,
    pub variables: &'a Variables,
}

pub(crate) struct Models {
    pub hosts: BTreeSet<Host>,
    pub substitutions: Substitutions,
    /// If the agent cannot work, as when it has no key, a line that says so.
    pub lack: Option<String>,
}

/// A provider's secret, wherever the operator keeps it.
struct Credential {
    /// The box's variable for its placeholder.
    variable: String,
    /// Its header, if that is not `Authorization`.
    header: Option<String>,
    source: SecretSource,
    placeholder_prefix: Option<String>,
    /// The only places that get it. With none, the provider's whole host does.
    only_for: Vec<Server>,
}

/// Collects the models' hosts, and adds their credentials to the overlay.
struct ModelFinder<'a> {
    overlay: &'a mut PresetOverlay,
    inputs: Inputs<'a>,
    /// The hosts on which every path is permitted.
    hosts: BTreeSet<Host>,
    /// The places on other hosts that are permitted.
    paths: Vec<Server>,
    /// Where a credential goes, with its variable.
    bound: Vec<(Destination, String)>,
    /// The providers that the box can use.
    reached: BTreeSet<String>,
    substitutions: Substitutions,
}

/// `words` is the agent's command.
pub(crate) fn add_to_overlay(
    overlay: &mut PresetOverlay,
    inputs: Inputs<'_>,
    all: &[Provider],
    words: &[String],
    is_the_operators_choice: bool,
) -> Result<Models> {
    let Inputs { agent, config, variables, .. } = inputs;
    let is_its = |it: &&Provider| {
        agent.providers.contains(&it.name) || agent.providers.is_empty() && it.switch.is_none()
    };
    let switched = all
        .iter()
        .filter(is_its)
        .find(|it| it.switch.as_ref().is_some_and(|name| variables.is_on(name)));
    let usual = || all.iter().filter(is_its).filter(|it| it.switch.is_none()).collect();
    let providers: Vec<_> = switched.map_or_else(usual, |provider| vec![provider]);
    let mut finder = ModelFinder {
        overlay,
        inputs,
        hosts: BTreeSet::new(),
        paths: Vec::new(),
        bound: Vec::new(),
        reached: BTreeSet::new(),
        substitutions: Substitutions::default(),
    };
    finder.add_custom_providers(&providers)?;
    for provider in &providers {
        if !finder.reached.contains(&provider.name) {
            finder.add_provider(provider, provider.switch.is_some())?;
        }
    }
    if finder.reached.is_empty() && agent.uses_aws_profile && is_the_operators_choice {
        for provider in providers.iter().filter(|provider| provider.cloud.is_some()) {
            finder.add_provider(provider, true)?;
        }
    }
    finder.finish_stored_secrets(all);

    let mut lack = finder.refused_variable().or_else(|| finder.untrusted_choice());
    let unreached = finder.unreached_choice(words);
    // A credential in the config may be for that model, or for something else.
    if config.routes.is_empty() {
        lack =
            lack.or(unreached).or_else(|| finder.missing_key(&providers, is_the_operators_choice));
    } else {
        finder.overlay.warnings.extend(unreached);
    }
    let ModelFinder { overlay, mut hosts, paths, substitutions, .. } = finder;
    overlay.rules += &rules::permit("preset_model", &hosts, "");
    overlay.rules += &rules::permit_paths("preset_model_paths", &paths, "");
    hosts.extend(paths.into_iter().map(|server| server.host));
    Ok(Models { hosts, substitutions, lack })
}

impl ModelFinder<'_> {
    /// With `uses_the_cloud`, a provider that has no key gets the operator's credentials for its cloud.
    fn add_provider(&mut self, provider: &Provider, uses_the_cloud: bool) -> Result<()> {
        let Inputs { agent, state, variables, .. } = self.inputs;
        let setting = state.and_then(|state| state.url_of(&provider.name));
        let name = provider
            .url_variable
            .as_ref()
            .filter(|_| !agent.ignores_url_variables && setting.is_none());
        let named = name.and_then(|name| Some((name, variables.get(name)?)));
        let custom_url = named.as_ref().map(|(_, url)| url.clone()).or(setting);
        let Some(server) =
            Server::of(&custom_url.clone().unwrap_or_else(|| self.default_url(provider)))
        else {
            let place =
                named.map_or(format!("the URL of {}", provider.name), |(name, _)| name.clone());
            return Err(format!(
                "{place} is not an http or https URL without a password; correct it or unset it"
            )
            .into());
        };

        let gateway_key = provider
            .gateway
            .as_ref()
            .filter(|(switch, _)| variables.is_on(switch))
            .map(|(_, key)| key);
        let keys = gateway_key.map_or(provider.keys.as_slice(), std::slice::from_ref);
        let mut credential = keys.iter().find_map(|key| self.key_in_a_variable(key));
        let is_bound = self.is_bound(&server.host);
        if credential.is_none() && !is_bound {
            credential = match provider.cloud {
                Some(cloud) if uses_the_cloud && gateway_key.is_none() => {
                    self.cloud_credential(cloud, provider, &server)?
                }
                _ => self.stored_credential(
                    &provider.name,
                    header_of(provider),
                    &server,
                    custom_url.is_some(),
                )?,
            };
        }
        if credential.is_none() && custom_url.is_none() && !is_bound {
            return Ok(());
        }

        self.overlay.env.extend(variables.named(&provider.pass));
        self.overlay.env.extend(provider.switch.clone().map(|name| (name, "1".into())));
        self.add_cloud_variables(provider);
        let headers = self.headers_in_a_variable(provider);
        self.reached.insert(provider.name.clone());
        match named {
            Some((name, url)) if server.host.is_loopback() => {
                self.warn_of_headers(headers);
                self.add_local_model(name, &url, &server, credential)
            }
            named => {
                self.overlay.env.extend(named.map(|(name, url)| (name.clone(), url)));
                self.add(&provider.name, server, credential, headers);
                Ok(())
            }
        }
    }

    fn key_in_a_variable(&self, key: &Key) -> Option<Credential> {
        let text = self.inputs.variables.get(&key.variable)?;
        let credential = Credential::key(key.variable.clone(), key.header.clone(), &text);
        if variable(&key.variable) == Some(text) {
            return Some(Credential { source: SecretSource::Variable, ..credential });
        }
        Some(credential)
    }

    fn refused_variable(&self) -> Option<String> {
        let Inputs { agent, config, variables, .. } = self.inputs;
        let is_in_the_config =
            |name: &String| config.agent.iter().any(|process| process.env.contains_key(name));
        let mut names = variables.named(&agent.refused).into_iter().map(|(name, _)| name);
        let name = names.find(|name| variables.is_on(name) && !is_in_the_config(name))?;
        Some(format!(
            "{name} chooses where {} sends prompts, and the preset cannot follow it. Unset it, or run `bulkhead init` \
             and set it in `[agent.env]`, with an `[egress]` table for that provider",
            agent.title
        ))
    }

    /// A settings file that the box can write is not used, which would drop a choice that it makes.
    fn untrusted_choice(&self) -> Option<String> {
        let Inputs { state, trusted_paths, agent, .. } = self.inputs;
        let AgentState { data, untrusted, .. } = state?;
        let pointers =
            data.url.iter().map(|it| &it.pointer).chain(data.endpoints.iter().map(|it| &it.table));
        let pointers: Vec<_> =
            pointers.chain(data.choice.iter().flat_map(|it| &it.pointers)).collect();
        let chooses = |settings: &Value| {
            let variables =
                data.env.as_ref().and_then(|pointer| settings.pointer(pointer)?.as_object());
            pointers.iter().any(|pointer| settings.pointer(pointer).is_some())
                || variables.is_some_and(|all| {
                    all.keys().any(|name| name.ends_with("_BASE_URL") || name.contains("_USE_"))
                })
        };
        let (path, _) = untrusted.iter().find(|(_, settings)| chooses(settings))?;
        Some(format!(
            "{} chooses where {} sends prompts, and this box can write it. Replace that link with a copy of the file",
            shown(path, trusted_paths.host_env),
            agent.title
        ))
    }

    fn unreached_choice(&self, words: &[String]) -> Option<String> {
        let state = self.inputs.state?;
        let choice = state
            .data
            .choice
            .as_ref()
            .filter(|choice| flag_value(words, &choice.flags).is_none())?;
        let value =
            choice.pointers.iter().find_map(|pointer| state.settings.pointer(pointer)?.as_str())?;
        let name = choice.names.get(value).map_or(value.split('/').next()?, String::as_str);
        let by_flag = choice.flags.first().map(|flag| format!("pass {flag}, ")).unwrap_or_default();
        (!self.reached.contains(name)).then(|| {
            format!(
                "the settings of {} choose {name:?}, for which the box has no credential. Set that provider's key, \
                 choose another, {by_flag}or run `bulkhead init` and add an `[egress]` table for it",
                self.inputs.agent.title
            )
        })
    }

    fn missing_key(
        &self,
        providers: &[&Provider],
        is_the_operators_choice: bool,
    ) -> Option<String> {
        let Inputs { agent, state, .. } = self.inputs;
        if agent.needs_no_model || !(self.hosts.is_empty() && self.paths.is_empty()) {
            return None;
        }
        let advised = providers
            .iter()
            .find_map(|provider| api_key_of(provider))
            .map_or("a key", |key| &key.variable);
        let other = if providers.len() > 1 { " or another provider's key" } else { "" };
        let can_log_in = state.is_some_and(|state| !state.data.secret.is_empty());
        let program = if can_log_in { agent.programs.first() } else { None };
        let login =
            program.map(|program| format!(", or log in by running `{program}` outside the box"));
        let profile = (agent.uses_aws_profile && !is_the_operators_choice)
            .then(|| format!(", or pass `--preset {}` to use your AWS profile", agent.name));
        let otherwise = login.or(profile).unwrap_or_default();
        Some(format!(
            "{} needs a key: set {advised}{other} in your environment{otherwise}",
            agent.title
        ))
    }
}

impl Credential {
    fn new(variable: String, header: Option<String>, source: SecretSource) -> Self {
        Self { variable, header, source, placeholder_prefix: None, only_for: Vec::new() }
    }

    fn key(variable: String, header: Option<String>, text: &str) -> Self {
        let source = SecretSource::Found(Hidden(text.trim().into()));
        Self {
            placeholder_prefix: placeholder_prefix_like(text),
            ..Self::new(variable, header, source)
        }
    }
}

/// An agent tells the kinds of key apart by how they start, so a placeholder starts as its key does.
fn placeholder_prefix_like(key: &str) -> Option<String> {
    let kind = ["sk-ant-oat", "sk-ant-api", "sk"]
        .into_iter()
        .find(|kind| key.starts_with("sk-") && key.starts_with(kind))?;
    Some(format!("{kind}-strands_box_"))
}

fn api_key_of(provider: &Provider) -> Option<&Key> {
    provider.keys.iter().find(|key| key.variable.ends_with("_API_KEY"))
}

fn header_of(provider: &Provider) -> Option<String> {
    api_key_of(provider)?.header.clone()
}

/// The box's variable for a secret that the operator keeps in none.
fn variable_for(provider: &str) -> String {
    format!(
        "PLACEHOLDER_{}",
        provider.to_ascii_uppercase().replace(|it: char| !it.is_ascii_alphanumeric(), "_")
    )
}
