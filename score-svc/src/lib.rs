//! Puts the decider's questions to the servers of decision models.
//!
//! Trusts the launcher's set-up. Trusts neither the text, which is an agent's, nor a server's answer. It has no network
//! and cannot connect: the launcher hands it each socket, already on its way to a configured endpoint.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};

use bulkhead_checkpoint::proto::{Dial, Dialled, Score, ScoreQuestion, Started, Stop, setup};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};
use bulkhead_checkpoint::{Channel, ChannelError, lock};
use bulkhead_score_client::api::{Answer, Question};
use bulkhead_score_client::model::{Model, ModelError, Roots};

/// More questions than the decider ever asks at once.
const MAX_QUESTIONS: usize = 128;

struct Scorer {
    /// By the score's name.
    models: BTreeMap<String, (Model, Question)>,
    /// Locked from a `Dial` until its reply, so that replies cannot be mixed up.
    launcher: Mutex<Channel>,
}

#[derive(Debug, thiserror::Error)]
enum ScoreError {
    #[error("{0}")]
    DialRefused(String),
    #[error("the launcher gave no socket: {0}")]
    Launcher(#[from] ChannelError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error("the config has no such score")]
    UnknownScore,
}

/// Runs until the launcher closes its control channel.
pub fn serve(Launch { setup, descriptors, control }: Launch) -> Result<(), ServiceError> {
    let Some(setup::Service::Score(setup)) = setup.service else {
        return Err("the score service was given another service's set-up".into());
    };
    let [launcher, listener]: [OwnedFd; 2] =
        descriptors.try_into().map_err(|_| "the score service needs two descriptors")?;
    let roots = Arc::new(Roots::new(setup.extra_roots_pem));
    let mut models = BTreeMap::new();
    for score in &setup.scores {
        let question = Question {
            text: score.question.clone(),
            levels: score.levels.clone(),
            choices: Vec::new(),
        };
        models.insert(score.name.clone(), (Model::new(score, Arc::clone(&roots))?, question));
    }
    let scorer = Scorer { models, launcher: Channel::from(launcher).into() };
    let listener = UnixListener::from(listener);
    std::thread::Builder::new().name("accept".into()).spawn(move || {
        service::accept(&listener, MAX_QUESTIONS, |_| (), move |channel| scorer.answer(&channel))
    })?;
    control.send(&Started::default())?;
    drop(control.receive::<Stop>());
    Ok(())
}

impl Scorer {
    fn answer(&self, decider: &Channel) -> Result<(), ChannelError> {
        let ScoreQuestion { score: name, text } = decider.receive()?;
        decider.send(&match self.ask_model(&name, &text) {
            Ok(answer) => Score { name, value: answer.score, failure: String::new() },
            Err(error) => Score { name, value: None, failure: error.to_string() },
        })
    }

    fn ask_model(&self, score: &str, text: &str) -> Result<Answer, ScoreError> {
        let (model, question) = self.models.get(score).ok_or(ScoreError::UnknownScore)?;
        Ok(model.ask(question, text, &|attempt| Ok(self.dial(score, attempt)?))?)
    }

    /// Asks the launcher for a socket to the score's address with this index, if it has one.
    fn dial(&self, score: &str, attempt: u32) -> Result<Option<OwnedFd>, ScoreError> {
        let launcher = lock(&self.launcher);
        launcher.send(&Dial { score: score.into(), attempt })?;
        let (Dialled { refused }, mut sockets) = launcher.receive_with()?;
        match refused {
            Some(cause) => Err(ScoreError::DialRefused(cause)),
            None => Ok(sockets.pop()),
        }
    }
}
