//! Decides a whole folder at once, and has the supervisor mount it natively.
//!
//! The supervisor keeps the list of such folders, so a restart of the decider loses nothing.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};

use bulkhead_bus::proto::ahead_request::{Body, Keep, Unmount};
use bulkhead_bus::proto::{AheadAnswer, AheadFolder, AheadRequest, decider_request, decider_setup};
use bulkhead_bus::{Channel, ChannelError, text};
use bulkhead_policy::policy::{NotUniform, Policy};
use bulkhead_policy::record::Record;
use bulkhead_policy::vocabulary::{Vocabulary, VocabularyError};

use crate::audit::Log;
use crate::decider::Decider;
use crate::lock;
use crate::supervisor::Supervisor;

const DECIDED: &str = "folder_decided_ahead";
const ENDED: &str = "folder_back_in_view";
/// No more refusals than this are logged in a run.
const MAX_REFUSALS: usize = 1024;

pub struct Ahead {
    supervisor: Arc<Supervisor>,
    log: Arc<Log>,
    /// Held from a proof to its mount, and through a change of the policy.
    turn: Mutex<()>,
    /// The refusals that have been logged, each with its folder.
    refusals: Mutex<HashSet<(String, String)>>,
}

#[derive(Debug, thiserror::Error)]
pub enum AheadError {
    #[error(
        "{folder} was decided ahead, and under the new policy {cause}. It cannot be put back in the \
         view, since {obstacle}\n  fix: end the programs that run from that folder or stand in it, or \
         restart the box"
    )]
    InUse { folder: String, cause: NotUniform, obstacle: String },
    #[error("the supervisor does not say which folders were decided ahead: {0}")]
    Supervisor(#[from] ChannelError),
    #[error(transparent)]
    Labels(#[from] VocabularyError),
}

impl Ahead {
    pub fn new(supervisor: Arc<Supervisor>, log: Arc<Log>) -> Self {
        Self { supervisor, log, turn: Mutex::default(), refusals: Mutex::default() }
    }

    /// Answers one request of the files checkpoint.
    pub fn serve(&self, decider: &Decider, files: &Channel) -> Result<(), ChannelError> {
        let vocabulary = decider.vocabulary();
        let refuse = |path: &[u8], reason: String| {
            self.log_refusal(&shown(path, vocabulary), &reason);
            AheadAnswer { refused: Some(reason), ..AheadAnswer::default() }
        };
        let answer = match files.receive::<AheadRequest>()?.body {
            Some(Body::Prove(path)) => {
                let folder = AheadFolder { path, ..AheadFolder::default() };
                match prove(&decider.policy(), vocabulary, &folder) {
                    Ok(()) => AheadAnswer::default(),
                    Err(cause) => refuse(&folder.path, cause.to_string()),
                }
            }
            Some(Body::Keep(Keep { path, reason })) => refuse(&path, reason),
            Some(Body::Mount(folder)) => {
                let _turn = lock(&self.turn);
                let proof = prove(&decider.policy(), vocabulary, &folder);
                let refused = (decider.health().err().map(|fault| fault.to_string()))
                    .or(proof.err().map(|cause| cause.to_string()));
                let body = refused.is_none().then(|| Body::Mount(folder.clone()));
                let answer = self.ask(body, vocabulary)?;
                let refused = refused.or(answer.refused);
                let subject = shown(&folder.path, vocabulary);
                match &refused {
                    Some(reason) => self.log_refusal(&subject, reason),
                    None => self.log.push(vec![Record::control(DECIDED, &subject, None)]),
                }
                AheadAnswer { refused, ..answer }
            }
            other => self.ask(other, vocabulary)?,
        };
        files.send(&answer)
    }

    /// Puts each folder back in the view that `policy` would not decide ahead. None is mounted until the guard is
    /// dropped.
    pub fn make_way_for(
        &self,
        policy: &Policy,
        home: &str,
        labels: &[decider_setup::Label],
    ) -> Result<MutexGuard<'_, ()>, AheadError> {
        let turn = lock(&self.turn);
        let vocabulary = Vocabulary::new(home, &[], &[])?;
        let folders = self.ask(None, &vocabulary)?.folders;
        if !folders.is_empty() {
            vocabulary.replace_labels(labels)?;
        }
        for folder in folders {
            let Err(cause) = prove(policy, &vocabulary, &folder) else { continue };
            let unmount = Body::Unmount(Unmount { path: folder.path.clone(), is_forced: false });
            if let Some(obstacle) = self.ask(Some(unmount), &vocabulary)?.refused {
                let folder = text::printable(&shown(&folder.path, &vocabulary));
                return Err(AheadError::InUse { folder, cause, obstacle });
            }
        }
        Ok(turn)
    }

    fn ask(
        &self,
        body: Option<Body>,
        vocabulary: &Vocabulary,
    ) -> Result<AheadAnswer, ChannelError> {
        let request = decider_request::Body::Ahead(AheadRequest { body });
        let answer: AheadAnswer = self.supervisor.ask(request)?;
        for ended in &answer.ended {
            let subject = shown(&ended.path, vocabulary);
            self.log.push(vec![Record::detailed(ENDED, &subject, &ended.reason)]);
        }
        Ok(answer)
    }

    fn log_refusal(&self, folder: &str, reason: &str) {
        let mut refusals = lock(&self.refusals);
        if refusals.len() < MAX_REFUSALS && refusals.insert((folder.into(), reason.into())) {
            self.log.push(vec![Record::control(DECIDED, folder, Some(reason))]);
        }
    }
}

fn prove(policy: &Policy, vocabulary: &Vocabulary, folder: &AheadFolder) -> Result<(), NotUniform> {
    let mut paths = [&folder.path].into_iter().chain(&folder.linked);
    paths.try_for_each(|path| policy.prove_uniform(&text::as_text(text::path(path)), vocabulary))
}

fn shown(path: &[u8], vocabulary: &Vocabulary) -> String {
    vocabulary.home.canonical(&text::as_text(text::path(path)))
}
