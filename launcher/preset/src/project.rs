//! The box of a folder. Its config is the one that `init` wrote, or else one that is made for each run.
//! Both are kept outside the folder, where the box cannot write.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use bulkhead_config::{CACHES, Config, HostEnv};
use bulkhead_proto::text::as_text;

use crate::host_files::children;
use crate::{Result, quoting, shown};

const PROJECTS: &str = "projects";
const CONFIG: &str = "box.toml";
const POLICY: &str = "policy.dw";
const CONFIG_TEMPLATE: &str = include_str!("../data/box.toml");
const POLICY_TEXT: &str = include_str!("../data/policy.dw");
const GENERATED_NOTICE: &str =
    "Each run writes this file anew. `bulkhead init` gives you one to edit.";
const MAX_NAME_CHARACTERS: usize = 32;

pub struct Project<'a> {
    host_env: &'a HostEnv,
    name: String,
    state: PathBuf,
}

impl<'a> Project<'a> {
    /// The box of the current folder.
    pub fn current(host_env: &'a HostEnv) -> Result<Self> {
        let state = host_env.state_home.join(project_subfolder(&host_env.cwd));
        let project = Self { host_env, name: name(&host_env.cwd), state };
        bulkhead_config::check_current_folder(host_env, &project.state).map_err(|cause| {
            format!("{cause}, so it cannot be the project; change to a project's folder")
        })?;
        Ok(project)
    }

    /// The state folder of every project that has one.
    pub fn state_folders(host_env: &HostEnv) -> Vec<PathBuf> {
        children(&host_env.state_home.join(PROJECTS))
    }

    /// The box directories in a state folder: the first, and one for each run that has been started beside it.
    pub fn box_dirs_in(state: &Path) -> Vec<PathBuf> {
        let further = (2..).map(|number: u32| state.join(number.to_string()));
        let folders = [state.into()].into_iter().chain(further.take_while(|it| it.is_dir()));
        folders.map(|folder| folder.join("box")).filter(|it| it.is_dir()).collect()
    }

    pub fn state_folder(&self) -> &Path {
        &self.state
    }

    /// Where `init` writes its config.
    pub fn own_config(&self) -> PathBuf {
        own_config(self.host_env, &self.host_env.cwd)
    }

    /// Whether `init` has written a config. A dangling link counts, so that a lost config is an
    /// error and is not replaced by the default one.
    pub fn is_initialised(&self) -> bool {
        self.own_config().symlink_metadata().is_ok()
    }

    /// The config of the box that last ran here, or would run.
    pub fn config(&self) -> Result<PathBuf> {
        let path = if self.is_initialised() { self.own_config() } else { self.state.join(CONFIG) };
        if path.symlink_metadata().is_err() {
            let folder = shown(&self.host_env.cwd, self.host_env);
            return Err(format!(
                "no box has run in {folder}; change to a project's folder, or pass --config"
            )
            .into());
        }
        Ok(path)
    }

    /// The config for a new run. With the default one, a run that finds the box busy gets a further box.
    pub fn prepare(&self) -> Result<PathBuf> {
        if self.is_initialised() {
            make_folder(&self.state)?;
            return Ok(self.own_config());
        }
        let mut folder = self.state.clone();
        let mut number = 1;
        while bulkhead_config::running_pid(&folder.join("box"))?.is_some() {
            number += 1;
            folder = self.state.join(number.to_string());
        }
        make_folder(&folder)?;
        let config = format!("# {GENERATED_NOTICE}\n\n{}", self.config_text(&folder, &[])?);
        replace(&folder.join(POLICY), &format!("// {GENERATED_NOTICE}\n\n{POLICY_TEXT}"))?;
        replace(&folder.join(CONFIG), &config)?;
        Ok(folder.join(CONFIG))
    }

    /// A folder above this one whose rules a person might expect to apply here.
    pub fn initialised_ancestor(&self) -> Option<&Path> {
        if self.is_initialised() {
            return None;
        }
        let mut above = self.host_env.cwd.ancestors().skip(1);
        above.find(|folder| own_config(self.host_env, folder).exists())
    }

    /// Renames a config and the policy beside it to `*.old`. Returns each file with its new name.
    pub fn set_aside(config: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
        let files = [config.into(), config.with_file_name(POLICY)];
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
        let policy = config.with_file_name(POLICY);
        if let Some(found) =
            [config, &policy].into_iter().find(|file| file.symlink_metadata().is_ok())
        {
            let found = shown(found, self.host_env);
            return Err(format!(
                "{found} is there already; edit it, or pass --upgrade to set it aside"
            )
            .into());
        }
        let heading = format!(
            "# The box of {}. Each run reads this file and policy.dw.",
            quoting::toml(&as_text(&self.host_env.cwd)).replace('\n', " ")
        );
        let text = format!("{heading}\n\n{}", self.config_text(&self.state, command)?);
        make_folder(&self.state)?;
        if let Some(parent) = config.parent() {
            make_folder(parent)?;
        }
        replace(&policy, POLICY_TEXT)?;
        replace(config, &text)?;
        Ok(policy)
    }

    fn config_text(&self, state: &Path, command: &[String]) -> Result<String> {
        let words: Vec<_> = command.iter().map(|word| quoting::toml(word)).collect();
        let text = quoting::expand(CONFIG_TEMPLATE, |name| {
            Some(match name {
                "NAME" => quoting::toml(&self.name),
                "BOX_DIR" => quoting::toml(&shown(&state.join("box"), self.host_env)),
                "WORKSPACE" => quoting::toml(&shown(&self.host_env.cwd, self.host_env)),
                "CACHES" => {
                    CACHES.iter().map(|it| format!("    {},\n", quoting::toml(it))).collect()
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
    let which = if config.source.as_typed.starts_with(&host_env.config_home) {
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

fn own_config(host_env: &HostEnv, folder: &Path) -> PathBuf {
    host_env.config_home.join(project_subfolder(folder)).join(CONFIG)
}

fn project_subfolder(folder: &Path) -> PathBuf {
    Path::new(PROJECTS).join(bulkhead_config::folder_name(&name(folder), folder))
}

/// Returns the folder's name, reduced to the characters and the length that a box's name
/// allows.
fn name(folder: &Path) -> String {
    let own = as_text(folder.file_name().unwrap_or_default());
    let plain = own.chars().map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' });
    let name: String = plain.take(MAX_NAME_CHARACTERS).collect();
    Some(name.trim_matches('-')).filter(|name| !name.is_empty()).unwrap_or("project").into()
}

pub(crate) fn make_folder(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    Ok(made.map_err(|error| format!("cannot create {}: {error}", path.display()))?)
}

/// Replaces a file atomically, since another run may be reading it. A power cut leaves the
/// old text or the new.
pub(crate) fn replace(path: &Path, text: &str) -> Result<()> {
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
