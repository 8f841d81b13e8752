//! A project: a repository with its subfolders and worktrees, or else a folder. Its config is the one that `init` wrote,
//! or else a generated one. Both are kept outside it, where the box cannot write.

mod locate;
mod record;

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use bulkhead_config::{
    CONFIG_NAME, Checkout, Config, ConfigFile, GRANTS_NAME, HostEnv, POLICY_NAME, PROJECTS,
};
use bulkhead_proto::text::as_text;

use crate::folder::Folder;
use crate::host_files::children;
use crate::{PRESETS, Result, git, quoting, shown};
use locate::{Located, locate};
use record::Record;

const BOX_DIR: &str = "box";
const START_LOCK: &str = "start.lock";
const CONFIG_TEMPLATE: &str = include_str!("../../data/box.toml");
const POLICY_TEMPLATE: &str = include_str!("../../data/policy.dw");
const GENERATED_NOTICE: &str =
    "Each run writes this file anew. `bulkhead init` gives you one to edit.";
const MAX_NAME_CHARACTERS: usize = 32;

pub struct Project<'a> {
    host_env: &'a HostEnv,
    record: Record,
    /// The keys of all the projects that have a record.
    recorded: Vec<String>,
    checkout: Checkout,
    state: PathBuf,
}

/// A config, and the box directories that its runs have used.
pub struct KnownBox {
    pub file: ConfigFile,
    /// The one with the history and the log.
    pub shared_dir: PathBuf,
    pub box_dirs: Vec<PathBuf>,
}

impl KnownBox {
    /// The box of this config, or else of the current folder's project.
    pub fn find(config: Option<&Path>, host_env: &HostEnv) -> Result<Self> {
        let Some(path) = config else { return Project::current(host_env)?.known_box() };
        let shared_dir = bulkhead_config::locate_box_dir(path, host_env)?;
        Ok(Self { file: ConfigFile::named(path), box_dirs: vec![shared_dir.clone()], shared_dir })
    }

    /// The box directories in which a run is going, or is starting.
    pub fn running(&self) -> Vec<PathBuf> {
        let is_running =
            |box_dir: &&PathBuf| !matches!(bulkhead_config::running_pid(box_dir), Ok(None));
        self.box_dirs.iter().filter(is_running).cloned().collect()
    }
}

impl<'a> Project<'a> {
    /// The project of the current folder. Writes nothing.
    pub fn current(host_env: &'a HostEnv) -> Result<Self> {
        bulkhead_config::check_current_folder(host_env, &host_env.state_home).map_err(|cause| {
            format!("{cause}, so it cannot be the project; change to a project's folder")
        })?;
        let records = Record::read_all(host_env)?;
        let Located { mut record, top, main } = locate(host_env, &records)?;
        let tops =
            records.iter().filter(|it| it.key != record.key).filter_map(|it| it.names.last());
        let enclosing = tops.filter(|it| top.starts_with(it) && **it != top).cloned().collect();
        let recorded: Vec<_> = records.into_iter().map(|record| record.key).collect();
        let projects = host_env.state_home.join(PROJECTS);
        // An earlier release gave each folder a box of its own.
        for key in host_env.cwd.ancestors().take_while(|it| it.starts_with(&top)).map(key_of) {
            let is_taken =
                key == record.key || recorded.contains(&key) || record.adopted.contains(&key);
            if !is_taken && projects.join(&key).is_dir() {
                record.adopted.push(key);
            }
        }
        let own = rules_folder(host_env, &record.key);
        let mut layers = [&host_env.machine_home, &host_env.config_home, &own].into_iter();
        let mut others = Vec::new();
        if layers.any(|folder| [CONFIG_NAME, POLICY_NAME].iter().any(|it| folder.join(it).exists()))
        {
            others = git::in_worktrees(&main);
            others.push(main.clone());
            others.retain(|other| *other != top);
        }
        let checkout = Checkout { top, main, names: record.names.clone(), others, enclosing };
        Ok(Self { host_env, state: projects.join(&record.key), record, recorded, checkout })
    }

    /// The state folder of every project that has one.
    pub fn state_folders(host_env: &HostEnv) -> Vec<PathBuf> {
        children(&host_env.state_home.join(PROJECTS))
    }

    /// The box directories in a state folder: the first, and one for each run that has been started beside it.
    pub fn box_dirs_in(state: &Path) -> Vec<PathBuf> {
        let further = (2..).map(|number: u32| state.join(number.to_string()));
        let folders = [state.into()].into_iter().chain(further.take_while(|it| it.is_dir()));
        folders.map(|folder| folder.join(BOX_DIR)).filter(|it| it.is_dir()).collect()
    }

    pub fn state_folder(&self) -> &Path {
        &self.state
    }

    pub fn checkout(&self) -> &Checkout {
        &self.checkout
    }

    /// Where `init` writes its config.
    pub fn own_config(&self) -> PathBuf {
        self.rules_folder().join(CONFIG_NAME)
    }

    pub fn grants_file(&self) -> PathBuf {
        self.rules_folder().join(GRANTS_NAME)
    }

    /// Whether `init` has written a config, be it a link that leads nowhere.
    pub fn is_initialised(&self) -> bool {
        self.own_config().symlink_metadata().is_ok()
    }

    /// Fails for a project that has neither run nor been given any rule.
    pub fn known_box(&self) -> Result<KnownBox> {
        let shared = [&self.host_env.machine_home, &self.host_env.config_home];
        let mut signs = shared.map(|folder| folder.join(POLICY_NAME)).into_iter();
        let has_rules = self.rules_folder().exists() || signs.any(|file| file.exists());
        if !has_rules && !self.states().any(|state| state.exists()) {
            let folder = shown(&self.host_env.cwd, self.host_env);
            return Err(format!(
                "no box has run in {folder}; change to a project's folder, or pass --config"
            )
            .into());
        }
        self.prepare()
    }

    /// Writes the generated config, if that is the one to use.
    pub fn prepare(&self) -> Result<KnownBox> {
        let mut path = self.own_config();
        make_folder(&self.state)?;
        if !self.is_initialised() {
            path = self.state.join(CONFIG_NAME);
            replace(&self.state.join(POLICY_NAME), &format!("// {GENERATED_NOTICE}\n"))?;
            replace(&path, &format!("# {GENERATED_NOTICE}\n\n{}", self.config_text(None, &[])?))?;
        }
        let shared_dir = bulkhead_config::locate_box_dir(&path, self.host_env)?;
        let others = self.states().flat_map(|state| Self::box_dirs_in(&state));
        let others = others.filter_map(|it| it.canonicalize().ok()).filter(|it| *it != shared_dir);
        let box_dirs = [shared_dir.clone()].into_iter().chain(others).collect();
        let file = ConfigFile { path, checkout: Some(self.checkout.clone()), slot: None };
        Ok(KnownBox { file, shared_dir, box_dirs })
    }

    /// Keeps the project's other runs from starting, until the file is unlocked.
    pub fn lock_starts(&self) -> Result<File> {
        make_folder(&self.state)?;
        let path = self.state.join(START_LOCK);
        let lock = File::options().append(true).create(true).open(&path);
        let locked = lock.and_then(|lock| lock.lock().map(|()| lock));
        Ok(locked.map_err(|error| format!("cannot lock {}: {error}", path.display()))?)
    }

    /// Stores what the project is recognised by. Returns warnings, for a project that is new.
    pub fn remember(&self) -> Result<Vec<String>> {
        self.record.store(self.host_env)?;
        let mut warnings = Vec::new();
        // Rules from an earlier release have no record yet, and could not follow a rename.
        for folder in children(&self.host_env.config_home.join(PROJECTS)) {
            let key = as_text(folder.file_name().unwrap_or_default());
            if key == self.record.key || self.recorded.contains(&key) {
                continue;
            }
            let file = ConfigFile::named(&folder.join(CONFIG_NAME));
            let Ok(placement) = bulkhead_config::read_placement(&file, self.host_env) else {
                continue;
            };
            let top = placement.workspace;
            if key != key_of(&top) {
                continue;
            }
            if top.is_dir() {
                let mut record = Record::new(key);
                record.note_main(&top);
                record.store(self.host_env)?;
            } else if !self.recorded.contains(&self.record.key) && !self.is_initialised() {
                warnings.push(format!(
                    "{} is gone, and had rules of its own; if this is that folder, run `bulkhead init` and copy them from {}",
                    shown(&top, self.host_env),
                    shown(&folder, self.host_env)
                ));
            }
        }
        Ok(warnings)
    }

    /// The box directory of a further run, from the second on.
    pub fn slot(&self, number: u32) -> PathBuf {
        self.state.join(number.to_string()).join(BOX_DIR)
    }

    /// Moves the sessions that an earlier release kept for each box directory into the folders that all runs share.
    /// Whatever has a namesake there stays behind, in a folder called `*.old`.
    pub fn gather_sessions(known: &KnownBox) -> Result<()> {
        let beside =
            |box_dir: &Path, name: &str| PathBuf::from(format!("{}-{name}", box_dir.display()));
        for box_dir in known.box_dirs.iter().filter(|it| **it != known.shared_dir) {
            for name in PRESETS.into_iter().chain(["home"]) {
                let old = beside(box_dir, name);
                if !old.is_dir() || !matches!(bulkhead_config::running_pid(box_dir), Ok(None)) {
                    continue;
                }
                let shared = beside(&known.shared_dir, name);
                make_folder(&shared)?;
                let gather = || {
                    Folder::open(&old)?.move_into(&Folder::open(&shared)?)?;
                    fs::rename(&old, old.with_added_extension("old"))
                };
                gather().map_err(|error| {
                    format!(
                        "cannot move the sessions in {}: {error}\n  fix: move that folder away",
                        old.display()
                    )
                })?;
            }
        }
        Ok(())
    }

    /// Renames a config and the policy beside it to `*.old`. Returns each file with its new name.
    pub fn set_aside(config: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
        let files = [config.into(), config.with_file_name(POLICY_NAME)];
        let there = files.into_iter().filter(|file: &PathBuf| file.symlink_metadata().is_ok());
        let renames: Vec<_> =
            there.map(|file| (file.clone(), file.with_added_extension("old"))).collect();
        if let Some((_, old)) = renames.iter().find(|(_, old)| old.symlink_metadata().is_ok()) {
            return Err(format!("{} is there already; move it away first", old.display()).into());
        }
        for (file, old) in &renames {
            fs::rename(file, old)
                .map_err(|error| format!("cannot rename {}: {error}", file.display()))?;
        }
        Ok(renames)
    }

    /// Writes a config and, beside it, a policy. Replaces neither. Returns the policy's path.
    pub fn initialise(&self, config: &Path, command: &[String]) -> Result<PathBuf> {
        let policy = config.with_file_name(POLICY_NAME);
        if let Some(found) =
            [config, &policy].into_iter().find(|file| file.symlink_metadata().is_ok())
        {
            let found = shown(found, self.host_env);
            return Err(format!(
                "{found} is there already; edit it, or pass --upgrade to set it aside"
            )
            .into());
        }
        let workspace = (config != self.own_config()).then_some(&*self.host_env.cwd);
        let heading = format!(
            "# The box of {}. Each run reads this file and policy.dw.",
            quoting::toml(&as_text(workspace.unwrap_or(&self.checkout.main))).replace('\n', " ")
        );
        let text = format!("{heading}\n\n{}", self.config_text(workspace, command)?);
        make_folder(&self.state)?;
        if let Some(parent) = config.parent() {
            make_folder(parent)?;
        }
        replace(&policy, POLICY_TEMPLATE)?;
        replace(config, &text)?;
        Ok(policy)
    }

    fn rules_folder(&self) -> PathBuf {
        rules_folder(self.host_env, &self.record.key)
    }

    /// Its own state folder, and those that it has adopted.
    fn states(&self) -> impl Iterator<Item = PathBuf> {
        let keys = [&self.record.key].into_iter().chain(&self.record.adopted);
        keys.map(|key| self.state.with_file_name(key))
    }

    /// Only a config for `--config` needs a `workspace`.
    fn config_text(&self, workspace: Option<&Path>, command: &[String]) -> Result<String> {
        let words: Vec<_> = command.iter().map(|word| quoting::toml(word)).collect();
        let path = |path: &Path| quoting::toml(&shown(path, self.host_env));
        let text = quoting::expand(CONFIG_TEMPLATE, |variable| {
            Some(match variable {
                "NAME" => quoting::toml(self.record.key.rsplit_once('-')?.0),
                "BOX_DIR" => path(&self.state.join(BOX_DIR)),
                "WORKSPACE" => {
                    workspace.map(|it| format!("workspace = {}\n", path(it))).unwrap_or_default()
                }
                _ if words.is_empty() => {
                    "# What a bare `bulkhead run` starts.\n# command = [\"claude\"]".into()
                }
                _ => format!(
                    "# What a bare `bulkhead run` starts.\ncommand = [{}]",
                    words.join(", ")
                ),
            })
        });
        Ok(text.ok_or("the config's template is damaged")?)
    }
}

/// Says how to take today's rules, if the policy has those that `init` wrote before there were `@mask` and `@review`.
pub(crate) fn outdated_warning(config: &Config, host_env: &HostEnv) -> Option<String> {
    let policy = config.policy.as_ref()?;
    let has_old_rules = ["no_env", "keep_env", "no_git_hooks"]
        .iter()
        .all(|id| policy.text.contains(&format!("@id(\"{id}\")")));
    let which = if config.checkout.is_some() {
        String::new()
    } else {
        format!(" --config {}", shown(&config.source.as_typed, host_env))
    };
    has_old_rules.then(|| {
        format!(
            "{} has the default rules of an earlier release, which refuse a `.env` and `git init`; \
             `bulkhead init --upgrade{which}` writes the new ones, and keeps your files as *.old",
            shown(&policy.path, host_env)
        )
    })
}

/// Whether a folder lies in the work tree with this top, and not in a worktree inside that.
pub fn is_in_work_tree(folder: &Path, top: &Path) -> bool {
    let mut between = folder.ancestors().take_while(|it| *it != top);
    folder.starts_with(top) && between.all(|it| git::main_of_worktree(it).is_none())
}

fn rules_folder(host_env: &HostEnv, key: &str) -> PathBuf {
    host_env.config_home.join(PROJECTS).join(key)
}

/// The name of a project's folders, from the path that it first had.
fn key_of(folder: &Path) -> String {
    bulkhead_config::folder_name(&name(folder), folder)
}

/// Returns the folder's name, reduced to the characters and the length that a box's name
/// allows.
fn name(folder: &Path) -> String {
    let own = as_text(folder.file_name().unwrap_or_default());
    let plain = own.chars().map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' });
    let name: String = plain.take(MAX_NAME_CHARACTERS).collect();
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("project").into()
}

pub fn make_folder(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    Ok(made.map_err(|error| format!("cannot create {}: {error}", path.display()))?)
}

/// Replaces a file atomically, since another run may be reading it. A power cut leaves the
/// old text or the new.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || -> std::io::Result<()> {
        if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_data()?;
        Ok(file.persist(path).map(drop)?)
    };
    Ok(write().map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}
