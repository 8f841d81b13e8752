//! Answers the files checkpoint's two questions about git: what is committed at a masked path, and whether a held change
//! is plainly safe.
//!
//! Runs in the launcher, with the operator's rights, on paths and content that an agent chose. It writes nothing in the
//! project, and runs only git's plumbing. Whatever it does not recognise is not safe.

mod box_urls;
mod config;
mod git_files;
mod own_commits;
mod places;
mod strays;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use bulkhead_config::{Config, HostEnv};
use bulkhead_preset::plumbing::Repository;
use bulkhead_proto::v1::review_question::{Change, Content};
use bulkhead_proto::v1::{ReviewAnswer, ReviewCall, ReviewQuestion};
use bulkhead_proto::{Channel, ChannelError, text};

pub use box_urls::BoxUrls;
use config::ConfigReview;
use own_commits::OwnCommits;
pub use own_commits::PushedCommits;
use places::Places;
pub use strays::Strays;

/// For each command of git, and each message. The files checkpoint waits a little longer.
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Reviewer {
    git: Option<PathBuf>,
    places: Places,
    own_commits: Option<OwnCommits>,
    configs: ConfigReview,
    box_urls: BoxUrls,
    started: SystemTime,
}

/// A change that is safe, as long as none of these paths is a link, or has a link or a file on its way.
#[derive(Default)]
struct Safe {
    pinned: Vec<PathBuf>,
    /// The URLs that it adds to a config.
    urls: BTreeSet<String>,
}

impl Reviewer {
    /// Notes which commits are the user's own. Call it before the box can change anything.
    pub fn start(config: &Config, host_env: &HostEnv) -> Self {
        let git = bulkhead_preset::git_program(config, host_env);
        let own_commits = git
            .as_ref()
            .filter(|_| config.diverts())
            .and_then(|git| OwnCommits::open(config, host_env, git).ok());
        let mut configs = ConfigReview::default();
        configs
            .box_remotes
            .extend(own_commits.iter().flat_map(|it| it.box_remotes.iter().cloned()));
        Self {
            git,
            places: Places::of(config),
            own_commits,
            configs,
            box_urls: BoxUrls::new(host_env),
            started: SystemTime::now(),
        }
    }

    /// Whether the user has committed what this file holds now. It is known only of `.gitmodules` and of the files
    /// that need review.
    pub fn is_the_users(&self, path: &Path, content: &[u8]) -> bool {
        let after = Some(Content { data: Some(content.into()), mode: 0o644 });
        self.own_commits
            .as_ref()
            .is_some_and(|it| it.has(path, &Change { after, ..Change::default() }))
    }

    /// It is `None` if no commit is taken for the user's.
    pub fn pushed_commits(&self) -> Option<PushedCommits> {
        self.own_commits.as_ref().map(OwnCommits::pushed)
    }

    /// Returns once the channel is closed.
    pub fn serve(&mut self, channel: &Channel) {
        while let Ok((ReviewCall {}, descriptors)) = channel.receive_with() {
            // A checkpoint that has gone or stopped waiting needs no answer.
            descriptors.into_iter().take(1).for_each(|call| drop(self.answer(&call.into())));
        }
    }

    /// The repositories among packages or cargo's output that git on the host may come to enter. `ignored` is the text
    /// of the user's own ignore file. Call it once the box has stopped.
    pub fn strays(&self, config: &Config, ignored: &str, deadline: Instant) -> Strays {
        let Some(git) = &self.git else { return Strays::default() };
        let own = self.own_commits.as_ref();
        let committed = own.map(|it| it.new_unreviewed_paths(deadline)).unwrap_or_default();
        let mut search = strays::Search {
            git,
            ignored,
            started: self.started,
            deadline,
            found: BTreeSet::new(),
            has_timed_out: false,
        };
        search.run(&config.top, own_commits::repositories_of(&config.workspace), &committed);
        let now = bulkhead_preset::unguarded_patterns(config);
        search.finish(&now, own.map_or(&now, |it| &it.unguarded))
    }

    /// Notes that the commits made since the start are not the user's own. Call it once the box has stopped.
    ///
    /// Returns the files for which git's index has newly got content that needs review and is not on the host.
    pub fn finish(self) -> Vec<PathBuf> {
        // If this fails, the next start trusts no new commit.
        self.own_commits.and_then(|it| it.close().ok()).unwrap_or_default()
    }

    fn answer(&mut self, call: &Channel) -> Result<(), ChannelError> {
        call.set_receive_timeout(Some(TIMEOUT))?;
        call.set_send_timeout(Some(TIMEOUT))?;
        let ReviewQuestion { path, change } = call.receive()?;
        let path = text::path(&path);
        let mut answer = ReviewAnswer::default();
        let mut content = None;
        if let Some(change) = change {
            let safe = self.check(path, &change);
            answer.is_safe = safe.is_some();
            answer.pinned = safe.unwrap_or_default().pinned.iter().map(text::bytes).collect();
        } else if let Some(repository) = self.repository_of(path) {
            answer.index = text::bytes(repository.own.join("index"));
            content = self.staged_content(&repository, path);
        }
        call.send_with(&answer, &Vec::from_iter(content.as_ref().map(AsFd::as_fd)))
    }

    fn check(&mut self, path: &Path, change: &Change) -> Option<Safe> {
        let git = self.git.as_deref()?;
        if let Some(file) = self.places.git_file(path) {
            let safe = git_files::check(&file, change, &self.places, |before, after| {
                self.configs.check(git, &file, [before, after], change.is_own, &self.places)
            });
            let noted =
                self.own_commits.as_mut().map(|it| it.note_box_remotes(&self.configs.box_remotes));
            let is_noted = noted.is_none_or(|noted| noted.is_ok());
            return safe.filter(|safe| is_noted && self.box_urls.note(path, &safe.urls).is_ok());
        }
        self.own_commits.as_ref()?.has(path, change).then(Safe::default)
    }

    /// Only a repository that the box can read for itself, and that borrows nothing from another.
    fn repository_of(&self, path: &Path) -> Option<Repository> {
        let repository =
            Repository::around(path).filter(|_| self.places.git_file(path).is_none())?;
        let is_own = self.places.contains(&repository.own)
            && self.places.contains(&repository.common)
            && !repository.own.join("index").is_symlink()
            && !repository.common.join("objects").is_symlink()
            && repository.common.join("objects/info/alternates").symlink_metadata().is_err();
        is_own.then_some(Repository { timeout: TIMEOUT, ..repository })
    }

    fn staged_content(&self, repository: &Repository, path: &Path) -> Option<File> {
        repository.staged_content(self.git.as_ref()?, path.strip_prefix(&repository.top).ok()?).ok()
    }
}
