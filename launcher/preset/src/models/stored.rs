//! The keys and log-ins that an agent has stored on the host, and their stand-ins in the box.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bulkhead_config::login::{Lock, Login, Store, claims, text_at};
use bulkhead_config::{SecretCommand, SecretSource};
use bulkhead_proto::text::{as_text, hex};
use ring::digest::{SHA256, digest};
use serde_json::{Map, Value, json};

use super::{Credential, ModelFinder, placeholder_prefix_like, variable_for};
use crate::catalog::{Key, KeychainItem, Provider, StoredLogin, StoredSecret};
use crate::contents::Entry;
use crate::host_files::variable;
use crate::programs::{self, Programs};
use crate::rules::Server;
use crate::state::AgentState;
use crate::{Result, quoting, secrets, shown};

/// Claude Code runs its `apiKeyHelper` as often.
const COMMAND_KEPT_FOR: Duration = Duration::from_secs(5 * 60);
/// The start of the year 2100, so that the agent never tries to renew a stand-in.
const NEVER_SECONDS: u64 = 4_102_444_800;
const ACCOUNT_CLAIM: &str = "https://api.openai.com/auth";
/// What an agent reads in that claim. None of it changes with a renewal, so parallel runs have one placeholder.
const ACCOUNT_FIELDS: [&str; 5] = [
    "chatgpt_account_id",
    "chatgpt_account_is_fedramp",
    "chatgpt_plan_type",
    "chatgpt_user_id",
    "user_id",
];

impl ModelFinder<'_> {
    /// The first secret that the agent has stored for the provider. `server` is where the provider is, and
    /// `is_custom` says that the operator has put it there.
    pub(super) fn stored_credential(
        &mut self,
        provider: &str,
        header: Option<String>,
        server: &Server,
        is_custom: bool,
    ) -> Result<Option<Credential>> {
        let Some(state) = self.inputs.state else { return Ok(None) };
        for secret in state
            .data
            .secret
            .iter()
            .filter(|it| it.provider.as_ref().is_none_or(|name| name == provider))
        {
            let Some((store, document)) = self.read_store(state, secret)? else { continue };
            let pointer = secret.key.as_ref().and_then(|it| {
                quoting::expand(it, |_| Some(provider.replace('~', "~0").replace('/', "~1")))
            });
            let key =
                pointer.and_then(|pointer| text_at(&document, &pointer).or(document.as_str()));
            let credential = match (&secret.login, key) {
                (Some(login), _) => {
                    let usual = login.url.as_deref().filter(|_| !is_custom).and_then(Server::of);
                    self.login(
                        state,
                        login,
                        (store, &document),
                        provider,
                        usual.as_ref().unwrap_or(server),
                    )
                }
                (None, Some(command)) if secret.is_a_command => {
                    Some(self.command(provider, header.clone(), command, ""))
                }
                (None, key) => key.and_then(|key| self.written_key(provider, header.clone(), key)),
            };
            let Some(credential) = credential else { continue };
            for (key, template) in &secret.stand_in {
                let keys = Vec::from_iter(quoting::expand(key, |_| Some(provider.into())));
                let value = stand_in(template, &document, &credential.variable);
                self.substitutions.stand_ins.push(Entry { file: secret.file.clone(), keys, value });
            }
            return Ok(Some(credential));
        }
        Ok(None)
    }

    /// A key as an agent's settings give it: the key itself, a variable's name, or a command after `!`.
    pub(super) fn written_key(
        &mut self,
        provider: &str,
        header: Option<String>,
        text: &str,
    ) -> Option<Credential> {
        if let Some(command) = text.strip_prefix('!') {
            return Some(self.command(provider, header, command, "!"));
        }
        let name =
            text.trim_start_matches("{env:").trim_start_matches(['$', '{']).trim_end_matches('}');
        let named = self.key_in_a_variable(&Key { variable: name.into(), header: header.clone() });
        let is_a_key = !secrets::names_a_variable(text) && !text.starts_with('{');
        named.or_else(|| is_a_key.then(|| Credential::key(variable_for(provider), header, text)))
    }

    /// Takes away the stand-ins that this run has no use for, and names the log-ins that stay outside with none.
    pub(super) fn finish_stored_secrets(&mut self, known: &[Provider]) {
        let Some(state) = self.inputs.state else { return };
        let providers: Vec<_> =
            known.iter().map(|it| &it.name).chain(&self.reached).cloned().collect();
        for secret in &state.data.secret {
            let keys = secret.stand_in.keys().flat_map(|key| {
                providers.iter().filter_map(|it| quoting::expand(key, |_| Some(it.clone())))
            });
            for keys in keys.map(|key| vec![key]) {
                let stand_ins = &mut self.substitutions.stand_ins;
                if !stand_ins.iter().any(|it| it.file == secret.file && it.keys == keys) {
                    stand_ins.push(Entry { file: secret.file.clone(), keys, value: None });
                }
            }
            let path = state.data.path_of(self.inputs.trusted_paths, &secret.file);
            let Some(Value::Object(entries)) = secret
                .provider
                .is_none()
                .then(|| self.inputs.trusted_paths.settings(&path))
                .flatten()
            else {
                continue;
            };
            let unused: Vec<_> =
                entries.keys().filter(|name| !self.reached.contains(*name)).cloned().collect();
            if !unused.is_empty() {
                let path = shown(&path, self.inputs.trusted_paths.host_env);
                self.overlay.warnings.push(format!(
                    "the box cannot use what {path} holds for {}; give such a provider a key in an `[egress]` table",
                    unused.join(", ")
                ));
            }
        }
    }

    fn read_store(
        &self,
        state: &AgentState<'_>,
        secret: &StoredSecret,
    ) -> Result<Option<(Store, Value)>> {
        if let Some(item) = &secret.keychain
            && let Some(found) = self.read_keychain(state, item)?
        {
            return Ok(Some(found));
        }
        let trusted_paths = self.inputs.trusted_paths;
        let path = state.find_file(trusted_paths, &secret.file, secret.otherwise.as_deref());
        Ok(trusted_paths.settings(&path).map(|document| (Store::File(path), document)))
    }

    /// Only a Mac has the program `security`.
    fn read_keychain(
        &self,
        state: &AgentState<'_>,
        item: &KeychainItem,
    ) -> Result<Option<(Store, Value)>> {
        let trusted_paths = self.inputs.trusted_paths;
        let path = trusted_paths.host_env.path.as_deref().unwrap_or_default();
        let is_moved = state.data.variable.as_deref().and_then(variable).is_some();
        let service = item.moved_service.as_ref().filter(|_| is_moved).unwrap_or(&item.service);
        let expand = |text| {
            quoting::expand(text, |name| match name {
                "DIGEST" => Some(hex(digest(&SHA256, as_text(&state.outside).as_bytes()))),
                _ => variable(name),
            })
        };
        let (Some(_), Some(service), Some(account)) = (
            bulkhead_config::find_on_path("security", path),
            expand(service),
            expand(&item.account),
        ) else {
            return Ok(None);
        };
        let programs =
            Programs { trusted_paths: trusted_paths.clone(), timeout: programs::TIMEOUT };
        let mut security = programs.command("security")?;
        let output = programs.run(
            security.args(Store::find_in_keychain(&service, &account)),
            "the keychain",
            b"",
            None,
        )?;
        let document =
            serde_json::from_str(&output.stdout).unwrap_or_else(|_| output.stdout.trim().into());
        Ok((output.status == 0).then_some((Store::Keychain { service, account }, document)))
    }

    fn login(
        &self,
        state: &AgentState<'_>,
        data: &StoredLogin,
        (store, document): (Store, &Value),
        provider: &str,
        server: &Server,
    ) -> Option<Credential> {
        let StoredLogin { format, needs, .. } = data;
        let token = text_at(document, &format.access)?;
        if needs.as_ref().is_some_and(|(pointer, word)| {
            document
                .pointer(pointer)
                .is_some_and(|it| !it.is_null() && !it.to_string().contains(word))
        }) {
            return None;
        }
        let path_of = |name: &String| {
            let name =
                quoting::expand(name, |_| Some(as_text(state.outside.canonicalize().ok()?)))?;
            Some(state.data.path_of(self.inputs.trusted_paths, &name))
        };
        let locks = data.lock_folders.iter().filter_map(path_of).map(Lock::Folder);
        let locks =
            locks.chain(data.lock_files.iter().filter_map(path_of).map(Lock::File)).collect();
        let program = self.inputs.agent.programs.first()?.clone();
        let identity = format.identity.as_ref().and_then(|pointer| text_at(document, pointer));
        let below = data.paths.iter().filter_map(|path| server.below(path));
        Some(Credential {
            placeholder_prefix: if data.is_a_jwt {
                Some(jwt_prefix(identity.unwrap_or(token)))
            } else {
                placeholder_prefix_like(token)
            },
            only_for: below.chain(data.also.iter().filter_map(|url| Server::of(url))).collect(),
            ..Credential::new(
                variable_for(provider),
                None,
                SecretSource::Login(Box::new(Login {
                    program,
                    store,
                    locks,
                    format: format.clone(),
                })),
            )
        })
    }

    /// The operator's command runs outside. In the box's settings, where it follows `mark`, one that prints the
    /// placeholder takes its place.
    fn command(
        &mut self,
        provider: &str,
        header: Option<String>,
        text: &str,
        mark: &str,
    ) -> Credential {
        let variable = variable_for(provider);
        let written = Value::from(format!("{mark}{text}")).to_string();
        self.substitutions.texts.push((written, format!("\"{mark}echo ${{{variable}}}\"")));
        let command = SecretCommand {
            name: format!("the key command in the settings of {}", self.inputs.agent.title),
            words: vec!["/bin/sh".into(), "-c".into(), text.into()],
            files: self.inputs.trusted_paths.files_named_in(text),
            field: None,
            variables: vec!["*".into()],
            lasts: Some(COMMAND_KEPT_FOR),
        };
        Credential::new(variable, header, SecretSource::Command(command))
    }
}

/// The header and the claims of a JWT that names the account of `token`. The placeholder's digits are its signature.
fn jwt_prefix(token: &str) -> String {
    let real = claims(token).unwrap_or_default();
    let field = |name: &str| Some((name.to_owned(), real.get(ACCOUNT_CLAIM)?.get(name)?.clone()));
    let account: Map<_, _> = ACCOUNT_FIELDS.into_iter().filter_map(field).collect();
    let parts = [
        json!({ "alg": "none" }),
        json!({ "exp": NEVER_SECONDS, "email": real.get("email"), ACCOUNT_CLAIM: account }),
    ];
    parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string()) + ".").concat()
}

/// Fills in one value of `StoredSecret::stand_in`. A pointer that leads nowhere gives `None`.
fn stand_in(template: &Value, document: &Value, variable: &str) -> Option<Value> {
    match template {
        Value::String(pointer) if pointer.starts_with('/') => document.pointer(pointer).cloned(),
        Value::String(text) => Some(text.replace("PLACEHOLDER", variable).into()),
        Value::Object(all) => Some(
            all.iter()
                .filter_map(|(key, value)| {
                    Some((key.clone(), stand_in(value, document, variable)?))
                })
                .collect(),
        ),
        other => Some(other.clone()),
    }
}
