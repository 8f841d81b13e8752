//! Requests that only `@ask` rules refuse: the questions to the operator, and the approvals that answer them.
//!
//! All of it is in memory, so a restart of the decider refuses whatever waits and forgets every approval.

mod operator;
mod scope;

use std::hash::RandomState;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bulkhead_checkpoint::proto::ask::Input;
use bulkhead_checkpoint::proto::{Ask, FileOperation, HoldState, Patience, Role};

use crate::lock;
use crate::ruling::{Hold, Label};
use crate::telemetry::{Log, Record, Subject};
use crate::words;
pub use operator::serve;
use scope::Keys;

/// For each role. A further question takes the place of the oldest whose request is not waiting.
const MAX_QUESTIONS: usize = 64;
/// A checkpoint that has not asked after its question for this long has lost its caller.
const SILENCE: Duration = Duration::from_secs(3);
/// For a person to read that a request was refused, and then for the agent to try it again.
const RETRY_TIME: Duration = Duration::from_secs(15 * 60);
/// For a waiting request to be decided again, with each of its later steps.
const RESUME_TIME: Duration = Duration::from_secs(30);
/// No two are mistaken for each other in print.
const ID_LETTERS: &[u8] = b"abcdefghjkmnpqrstuvwxyz23456789";
const ID_LENGTH: usize = 4;

pub struct Approvals {
    book: Mutex<Book>,
    /// Spares the lock to the requests of a box where nothing has been approved.
    has_single: AtomicBool,
    hasher: RandomState,
    log: Arc<Log>,
}

#[derive(Default)]
struct Book {
    /// Oldest first.
    questions: Vec<Question>,
    single: Vec<Single>,
    lasting: Vec<Lasting>,
}

struct Question {
    id: String,
    role: Role,
    keys: Keys,
    subject: Subject,
    words: String,
    wider_scope: String,
    rules: Vec<Arc<Label>>,
    until: Instant,
    /// When its checkpoint last asked after it. `None` if the request has been refused.
    polled: Option<Instant>,
    state: HoldState,
}

/// What the operator says to a question.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    Deny,
    Once,
    /// The request that was shown, as often as it is made.
    Timed(Duration),
    /// Any request on its resource.
    Wider(Duration),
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
        Self { book: Mutex::default(), has_single: false.into(), hasher: RandomState::new(), log }
    }

    /// `None` if each of the `@ask` rules has its approval. Otherwise the operator is asked about the rest.
    pub fn consider(
        &self,
        role: Role,
        ask: &Ask,
        subject: &Subject,
        rules: &[Arc<Label>],
    ) -> Option<Hold> {
        let Some(keys) = Keys::of(ask, &self.hasher) else { return Some(Hold::Unapproved) };
        let (mut book, now) = self.open();
        let is_approved = |rule: &Arc<Label>| {
            let single = |it: &Single| {
                keys.once().contains(&Some(it.request)) && it.admits(ask) && it.rules.contains(rule)
            };
            let lasting = |it: &Lasting| it.covers(&keys, rule);
            book.single.iter().any(single) || book.lasting.iter().any(lasting)
        };
        let asking = rules.iter().filter(|rule| rule.wait().is_some());
        if asking.clone().all(is_approved) {
            return None;
        }
        let rules: Vec<_> = asking.cloned().collect();
        let (wait, polled) = match ask.patience() {
            Patience::Spent => return Some(Hold::Unapproved),
            Patience::Waits => {
                (rules.iter().filter_map(|rule| rule.wait()).min().unwrap_or_default(), Some(now))
            }
            Patience::None => (RETRY_TIME, None),
        };
        let is_refused = |it: &Question| it.role == role && it.polled.is_none();
        let is_same =
            |it: &&Question| is_refused(it) && it.keys.request == keys.request && it.rules == rules;
        if let Some(same) = book.questions.iter().find(is_same).filter(|_| polled.is_none()) {
            return Some(Hold::Retry(same.id.clone()));
        }
        if book.questions.iter().filter(|it| it.role == role).count() >= MAX_QUESTIONS {
            let Some(oldest) = book.questions.iter().position(is_refused) else {
                return Some(Hold::Unapproved);
            };
            book.questions.remove(oldest);
        }
        let id = book.new_id();
        self.log
            .push_for(role, vec![Record::detailed("approval_requested", &subject.resource, &id)]);
        book.questions.push(Question {
            id: id.clone(),
            role,
            keys,
            subject: subject.clone(),
            words: words::for_approval(ask, subject),
            wider_scope: scope::wider(ask, subject),
            rules,
            until: now + wait,
            polled,
            state: HoldState::Waiting,
        });
        Some(if polled.is_some() { Hold::Waiting(id) } else { Hold::Retry(id) })
    }

    /// For an operation that has been permitted as a whole.
    pub fn spend(&self, asks: &[Ask]) {
        if !self.has_single.load(SeqCst) {
            return;
        }
        let (mut book, now) = self.open();
        for ask in asks {
            let Some(keys) = Keys::of(ask, &self.hasher) else { continue };
            let keys = keys.once();
            let is_its = |it: &Single| keys.contains(&Some(it.request)) && it.admits(ask);
            match (&ask.input, book.single.iter().position(is_its)) {
                // These only prepare for what was approved.
                (Some(Input::File(file)), _) if file.operation() == FileOperation::ReadMetadata => {
                }
                (Some(Input::Connect(_)), _) if ask.intermediate => {}
                (Some(Input::Connect(_)), Some(index)) => {
                    if let Some(single) = book.single.get_mut(index) {
                        (single.dialled, single.until) =
                            (Some(ask.connection), single.until.min(now + RESUME_TIME));
                    }
                }
                // A request can rest on an approval of its own and on one of its connection.
                (_, Some(_)) => {
                    for key in keys.into_iter().flatten() {
                        let found = book.single.iter().position(|it| it.request == key);
                        if let Some(index) = found {
                            book.single.remove(index);
                        }
                    }
                }
                (_, None) => {}
            }
        }
        self.has_single.store(!book.single.is_empty(), SeqCst);
    }

    /// A question that is no longer waiting is told once.
    pub fn poll(&self, role: Role, id: &str) -> HoldState {
        let (mut book, now) = self.open();
        let is_it = |it: &&mut Question| it.id == id && it.role == role && it.polled.is_some();
        let Some(question) = book.questions.iter_mut().find(is_it) else {
            return HoldState::Refused;
        };
        question.polled = Some(now);
        let state = question.state;
        book.questions.retain(|it| it.id != id || state == HoldState::Waiting);
        state
    }

    /// For a new policy, whose rules of the same names may say something else.
    pub fn start_over(&self) {
        let (mut book, _) = self.open();
        book.single.clear();
        book.lasting.clear();
        book.questions.retain(|it| it.polled.is_some());
        for question in book.questions.iter_mut().filter(|it| it.state == HoldState::Waiting) {
            question.state = HoldState::Released;
        }
    }

    fn answer(&self, id: &str, choice: Choice) -> Result<(), String> {
        let (mut book, now) = self.open();
        let Book { questions, single, lasting } = &mut *book;
        let question =
            questions.iter_mut().find(|it| it.id == id && it.state == HoldState::Waiting);
        let question = question.ok_or(
            "no request with that id is waiting: it may have been answered, or have given up",
        )?;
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
        // Whatever else a lasting approval covers goes ahead too.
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

    /// Without what has expired.
    fn open(&self) -> (MutexGuard<'_, Book>, Instant) {
        let mut book = lock(&self.book);
        let now = Instant::now();
        book.questions.retain(|it| {
            (now < it.until || it.state != HoldState::Waiting)
                && it.polled.is_none_or(|last| now < last + SILENCE)
        });
        book.single.retain(|it| now < it.until);
        book.lasting.retain(|it| now < it.until);
        (book, now)
    }
}

impl Lasting {
    fn covers(&self, keys: &Keys, rule: &Arc<Label>) -> bool {
        keys.lasting().contains(&Some(self.key)) && self.rule == *rule
    }
}

impl Single {
    /// It opens one socket, though that may take several addresses.
    fn admits(&self, ask: &Ask) -> bool {
        let dials = matches!(ask.input, Some(Input::Connect(_))) && !ask.intermediate;
        !dials || self.dialled.is_none_or(|number| number.is_some() && number == ask.connection)
    }
}

impl Book {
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
