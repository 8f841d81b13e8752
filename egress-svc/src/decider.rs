//! Asks the decider, and reports to it how every permitted effect ended.

use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bulkhead_checkpoint::proto::{Ask, Cause, Ending, Floor, Outcome, ask, notice};
use bulkhead_checkpoint::{Client, Decided, Denial, Held, Notices};
use tokio::runtime::Handle;

use crate::connections::RevocationGuard;
use crate::limits;
use crate::meter::Meter;
use crate::threads::BlockingPool;
use crate::usage::{Call, Counts, Reply};

/// The client for the decider, and the threads on which its blocking calls run.
pub struct Bus {
    client: Arc<Client>,
    threads: BlockingPool,
    /// For the requests that are on hold, so that those cannot delay other decisions.
    waiting_threads: BlockingPool,
    /// Whether the latest permit said that no rule reads `body_bytes`.
    ignores_body_bytes: AtomicBool,
}

/// A handle that asks the decider on behalf of one tunnel or request.
#[derive(Clone)]
pub struct Decider {
    pub bus: Arc<Bus>,
    /// Held by every call in progress, so that the decider hears of the connection's end only after
    /// it has given the verdicts.
    pub guard: Arc<RevocationGuard>,
    pub traceparent: String,
    /// Where to say that a request awaits approval, and the client's port.
    pub notices: Option<(Arc<Notices>, u16)>,
    /// A permit on git has admitted the request, so only a forbid stops it.
    pub needs_no_permit: bool,
}

/// A permit whose outcome has yet to be reported.
///
/// A client can hang up at any await. Dropping this reports what is known by then, so hanging up
/// never keeps an effect out of the history.
#[must_use = "report how the effect ended"]
pub struct Permitted {
    decider: Decider,
    runtime: Handle,
    /// The id of the last verdict.
    id: String,
    /// The ids of the verdicts for which history needs the outcome.
    awaited: Vec<String>,
    /// A history rule reads the token counts of the reply.
    pub awaits_usage: bool,
    pub reads_model: bool,
    /// No permit has matched, and none was needed.
    pub is_exempt: bool,
    pub status: Option<u16>,
    /// The model call whose tokens the outcome has, and what is known of its reply.
    pub call: Option<Call>,
    pub reply: Reply,
    /// The effect may have happened, so an early end is indeterminate and not a failure.
    begun: bool,
    meter: Option<Meter>,
}

/// Takes the token counts of a permitted request for the log, if no rule reads them.
pub struct TokenLog {
    decider: Decider,
    id: String,
}

/// Why there is no permit. The message is the sentence for the agent.
#[derive(Debug, thiserror::Error)]
pub enum NotPermitted {
    /// The denial may only say that the decider needs more of the request.
    #[error("{}", .0.text)]
    Denied(Denial),
    #[error("the decider could not be asked: {0}")]
    Unasked(#[from] io::Error),
}

/// What one call to the decider gives: a final verdict, or a request that is on hold.
type Round = ControlFlow<Result<Permitted, Denial>, Box<Held>>;

pub fn ask(input: ask::Input) -> Ask {
    Ask { input: Some(input), ..Ask::default() }
}

fn set_estimate(asks: &mut [Ask], call: Option<&Call>) {
    for ask in asks {
        ask.estimate = call.map(Call::bounds);
        if let Some(ask::Input::Http(http)) = &mut ask.input {
            http.model = call.and_then(Call::model).map(Into::into);
        }
    }
}

impl Bus {
    pub fn new(client: Arc<Client>) -> Self {
        Self {
            client,
            threads: BlockingPool::new(limits::DECIDER_THREADS),
            waiting_threads: BlockingPool::new(limits::WAITING_THREADS),
            ignores_body_bytes: false.into(),
        }
    }
}

impl Decider {
    pub async fn decide(&self, asks: Vec<Ask>) -> Result<Permitted, NotPermitted> {
        self.decide_with_estimate(asks, None).await
    }

    /// Like [`Self::decide`], for a request that may be a model call. Each time that the asks are
    /// decided, they carry the current bounds of `call`.
    pub async fn decide_with_estimate(
        &self,
        mut asks: Vec<Ask>,
        call: Option<&Call>,
    ) -> Result<Permitted, NotPermitted> {
        for ask in &mut asks {
            ask.caller = self.guard.client.caller.to_string();
            ask.connection = Some(self.guard.number);
            ask.traceparent = self.traceparent.clone();
            ask.needs_no_permit = self.needs_no_permit;
        }
        set_estimate(&mut asks, call);
        let decide = move |client: &Client| client.decide_or_hold_without_thread(asks);
        let mut decided = self.ask_once(&self.bus.threads, decide).await?;
        loop {
            match decided {
                Round::Break(verdict) => return verdict.map_err(NotPermitted::Denied),
                // No thread is held meanwhile, and a client that hangs up withdraws its question.
                Round::Continue(held) => {
                    tokio::time::sleep(held.pause()).await;
                    let call = call.cloned();
                    let poll = move |client: &Client| {
                        client.poll_hold(*held, |asks| set_estimate(asks, call.as_ref()))
                    };
                    decided = self.ask_once(&self.bus.waiting_threads, poll).await?;
                }
            }
        }
    }

    async fn ask_once(
        &self,
        threads: &BlockingPool,
        step: impl FnOnce(&Client) -> Decided + Send + 'static,
    ) -> io::Result<Round> {
        let decider = self.clone();
        let runtime = Handle::current();
        let decided = threads.run(move || {
            let permit = match step(&decider.bus.client) {
                Decided::Final(Ok(permit)) => permit,
                Decided::Final(Err(denial)) => return Round::Break(Err(denial)),
                Decided::Held(held) => {
                    if let Some((text, (notices, port))) = held.notice().zip(decider.notices) {
                        notices.tell(notice::Subject::ClientPort(port.into()), text);
                    }
                    return Round::Continue(held.into());
                }
            };
            let verdicts = permit.verdicts();
            decider
                .bus
                .ignores_body_bytes
                .store(verdicts.iter().all(|it| it.ignores_body_bytes), Relaxed);
            Round::Break(Ok(Permitted {
                id: verdicts.last().map(|verdict| verdict.id.clone()).unwrap_or_default(),
                awaited: permit.awaited().map(String::from).collect(),
                awaits_usage: verdicts.iter().any(|verdict| verdict.awaits_usage),
                reads_model: verdicts.iter().any(|verdict| verdict.reads_model),
                is_exempt: verdicts.iter().any(|verdict| verdict.cause() == Cause::Exempt),
                decider,
                runtime,
                status: None,
                call: None,
                reply: Reply::default(),
                begun: false,
                meter: None,
            }))
        });
        decided.await
    }

    /// Logs a hard deny, and returns the message for the agent.
    pub async fn enforce(&self, input: ask::Input, hard_deny: Floor) -> String {
        let fallback = format!("the request {}", hard_deny.reason);
        let ask = Ask { floor: Some(hard_deny), no_outcome: true, ..ask(input) };
        self.decide(vec![ask]).await.err().map_or(fallback, |error| error.to_string())
    }

    /// Whether a rule may read `body_bytes`, in which case a body is worth measuring.
    pub fn reads_body_bytes(&self) -> bool {
        !self.bus.ignores_body_bytes.load(Relaxed)
    }

    async fn report(self, outcomes: Vec<Outcome>) -> io::Result<()> {
        let threads = self.bus.threads.clone();
        let reported = threads.run(move || self.bus.client.report(outcomes)).await?;
        reported
            .inspect_err(|error| tracing::error!(%error, "an outcome was not recorded"))
            .map_err(io::Error::other)
    }
}

impl Permitted {
    /// Whether a history rule can match the outcome.
    pub fn is_awaited(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// From here on the effect may have happened. `meter` counts the body that it sends, and the
    /// outcome stops it. Without one, the outcome has the size that was decided.
    pub fn begin(&mut self, meter: Option<Meter>) {
        self.begun = true;
        self.meter = meter;
    }

    pub fn token_log(&self) -> TokenLog {
        TokenLog { decider: self.decider.clone(), id: self.id.clone() }
    }

    pub fn reads_usage(&self) -> bool {
        matches!(self.reply, Reply::Reading(_))
    }

    /// Returns once the outcome is durable.
    pub async fn finish(mut self, ending: Ending) -> io::Result<()> {
        match self.report(ending) {
            Some(reporting) => reporting.await?,
            None => Ok(()),
        }
    }

    /// Reports in a task of its own, which outlives a client that hangs up.
    fn report(&mut self, ending: Ending) -> Option<tokio::task::JoinHandle<io::Result<()>>> {
        if !self.is_awaited() {
            return None;
        }
        let body_bytes = self.meter.as_ref().map(Meter::close);
        let usage_of = |call: &Call| call.usage(&self.reply, body_bytes.unwrap_or_default());
        let usage = self.call.as_ref().map(usage_of);
        let outcome = Outcome {
            id: String::new(),
            ending: ending.into(),
            status: self.status.map(i64::from),
            body_bytes,
            input_tokens: usage.map(|usage| usage.input_tokens),
            output_tokens: usage.map(|usage| usage.output_tokens),
            cached_tokens: usage.map(|usage| usage.cache.read),
            cost_micros: self.call.as_ref().zip(usage).and_then(|(call, usage)| call.cost(&usage)),
            only_usage: false,
        };
        let outcomes = self.awaited.drain(..).map(|id| Outcome { id, ..outcome.clone() }).collect();
        Some(self.runtime.spawn(self.decider.clone().report(outcomes)))
    }
}

impl TokenLog {
    /// Reports what a reply has said of its tokens, if anything. It waits only briefly.
    pub async fn add(&self, counts: Counts) {
        if counts.input.is_none() && counts.output.is_none() {
            return;
        }
        let outcome = Outcome {
            id: self.id.clone(),
            input_tokens: counts.input,
            output_tokens: Some(counts.output.unwrap_or(counts.output_so_far)),
            only_usage: true,
            ..Outcome::default()
        };
        let report = self.decider.clone().report(vec![outcome]);
        // A failure is logged where it happens.
        drop(tokio::time::timeout(limits::USAGE_GRACE, report).await);
    }
}

impl Drop for Permitted {
    fn drop(&mut self) {
        self.report(if self.begun { Ending::Indeterminate } else { Ending::Failed });
    }
}
