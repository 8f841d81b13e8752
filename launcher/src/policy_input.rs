//! The policy and the labels of a config, in the form that the decider is given.

use bulkhead_config::{Config, HostEnv, Source};
use bulkhead_policy_schema::Origin;
use bulkhead_preset::CommittedLabels;
use bulkhead_proto::text;
use bulkhead_proto::v1::decider_setup;

/// Looks for the labels that the config's policy may watch in the box's repositories.
pub(crate) fn search_git(config: &Config, operator: &HostEnv) -> CommittedLabels {
    let mut committed = CommittedLabels::new(config, operator);
    committed.discover(&config.rules());
    committed.search();
    committed
}

/// Joins the box's own policy, the shared rules and those that the run has added.
pub(crate) fn for_decider(
    own: Option<&Source>,
    shared: &str,
    added: &str,
) -> decider_setup::Policy {
    let own_text = own.map_or("", |policy| &policy.text);
    decider_setup::Policy {
        path: own.map(|policy| text::as_text(&policy.as_typed)).unwrap_or_default(),
        text: format!("{own_text}{shared}{}", Origin::Run.part("<flags and preset>", added)),
        file: own.map(|policy| text::bytes(&policy.path)).unwrap_or_default(),
        added: added.into(),
        grants: String::new(),
    }
}
