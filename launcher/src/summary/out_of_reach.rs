//! Names the host's files that failed commands could not reach, and the documents that were lost with the box's /tmp.
//!
//! Only here does it matter whether the host has such a file. The box has stopped by then, and so learns nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_audit_log::Decision;
use bulkhead_audit_log::names::{OUTSIDE_BOX, READ_ONLY};
use bulkhead_config::HostEnv;
use bulkhead_preset::shown;
use bulkhead_proto::text::{self, as_text};
use rustix::fs::{Access, access};

use crate::grants::{Grant, Grants};

const KEPT: usize = 1024;
const PATHS_SHOWN: usize = 6;
const DOCUMENTS_SHOWN: usize = 3;

#[derive(Default)]
pub(super) struct OutOfReach(BTreeSet<Attempt>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Attempt {
    /// As the log has it, with `~` for the home.
    path: String,
    writes: bool,
}

impl OutOfReach {
    pub fn covers(denial: &Decision) -> bool {
        let gate = denial.rule.strip_prefix("enforcement:").unwrap_or_default();
        denial.cause == "enforcement" && [OUTSIDE_BOX, READ_ONLY].contains(&gate)
    }

    pub fn add(&mut self, denial: Decision) {
        if self.0.len() < KEPT {
            self.0.insert(Attempt { path: denial.resource, writes: denial.action == "fs:write" });
        }
    }

    /// One line for each attempt that would have worked outside the box.
    pub fn lines(&self, grants: &Grants, host_env: &HostEnv, which: &str) -> Vec<String> {
        let granted = grants.now(host_env).grants;
        let is_granted = |wanted: &Grant| {
            granted.iter().any(|grant| match (wanted, grant) {
                (Grant::Read(path), Grant::Read(top) | Grant::Write(top))
                | (Grant::Write(path), Grant::Write(top)) => path.starts_with(top),
                _ => false,
            })
        };
        let needed = self.0.iter().filter_map(|attempt| Some((attempt, attempt.needs(host_env)?)));
        let mut needed = needed.filter(|(_, grant)| !is_granted(grant));
        let line = |(attempt, grant): (&Attempt, Grant)| {
            let fact = if attempt.writes { "could not write" } else { "could not see" };
            let path = attempt.on_the_host(host_env);
            // A new file's folder may be too wide to grant, as the home is.
            let alone = Grant::Write(path.clone());
            let remedy = if let Some(remedy) = grants.remedy(&grant, host_env) {
                format!("to allow: {remedy}")
            } else if !path.exists() && alone.clone().checked(host_env).is_ok() {
                format!("to allow: create it, and then {}", grants.as_typed(&alone, host_env))
            } else {
                "no grant can allow that".into()
            };
            format!("bulkhead: the box {fact} {}; {remedy}", shown(&path, host_env))
        };
        let mut lines: Vec<_> = needed.by_ref().take(PATHS_SHOWN).map(line).collect();
        let rest = needed.count();
        if rest > 0 {
            lines.push(format!("  and {rest} more (`bulkhead log{which} --denied` has them)"));
        }
        lines
    }
}

impl Attempt {
    fn on_the_host(&self, host_env: &HostEnv) -> PathBuf {
        let path = Path::new(&self.path);
        path.strip_prefix("~").map_or(path.into(), |rest| host_env.home.join(rest))
    }

    /// Returns `None` if the operator could not have done it either.
    fn needs(&self, host_env: &HostEnv) -> Option<Grant> {
        let path = self.on_the_host(host_env);
        if !self.writes {
            return access(&path, Access::READ_OK).is_ok().then_some(Grant::Read(path));
        }
        let existing = path.ancestors().take(2).find(|it| it.exists())?;
        access(existing, Access::WRITE_OK).is_ok().then(|| Grant::Write(existing.into()))
    }
}

/// `paths` are as the box named them.
pub(crate) fn lost_with_tmp(paths: &[Vec<u8>], is_of_a_project: bool) -> Option<String> {
    let names: Vec<_> =
        paths.iter().take(DOCUMENTS_SHOWN).map(|path| as_text(text::path(path))).collect();
    let rest = paths.len() - names.len();
    let more = if rest == 0 { String::new() } else { format!(" and {rest} more") };
    let command = if is_of_a_project { "bulkhead allow --write FOLDER" } else { "--write FOLDER" };
    (!names.is_empty()).then(|| {
        format!(
            "bulkhead: the box's own /tmp is gone, with {}{more}; to keep such a file, have it written in the project, \
             or elsewhere with `{command}`",
            names.join(", ")
        )
    })
}
