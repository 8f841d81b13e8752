//! Asks the decider, and makes sure that it hears how every permitted effect ended.

use std::io;
use std::sync::Arc;

use bulkhead_bus::Client;
use bulkhead_bus::proto::{Ask, Ending, Floor, Outcome, ask};
use tokio::runtime::Handle;

use crate::connections;
use crate::pool::Pool;
use crate::upload::Meter;

/// Every sandbox of a box shares one listener, and so one identity.
const CALLER: &str = "agent";

/// Asks on behalf of one request.
#[derive(Clone)]
pub struct Decider {
    pub bus: Arc<Client>,
    pub pool: Pool,
    /// Held by every call in progress, so that the connection's end is told only after its verdicts.
    pub client: Arc<connections::Client>,
    pub traceparent: String,
}

/// A permit whose outcome is still owed.
///
/// A client can hang up at any await. Dropping this reports what is known by then, so hanging up
/// never keeps an effect out of the history.
#[must_use = "report how the effect ended"]
pub struct Permitted {
    decider: Decider,
    runtime: Handle,
    awaited: Vec<String>,
    begun: bool,
    meter: Option<Meter>,
}

pub fn ask(input: ask::Input) -> Ask {
    Ask { caller: CALLER.into(), input: Some(input), ..Ask::default() }
}

impl Decider {
    /// The error is the sentence for the agent.
    pub async fn decide(&self, mut asks: Vec<Ask>) -> Result<Permitted, String> {
        for ask in &mut asks {
            (ask.connection, ask.traceparent) =
                (Some(self.client.number), self.traceparent.clone());
        }
        let (decider, runtime) = (self.clone(), Handle::current());
        let decided = self.pool.run(move || {
            let permit = decider.bus.decide(asks).map_err(|denial| denial.text)?;
            let awaited = permit.awaited().map(String::from).collect();
            Ok(Permitted { decider, runtime, awaited, begun: false, meter: None })
        });
        decided.await.map_err(|error| format!("the decider could not be asked: {error}"))?
    }

    /// Logs a refusal that no permit lifts, and returns its sentence.
    pub async fn enforce(&self, input: ask::Input, floor: Floor) -> String {
        let unworded = format!("the request {}", floor.reason);
        let ask = Ask { floor: Some(floor), no_outcome: true, ..ask(input) };
        self.decide(vec![ask]).await.err().unwrap_or(unworded)
    }

    async fn report(self, outcomes: Vec<Outcome>) -> io::Result<()> {
        let reported = self.pool.run(move || self.bus.report(outcomes)).await?;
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

    /// From here on the effect may have happened. `meter` counts the body that it sends.
    pub fn begin(&mut self, meter: Option<Meter>) {
        self.begun = true;
        self.meter = meter;
    }

    /// Returns once the outcome is durable.
    pub async fn finish(mut self, ending: Ending, status: Option<u16>) -> io::Result<()> {
        match self.report(ending, status) {
            Some(reporting) => reporting.await?,
            None => Ok(()),
        }
    }

    /// Reports in a task of its own, which outlives a client that hangs up.
    fn report(
        &mut self,
        ending: Ending,
        status: Option<u16>,
    ) -> Option<tokio::task::JoinHandle<io::Result<()>>> {
        if !self.is_awaited() {
            return None;
        }
        let body_bytes = self.meter.as_ref().map(Meter::close);
        let status = status.map(i64::from);
        let outcome = |id| Outcome { id, ending: ending.into(), status, body_bytes };
        let outcomes = self.awaited.drain(..).map(outcome).collect();
        Some(self.runtime.spawn(self.decider.clone().report(outcomes)))
    }
}

impl Drop for Permitted {
    fn drop(&mut self) {
        self.report(if self.begun { Ending::Indeterminate } else { Ending::Failed }, None);
    }
}
