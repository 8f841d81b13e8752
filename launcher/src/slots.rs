//! Gives a project's run a box directory of its own, beside the runs that are going. They share the first one's
//! history, log, home and sessions.

use std::fs::{self, File};
use std::path::PathBuf;

use bulkhead_config::{BoxDir, Config, ConfigFile, Credential, HostEnv};
use bulkhead_preset::{Project, is_in_work_tree, shown};
use bulkhead_proto::text::random_hex;
use bulkhead_substitutes::Store;

use crate::run_record::last_workspace;
use crate::{Result, output, policy};

/// Each run takes a dozen processes.
const MAX_RUNS: u32 = 256;
/// In the shared box directory. The placeholders follow from it for as long as any run is going.
const PLACEHOLDER_SEED: &str = "private/placeholder-seed";

/// No other run of the project starts until this is dropped.
pub(crate) struct Slot {
    lock: File,
    /// The box directories of the runs that are going.
    others: Vec<PathBuf>,
}

impl Slot {
    /// Also returns the config to load, and warnings.
    pub fn take(
        project: &Project<'_>,
        host_env: &HostEnv,
    ) -> Result<(Self, ConfigFile, Vec<String>)> {
        let lock = project.lock_starts()?;
        let known = project.prepare()?;
        let warnings = project.remember()?;
        Project::gather_sessions(&known)?;
        let others = known.running();
        let first = (1, known.shared_dir.clone());
        let slots = [first].into_iter().chain((2..=MAX_RUNS).map(|it| (it, project.slot(it))));
        let is_free =
            |box_dir: &PathBuf| !box_dir.canonicalize().is_ok_and(|it| others.contains(&it));
        let top = &project.checkout().top;
        let holds_anothers_changes = |box_dir: &PathBuf| {
            last_workspace(box_dir).is_some_and(|it| it.exists() && !is_in_work_tree(&it, top))
                && Store::of_box(box_dir).held().is_ok_and(|held| !held.is_empty())
        };
        let mut free = slots.filter(|(_, it)| is_free(it) && !holds_anothers_changes(it));
        // A box directory keeps the changes that are held for review, so a folder gets the one that it last had.
        let mut used = free
            .clone()
            .take_while(|(_, it)| it.exists() && BoxDir::id_in(&known.shared_dir).is_some());
        let last_used = used.find(|(_, it)| last_workspace(it).as_ref() == Some(&host_env.cwd));
        let slot = last_used.or_else(|| free.next());
        let slot = slot
            .ok_or_else(|| format!("this project has {MAX_RUNS} runs already\n  fix: end one"))?;
        let file = ConfigFile { slot: Some(slot).filter(|(number, _)| *number > 1), ..known.file };
        Ok((Self { lock, others }, file, warnings))
    }

    pub fn is_alone(&self) -> bool {
        self.others.is_empty()
    }

    /// The caller holds the box's lock.
    pub fn share_placeholders(
        &self,
        config: &Config,
        credentials: &mut [Credential],
    ) -> Result<()> {
        let path = config.shared_dir.join(PLACEHOLDER_SEED);
        if self.is_alone() && path.exists() {
            fs::remove_file(&path)?;
        }
        if !credentials.is_empty() {
            if !path.exists() {
                fs::write(&path, random_hex::<32>()?)?;
            }
            config.derive_placeholders(credentials, &fs::read_to_string(&path)?);
        }
        Ok(())
    }

    /// A run records only the events that its own rules need. So rules on history hold across runs only if all have
    /// them.
    pub fn share_rules(&self, config: &Config, host_env: &HostEnv) -> Result<()> {
        if !config.rules().contains("temporal") {
            return Ok(());
        }
        for box_dir in &self.others {
            let folder = shown(&last_workspace(box_dir).unwrap_or_default(), host_env);
            let reloaded = policy::reload_if_edited(box_dir, host_env).map_err(|error| {
                format!(
                    "the run in {folder} has older rules on history, and cannot take today's: {error}\n  \
                     fix: end that run first"
                )
            })?;
            if reloaded {
                output::print(&[format!(
                    "bulkhead: the edited policy is now in force for the run in {folder} too"
                )]);
            }
        }
        Ok(())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // The supervisor has a copy of the descriptor, so closing this one would not be enough.
        let _ = self.lock.unlock();
    }
}
