//! Keeps the secrets that the scanner finds out of the log and the journal, if the policy reads
//! findings. File paths are not scanned, since there are very many.

use std::collections::BTreeMap;

use bulkhead_bus::proto::Ask;
use bulkhead_bus::proto::ask::Input;
use bulkhead_policy::action::PlainInput;
use bulkhead_policy::subject::{Details, Subject};
use serde_json::value::{RawValue, to_raw_value};

pub fn subject(subject: &mut Subject) {
    match &mut subject.details {
        Details::File { .. } => return,
        Details::Command { args, subcommand, .. } => {
            args.iter_mut().chain(subcommand).for_each(mask)
        }
        Details::Network { host, .. } => mask(host),
        Details::Mcp { .. } | Details::None => {}
    }
    mask(&mut subject.resource);
}

pub fn ask(ask: &mut Ask) {
    match &mut ask.input {
        Some(Input::Http(http)) => [&mut http.host, &mut http.path].into_iter().for_each(mask),
        Some(Input::Connect(connect)) => mask(&mut connect.host),
        Some(Input::Command(command)) => {
            command.args.iter_mut().chain(&mut command.subcommand).for_each(mask)
        }
        Some(Input::Mcp(call)) => {
            call.uri.iter_mut().for_each(mask);
            call.arguments = call.arguments.as_deref().and_then(arguments);
        }
        Some(Input::File(_)) | None => {}
        Some(other) => ask.input = PlainInput::rewrite(other, |field| mask(&mut field.value)),
    }
}

/// Masks each argument separately, so that a replay still has the others.
fn arguments(json: &str) -> Option<String> {
    let mut all: BTreeMap<String, Box<RawValue>> = serde_json::from_str(json).ok()?;
    for value in all.values_mut() {
        if let Some(masked) = bulkhead_scanner::mask(value.get()) {
            *value = to_raw_value(&masked).ok()?;
        }
    }
    serde_json::to_string(&all).ok()
}

fn mask(text: &mut String) {
    if let Some(masked) = bulkhead_scanner::mask(text) {
        *text = masked;
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_policy::action::Action;

    use super::*;

    #[test]
    fn every_field_of_every_plain_action_is_masked() {
        const CARD: &str = "4111111111111111";
        for action in Action::ALL {
            let Some(definition) = action.plain() else { continue };
            let fields = definition.fields().iter();
            let values = fields.map(|(name, _)| (*name, Some(format!("card {CARD}")))).collect();
            let input = definition.write(&PlainInput::new(action, definition, values));
            let mut masked = Ask { input: Some(input), ..Ask::default() };
            ask(&mut masked);
            let input = PlainInput::of(&masked.input.unwrap()).unwrap();
            assert_eq!(input.fields.len(), definition.fields().len());
            assert!(input.fields.iter().all(|field| !field.value.contains(CARD)), "{action:?}");
        }
    }
}
