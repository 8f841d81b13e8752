//! Caches the scores that models have given, and tracks the questions that the score service has
//! yet to answer.
//!
//! Nothing here waits for a model. Each question has a thread, and its checkpoint polls it as it
//! would an approval.

use std::collections::{HashMap, VecDeque};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bulkhead_bus::proto::{HoldState, Score, ScoreQuestion, decider_setup};
use bulkhead_bus::{Channel, ChannelError, MAX_SCORED_BYTES};
use bulkhead_policy::subject::clip;
use ring::digest::{Context, SHA256};

use crate::lock;

const MAX_REMEMBERED: usize = 16_384;
const MAX_QUESTIONS: usize = 64;
/// How long a failure is kept after its checkpoint last polled, so that the request that waited is
/// decided on it.
const FAILURE_TIME: Duration = Duration::from_secs(5);
/// The score service enforces the time limit. This extra time covers its start, or its failure to
/// answer.
const SLACK: Duration = Duration::from_secs(5);
/// No approval's id has this prefix.
const HOLD_PREFIX: &str = "score-";

/// The beginning of a digest of a score's name and a text.
type Key = u128;

#[derive(Default)]
pub struct Scorer {
    socket: PathBuf,
    cache: Arc<Mutex<ScoreCache>>,
}

#[derive(Default)]
struct ScoreCache {
    states: HashMap<Key, State>,
    oldest_first: VecDeque<Key>,
    questions: usize,
}

enum State {
    Asked,
    Known(u32),
    Failed { cause: String, until: Instant },
}

/// Some scores have yet to arrive. The checkpoint polls this hold, which ends when all have.
pub struct Pending {
    pub hold: String,
}

impl Scorer {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket, cache: Arc::default() }
    }

    /// Returns the scores, and asks a model for those that are not known.
    pub fn look_up(
        &self,
        wanted: &[&decider_setup::Score],
        text: &str,
    ) -> Result<Vec<Score>, Pending> {
        let keys: Vec<_> = wanted.iter().map(|score| key(&score.name, text)).collect();
        let found: Vec<_> =
            wanted.iter().zip(&keys).map(|(score, key)| self.find(score, *key, text)).collect();
        let id = || keys.iter().map(|key| format!("{key:x}")).collect::<Vec<_>>().join("-");
        found
            .into_iter()
            .collect::<Option<_>>()
            .ok_or_else(|| Pending { hold: format!("{HOLD_PREFIX}{}", id()) })
    }

    /// Returns the last known score, for a request whose wait for an approval is over.
    pub fn recall(&self, name: &str, text: &str) -> Score {
        match lock(&self.cache).states.get(&key(name, text)) {
            Some(&State::Known(value)) => known(name, value),
            Some(State::Failed { cause, .. }) => failure(name, cause),
            Some(State::Asked) | None => failure(name, "the model has not answered"),
        }
    }

    /// `None` if the id does not name a wait for a model.
    pub fn poll(&self, id: &str) -> Option<HoldState> {
        let keys = id
            .strip_prefix(HOLD_PREFIX)?
            .split('-')
            .map_while(|key| Key::from_str_radix(key, 16).ok());
        let mut cache = lock(&self.cache);
        let mut state = HoldState::Released;
        for key in keys {
            match cache.states.get_mut(&key) {
                Some(State::Asked) => state = HoldState::Waiting,
                Some(State::Failed { until, .. }) => *until = Instant::now() + FAILURE_TIME,
                Some(State::Known(_)) | None => {}
            }
        }
        Some(state)
    }

    /// `None` while the model has not answered.
    fn find(&self, score: &decider_setup::Score, key: Key, text: &str) -> Option<Score> {
        let mut cache = lock(&self.cache);
        let cause = match cache.states.get(&key) {
            Some(State::Asked) => return None,
            Some(&State::Known(value)) => return Some(known(&score.name, value)),
            Some(State::Failed { cause, until }) if Instant::now() < *until => cause.clone(),
            _ if text.len() > MAX_SCORED_BYTES => format!(
                "the text is over {MAX_SCORED_BYTES} bytes, and so beyond the model's window"
            ),
            _ if cache.questions >= MAX_QUESTIONS => {
                format!("{MAX_QUESTIONS} questions are waiting for a model")
            }
            _ => match self.begin(score, key, text) {
                Ok(()) => {
                    cache.questions += 1;
                    cache.note(key, State::Asked);
                    return None;
                }
                Err(error) => format!("no thread could ask the model: {error}"),
            },
        };
        Some(failure(&score.name, cause))
    }

    /// The caller holds the cache's lock, so the answer is stored after the question.
    fn begin(&self, score: &decider_setup::Score, key: Key, text: &str) -> std::io::Result<()> {
        let socket = self.socket.clone();
        let cache = Arc::clone(&self.cache);
        let question = ScoreQuestion { score: score.name.clone(), text: text.into() };
        let time = Duration::from_millis(score.timeout_ms) + SLACK;
        let ask = move || -> Result<Score, ChannelError> {
            let service = Channel::from(UnixStream::connect(socket)?);
            service.set_send_timeout(Some(time))?;
            service.set_receive_timeout(Some(time))?;
            service.send(&question)?;
            service.receive()
        };
        let answer = move || {
            let failed = |cause| State::Failed { cause, until: Instant::now() + FAILURE_TIME };
            let state = match ask() {
                Ok(Score { value: Some(value @ 0..=100), .. }) => State::Known(value),
                Ok(Score { value: None, failure, .. }) if !failure.is_empty() => {
                    failed(bulkhead_scanner::mask(&failure).unwrap_or(clip(&failure)))
                }
                Ok(_) => failed("the score service's answer is malformed".into()),
                Err(error) => failed(format!("the score service did not answer: {error}")),
            };
            let mut cache = lock(&cache);
            cache.questions -= 1;
            cache.note(key, state);
        };
        std::thread::Builder::new().name("score".into()).spawn(answer).map(drop)
    }
}

impl ScoreCache {
    fn note(&mut self, key: Key, state: State) {
        if self.states.insert(key, state).is_none() {
            self.oldest_first.push_back(key);
        }
        if self.oldest_first.len() > MAX_REMEMBERED
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.states.remove(&oldest);
        }
    }
}

fn known(name: &str, value: u32) -> Score {
    Score { name: name.into(), value: Some(value), failure: String::new() }
}

pub fn failure(name: &str, cause: impl Into<String>) -> Score {
    Score { name: name.into(), value: None, failure: cause.into() }
}

/// The hash is cryptographic, so that a harmless text cannot lend its score to another by a
/// collision.
fn key(name: &str, text: &str) -> Key {
    let mut digest = Context::new(&SHA256);
    [name, "\0", text].iter().for_each(|part| digest.update(part.as_bytes()));
    digest.finish().as_ref().first_chunk().copied().map_or(0, Key::from_be_bytes)
}
