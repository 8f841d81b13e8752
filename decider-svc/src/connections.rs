//! Tracks the gateway's open connections, and closes those that the policy has come to forbid.

use std::collections::HashMap;
use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use bulkhead_bus::proto::close_connections::Closing;
use bulkhead_policy::action::Action;
use bulkhead_policy::decision::{Decision, Label};
use bulkhead_policy::evaluation::Values;
use bulkhead_policy::history::{Touched, Transaction};
use bulkhead_policy::policy::{ClauseError, Policy};
use bulkhead_policy::record::Record;
use bulkhead_policy::request::Request;
use bulkhead_policy::subject::Subject;

use crate::lock;
use crate::session::instance_of;

/// This is well above the number of tunnels and requests that the gateway accepts.
const MAX_CONNECTIONS: usize = 4096;

/// Why an order to close was not carried out. Every reply that waited for it gets a copy.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct StillOpen(Arc<dyn Error + Send + Sync>);

type Waiter = Box<dyn FnOnce(Result<(), StillOpen>) + Send>;

enum Job {
    Close(Vec<Closing>),
    Wake(Waiter),
}

/// One decision that a connection rests on.
pub struct Permit {
    pub request: Request,
    pub subject: Subject,
    /// The value of each temporal clause that the decision read, by the clause's key.
    pub values: Values,
    /// The rules of the decision. An `@ask` rule among them has been approved.
    pub waived: Vec<Arc<Label>>,
    pub is_scanned: bool,
}

impl Permit {
    /// Evaluates the request again, after the `touched` events or, with `None`, after a reload.
    /// Returns the denial if it is now refused.
    ///
    /// Traffic that could be the connection's own changes no clause for it. Otherwise the request
    /// that uses up a budget would end all the requests that were within the budget.
    fn new_denial(
        &mut self,
        policy: &Policy,
        transaction: &mut Transaction<'_>,
        touched: Option<&Touched>,
    ) -> Option<Decision> {
        let Self { request, values, waived, is_scanned, .. } = self;
        if touched.is_none() && !*is_scanned && policy.needs_findings(request) {
            request.mark_unscannable();
        }
        let host = request.field("host")?;
        let is_live = |index: usize| {
            touched.and_then(|touched| touched.get(&index)) == Some(&true)
                || policy.clauses().get(index).is_some_and(|clause| !clause.sees_traffic_to(host))
        };
        let mut clauses = policy.clauses_for(request.action);
        if touched.is_some_and(|touched| {
            !clauses.any(|index| touched.contains_key(&index) && is_live(index))
        }) {
            return None;
        }
        let decision = policy.decide_traffic(request, |index| {
            let key = policy.clauses().get(index).ok_or(ClauseError::NoHistory)?.key();
            match values.get(key) {
                Some(value) if !is_live(index) => Ok(*value),
                _ => transaction
                    .would_hold(request, index)
                    .inspect(|value| _ = values.insert(Arc::clone(key), *value)),
            }
        });
        let is_settled = |rule: &Arc<Label>| {
            rule.wait().is_none() || waived.iter().any(|it| it.wait().is_some() && it.id == rule.id)
        };
        let is_approved = decision.may_pass() && decision.rules().iter().all(is_settled);
        (!decision.permits() && !is_approved).then_some(decision)
    }
}

pub struct Connections {
    /// The permits that each connection rests on, by the gateway's number for it.
    open: Mutex<HashMap<u64, Vec<Permit>>>,
    /// Orders to close that have not been carried out yet.
    outstanding: AtomicUsize,
    jobs: Sender<Job>,
    queue: Mutex<Receiver<Job>>,
}

impl Connections {
    pub fn new() -> Self {
        let (jobs, queue) = mpsc::channel();
        Self { open: Mutex::default(), outstanding: 0.into(), jobs, queue: queue.into() }
    }

    pub fn are_none(&self) -> bool {
        lock(&self.open).is_empty()
    }

    pub fn has_room_for(&self, number: u64) -> bool {
        let open = lock(&self.open);
        open.len() < MAX_CONNECTIONS || open.contains_key(&number)
    }

    /// Must be called within the transaction that gave the permit, so that no event falls in
    /// between.
    pub fn hold(&self, number: u64, permit: Permit) {
        let stage = |request: &Request| {
            (request.action == Action::HttpRequest, request.field("ip").is_some())
        };
        let mut open = lock(&self.open);
        let permits = open.entry(number).or_default();
        // A later address replaces one that did not answer.
        permits.retain(|earlier| stage(&earlier.request) != stage(&permit.request));
        permits.push(permit);
    }

    pub fn release(&self, number: u64) {
        lock(&self.open).remove(&number);
    }

    pub fn release_those_of(&self, instance: &str) {
        let is_its = |permit: &Permit| instance_of(&permit.request.id) == instance;
        lock(&self.open).retain(|_, permits| !permits.iter().any(is_its));
    }

    /// Orders connections closed. Replies that rest on history wait until the order has been
    /// carried out.
    pub fn order(&self, closing: Vec<Closing>) {
        self.outstanding.fetch_add(1, SeqCst);
        self.send(Job::Close(closing));
    }

    /// Orders each connection closed that has become forbidden, and returns the records for the
    /// log. Must be called within the transaction that made it forbidden.
    pub fn review(
        &self,
        policy: &Policy,
        transaction: &mut Transaction<'_>,
        touched: Option<&Touched>,
    ) -> Vec<Record> {
        let mut closing = Vec::new();
        let mut records = Vec::new();
        lock(&self.open).retain(|&connection, permits| {
            let mut denials = permits.iter_mut().rev().filter_map(|permit| {
                Some((permit.new_denial(policy, transaction, touched)?, &permit.subject))
            });
            let Some((decision, subject)) = denials.next() else { return true };
            closing.push(Closing {
                connection,
                denial: decision.verdict("", &subject.resource).denial,
            });
            records.push(Record::Decision { subject: subject.clone(), decision });
            false
        });
        if !closing.is_empty() {
            self.order(closing);
        }
        records
    }

    /// Calls `then` once every order so far has been carried out. A second read of a labelled file
    /// gives no order of its own, and must still wait for that of the first.
    pub fn when_closed(&self, then: impl FnOnce(Result<(), StillOpen>) + Send + 'static) {
        match self.outstanding.load(SeqCst) {
            0 => then(Ok(())),
            _ => self.send(Job::Wake(Box::new(then))),
        }
    }

    /// Carries out the orders, for ever. After a failure every waiter is refused.
    pub fn serve<E>(&self, mut close: impl FnMut(Vec<Closing>) -> Result<(), E>)
    where
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        let mut health = Ok(());
        for job in lock(&self.queue).iter() {
            match job {
                Job::Wake(then) => then(health.clone()),
                Job::Close(closing) => {
                    let still_open = |error: E| StillOpen(Arc::from(error.into()));
                    health = health.and_then(|()| close(closing).map_err(still_open));
                    if health.is_ok() {
                        self.outstanding.fetch_sub(1, SeqCst);
                    }
                }
            }
        }
    }

    fn send(&self, job: Job) {
        // The receiver lives as long as this does.
        let _ = self.jobs.send(job);
    }
}
