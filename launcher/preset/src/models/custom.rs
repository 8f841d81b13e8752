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
        let endpoints =
            state.settings.pointer(&fields.table).and_then(Value::as_object).into_iter().flatten();
        let servers = endpoints
            .clone()
            .filter_map(|(_, endpoint)| Server::of(endpoint.pointer(&fields.url)?.as_str()?));
        let hosts: Vec<_> = servers.map(|server| server.host).collect();
        for (name, endpoint) in endpoints {
            let text = |pointer: &str| endpoint.pointer(pointer).and_then(Value::as_str);
            let borrowed = fields
                .borrows
                .as_ref()
                .filter(|(pointer, _)| endpoint.pointer(pointer) == Some(&true.into()));
            let lender = borrowed.map_or(name, |(_, lender)| lender);
            let provider = known.iter().find(|provider| provider.name == *lender);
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
                credential = self.stored_credential(lender, header, &server, true)?;
                // A provider whose key is in a variable that is not set cannot be in use.
                if credential.is_none() && own_key.is_some_and(secrets::names_a_variable) {
                    continue;
                }
            }
            // Providers on one host are told apart by their paths.
            if let Some(credential) = credential.as_mut().filter(|it| it.only_for.is_empty())
                && hosts.iter().filter(|host| **host == server.host).count() > 1
            {
                credential.only_for.extend(server.below(""));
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
