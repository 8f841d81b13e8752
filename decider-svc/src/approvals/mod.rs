//! Handles requests that only `@ask` rules refuse: it keeps the questions to the operator, and the
//! approvals that answer them.
//!
//! All of it is in memory, so a restart of the decider refuses whatever waits and forgets every approval.

mod earlier;
mod operator;
mod scope;

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::questions::Earlier;
use bulkhead_bus::proto::{Ask, FileOperation, HoldState, Patience, Role};
use bulkhead_policy::decision::{Hold, Label};
use bulkhead_policy::record::Record;
use bulkhead_policy::subject::Subject;
use bulkhead_policy::words;

use crate::audit::Log;
use crate::lock;
pub use earlier::earlier;
pub use operator::serve;
use scope::Keys;

/// The limit for each role. A further question replaces the oldest one whose request is not
/// waiting.
const MAX_QUESTIONS: usize = 64;
/// After this many, no further host is asked about.
const MAX_REFUSED_HOSTS: usize = 1024;
/// A checkpoint that has not polled its question for this long is taken to have lost its caller.
const POLL_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a person has to read that a request was refused, and the agent then has to try it
/// again.
const RETRY_TIME: Duration = Duration::from_secs(15 * 60);
/// How long a waiting request has to be decided again, with each of its later steps.
const RESUME_TIME: Duration = Duration::from_secs(30);
/// The characters of a question's id. No two of them look alike in print.
const ID_LETTERS: &[u8] = b"abcdefghjkmnpqrstuvwxyz23456789";
const ID_LENGTH: usize = 4;

pub struct Approvals {
    state: Mutex<ApprovalState>,
    /// Lets requests skip the lock in a box where nothing has been approved.
    has_single: AtomicBool,
    hasher: RandomState,
    log: Arc<Log>,
}

#[derive(Default)]
struct ApprovalState {
    /// Oldest first.
    questions: Vec<Question>,
    single: Vec<Single>,
    lasting: Vec<Lasting>,
    /// Digests of the new hosts that the operator has refused, or has not answered about.
    refused_hosts: HashSet<u64>,
}

struct Question {
    id: String,
    role: Role,
    keys: Keys,
    subject: Subject,
    words: String,
    wider_scope: String,
    rules: Vec<Arc<Label>>,
    earlier: Vec<Earlier>,
    asked: Instant,
    until: Instant,
    /// When its checkpoint last polled it. `None` if the request has been refused.
    polled: Option<Instant>,
    state: HoldState,
}

/// What the operator says to a question.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Deny,
    Once,
    /// Approves the request that was shown, as often as it is made.
    Timed(Duration),
    /// Approves any request on the same resource.
    Wider(Duration),
}

/// Why the operator's answer is refused.
#[derive(Debug, thiserror::Error)]
enum AnswerError {
    #[error("the running box is of another release")]
    OtherRelease,
    #[error("no request with that id is waiting: it may have been answered, or have given up")]
    NotWaiting,
    #[error("an approval lasts at most 24h")]
    TooLong,
    #[error("a wider approval needs a time")]
    WiderWithoutTime,
}

/// An approval of one request.
struct Single {
    request: u64,
    rules: Vec<Arc<Label>>,
    until: Instant,
    /// For a connection: the gateway's number for the one that has been opened under it.
    dialled: Option<Option<u64>>,
}

/// An approval of one rule for a time.
struct Lasting {
    /// One of the question's [`Keys`].
    key: u64,
    rule: Arc<Label>,
    until: Instant,
}

impl Approvals {
    pub fn new(log: Arc<Log>) -> Self {
        Self { state: Mutex::default(), has_single: false.into(), hasher: RandomState::new(), log }
    }

    /// `None` if each of the `@ask` rules has its approval. Otherwise the operator is asked about the rest.
    pub fn consider(
        &self,
        role: Role,
        ask: &Ask,
        subject: &Subject,
        rules: &[Arc<Label>],
        earlier: impl FnOnce() -> Vec<Earlier>,
    ) -> Option<Hold> {
        let Some(keys) = Keys::of(ask, &self.hasher) else { return Some(Hold::Unapproved) };
        // History's lock comes before this one.
        let earlier = earlier();
        let (mut state, now) = self.lock_and_expire();
        let is_approved = |rule: &Arc<Label>| {
            let single = |it: &Single| {
                keys.for_single().contains(&Some(it.request))
                    && it.admits(ask)
                    && it.rules.contains(rule)
            };
            let lasting = |it: &Lasting| it.covers(&keys, rule);
            state.single.iter().any(single) || state.lasting.iter().any(lasting)
        };
        let asking = rules.iter().filter(|rule| rule.wait().is_some());
        if asking.clone().all(is_approved) {
            return None;
        }
        let rules: Vec<_> = asking.cloned().collect();
        if rules.iter().any(|rule| rule.is_new_host()) {
            // A request that is not permitted on a host that is, such as an upload to a registry, is no new host.
            let Some(Input::Connect(connect)) = &ask.input else { return Some(Hold::Unapproved) };
            let host = self.hasher.hash_one(&connect.host);
            if state.refused_hosts.len() >= MAX_REFUSED_HOSTS || state.refused_hosts.contains(&host)
            {
                return Some(Hold::Unapproved);
            }
            if ask.patience() != Patience::Waits {
                state.refused_hosts.insert(host);
                return Some(Hold::Unapproved);
            }
        }
        let (wait, polled) = match ask.patience() {
            Patience::None if rules.iter().any(|rule| rule.is_no_permit()) => {
                return Some(Hold::Unapproved);
            }
            Patience::Spent => return Some(Hold::Unapproved),
            Patience::Waits => {
                (rules.iter().filter_map(|rule| rule.wait()).min().unwrap_or_default(), Some(now))
            }
            Patience::None => (RETRY_TIME, None),
        };
        let is_refused = |it: &Question| it.role == role && it.polled.is_none();
        let is_same =
            |it: &&Question| is_refused(it) && it.keys.request == keys.request && it.rules == rules;
        if polled.is_none()
            && let Some(same) = state.questions.iter().find(is_same)
        {
            return Some(Hold::Retry(same.id.clone()));
        }
        if state.questions.iter().filter(|it| it.role == role).count() >= MAX_QUESTIONS {
            let Some(oldest) = state.questions.iter().position(is_refused) else {
                return Some(Hold::Unapproved);
            };
            state.questions.remove(oldest);
        }
        let id = state.new_id();
        self.log
            .push_for(role, vec![Record::detailed("approval_requested", &subject.resource, &id)]);
        state.questions.push(Question {
            id: id.clone(),
            role,
            keys,
            subject: subject.clone(),
            words: words::for_approval(ask, subject),
            wider_scope: scope::wider(ask, subject),
            rules,
            earlier,
            asked: now,
            until: now + wait,
            polled,
            state: HoldState::Waiting,
        });
        Some(if polled.is_some() { Hold::Waiting(id) } else { Hold::Retry(id) })
    }

    /// Uses up the single approvals of an operation that has been permitted as a whole.
    pub fn spend(&self, asks: &[Ask]) {
        if !self.has_single.load(SeqCst) {
            return;
        }
        let (mut state, now) = self.lock_and_expire();
        for ask in asks {
            let Some(keys) = Keys::of(ask, &self.hasher) else { continue };
            let keys = keys.for_single();
            let is_its = |it: &Single| keys.contains(&Some(it.request)) && it.admits(ask);
            match (&ask.input, state.single.iter().position(is_its)) {
                // These steps only prepare for the approved request.
                (Some(Input::File(file)), _) if file.operation() == FileOperation::ReadMetadata => {
                }
                (Some(Input::Connect(_)), _) if ask.intermediate => {}
                (Some(Input::Connect(_)), Some(index)) => {
                    if let Some(single) = state.single.get_mut(index) {
                        single.dialled = Some(ask.connection);
                        single.until = single.until.min(now + RESUME_TIME);
                    }
                }
                // A request can rest on an approval of its own and on one of its connection.
                (_, Some(_)) => {
                    for key in keys.into_iter().flatten() {
                        let found = state.single.iter().position(|it| it.request == key);
                        if let Some(index) = found {
                            state.single.remove(index);
                        }
                    }
                }
                (_, None) => {}
            }
        }
        self.has_single.store(!state.single.is_empty(), SeqCst);
    }

    /// Returns a question's state. A question that is no longer waiting is reported once, and then
    /// forgotten.
    pub fn poll(&self, role: Role, id: &str) -> HoldState {
        let (mut state, now) = self.lock_and_expire();
        let is_it = |it: &&mut Question| it.id == id && it.role == role && it.polled.is_some();
        let Some(question) = state.questions.iter_mut().find(is_it) else {
            return HoldState::Refused;
        };
        question.polled = Some(now);
        let hold_state = question.state;
        state.questions.retain(|it| it.id != id || hold_state == HoldState::Waiting);
        hold_state
    }

    /// Has the waiting requests decided again when the policy changes. A reload also forgets the approvals, since a
    /// rule of the same name may now say something else. Any other change can only have added a permit.
    pub fn start_over(&self, is_reload: bool) {
        let (mut state, _) = self.lock_and_expire();
        if is_reload {
            state.single.clear();
            state.lasting.clear();
            state.questions.retain(|it| it.polled.is_some());
        }
        for question in state.questions.iter_mut().filter(|it| it.state == HoldState::Waiting) {
            if is_reload || question.rules.iter().any(|rule| rule.is_no_permit()) {
                question.state = HoldState::Released;
            }
        }
    }

    fn answer(&self, id: &str, choice: Choice) -> Result<(), AnswerError> {
        let (mut state, now) = self.lock_and_expire();
        let ApprovalState { questions, single, lasting, .. } = &mut *state;
        let question =
            questions.iter_mut().find(|it| it.id == id && it.state == HoldState::Waiting);
        let question = question.ok_or(AnswerError::NotWaiting)?;
        question.state =
            if choice == Choice::Deny { HoldState::Refused } else { HoldState::Released };
        let keys = question.keys;
        // A connection's question stands for the request that it is made for, which therefore passes once.
        let is_for_connection = keys.connection == Some(keys.request);
        if choice == Choice::Once || (is_for_connection && matches!(choice, Choice::Timed(_))) {
            single.push(Single {
                request: keys.request,
                rules: question.rules.clone(),
                until: now + if question.polled.is_some() { RESUME_TIME } else { RETRY_TIME },
                dialled: None,
            });
            self.has_single.store(true, SeqCst);
        }
        let mut approve = |key, time| {
            let until = now + time;
            let rules = question.rules.iter().cloned();
            lasting.extend(rules.map(|rule| Lasting { key, rule, until }));
            format!("for {}", humantime::format_duration(time))
        };
        let extent = match choice {
            Choice::Deny => "denied".into(),
            Choice::Once => "once".into(),
            Choice::Timed(time) => approve(keys.request, time),
            Choice::Wider(time) => {
                format!("{}, wider: {}", approve(keys.resource, time), question.wider_scope)
            }
        };
        self.log.push(vec![Record::detailed(
            "approval_answered",
            &question.subject.resource,
            &format!("{id} {extent}"),
        )]);
        // Other questions that a lasting approval covers are released too.
        let is_covered = |it: &Question| {
            it.rules.iter().all(|rule| lasting.iter().any(|own| own.covers(&it.keys, rule)))
        };
        for other in
            questions.iter_mut().filter(|it| it.state == HoldState::Waiting && is_covered(it))
        {
            other.state = HoldState::Released;
        }
        questions.retain(|it| it.polled.is_some() || it.state == HoldState::Waiting);
        Ok(())
    }

    /// Locks the state, and removes what has expired.
    fn lock_and_expire(&self) -> (MutexGuard<'_, ApprovalState>, Instant) {
        let mut state = lock(&self.state);
        let now = Instant::now();
        state.questions.retain(|it| {
            (now < it.until || it.state != HoldState::Waiting)
                && it.polled.is_none_or(|last| now < last + POLL_TIMEOUT)
        });
        state.single.retain(|it| now < it.until);
        state.lasting.retain(|it| now < it.until);
        (state, now)
    }
}

impl Lasting {
    fn covers(&self, keys: &Keys, rule: &Arc<Label>) -> bool {
        keys.for_timed().contains(&Some(self.key)) && self.rule == *rule
    }
}

impl Single {
    /// An approval of a connection admits one socket, though opening it may take several addresses.
    fn admits(&self, ask: &Ask) -> bool {
        let dials = matches!(ask.input, Some(Input::Connect(_))) && !ask.intermediate;
        !dials || self.dialled.is_none_or(|number| number.is_some() && number == ask.connection)
    }
}

impl ApprovalState {
    fn new_id(&self) -> String {
        loop {
            let letters = std::iter::repeat_with(|| fastrand::choice(ID_LETTERS).copied());
            let id: String = letters.flatten().take(ID_LENGTH).map(char::from).collect();
            if self.questions.iter().all(|it| it.id != id) {
                return id;
            }
        }
    }
}
