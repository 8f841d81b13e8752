//! Puts the decider's questions to the servers of decision models.
//!
//! Trusts the launcher's set-up. Trusts neither the text, which is an agent's, nor a server's answer. It has no network
//! and cannot connect: the launcher hands it each socket, already on its way to a configured endpoint.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, PoisonError};

use bulkhead_checkpoint::proto::{Dial, Dialled, Score, ScoreQuestion, Started, Stop, setup};
use bulkhead_checkpoint::service::{self, Launch, ServiceError};
use bulkhead_checkpoint::{Channel, ChannelError};
use bulkhead_score_client::api::Question;
use bulkhead_score_client::model::{Model, Roots};

/// More questions than the decider ever asks at once.
const MAX_QUESTIONS: usize = 128;

struct Scorer {
    /// By the score's name.
    models: BTreeMap<String, (Model, Question)>,
    /// Locked from a `Dial` until its reply, so that replies cannot be mixed up.
    launcher: Mutex<Channel>,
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
        let asked = self.models.get(&name).ok_or_else(|| "the config has no such score".to_owned());
        let answer = asked.and_then(|(model, question)| {
            model.ask(question, &text, &|attempt| self.dial(&name, attempt))
        });
        decider.send(&match answer {
            Ok(answer) => Score { name, value: answer.score, failure: String::new() },
            Err(failure) => Score { name, value: None, failure },
        })
    }

    fn dial(&self, score: &str, attempt: u32) -> Result<Option<OwnedFd>, String> {
        let launcher = self.launcher.lock().unwrap_or_else(PoisonError::into_inner);
        let dialled = launcher
            .send(&Dial { score: score.into(), attempt })
            .and_then(|()| launcher.receive_with());
        let (Dialled { refused }, mut sockets) =
            dialled.map_err(|error| format!("the launcher gave no socket: {error}"))?;
        refused.map_or(Ok(sockets.pop()), Err)
    }
}
