//! The types of the presets' data files, in `data/`. In those files `~` is the operator's home.

use std::collections::BTreeMap;

use bulkhead_config::login::LoginFormat;
use bulkhead_proto::v1::shell_setup::{AgentUtilities, CommandWrapper};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Result;

pub(crate) struct Catalog {
    pub agents: Vec<Agent>,
    pub providers: Vec<Provider>,
    pub tools: Tools,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Agent {
    /// Further variables that the agent gets under the portable engine.
    #[serde(default)]
    pub portable_env: BTreeMap<String, String>,
    pub name: String,
    /// The agent's name in a message, written so that it can start a sentence.
    pub title: String,
    /// The file names of the commands that select this preset.
    pub programs: Vec<String>,
    /// This is set for an agent that is a Python library, and has no program of its own.
    pub python: Option<Library>,
    /// The command to suggest when the program is not installed.
    pub install: Option<String>,
    /// Where its own installer puts it. A package manager's folders are found without this.
    pub installed_in: Vec<String>,
    /// Arguments that go before the operator's own.
    pub args: Vec<String>,
    pub unusable: Unusable,
    pub env: BTreeMap<String, String>,
    /// The operator's variables that are passed to the agent. None may hold a secret. A name may end in `*`.
    pub pass: Vec<String>,
    /// Variables that send prompts where a preset cannot follow. The agent does not start while one is on.
    pub refused: Vec<String>,
    /// The model providers that the agent can use. An empty list means all that have no `switch`.
    pub providers: Vec<String>,
    pub ignores_url_variables: bool,
    /// With no key, requests to AWS are signed with the operator's profile.
    pub uses_aws_profile: bool,
    pub needs_no_model: bool,
    pub state: Option<State>,
}

/// Arguments that cannot work in a box. One of `words`, alone or after `=`, gets a warning that says `why`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Unusable {
    pub words: Vec<String>,
    pub why: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Library {
    pub module: String,
    pub package: String,
}

/// The folder of an agent's settings and sessions. The box has its own. A file's name is relative to it, or starts
/// with `~/`. In `copy` and `share`, its last part may hold a `*`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct State {
    pub folder: String,
    /// The variable that tells the agent where this folder is, both outside the box and in it.
    pub variable: Option<String>,
    /// Folders that the operator's variables can move, each with its place if they do.
    pub moved: BTreeMap<String, String>,
    /// Settings that the agent rewrites. Each is copied whenever the operator's has changed.
    pub copy: Vec<String>,
    /// Files and folders of the operator's that the box reads in place.
    pub share: Vec<String>,
    pub extract: Vec<Extract>,
    pub seed: Vec<Seed>,
    /// The files that the JSON pointers below lead into. A later one wins. `${PROFILE}` follows one of `profile_flags`.
    pub settings: Vec<String>,
    pub profile_flags: Vec<String>,
    /// A pointer to variables, which win over the environment.
    pub env: Option<String>,
    /// A file of variables, over which the environment wins.
    pub dotenv: Option<String>,
    pub url: Option<UrlSetting>,
    pub endpoints: Option<Endpoints>,
    pub choice: Option<ProviderChoice>,
    /// With no key in a variable, the first of these that the operator has is used.
    pub secret: Vec<StoredSecret>,
}

/// A JSON file of which only some values are copied.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Extract {
    pub file: String,
    /// Where the operator's file is, if it is not in the agent's folder.
    pub otherwise: String,
    pub keys: Vec<Vec<String>>,
}

/// Values that are set in a JSON file at every start.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Seed {
    pub file: String,
    pub json: Value,
}

/// A setting of the agent that overrides a provider's URL.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct UrlSetting {
    pub provider: String,
    pub pointer: String,
}

/// The settings that choose a provider. An agent that cannot reach that one would take another without asking.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ProviderChoice {
    /// The first that is set counts, up to any `/`.
    pub pointers: Vec<String>,
    /// Values that are not a provider's name, each with that name.
    pub names: BTreeMap<String, String>,
    /// An argument that overrides those settings.
    pub flags: Vec<String>,
}

/// Where the agent's settings list the operator's custom providers, and pointers to the fields of each.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Endpoints {
    pub table: String,
    pub url: String,
    pub key: String,
    pub kind: String,
    /// The key's header for each value of `kind`, where it is not `Authorization`.
    pub headers: BTreeMap<String, String>,
    /// Further headers, each with the variable that holds its value.
    pub header_variables: Option<String>,
    /// A flag, and the provider whose credential an entry with that flag uses.
    pub borrows: Option<(String, String)>,
}

/// A key or a log-in that the agent has stored. It stays outside, and the box's file gets a stand-in.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct StoredSecret {
    /// Without this, the file has an entry for each provider, which `${PROVIDER}` names.
    pub provider: Option<String>,
    pub file: String,
    /// Where the operator's file is, if it is not in the agent's folder.
    pub otherwise: Option<String>,
    /// On a Mac, it is looked for here first.
    pub keychain: Option<KeychainItem>,
    /// A pointer to a key. That may name a variable, or be a command after `!`.
    pub key: Option<String>,
    /// The key is always a command, which is run again from time to time.
    pub is_a_command: bool,
    pub login: Option<StoredLogin>,
    /// The entries of the box's file. `${PLACEHOLDER}` is the secret, and a text that starts with `/` points to a
    /// value of the operator's that is no secret.
    pub stand_in: Map<String, Value>,
}

/// `${DIGEST}` is the SHA-256 of the path of the agent's folder.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct KeychainItem {
    pub service: String,
    /// The service's name if `State::variable` is set.
    pub moved_service: Option<String>,
    pub account: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StoredLogin {
    pub format: LoginFormat,
    /// A pointer, and a word that the value there must hold if there is one.
    pub needs: Option<(String, String)>,
    /// The locks of a renewal. A name may start with `${FOLDER}`, the agent's folder.
    #[serde(default)]
    pub lock_folders: Vec<String>,
    #[serde(default)]
    pub lock_files: Vec<String>,
    /// In place of the provider's own URL.
    pub url: Option<String>,
    /// The model's routes, below the URL. Only they and `also` get the token.
    pub paths: Vec<String>,
    /// Whole URLs, without which the agent does not work or would lose its organisation's settings.
    #[serde(default)]
    pub also: Vec<String>,
    /// The agent reads its token as a JWT, so the placeholder is one.
    #[serde(default)]
    pub is_a_jwt: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Provider {
    pub name: String,
    pub url: String,
    pub url_variable: Option<String>,
    pub pass: Vec<String>,
    pub keys: Vec<Key>,
    /// A variable with further headers, and what separates them in it.
    pub headers: Option<(String, String)>,
    /// While this variable is on, the agent uses this provider alone.
    pub switch: Option<String>,
    /// While this variable is on, the URL is a gateway that takes this key, and not the cloud's credentials.
    pub gateway: Option<(String, Key)>,
    pub cloud: Option<Cloud>,
    pub default_region: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Cloud {
    Aws,
    Google,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Key {
    pub variable: String,
    pub header: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tools {
    pub pass: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub own_path: Vec<String>,
    pub toolchain: Vec<Toolchain>,
    pub installation: Vec<Installation>,
    pub git: Git,
}

/// A folder that the box can read: the one that `variable` names, else `folder`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Toolchain {
    pub variable: Option<String>,
    pub folder: Option<String>,
    /// A subfolder that holds the installed versions, any of which may be a link to another
    /// place.
    pub versions: Option<String>,
    /// The box has a `folder` of its own, with a link to each version, so that it can install another.
    #[serde(default)]
    pub is_extended: bool,
}

/// If the folder above a program's holds `landmark`, the box can read its `parts`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Installation {
    pub landmark: String,
    pub parts: Vec<String>,
    /// Whether this is a Python that a virtual environment in the project may link to.
    #[serde(default)]
    pub is_a_base_python: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Git {
    pub carry: Vec<String>,
    pub set: BTreeMap<String, String>,
    pub ignore: Vec<String>,
}

impl Catalog {
    pub fn load() -> Result<Self> {
        #[derive(Deserialize)]
        struct Agents {
            agent: Vec<Agent>,
        }
        #[derive(Deserialize)]
        struct Providers {
            provider: Vec<Provider>,
        }
        Ok(Self {
            agents: toml::from_str::<Agents>(include_str!("../data/agents.toml"))?.agent,
            providers: toml::from_str::<Providers>(include_str!("../data/providers.toml"))?
                .provider,
            tools: toml::from_str(include_str!("../data/tools.toml"))?,
        })
    }
}

/// Returns `data/utilities.toml`, for the shell checkpoint's set-up. A test checks that the file
/// parses. If it did not, no program would get these exceptions.
pub fn agent_utilities() -> AgentUtilities {
    #[derive(Default, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Utilities {
        bundled: Vec<String>,
        wrapper_scripts: bool,
        command_wrappers: Vec<Wrapper>,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Wrapper {
        before: String,
        after: String,
    }
    let Utilities { bundled, wrapper_scripts, command_wrappers } =
        toml::from_str(include_str!("../data/utilities.toml")).unwrap_or_default();
    let wrappers = command_wrappers.into_iter();
    let command_wrappers =
        wrappers.map(|Wrapper { before, after }| CommandWrapper { before, after }).collect();
    AgentUtilities { bundled, wrapper_scripts, command_wrappers }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_box_knows_the_utilities_of_codex_and_claude_code() {
        let utilities = agent_utilities();
        assert_eq!(utilities.bundled, ["rg"]);
        assert!(utilities.wrapper_scripts);
    }
}
