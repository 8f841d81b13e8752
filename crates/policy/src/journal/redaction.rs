//! Takes out of an ask what the journal must not keep. It holds no secret that the log and history
//! would not hold too.

use std::collections::BTreeMap;

use bulkhead_proto::subcommand;
use bulkhead_proto::v1::ask::Input;
use bulkhead_proto::v1::{Ask, CommandInput};
use serde_json::value::RawValue;

use crate::action::{Action, FieldKind, PlainInput};
use crate::evaluation::Evaluation;
use crate::policy::Policy;
use crate::request::Request;
use crate::subject::{MAX_ARGS, REDACTED, redact};

const MAX_SUBCOMMAND_BYTES: usize = 20;
const MAX_SUBCOMMAND_DIGITS: usize = 2;

/// The ask with what the log or history would hold, and with the tool arguments that rules read.
pub fn without_secrets(ask: &Ask, evaluation: &Evaluation<'_>, policy: &Policy) -> Ask {
    let action = evaluation.request.action;
    let may_hold_secrets = Action::COMMANDS.contains(&action) || action.plain().is_some();
    if may_hold_secrets && policy.remembers(evaluation.request) {
        return ask.clone();
    }
    let mut kept = as_logged(ask, policy);
    if let (Some(Input::Mcp(call)), Some(Input::Mcp(kept))) = (&ask.input, &mut kept.input)
        && let (Some(arguments), Some(request)) = (&call.arguments, &evaluation.second)
    {
        kept.arguments = arguments_read(arguments, request);
    }
    kept
}

/// The ask with no more than the log would hold.
pub fn as_logged(ask: &Ask, policy: &Policy) -> Ask {
    let mut ask = ask.clone();
    match &mut ask.input {
        Some(Input::File(_) | Input::Connect(_) | Input::Http(_)) | None => {}
        Some(Input::Command(command)) => hide_expanded(command, policy),
        Some(Input::Mcp(call)) => call.arguments = None,
        Some(other) => {
            ask.input = PlainInput::rewrite(other, |field| {
                if field.kind == FieldKind::Content {
                    field.value = REDACTED.into();
                }
            });
        }
    }
    ask
}

/// Keeps those of a call's arguments that the request for the tool's own action has.
fn arguments_read(json: &str, request: &Request) -> Option<String> {
    let mut arguments: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    arguments.retain(|name, _| request.field(name).is_some());
    serde_json::to_string(&arguments).ok()
}

/// Redacts the words that may have come from a file or a variable.
fn hide_expanded(command: &mut CommandInput, policy: &Policy) {
    let CommandInput { program, args, expanded_args, subcommand, .. } = command;
    // `policy learn` needs subcommands, and a word of this shape in this place is unlikely to be a
    // secret.
    let is_a_verb = |word: &String| {
        policy.is_shadow_run()
            && subcommand::is_known_for(program)
            && word.len() <= MAX_SUBCOMMAND_BYTES
            && word.starts_with(|first: char| first.is_ascii_lowercase())
            && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'-' | b'_' | b'0'..=b'9'))
            && word.bytes().filter(u8::is_ascii_digit).count() <= MAX_SUBCOMMAND_DIGITS
    };
    let verb = subcommand.clone().filter(is_a_verb);
    // The checkpoint does not say whether later arguments were expanded, so they are dropped.
    args.truncate(MAX_ARGS);
    expanded_args.retain(|index| (*index as usize) < MAX_ARGS);
    let has_expanded = !expanded_args.is_empty();
    for (index, word) in (0..).zip(args.iter_mut()) {
        if expanded_args.contains(&index)
            && verb.as_ref() != Some(word)
            && !policy.has_literal(word)
        {
            *word = redact(word);
        }
    }
    let is_hidden =
        |word: &&mut String| has_expanded && !args.contains(word) && !policy.has_literal(word);
    if let Some(word) = subcommand.as_mut().filter(is_hidden) {
        *word = REDACTED.into();
    }
}
