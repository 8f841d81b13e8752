//! The box's own home. Every cache and every dotfile that a tool writes lands there.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::contents::{Contents, Places};
use crate::folder::Folder;
use crate::tool_settings::{self, ToolSettings};

const STAMPS: &str = "private/imported";
/// Runs that share a home each have a `PATH` of their own, so `.profile` takes it from this variable.
pub(crate) const PATH_VARIABLE: &str = "BULKHEAD_PATH";
const PROFILE: &str = r#"# Each start of the box writes this file anew. /etc/profile may have replaced PATH.
export PATH="${BULKHEAD_PATH:-$PATH}"
case $- in *i*) . ~/.bashrc ;; esac
"#;
const PROMPT: &str = "PS1='(bulkhead) \\W\\$ '\n";

pub(crate) struct Home {
    pub path: PathBuf,
    /// Each of these two is a file's name and its text.
    pub git_config: (String, String),
    pub git_ignore: (String, String),
    pub tool_settings: ToolSettings,
    /// Pairs of a `site-packages` folder in this home and the operator's folder that it adds to
    /// Python's search path.
    pub user_packages: Vec<(PathBuf, PathBuf)>,
    pub agent: Option<AgentFolder>,
}

pub(crate) struct AgentFolder {
    pub preset: String,
    /// The folder's default place in a home. Settings often name that path, so it becomes a link
    /// to `path`.
    pub default_path: PathBuf,
    pub path: PathBuf,
    pub contents: Contents,
}

impl AgentFolder {
    fn fill(
        &self,
        home: &Path,
        box_dir: &Path,
        variables: &BTreeMap<String, String>,
        is_alone: bool,
    ) -> io::Result<()> {
        let stamps =
            Folder::open(box_dir)?.enter(&Path::new(STAMPS).join(&self.preset))?.locked()?;
        let places = Places {
            home: &Folder::open(home)?,
            agent: &Folder::open(&self.path)?,
            stamps: &stamps,
        };
        self.contents.put(&places, variables, is_alone)
    }
}

impl Home {
    /// Fills the home and the agent's folder. `variables` is the environment that the agent will
    /// have. `is_alone` says that no other run is using those folders.
    pub fn fill(
        &self,
        box_dir: &Path,
        variables: &BTreeMap<String, String>,
        more_git_config: &str,
        is_alone: bool,
    ) -> Result<()> {
        let failed = |folder: &Path, error: io::Error| {
            format!(
                "cannot prepare {}: {error}; remove that folder, and the box starts with a new one",
                folder.display()
            )
        };
        self.put(box_dir, more_git_config).map_err(|error| failed(&self.path, error))?;
        let Some(agent) = &self.agent else { return Ok(()) };
        Ok(agent
            .fill(&self.path, box_dir, variables, is_alone)
            .map_err(|error| failed(&agent.path, error))?)
    }

    /// Makes `~/x` in the box lead to the operator's `~/x`, unless the box has something of its own there.
    pub fn link(&self, target: &Path, below_home: &Path) -> io::Result<()> {
        let Some((above, name)) = below_home.parent().zip(below_home.file_name()) else {
            return Ok(());
        };
        Folder::open(&self.path)?.enter(above)?.link_if_free(name, target)
    }

    fn put(&self, box_dir: &Path, more_git_config: &str) -> io::Result<()> {
        let home = Folder::open(&self.path)?;
        home.write(&self.git_config.0, &format!("{}{more_git_config}", self.git_config.1))?;
        home.write(&self.git_ignore.0, &self.git_ignore.1)?;
        let stamps = Folder::open(box_dir)?.enter(&Path::new(STAMPS).join("tools"))?.locked()?;
        tool_settings::put(&self.tool_settings, &home, &stamps)?;
        home.write(".profile", PROFILE)?;
        if home.read(".bashrc").is_none() {
            home.write(".bashrc", PROMPT)?;
        }
        for (inside, outside) in &self.user_packages {
            home.enter(inside)?.write("bulkhead.pth", &format!("{}\n", outside.display()))?;
        }
        let Some(AgentFolder { default_path, path, .. }) = &self.agent else { return Ok(()) };
        let name = default_path.file_name().unwrap_or_default().to_string_lossy();
        home.enter(default_path.parent().unwrap_or(default_path))?.link(&name, path)
    }
}
