//! Turns a model's server and credential into a route of the gateway's, and keeps the secret out of the box's files.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bulkhead_canonical::Destination;
use bulkhead_config::{Hidden, SecretSource};
use serde_json::json;

use super::{Credential, ModelFinder};
use crate::catalog::Provider;
use crate::overlay::RouteAddition;
use crate::rules::{Host, Server};
use crate::{Result, secrets};

/// The box's name for the host's loopback, since `localhost` is the box's own.
const LOCAL_MODEL: &str = "model.bulkhead.internal";
/// What the box has in place of a secret that is sent nowhere, or that the gateway sets without looking.
const WITHHELD: &str = "withheld-by-bulkhead";

/// A header that the operator has the agent send to its model, and whose name says that it is a secret.
pub(super) struct SecretHeader {
    pub name: String,
    pub value: String,
    /// The box's variable that holds the value.
    pub variable: String,
}

impl ModelFinder<'_> {
    pub(super) fn add(
        &mut self,
        name: &str,
        server: Server,
        credential: Option<Credential>,
        headers: Vec<SecretHeader>,
    ) {
        let host = server.host;
        if host.is_loopback() {
            credential.iter().for_each(|it| self.withhold(it, &host));
            return self.overlay.warnings.push(format!(
                "the model {name} is at {host}, which in the box is the box itself. Give it a name in the agent's \
                 settings, and pass --map-host NAME=127.0.0.1"
            ));
        }
        let mut is_whole_host = true;
        let mut exposed = headers;
        match credential {
            Some(credential) if server.is_plain => self.withhold(&credential, &host),
            Some(credential)
                if !self.hosts.contains(&host)
                    && !self.is_bound(&host)
                    && self.can_hide(&credential) =>
            {
                is_whole_host = credential.only_for.is_empty();
                let takes_headers = !matches!(credential.source, SecretSource::Aws { .. });
                self.bind(
                    &host,
                    credential,
                    if takes_headers { std::mem::take(&mut exposed) } else { Vec::new() },
                );
            }
            _ => {}
        }
        for SecretHeader { name, variable, .. } in exposed {
            self.overlay.warnings.push(format!(
                "the box can read the header {name} in {variable}, which looks like a real secret"
            ));
        }
        if is_whole_host {
            self.hosts.insert(host);
        }
    }

    /// Adds a model that runs on this machine, such as Ollama, under the name `LOCAL_MODEL`. `name` is the variable
    /// that holds `url`.
    pub(super) fn add_local_model(
        &mut self,
        name: &str,
        url: &str,
        server: &Server,
        credential: Option<Credential>,
    ) -> Result<()> {
        let Server { host, is_plain, path } = server;
        let port = host.port();
        if !is_plain {
            return Err(format!(
                "{name} names {host}, which in the box is the box itself; use a name in its certificate, with --map-host NAME=127.0.0.1"
            )
            .into());
        }
        let inside = format!("http://{LOCAL_MODEL}:{port}{path}");
        let ip = host.name().parse().unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST));
        self.overlay.hosts.insert(LOCAL_MODEL.into(), SocketAddr::new(ip, port).to_string());
        self.hosts.extend(Server::of(&inside).map(|server| server.host));
        self.substitutions.texts.push((format!("\"{url}\""), format!("\"{inside}\"")));
        self.overlay.env.insert(name.into(), inside);
        credential.iter().for_each(|it| self.withhold(it, host));
        Ok(())
    }

    /// Passes the provider's variable of headers to the box, and returns the secret ones.
    pub(super) fn headers_in_a_variable(&mut self, provider: &Provider) -> Vec<SecretHeader> {
        let Some((variable, separator)) = &provider.headers else { return Vec::new() };
        let Some(text) = self.inputs.variables.get(variable) else { return Vec::new() };
        self.overlay.env.insert(variable.clone(), text.clone());
        let pairs = text.split(separator.as_str()).filter_map(|line| line.split_once(':'));
        pairs.filter_map(|(name, value)| SecretHeader::new(name, value, variable)).collect()
    }

    /// Whether the config has a credential of its own for this host.
    pub(super) fn is_bound(&self, host: &Host) -> bool {
        let mut destinations =
            self.inputs.config.routes.iter().flat_map(|route| &route.destinations);
        destinations.any(|text| {
            text.parse::<Destination>().is_ok_and(|destination| destination.has_host(host.name()))
        })
    }

    /// A short key in the agent's settings is a dummy, and replacing that text would spoil them.
    fn can_hide(&self, credential: &Credential) -> bool {
        let SecretSource::Found(Hidden(text)) = &credential.source else { return true };
        secrets::is_literal(text)
            || !self.inputs.state.is_some_and(|state| state.settings.to_string().contains(text))
    }

    /// Gives the box a dummy in place of a key that would travel over plain HTTP. A client will
    /// not start without some key, and a local model accepts any.
    fn withhold(&mut self, credential: &Credential, host: &Host) {
        let (name, prefix) = match &credential.source {
            // The agent may read its token's claims.
            SecretSource::Login(_) => ("your log-in", credential.placeholder_prefix.as_deref()),
            _ => (credential.variable.as_str(), None),
        };
        self.overlay.env.insert(
            credential.variable.clone(),
            format!("{}{WITHHELD}", prefix.unwrap_or_default()),
        );
        self.hide_in_copies(credential);
        self.overlay
            .warnings
            .push(format!("{name} is not sent to {host}, which is reached by plain HTTP"));
    }

    fn hide_in_copies(&mut self, Credential { variable, source, .. }: &Credential) {
        let text = match source {
            SecretSource::Found(Hidden(text)) => Some(text.clone()),
            _ => self.inputs.variables.get(variable),
        };
        let hidden = text.filter(|text| secrets::is_literal(text));
        self.substitutions.texts.extend(hidden.map(|text| (text, format!("${{{variable}}}"))));
    }

    fn bind(&mut self, host: &Host, credential: Credential, headers: Vec<SecretHeader>) {
        self.hide_in_copies(&credential);
        let Credential { variable, header, source, placeholder_prefix, only_for } = credential;
        let secret = match (&source, header) {
            (SecretSource::Aws { profile }, _) => {
                json!({ "ref": format!("aws://{}", profile.as_deref().unwrap_or_default()) })
            }
            // A provider's clients differ in which header they send, even from one version to the next.
            (_, Some(header)) => {
                json!({ "ref": format!("env://{variable}"), "header": header, "or_bearer": true })
            }
            (_, None) => json!({ "ref": format!("env://{variable}") }),
        };
        let mut destinations: Vec<_> =
            only_for.iter().map(|Server { host, path, .. }| format!("{host}{path}")).collect();
        if destinations.is_empty() {
            destinations.push(host.to_string());
        }
        self.paths.extend(only_for);
        for SecretHeader { value, variable, .. } in &headers {
            self.overlay
                .env
                .entry(variable.clone())
                .and_modify(|text| *text = text.replace(value, WITHHELD));
            self.substitutions.texts.push((value.clone(), WITHHELD.into()));
        }
        let headers =
            headers.into_iter().map(|header| (header.name, Hidden(header.value))).collect();
        let label = format!("preset-{}", self.overlay.egress.len() + 1);
        self.overlay.route_additions.insert(
            format!("egress.{label}"),
            RouteAddition { source, placeholder_prefix, headers },
        );
        self.overlay
            .egress
            .insert(label, json!({ "destinations": destinations, "secret": secret }));
    }
}

impl SecretHeader {
    pub fn new(name: &str, value: &str, variable: &str) -> Option<Self> {
        let [name, value] = [name, value].map(str::trim);
        let is_secret = secrets::is_secret_name(name) && secrets::is_literal(value);
        is_secret.then(|| Self {
            name: name.into(),
            value: value.into(),
            variable: variable.into(),
        })
    }
}
