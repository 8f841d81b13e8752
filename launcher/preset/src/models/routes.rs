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

/// A header that the operator has the agent send to its model, and that is long enough to be a secret.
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
        let mut is_whole_host = true;
        let mut exposed = headers;
        match credential {
            Some(credential) if server.is_plain || host.is_loopback() => {
                self.withhold(&credential, &plain(&host))
            }
            Some(credential) if !self.is_bound(&host) && self.can_hide(&credential) => {
                is_whole_host = credential.only_for.is_empty();
                let takes_headers = !matches!(credential.source, SecretSource::Aws { .. });
                let headers = if takes_headers { std::mem::take(&mut exposed) } else { Vec::new() };
                self.bind(name, &host, credential, headers);
            }
            _ => {}
        }
        self.warn_of_headers(exposed);
        if host.is_loopback() {
            self.overlay.warnings.push(format!(
                "the model {name} is at {host}, which in the box is the box itself. Give it a name in the agent's \
                 settings, and pass --map-host NAME=127.0.0.1"
            ));
        } else if is_whole_host {
            self.hosts.insert(host);
        }
    }

    /// With no credential of the model's, the gateway has no route on which to set them.
    pub(super) fn warn_of_headers(&mut self, exposed: Vec<SecretHeader>) {
        for SecretHeader { name, variable, .. } in exposed {
            self.overlay.warnings.push(format!(
                "the box can read the header {name} in {variable}, which may be a real secret"
            ));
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
        credential.iter().for_each(|it| self.withhold(it, &plain(host)));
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

    /// Gives the box a dummy in place of a key that cannot be sent, as over plain HTTP. A client will
    /// not start without some key, and a local model accepts any.
    fn withhold(&mut self, credential: &Credential, place: &str) {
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
        self.overlay.warnings.push(format!("{name} is not sent to {place}"));
    }

    fn hide_in_copies(&mut self, Credential { variable, source, .. }: &Credential) {
        let text = match source {
            SecretSource::Found(Hidden(text)) => Some(text.clone()),
            _ => self.inputs.variables.get(variable),
        };
        let hidden = text.filter(|text| secrets::is_literal(text));
        self.substitutions.texts.extend(hidden.map(|text| (text, format!("${{{variable}}}"))));
    }

    fn bind(
        &mut self,
        name: &str,
        host: &Host,
        credential: Credential,
        headers: Vec<SecretHeader>,
    ) {
        let mut destinations: Vec<_> = credential
            .only_for
            .iter()
            .map(|Server { host, path, .. }| format!("{host}{path}"))
            .collect();
        if destinations.is_empty() {
            destinations.push(host.to_string());
        }
        let parsed = || destinations.iter().filter_map(|text| text.parse::<Destination>().ok());
        let is_taken = |it: &Destination| {
            self.bound
                .iter()
                .find(|(other, _)| other.overlaps(it))
                .map(|(_, variable)| variable.clone())
        };
        if let Some(variable) = parsed().find_map(|it| is_taken(&it)) {
            if variable != credential.variable {
                self.withhold(
                    &credential,
                    &format!("{name}, whose URL has another provider's key"),
                );
            }
            return;
        }
        self.bound.extend(parsed().map(|it| (it, credential.variable.clone())));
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

fn plain(host: &Host) -> String {
    format!("{host}, which is reached by plain HTTP")
}

impl SecretHeader {
    pub fn new(name: &str, value: &str, variable: &str) -> Option<Self> {
        let [name, value] = [name, value].map(str::trim);
        // The agent adds to Anthropic's own headers, so the gateway must not set those.
        let is_public = name.to_ascii_lowercase().starts_with("anthropic-");
        let is_secret = !is_public && value.len() >= secrets::MIN_SECRET_BYTES;
        is_secret.then(|| Self {
            name: name.into(),
            value: value.into(),
            variable: variable.into(),
        })
    }
}
