//! The attributes that describe a decision in the log. Their order is part of the format.

use bulkhead_audit_log::names;
use bulkhead_audit_log::otlp::Attributes;

use crate::decision::{Decision, Diversion, Hold, Waiver};
use crate::subject::{ContentSignals, Details, Subject, clip};

pub const APPROVED: &str = "the operator approved it";

pub fn of_decision<'a>(
    subject: &'a Subject,
    decision: &'a Decision,
    verdict: &'a str,
) -> Attributes<'a> {
    let mut out = Attributes(Vec::with_capacity(16));
    match &subject.details {
        Details::Network { id, .. } => out.text(names::REQUEST_ID, id),
        Details::Mcp { request_id, .. } => out.optional(names::JSONRPC_ID, request_id.as_ref()),
        _ => {}
    }
    let (action, category) = subject.names();
    out.text(names::PRINCIPAL, "agent:self");
    out.text(names::ACTION, action);
    out.text(names::RESOURCE, &subject.resource);
    out.text(names::VERDICT, verdict);
    out.text(names::CAUSE, decision.cause());
    add_reason(&mut out, decision);
    let rules = decision.rules();
    out.optional(names::RULE, rules.first().map(|rule| &rule.id));
    out.text(names::CATEGORY, category);
    let description = rules.first().and_then(|rule| rule.description.as_deref());
    out.optional(names::DESCRIPTION, description.map(clip));
    add_details(&mut out, subject);
    if !rules.is_empty() {
        out.texts(names::DETERMINING_IDS, rules.iter().map(|rule| &rule.id));
    }
    out.text(names::CALLER, &subject.caller);
    match &subject.details {
        Details::File { operation, rename } => {
            out.text(names::FILE_OPERATION, *operation);
            if let Some(rename) = rename {
                out.text(names::MOVED_FROM, &rename.moved_from);
                out.text(names::MOVED_TO, &rename.moved_to);
            }
        }
        Details::Command { subcommand, .. } => out.optional(names::SUBCOMMAND, subcommand.as_ref()),
        Details::Network { .. } | Details::Mcp { .. } | Details::None => {}
    }
    if let Some(signals) = &subject.signals {
        add_signals(&mut out, signals);
    }
    out
}

/// Also adds a marker in the rule's place, if no rule of the policy decided.
fn add_reason<'a>(out: &mut Attributes<'a>, decision: &'a Decision) {
    match decision {
        Decision::Permitted(_) => {}
        Decision::Exempt => out.text(names::RULE, names::NO_PERMIT_NEEDED),
        Decision::Forbidden(_) => out.text(names::REASON, "a forbid rule matched"),
        Decision::Held { state: Hold::Unapproved, .. } => {
            out.text(names::REASON, "it was not approved")
        }
        Decision::Held { state: Hold::Waiting(id) | Hold::Retry(id), .. } => {
            out.text(names::REASON, format!("it awaits the approval {id}"))
        }
        Decision::Diverted { how: Diversion::Masked, .. } => {
            out.text(names::REASON, "the box read a masked copy")
        }
        Decision::Diverted { how: Diversion::HeldForReview, .. } => {
            out.text(names::REASON, "the change was held for review")
        }
        Decision::Waived { by: Waiver::Approval, .. } => out.text(names::REASON, APPROVED),
        Decision::Waived { by: Waiver::Shadow, rules, .. } => {
            out.text(names::REASON, "it would have been refused");
            out.optional(names::RULE, rules.is_empty().then_some(names::DEFAULT_DENY));
        }
        Decision::NoMatch => {
            out.text(names::REASON, "no permit matched");
            out.text(names::RULE, names::DEFAULT_DENY);
        }
        Decision::Fault(cause) => {
            let reason = "the request could not be evaluated, so it was refused";
            out.text(names::ERROR_TYPE, "strands.box.policy.evaluation_error");
            out.text(names::REASON, clip(&format!("{reason}: {cause}")));
            out.text(names::RULE, names::NOT_EVALUATED);
        }
        Decision::Enforced { gate, reason } => {
            out.text(names::REASON, reason);
            out.text(names::RULE, format!("enforcement:{gate}"));
        }
    }
}

fn add_details<'a>(out: &mut Attributes<'a>, Subject { resource, details, .. }: &'a Subject) {
    match details {
        Details::None | Details::Mcp { .. } => {}
        Details::File { .. } => out.text(names::FILE_PATH, resource),
        Details::Network { host, port, method, .. } => {
            out.text(names::SERVER_ADDRESS, host);
            out.number(names::SERVER_PORT, *port);
            out.optional(names::HTTP_METHOD, method.as_ref());
        }
        Details::Command { args, cwd, .. } => {
            out.text(names::COMMAND, resource);
            out.texts(names::COMMAND_ARGS, std::iter::once(resource).chain(args));
            out.text(names::WORKING_DIRECTORY, cwd);
        }
    }
}

fn add_signals<'a>(out: &mut Attributes<'a>, signals: &'a ContentSignals) {
    if !signals.findings.is_empty() {
        out.texts(names::FINDINGS, signals.findings.iter());
    }
    for score in &signals.scores {
        match score.value {
            Some(value) => out.number(format!("{}{}", names::SCORE, score.name), value),
            None => out.text(format!("{}{}", names::SCORE_FAILURE, score.name), &score.failure),
        }
    }
}
