//! Puts questions to the launcher's reviewer, which knows git. With no answer, a secret is masked and a change stays held.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_checkpoint::proto::review_question::{Change, Content};
use bulkhead_checkpoint::proto::{ReviewAnswer, ReviewCall, ReviewQuestion};
use bulkhead_checkpoint::{Channel, ChannelError, text};
use bulkhead_substitutes::{MAX_BYTES, Proposal, Substitute, Version};

/// The reviewer gives up on git a little sooner.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A larger file is never plainly safe.
const MAX_REVIEWED_BYTES: usize = 1 << 20;

pub(crate) struct Reviewer(pub Channel);

#[derive(Default)]
pub(crate) struct Committed {
    pub content: Option<Vec<u8>>,
    /// The answer holds until this file changes. It is empty if the path lies in no repository, and absent if there was
    /// no answer.
    pub index: Option<PathBuf>,
}

impl Reviewer {
    pub fn committed(&self, path: &Path) -> Committed {
        let Some((answer, descriptors)) = self.ask(path, None) else { return Committed::default() };
        let read = |descriptor: OwnedFd| {
            let mut content = Vec::new();
            File::from(descriptor).take(MAX_BYTES + 1).read_to_end(&mut content).ok()?;
            (content.len() as u64 <= MAX_BYTES).then_some(content)
        };
        let content = descriptors.into_iter().next().and_then(read);
        Committed { content, index: Some(text::path(&answer.index).into()) }
    }

    /// If the change is plainly safe, returns the paths that must not become links.
    pub fn check(&self, substitute: &Substitute, proposal: &Proposal) -> Option<Vec<PathBuf>> {
        let change = Change {
            before: Some(content_of(&proposal.before)?),
            after: Some(content_of(&proposal.after)?),
            is_own: substitute.is_own,
            is_by_git: substitute.author.is_git,
        };
        let (answer, _) = self.ask(&substitute.path, Some(change))?;
        answer.is_safe.then(|| answer.pinned.iter().map(|path| text::path(path).into()).collect())
    }

    fn ask(&self, path: &Path, change: Option<Change>) -> Option<(ReviewAnswer, Vec<OwnedFd>)> {
        let exchange = || -> Result<_, ChannelError> {
            let (near, far) = Channel::pair()?;
            self.0.set_send_timeout(Some(TIMEOUT))?;
            self.0.send_with(&ReviewCall {}, &[far.as_fd()])?;
            drop(far);
            near.set_send_timeout(Some(TIMEOUT))?;
            near.set_receive_timeout(Some(TIMEOUT))?;
            near.send(&ReviewQuestion { path: text::bytes(path), change })?;
            near.receive_with()
        };
        exchange().inspect_err(|error| tracing::warn!(%error, "the reviewer gave no answer")).ok()
    }
}

/// A link is never plainly safe, since the box may choose what it leads to.
fn content_of(version: &Version) -> Option<Content> {
    match version {
        Version::Absent => Some(Content::default()),
        Version::File { mode, bytes } if bytes.len() <= MAX_REVIEWED_BYTES => {
            Some(Content { data: Some(bytes.clone()), mode: *mode })
        }
        _ => None,
    }
}
