//! Adds to an ask the findings and scores that its verdict may depend on, before any event of it is
//! recorded.

use std::borrow::Cow;

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{Ask, Cause, Findings, Patience, Verdict};
use bulkhead_policy::action::Action;
use bulkhead_policy::request::Request;
use bulkhead_policy::subject::Subject;
use bulkhead_policy::words;
use bulkhead_scanner::Scan;

use super::context::RequestContext;
use crate::scorer::{Pending, failure};
use crate::session::Seen;

impl RequestContext<'_> {
    /// The error tells the checkpoint what to do before it asks again.
    pub(super) fn enrich<'a>(
        &mut self,
        original: &'a Ask,
        subject: &Subject,
    ) -> Result<Cow<'a, Ask>, Verdict> {
        let mut ask = Cow::Borrowed(original);
        let is_http = subject.action == Action::HttpRequest;
        if !ask.scores.is_empty() || ask.findings.is_some() && !is_http {
            let ask = ask.to_mut();
            ask.scores = Vec::new();
            if !is_http {
                ask.findings = None;
            }
        }
        let may_need_more = self.policy.inspects(subject.action)
            && ask.floor.is_none()
            && matches!(self.session.seen(original), Seen::Never);
        if !may_need_more {
            return Ok(ask);
        }
        let Ok((mut request, call)) = self.admit(&ask, subject) else { return Ok(ask) };
        let vocabulary = &self.decider.vocabulary;
        let can_tell_more = is_http && ask.inspects;

        if ask.findings.is_none() && self.policy.needs_findings(&request) {
            if can_tell_more {
                return Err(Verdict { wants_findings: true, ..undecided() });
            }
            ask.to_mut().findings = Some(findings(&ask, &self.decider.placeholders));
            request = Request::check(&ask, subject.action, vocabulary).unwrap_or(request);
        }

        let transaction = &mut self.transaction;
        let names = self.policy.wanted_scores(&request, &vocabulary.home, |index| {
            transaction.would_hold(&request, index)
        });
        let wanted: Vec<_> =
            vocabulary.scores().iter().filter(|score| names.contains(&score.name)).collect();
        // The operator sees the query too, and approves no other.
        let is_shown = || self.policy.could_match(&request, |rule| rule.label.wait().is_some());
        if can_tell_more && ask.content.is_none() && (!wanted.is_empty() || is_shown()) {
            return Err(Verdict { wants_content: true, ..undecided() });
        } else if wanted.is_empty() || call.is_some_and(|call| call.is_certain_refusal(self.policy))
        {
            return Ok(ask);
        }
        let fail = |cause: &str| wanted.iter().map(|score| failure(&score.name, cause)).collect();
        let scorer = &self.decider.scorer;
        ask.to_mut().scores = match (words::for_model(&ask), ask.patience()) {
            (Err(cause), _) => fail(&cause.to_string()),
            (Ok(text), Patience::Spent) => {
                wanted.iter().map(|score| scorer.recall(&score.name, &text)).collect()
            }
            (Ok(text), patience) => match scorer.look_up(&wanted, &text) {
                Ok(scores) => scores,
                Err(Pending { hold }) if patience == Patience::Waits => {
                    return Err(Verdict { hold: Some(hold), ..undecided() });
                }
                Err(_) => fail("the request could not wait for the model, and may be tried again"),
            },
        };
        Ok(ask)
    }
}

/// The base of a verdict that asks for more information. A checkpoint that does not understand the
/// request for more reads it as a denial.
pub(super) fn undecided() -> Verdict {
    Verdict { cause: Cause::Forbidden.into(), ..Verdict::default() }
}

/// Scans an MCP message, which the ask holds in full, or the request of a gateway that does not
/// scan.
fn findings(ask: &Ask, placeholders: &[String]) -> Findings {
    let mut scan = Scan::new(placeholders);
    match &ask.input {
        Some(Input::Mcp(call)) => {
            call.arguments.iter().chain(&call.uri).for_each(|text| scan.text(text.as_bytes()))
        }
        _ => scan.skip(),
    }
    Findings { kinds: scan.names() }
}
