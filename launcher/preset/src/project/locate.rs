//! Finds the project that a folder belongs to.
//!
//! A box can make, replace or delete a `.git`, and rename any folder inside its own. So what is recorded of a project
//! comes before what git's files say, and a project that is known takes in a repository that appears inside it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bulkhead_config::{CONFIG_NAME, HostEnv};

use super::record::{Identity, Record};
use super::{key_of, name, rules_folder};
use crate::{Result, git, shown};

pub(super) struct Located {
    pub record: Record,
    /// The project's top in the current work tree.
    pub top: PathBuf,
    /// The same in the main work tree.
    pub main: PathBuf,
}

/// A folder at or above the current one, which may be the project's top.
struct Candidate {
    top: PathBuf,
    main: PathBuf,
    record: Option<Record>,
    has_rules: bool,
    is_repository: bool,
}

struct Search<'a> {
    host_env: &'a HostEnv,
    records: &'a [Record],
}

pub(super) fn locate(host_env: &HostEnv, records: &[Record]) -> Result<Located> {
    let search = Search { host_env, records };
    let folders: Vec<_> = search.folders_from(&host_env.cwd).collect();
    let worktree = folders.iter().find_map(|top| Some((*top, git::main_of_worktree(top)?)));
    let mut candidates = Vec::new();
    for folder in folders {
        let own = search.candidate(folder, folder);
        let in_main = worktree.as_ref().and_then(|(top, main)| {
            Some(main.iter().chain(folder.strip_prefix(top).ok()?).collect::<PathBuf>())
        });
        candidates.push(match in_main {
            Some(main) if own.record.is_none() && !own.has_rules => search.candidate(folder, &main),
            _ => search.as_known_worktree(own),
        });
    }
    let repository = candidates.iter().position(|it| it.is_repository);
    // A plain folder in which a box has run does not take in the repositories that are kept in it.
    let is_known = |(place, it): (usize, &Candidate)| {
        let takes_all =
            |record: &Record| record.is_repository || repository.is_none_or(|at| place <= at);
        it.record.as_ref().is_some_and(takes_all)
    };
    let with_rules = candidates.iter().position(|it| it.has_rules);
    if let (None, Some((_, main))) = (with_rules, &worktree) {
        search.check_no_rules_are_left_behind(main)?;
    }
    let known = || candidates.iter().enumerate().position(is_known);
    let place = with_rules.or_else(known).or(repository).unwrap_or(0);
    let Candidate { top, main, record, is_repository, .. } =
        candidates.into_iter().nth(place).ok_or("this folder cannot be a project")?;
    let mut record = record.unwrap_or_else(|| Record::new(search.free_key(&main)));
    record.is_repository |= is_repository;
    record.note_main(&main);
    if top != main {
        record.note_worktree(&top);
    }
    Ok(Located { record, top, main })
}

impl Search<'_> {
    /// The folder and those above it, as far as they are the operator's and could be a workspace.
    fn folders_from<'p>(&self, start: &'p Path) -> impl Iterator<Item = &'p Path> {
        start.ancestors().take_while(move |folder| {
            let there = HostEnv { cwd: folder.into(), ..self.host_env.clone() };
            let is_own =
                folder.metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
            *folder == start
                || is_own
                    && bulkhead_config::check_current_folder(&there, &there.state_home).is_ok()
        })
    }

    fn candidate(&self, top: &Path, main: &Path) -> Candidate {
        let identity = Identity::of(main);
        let key = self.free_key(main);
        let has_rules = |key: &str| self.has_rules(key);
        let by_identity =
            self.records.iter().find(|it| identity.is_some_and(|own| it.identities.contains(&own)));
        // A project that is in use under a new name has given up its old one.
        let staying = || self.records.iter().filter(|it| !it.lives_elsewhere_than(main));
        let by_name = staying().find(|it| it.key == key_of(main));
        let by_name =
            by_name.or_else(|| staying().find(|it| it.names.iter().any(|name| name == main)));
        // A folder that takes the place of one with rules gets those, unless it brings its own.
        let name_has_rules = has_rules(by_name.map_or(&key, |it| &it.key));
        let record = by_identity.filter(|it| has_rules(&it.key) || !name_has_rules).or(by_name);
        Candidate {
            has_rules: has_rules(record.map_or(&key, |it| &it.key)),
            record: record.cloned(),
            is_repository: top.join(".git").exists(),
            top: top.into(),
            main: main.into(),
        }
    }

    /// The key for a new project in this folder. One that has moved away from it keeps the usual key.
    fn free_key(&self, main: &Path) -> String {
        let mut key = key_of(main);
        while self.records.iter().any(|it| it.key == key) {
            key = bulkhead_config::folder_name(&name(main), &main.join(key));
        }
        key
    }

    /// Recognises a worktree in which a box has run, though its `.git` no longer leads to the repository.
    fn as_known_worktree(&self, own: Candidate) -> Candidate {
        let identity = Identity::of(&own.top).filter(|_| own.record.is_none() && !own.has_rules);
        let owner =
            self.records.iter().find(|it| identity.is_some_and(|own| it.worktrees.contains(&own)));
        let Some((record, main)) = owner.and_then(|it| Some((it, it.names.last()?))) else {
            return own;
        };
        Candidate {
            main: main.clone(),
            has_rules: self.has_rules(&record.key),
            record: Some(record.clone()),
            ..own
        }
    }

    /// A dangling link counts, so that a lost config is an error and is not replaced by the default one.
    fn has_rules(&self, key: &str) -> bool {
        let config = rules_folder(self.host_env, key).join(CONFIG_NAME);
        config.symlink_metadata().is_ok()
    }

    /// Rules that were written for a folder around a repository have no top in a worktree that lies elsewhere.
    fn check_no_rules_are_left_behind(&self, main: &Path) -> Result<()> {
        let mut above = self.folders_from(main).skip(1);
        let Some(project) = above.find(|folder| self.candidate(folder, folder).has_rules) else {
            return Ok(());
        };
        let project = shown(project, self.host_env);
        Err(format!(
            "this is a worktree of {}, and the rules of {project} around that cannot follow it here\n  \
             fix: move it into {project} with `git worktree move`",
            shown(main, self.host_env)
        )
        .into())
    }
}
