//! Finds the box directories that a command means.

use std::path::{Path, PathBuf};

use bulkhead_changes::Run;
use bulkhead_config::HostEnv;
use bulkhead_launcher::last_workspace;
use bulkhead_preset::{Project, is_in_work_tree, shown};

use crate::Result;

/// One config's box, or all the boxes of one project.
pub(crate) struct Boxes {
    pub host_env: HostEnv,
    pub box_dirs: Vec<PathBuf>,
    /// The project's state folder, unless a config was named.
    pub state: Option<PathBuf>,
    /// The top of the current work tree, unless a config was named.
    pub top: Option<PathBuf>,
    /// What another verb needs in order to find the same boxes.
    pub flag: String,
}

impl Boxes {
    /// Without a config, they are those of the current folder's project.
    pub fn find(config: Option<&Path>) -> Result<Self> {
        let host_env = HostEnv::from_environment()?;
        if let Some(config) = config {
            let box_dirs = vec![bulkhead_config::locate_box_dir(config, &host_env)?];
            let flag = format!(" --config {}", shown(config, &host_env));
            return Ok(Self { host_env, box_dirs, state: None, top: None, flag });
        }
        let project = Project::current(&host_env)?;
        let box_dirs = project.known_box()?.box_dirs;
        let state = Some(project.state_folder().into());
        let top = Some(project.checkout().top.clone());
        Ok(Self { host_env, box_dirs, state, top, flag: String::new() })
    }

    /// Whether a command that names only these paths means a run with this workspace. One in another work tree is
    /// meant only if a path or its id is given.
    pub fn is_meant(&self, workspace: &Path, paths: &[PathBuf]) -> bool {
        let is_named = paths.iter().any(|path| path.starts_with(workspace));
        is_named || self.top.as_ref().is_none_or(|top| is_in_work_tree(workspace, top))
    }

    /// The box directories whose held changes are meant.
    pub fn holding<'a>(&'a self, paths: &'a [PathBuf]) -> impl Iterator<Item = &'a PathBuf> {
        self.box_dirs
            .iter()
            .filter(|it| last_workspace(it).is_none_or(|it| self.is_meant(&it, paths)))
    }

    /// Oldest first.
    pub fn runs(&self) -> Result<Vec<Run>> {
        let fix = "remove that file, or drop all saved changes with `bulkhead clean --changes`";
        Ok(bulkhead_changes::list_runs(&self.box_dirs)
            .map_err(|error| format!("{error}\n  fix: {fix}"))?)
    }
}

/// `runs` are all of its box's.
pub(crate) fn is_running(run: &Run, runs: &[Run]) -> bool {
    let last = runs.iter().rfind(|other| other.box_dir == run.box_dir && other.is_a_box());
    last.is_some_and(|last| last.record.name == run.record.name)
        && bulkhead_config::running_pid(&run.box_dir).is_ok_and(|pid| pid.is_some())
}
