//! The box's own home. Every cache and every dotfile that a tool writes lands there.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::folder::Folder;
use crate::state::Contents;
use crate::{Result, quoting};

const STAMPS: &str = "private/imported";
const PROMPT: &str = "PS1='(bulkhead) \\W\\$ '\n";

pub(crate) struct Home {
    pub path: PathBuf,
    /// The name and text of each file that is written at every start.
    pub files: Vec<(String, String)>,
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
    fn stamps(&self, box_dir: &Path) -> io::Result<Folder> {
        Folder::open(box_dir)?.enter(&Path::new(STAMPS).join(&self.preset))
    }
}

impl Home {
    /// Fills the home and the agent's folder. `variables` is the environment that the agent will
    /// have.
    pub fn fill(&self, box_dir: &Path, variables: &BTreeMap<String, String>) -> Result<()> {
        let failed = |folder: &Path, error: io::Error| {
            format!(
                "cannot prepare {}: {error}; remove that folder, and the box starts with a new one",
                folder.display()
            )
        };
        self.put(variables).map_err(|error| failed(&self.path, error))?;
        let Some(agent) = &self.agent else { return Ok(()) };
        // A run that was killed may have left a renewal.
        self.exchange_login(box_dir)?;
        let stamps = agent.stamps(box_dir)?;
        Ok(agent.contents.put(&stamps, variables).map_err(|error| failed(&agent.path, error))?)
    }

    pub fn exchange_login(&self, box_dir: &Path) -> Result<Option<String>> {
        let Some(agent) = &self.agent else { return Ok(None) };
        agent.contents.exchange_login(&agent.stamps(box_dir)?)
    }

    fn put(&self, variables: &BTreeMap<String, String>) -> io::Result<()> {
        let home = Folder::open(&self.path)?;
        for (name, text) in &self.files {
            home.write(name, text)?;
        }
        let path = quoting::shell(variables.get("PATH").map_or("", String::as_str));
        let profile = format!(
            "# Each start of the box writes this file anew. /etc/profile may have replaced PATH.\n\
             export PATH={path}\ncase $- in *i*) . ~/.bashrc ;; esac\n"
        );
        home.write(".profile", &profile)?;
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
