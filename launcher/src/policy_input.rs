//! The policy and the labels of a config, in the form that the decider is given.

use bulkhead_config::{Config, HostEnv, Source};
use bulkhead_preset::CommittedLabels;
use bulkhead_proto::text;
use bulkhead_proto::v1::decider_setup;

/// Looks for the labels that the config's policy may watch in the box's repositories.
pub(crate) fn search_git(config: &Config, operator: &HostEnv) -> CommittedLabels {
    let mut committed = CommittedLabels::new(config, operator);
    committed.discover(config.policy.as_ref().map_or("", |policy| &policy.text));
    committed.search();
    committed
}

pub(crate) fn for_decider(policy: &Source, added_rules: &str) -> decider_setup::Policy {
    decider_setup::Policy {
        path: text::as_text(&policy.as_typed),
        text: policy.text.clone() + added_rules,
        file: text::bytes(&policy.path),
        added: added_rules.into(),
    }
}
