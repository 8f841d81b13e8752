//! What the operator allows beyond the policy: for all projects, for one, or for one run.
//!
//! A grant is a permit, so any forbid still wins. The supervisor adds what the permit needs, such as a mount.

pub(crate) mod command;
mod file;
mod grant;

use std::path::PathBuf;
use std::time::SystemTime;

use bulkhead_config::{Checkout, GRANTS_NAME, HostEnv, Source};
use bulkhead_policy_schema::Origin;
use bulkhead_preset::Project;
use bulkhead_proto::text::as_text;

use crate::Result;
use file::Entry;
pub(crate) use grant::Grant;

const ANOTHER_TREE: &str =
    "reaches another work tree of this project, where its rules would not guard the files";

/// Where one run's grants come from.
#[derive(Clone, Default)]
pub(crate) struct Grants {
    /// The user's file, and the project's with its checkout. A box that `--config` names has neither.
    files: Vec<(PathBuf, Option<Checkout>)>,
    own: Vec<Entry>,
    checkout: Option<Checkout>,
}

/// The grants as they are at one moment.
#[derive(Clone, Default)]
pub(crate) struct InForce {
    pub grants: Vec<Grant>,
    /// Parts to append to the policy.
    pub rules: String,
    pub next_expiry: Option<SystemTime>,
    pub warnings: Vec<String>,
}

impl Grants {
    pub fn of_project(project: &Project<'_>, host_env: &HostEnv) -> Self {
        let own = (project.grants_file(), Some(project.checkout().clone()));
        Self {
            files: vec![(host_env.config_home.join(GRANTS_NAME), None), own],
            own: Vec::new(),
            checkout: Some(project.checkout().clone()),
        }
    }

    /// The same without the remembered ones.
    pub fn of_this_run(&self) -> Self {
        Self { files: Vec::new(), ..self.clone() }
    }

    /// `grant` has been checked.
    pub fn add_for_this_run(&mut self, grant: Grant, host_env: &HostEnv) {
        if self.own.iter().all(|known| known.grant != grant) {
            let is_a_file = grant.path().is_some_and(|path| path.is_file());
            self.own.push(Entry::new(grant, None, is_a_file, host_env));
        }
    }

    /// What the operator would type for this grant, unless that would be refused.
    pub fn remedy(&self, grant: &Grant, host_env: &HostEnv) -> Option<String> {
        Some(self.as_typed(&command::check(grant, self, host_env).ok()?, host_env))
    }

    /// The command for a grant, or its flag if the box is no project's.
    pub fn as_typed(&self, grant: &Grant, host_env: &HostEnv) -> String {
        let flag = grant.typed(host_env);
        if self.checkout.is_some() { format!("bulkhead allow {flag}") } else { flag }
    }

    /// Like [`Self::read`], during a run. A file that cannot be read grants nothing.
    pub fn now(&self, host_env: &HostEnv) -> InForce {
        self.read(host_env).or_else(|_| self.of_this_run().read(host_env)).unwrap_or_default()
    }

    pub fn read(&self, host_env: &HostEnv) -> Result<InForce> {
        let mut in_force = InForce::default();
        for (path, checkout) in &self.files {
            let (preamble, entries) = file::read(path, host_env)?;
            let mut text = "\n".repeat(preamble);
            for entry in &entries {
                let here = |path: &_| {
                    checkout.as_ref().map_or_else(|| PathBuf::from(path), |it| it.map(path))
                };
                let is_taken = in_force.take(
                    entry.grant.clone().with_path(here),
                    entry,
                    self.checkout.as_ref(),
                    host_env,
                );
                // Each rule keeps its line.
                text += &if is_taken {
                    entry.text.clone()
                } else {
                    "\n".repeat(entry.text.lines().count())
                };
            }
            let source = Source { as_typed: path.clone(), path: path.clone(), text };
            let mapped = checkout.as_ref().map(|it| it.map_rules(&source, &host_env.home));
            in_force.rules +=
                &Origin::Grants.part(&as_text(path), &mapped.transpose()?.unwrap_or(source.text));
        }
        in_force.grants.extend(self.own.iter().map(|entry| entry.grant.clone()));
        let own: String = self.own.iter().map(|entry| entry.text.as_str()).collect();
        in_force.rules += &Origin::Run.part("<this run>", &own);
        Ok(in_force)
    }
}

impl InForce {
    pub fn writable(&self) -> Vec<PathBuf> {
        let written = self.grants.iter().filter(|grant| matches!(grant, Grant::Write(_)));
        written.filter_map(Grant::path).map(Into::into).collect()
    }

    pub fn paths(&self) -> impl Iterator<Item = &std::path::Path> {
        self.grants.iter().filter_map(Grant::path)
    }

    /// Returns whether the grant still holds. A path is checked again, since a box may have put a link on its way.
    fn take(
        &mut self,
        grant: Grant,
        entry: &Entry,
        checkout: Option<&Checkout>,
        host_env: &HostEnv,
    ) -> bool {
        if entry.has_expired() {
            return false;
        }
        let obstacle = match grant.clone().checked(host_env) {
            Ok(_)
                if grant
                    .path()
                    .zip(checkout)
                    .is_some_and(|(path, it)| it.other_reached_by(path).is_some()) =>
            {
                format!("it {ANOTHER_TREE}")
            }
            Ok(real) if real == grant => {
                self.next_expiry = self.next_expiry.into_iter().chain(entry.until).min();
                self.grants.push(grant);
                return true;
            }
            Ok(_) => "its path now leads through a link".into(),
            Err(error) => error.to_string(),
        };
        let obstacle = obstacle.lines().next().unwrap_or_default();
        self.warnings
            .push(format!("the grant `{}` is left out: {obstacle}", grant.typed(host_env)));
        false
    }
}
