//! Makes a box from a command line: the folder's config, the preset for the command, and the flags.
//!
//! Runs with the operator's rights, before the box exists. Trusts the operator's variables and files,
//! except wherever a box can write: nothing found there may widen the next run. Starts no thread.

mod account;
pub mod aws;
mod budget;
mod cargo_output;
mod catalog;
mod choice;
mod committed;
mod contents;
mod exemptions;
mod flags;
mod folder;
mod git;
mod git_storage;
mod home;
mod hooks;
mod host_files;
mod local_packages;
mod masked;
mod models;
mod overlay;
pub mod plumbing;
mod portable;
pub mod programs;
mod project;
mod quoting;
mod registries;
mod rules;
mod secrets;
mod stamp;
mod state;
mod tool_settings;
mod toolchains;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use bulkhead_config::{Config, ConfigFile, Engine, HostEnv, Layer};
use bulkhead_proto::text::{as_text, printable};
use serde_json::json;

pub use account::Account;
pub use budget::Budget;
use catalog::Catalog;
pub use catalog::agent_utilities;
use choice::Choice;
pub use committed::{CommittedLabels, label_for_decider};
pub use exemptions::{Unreviewed, unguarded_patterns};
pub use flags::Flags;
pub use git::Setting as GitSetting;
pub use git_storage::git_storage;
use home::{AgentFolder, Home};
pub use host_files::{TrustedPaths, read_text, shown};
pub use local_packages::{Needed, local_packages};
use overlay::PresetOverlay;
pub use project::{KnownBox, Project, is_in_work_tree, make_folder, replace};
pub use rules::Host;
use state::AgentState;
pub use toolchains::ENVIRONMENTS;
use variables::Variables;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The values of `preset` and `--preset`.
pub const PRESETS: [&str; 8] =
    ["auto", "claude", "codex", "gemini", "opencode", "pi", "strands", "general"];

/// The name, beside the box directory, of the box's store for pnpm. It is not in the home, where the box could put a link
/// in its place.
pub const PNPM_STORE: &str = "pnpm";

/// The most hooks that are named in warnings after a run has left new ones behind.
const MAX_HOOK_WARNINGS: usize = 20;

/// What a box is started for.
#[derive(Clone, Copy)]
pub enum Job<'a> {
    /// These words follow the config's command, or are the command if it has none and names a preset.
    Arguments(&'a [OsString]),
    /// These words, if there are any, are the command.
    Command(&'a [OsString]),
    Shell,
}

/// A config that is ready to run.
pub struct Prepared {
    pub config: Config,
    /// Arguments to append to the agent's command.
    pub args: Vec<OsString>,
    pub preset: Option<Preset>,
}

/// What a preset has added.
pub struct Preset {
    pub name: String,
    pub model_hosts: Vec<Host>,
    /// If the agent cannot work, as when it has no key, the reason in one line.
    pub lack: Option<String>,
    pub account: Account,
    /// The box's own store for pnpm, and the path at which it must appear.
    pub pnpm_store: Option<(PathBuf, PathBuf)>,
    pub git_settings: Vec<GitSetting>,
    pub unreviewed: Option<Unreviewed>,
    /// The added settings and rules, in the formats of `box.toml` and `policy.dw`.
    layer: Layer,
    home: Home,
    masked: Vec<PathBuf>,
    committed_secrets: Vec<PathBuf>,
    /// Under the portable engine, the hooks and settings that were there at the start.
    frozen: Option<BTreeSet<PathBuf>>,
}

impl Preset {
    /// Appends a comment to a new config and to its policy, which shows what the preset adds to
    /// each.
    pub fn describe_in(&self, config: &Path, policy: &Path) -> Result<()> {
        let heading = format!(
            "When this file was written, the preset {} added this. It is found anew at each start.",
            self.name
        );
        for (file, mark, added) in
            [(config, "#", &self.layer.tables), (policy, "//", &self.layer.rules)]
        {
            let lines = [heading.as_str(), ""].into_iter().chain(added.lines());
            let comment: String = lines
                .map(|line| format!("{mark}   {}", printable(line)).trim_end().to_owned() + "\n")
                .collect();
            if !added.is_empty() {
                project::replace(file, &format!("{}\n{comment}", std::fs::read_to_string(file)?))?;
            }
        }
        Ok(())
    }

    /// Fills the box's home, with `git_settings` last in git's config. No other run may be starting, and with `is_alone`
    /// none is going.
    pub fn fill_home(
        &self,
        config: &Config,
        placeholders: Vec<(String, String)>,
        git_settings: &[(String, String)],
        is_alone: bool,
    ) -> Result<()> {
        let env = config.agent.iter().flat_map(|agent| agent.env.clone());
        let variables: BTreeMap<_, _> = placeholders.into_iter().chain(env).collect();
        let entries =
            git_settings.iter().filter_map(|(key, value)| git::config_entry((key, value)));
        self.home.fill(&config.shared_dir, &variables, &entries.collect::<String>(), is_alone)
    }

    /// What the operator's git ignores in every repository.
    pub fn ignored_everywhere(&self, config: &Config, host_env: &HostEnv) -> String {
        git::own_ignore(&TrustedPaths::new(config, host_env), &self.git_settings)
    }

    pub fn home(&self) -> &Path {
        &self.home.path
    }

    /// Lets the box find a path below the operator's home as `~/…` too. It is only a convenience, and so cannot fail.
    pub fn link_into_home(&self, path: &Path, host_env: &HostEnv) {
        drop(path.strip_prefix(&host_env.home).map(|below_home| self.home.link(path, below_home)));
    }

    /// Has Chromium find its store of certificates in this folder of the box's. Nothing else needs it, so it cannot fail.
    pub fn link_browser_store(&self, folder: &Path) {
        drop(self.home.link(folder, Path::new(".pki/nssdb")));
    }

    /// Names the committed secrets that no earlier start has named. The caller must hold the box's lock.
    pub fn announce_committed_secrets(&self, config: &Config) -> Result<Option<String>> {
        masked::announce(config, &self.committed_secrets)
    }

    /// Warns of the hooks that have appeared during a run, where nothing could hold them back.
    pub fn finish_run(&self, config: &Config) -> Vec<String> {
        let Some(before) = &self.frozen else { return Vec::new() };
        let made = portable::find_hooks(config).0.into_iter().filter(|path| !before.contains(path));
        let warn = |path: PathBuf| {
            format!(
                "{} has appeared during this run, and would be obeyed outside the box; read it first",
                path.display()
            )
        };
        made.take(MAX_HOOK_WARNINGS).map(warn).collect()
    }
}

/// Loads the config with the flags and the preset applied. It creates nothing but
/// the box's own empty folders.
pub fn prepare(
    file: &ConfigFile,
    host_env: &HostEnv,
    flags: &Flags,
    job: Job<'_>,
) -> Result<Prepared> {
    let load = |layers: &[Layer]| -> Result<Config> {
        let mut config = bulkhead_config::load_with(file, host_env, layers)?;
        let granted = flags.readable.iter().chain(&flags.writable);
        granted.filter(|path| path.exists()).for_each(|path| config.add_root(path));
        Ok(config)
    };
    let (in_file, has_command) = bulkhead_config::read_preset(file, host_env, &PRESETS)?;
    let preset = flags.preset.clone().or(in_file);
    let (program, args) = match job {
        Job::Arguments(words) if has_command || preset.is_none() => (None, words),
        Job::Arguments([]) | Job::Command([]) if !has_command => {
            return Err(
                "there is nothing to run; name a command, as in `bulkhead run -- claude`".into()
            );
        }
        Job::Arguments(words) | Job::Command(words) => words
            .split_first()
            .map_or((None, words), |(first, rest)| (Some(find(first, host_env)), rest)),
        Job::Shell => {
            ((preset.is_some() && !has_command).then(|| Ok("/bin/sh".into())), [].as_slice())
        }
    };
    let mut layers = flags.layers(host_env);
    if let Some(program) = program.transpose()? {
        layers.push(agent_layer(
            &as_text(program.file_name().unwrap_or_default()),
            json!({ "command": [program] }),
        )?);
    }
    let config = load(&layers)?;
    let Some(name) = preset else {
        return Ok(Prepared { config, args: args.to_vec(), preset: None });
    };

    // A shell is not the agent, and needs neither its log-in nor its settings.
    let name = if matches!(job, Job::Shell) && flags.preset.is_none() { "general" } else { &name };
    let (mut preset, required, overlay) = apply(name, &config, host_env, flags, args)?;
    layers.extend([required, preset.layer.clone()]);
    let mut config = load(&layers)?;
    for (name, addition) in overlay.route_additions {
        if let Some(route) = config.routes.iter_mut().find(|route| route.name == name) {
            addition.apply(route);
        }
    }
    // A replacement for the gateway may not know how to keep a password to downloads.
    if !config.checkpoints.contains_key("egress") {
        config.routes.extend(overlay.routes);
    }
    config.check_links_under([])?;
    config.warnings.extend(overlay.warnings);
    config.warnings.extend(project::outdated_warning(&config, host_env));
    let secrets = search_project(&mut config, host_env, &mut preset);
    preset.home.git_ignore.1.push_str(&secrets.ignore);
    let mut frozen = Vec::new();
    if config.diverts() {
        preset.committed_secrets = secrets.tracked.into_iter().map(|(path, _)| path).collect();
    }
    if config.engine == Engine::Portable {
        let (found, warning) = portable::find_hooks(&config);
        config.warnings.extend(warning);
        frozen.extend(found.iter().cloned().chain(portable::default_hook_paths(&config)));
        preset.frozen = Some(found);
        preset.masked.extend(secrets.untracked);
    }
    if let Some(agent) = &mut config.agent {
        // A file that the operator has granted by name is neither masked nor frozen.
        let is_named = |path: &&PathBuf| {
            agent.grants.iter().any(|grant| grant.path == **path && !grant.from_preset)
        };
        let unnamed =
            |paths: &[PathBuf]| paths.iter().filter(|path| !is_named(path)).cloned().collect();
        agent.masked = unnamed(&preset.masked);
        agent.masked.retain(|path| !flags.readable.contains(path));
        agent.frozen = unnamed(&frozen);
        let path = agent.env.get("PATH").map(|it| format!("{}/bin:{it}", config.box_dir.display()));
        agent.env.extend(path.map(|path| (home::PATH_VARIABLE.into(), path)));
    }
    Ok(Prepared { config, args: args.to_vec(), preset: Some(preset) })
}

/// Finds the project's secrets, and labels the folders in which there is nothing to guard.
fn search_project(config: &mut Config, host_env: &HostEnv, preset: &mut Preset) -> masked::Secrets {
    let mut entries = masked::entries(config);
    let own = plumbing::Repository::around(&config.workspace);
    if !exemptions::are_possible(config) {
        return masked::find(config, host_env, entries);
    }
    let is_led_in = exemptions::has_an_index_that_leads_in(own.as_ref(), &entries)
        || exemptions::has_a_pointer_that_leads_in(&config.top, &entries, &preset.git_settings);
    let is_complete = entries.len() < masked::MAX_ENTRIES;
    let mut cargo = cargo_output::find(config, if is_complete { &entries } else { &[] });
    let has_a_token = masked::has_a_token_for_git(config, &cargo.copies);
    entries.extend(cargo.copies);
    let secrets = masked::find(config, host_env, entries);
    // A build may copy any secret into its output.
    if has_a_token || !cargo.targets.is_empty() && secrets.has_any_to_hide() {
        cargo.targets.clear();
    }
    if !is_led_in {
        exemptions::add_labels(config, &cargo.targets);
    }
    preset.unreviewed =
        Some(Unreviewed { git_folder: own.map(|it| it.common), cargo_targets: cargo.targets });
    secrets
}

/// The operator's git, unless a box could have put it there.
pub fn git_program(config: &Config, host_env: &HostEnv) -> Option<PathBuf> {
    git::program(&TrustedPaths::new(config, host_env))
}

/// Finds a command as the operator's shell would.
pub fn find(typed: &OsStr, host_env: &HostEnv) -> Result<PathBuf> {
    let name = typed.to_str().ok_or("the command's name is not UTF-8")?;
    let found = if name.contains('/') {
        Some(host_env.cwd.join(name).components().collect::<PathBuf>()).filter(|path| path.exists())
    } else {
        bulkhead_config::find_on_path(name, host_env.path.as_deref().unwrap_or("/usr/bin:/bin"))
    };
    let Some(found) = found else {
        let agents = Catalog::load()?.agents;
        let fix = match choice::by_program(&agents, name.as_ref())
            .and_then(|agent| agent.install.as_ref())
        {
            Some(install) => format!("install it with `{install}`"),
            None if name.contains(' ') => {
                "give each word separately, or use `bulkhead shell -c`".into()
            }
            None => "install it, or give its path".into(),
        };
        let place = if name.contains('/') { "" } else { " on your PATH" };
        return Err(format!("{name} is not found{place}; {fix}").into());
    };
    Ok(found)
}

fn agent_layer(origin: &str, agent: serde_json::Value) -> Result<Layer> {
    Ok(Layer {
        origin: origin.into(),
        tables: toml::to_string(&json!({ "agent": agent }))?,
        ..Layer::default()
    })
}

/// Builds the preset for a loaded config. Returns the preset, whose own layer is optional,
/// then a layer that the box requires, then what they were made from.
fn apply(
    name: &str,
    config: &Config,
    host_env: &HostEnv,
    flags: &Flags,
    args: &[OsString],
) -> Result<(Preset, Layer, PresetOverlay)> {
    let Catalog { agents, providers, tools } = Catalog::load()?;
    let process = config.agent.as_ref().ok_or("a preset needs an `[agent]` table")?;
    let words = process.args.iter().map(PathBuf::from).chain(args.iter().map(PathBuf::from));
    let command: Vec<_> = [process.program.found.clone()].into_iter().chain(words).collect();
    let choice = choice::choose(&agents, name, &command, &config.workspace);
    let Choice { agent, is_guess, is_named, script } = choice.ok_or("there is no preset")?;

    let beside_box_dir =
        |name: &str| PathBuf::from(format!("{}-{name}", config.shared_dir.display()));
    let trusted_paths = TrustedPaths::new(config, host_env);
    let home = beside_box_dir("home");
    let mut overlay = PresetOverlay::default();
    let words: Vec<_> = command.iter().map(as_text).collect();
    let state = agent
        .state
        .as_ref()
        .map(|data| AgentState::new(data, &trusted_paths, beside_box_dir(&agent.name), &words));
    let variables = match &state {
        Some(state) => state.variables(&trusted_paths),
        None => Variables::new(Vec::new(), Vec::new()),
    };
    let own_folders: Vec<_> =
        [&home].into_iter().chain(state.iter().map(|state| &state.inside)).collect();
    for folder in &own_folders {
        project::make_folder(folder)?;
    }

    let own_path = tools.own_path.iter().map(|folder| as_text(home.join(folder)));
    let path = [host_env.path.clone().unwrap_or_else(|| "/usr/bin:/bin".into())]
        .into_iter()
        .chain(own_path);
    overlay.env.extend([
        ("HOME".into(), as_text(&home)),
        ("PATH".into(), path.collect::<Vec<_>>().join(":")),
    ]);
    let own_home = process.env.get("HOME").map_or(home.as_path(), Path::new);
    let account = Account::of_the_operator(own_home);
    overlay.env.extend(["USER", "LOGNAME"].map(|name| (name.into(), account.name.clone())));
    // The portable engine has no mounts.
    let pnpm_store = if config.engine == Engine::Portable {
        None
    } else {
        toolchains::pnpm_store(&trusted_paths)
    };
    let places = [
        ("HOME", Some(home.clone())),
        ("NODE_FOLDER", toolchains::node_folder(&trusted_paths)),
        ("PNPM_STORE", pnpm_store.clone()),
        ("PROJECT", Some(config.top.clone())),
    ];
    let places: BTreeMap<_, _> =
        places.into_iter().filter_map(|(name, path)| Some((name, as_text(path?)))).collect();
    for (name, value) in &tools.env {
        let value = quoting::expand(value, |place| places.get(place).cloned());
        overlay.env.extend(value.map(|value| (name.clone(), value)));
    }
    overlay.env.extend(agent.env.clone());
    let pnpm_store = pnpm_store.map(|path| (beside_box_dir(PNPM_STORE), path));
    if let Some((own, _)) = &pnpm_store {
        project::make_folder(own)?;
    }
    overlay.env.extend(variables.named(&[tools.pass.as_slice(), &agent.pass].concat()));
    toolchains::add_to_overlay(&mut overlay, &trusted_paths, &tools, agent, process);
    for word in &words {
        let is_unusable =
            agent.unusable.words.iter().any(|bad| word.rsplit('=').next() == Some(bad));
        if is_unusable {
            overlay.warnings.push(format!("{word} {}; leave it out", agent.unusable.why));
        }
    }
    // The script is granted by its real path, since a grant cannot contain `..`.
    let script = script.and_then(|script| trusted_paths.real_if_trusted(&script));
    if let Some(script) = &script {
        overlay.grant(&trusted_paths, script);
    }
    let is_chosen = script.is_some() || is_named;
    let inputs = models::Inputs {
        trusted_paths: &trusted_paths,
        config,
        agent,
        state: state.as_ref(),
        variables: &variables,
    };
    let models = models::add_to_overlay(&mut overlay, inputs, &providers, &words, is_chosen)?;
    let mut tool_settings = registries::add_to_overlay(&mut overlay, &trusted_paths, &places)?;
    tool_settings.extend(toolchains::version_links(&trusted_paths, &tools));
    let git_settings = git::settings(&trusted_paths, &[]);
    let ([git_config, git_ignore], git_runs) =
        git::add_to_overlay(&mut overlay, &trusted_paths, config, &tools.git, &git_settings);
    hooks::add_to_overlay(&mut overlay, &trusted_paths, config, &agents, git_runs);
    let agent_folder = state.as_ref().map(|state| AgentFolder {
        preset: agent.name.clone(),
        default_path: state.data.folder.trim_start_matches("~/").into(),
        path: state.inside.clone(),
        contents: state.add_to_overlay(&mut overlay, &trusted_paths, models.substitutions),
    });
    let user_packages = toolchains::user_packages(&mut overlay, &trusted_paths);
    if config.engine == Engine::Portable {
        portable::add_to_overlay(&mut overlay, config, agent, &own_folders, flags);
    }

    let fixed = agent
        .args
        .iter()
        .filter_map(|word| quoting::expand(word, |name| overlay.env.get(name).cloned()));
    let command: Vec<_> = [as_text(&process.program.found)]
        .into_iter()
        .chain(fixed)
        .chain(process.args.clone())
        .collect();
    let origin = format!("the preset {}", agent.name);
    let required = agent_layer(
        &origin,
        json!({ "command": command, "filesystem": { "read": own_folders, "write": own_folders } }),
    )?;
    let preset = Preset {
        name: agent.name.clone(),
        model_hosts: models.hosts.into_iter().collect(),
        lack: if is_guess { None } else { models.lack },
        account,
        pnpm_store,
        git_settings,
        unreviewed: None,
        frozen: None,
        committed_secrets: Vec::new(),
        masked: secrets::files_in(&overlay.searched, &tools.git.ignore),
        layer: overlay.layer(origin)?,
        home: Home {
            path: home,
            git_config,
            git_ignore,
            tool_settings,
            user_packages,
            agent: agent_folder,
        },
    };
    Ok((preset, required, overlay))
}
