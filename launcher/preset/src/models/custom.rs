//! The providers that the operator has defined in an agent's settings.

use serde_json::Value;

use super::routes::SecretHeader;
use super::{ModelFinder, header_of};
use crate::catalog::Provider;
use crate::rules::Server;
use crate::{Result, secrets};

impl ModelFinder<'_> {
    /// An entry with the name of one of `known` changes that provider.
    pub(super) fn add_custom_providers(&mut self, known: &[&Provider]) -> Result<()> {
        let Some((state, fields)) =
            self.inputs.state.and_then(|it| Some((it, it.data.endpoints.as_ref()?)))
        else {
            return Ok(());
        };
        for (name, endpoint) in
            state.settings.pointer(&fields.table).and_then(Value::as_object).into_iter().flatten()
        {
            let text = |pointer: &str| endpoint.pointer(pointer).and_then(Value::as_str);
            let provider = known.iter().find(|provider| provider.name == *name);
            let own_key = text(&fields.key);
            let usual_url =
                provider.filter(|_| own_key.is_some()).map(|provider| provider.url.as_str());
            let Some(server) = text(&fields.url).or(usual_url).and_then(Server::of) else {
                continue;
            };
            let header = match text(&fields.kind) {
                Some(kind) => fields.headers.get(kind).cloned(),
                None => provider.and_then(|provider| header_of(provider)),
            };
            let mut credential =
                own_key.and_then(|key| self.written_key(name, header.clone(), key));
            if credential.is_none() {
                credential = provider
                    .iter()
                    .flat_map(|it| &it.keys)
                    .find_map(|key| self.key_in_a_variable(key));
            }
            if credential.is_none() && !self.is_bound(&server.host) {
                credential = self.stored_credential(name, header, &server, true)?;
                // A provider whose key is in a variable that is not set cannot be in use.
                if credential.is_none() && own_key.is_some_and(secrets::names_a_variable) {
                    continue;
                }
            }
            let table = fields
                .header_variables
                .as_ref()
                .and_then(|pointer| endpoint.pointer(pointer)?.as_object());
            let mut headers = Vec::new();
            for (header, variable) in table.into_iter().flatten() {
                let Some((variable, value)) =
                    variable.as_str().and_then(|it| Some((it, self.inputs.variables.get(it)?)))
                else {
                    continue;
                };
                headers.extend(SecretHeader::new(header, &value, variable));
                self.overlay.env.insert(variable.into(), value);
            }
            self.reached.insert(name.clone());
            self.add(name, server, credential, headers);
        }
        Ok(())
    }
}
