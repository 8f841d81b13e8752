//! Summarises what a run refused, and how to allow it. The subjects come from an agent, so printing must escape them.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_audit_log::names::{DEFAULT_DENY, HELD_FOR_REVIEW, MASKED, RULE_IS_IN};
use bulkhead_audit_log::{Decision, Lack, allow_command};
use bulkhead_preset::Host;
use bulkhead_proto::address::is_closed;
use bulkhead_proto::programs::is_plain_name;
use bulkhead_proto::v1::kernel_refusal::Kind;
use bulkhead_service_spec::Service;

const GROUPS_SHOWN: usize = 8;
const SUBJECTS_SHOWN: usize = 3;
/// The most groups that are kept, and the most subjects in each. The rest are only counted.
const KEPT: usize = 256;
const SUBJECT_CHARACTERS: usize = 100;

/// Where the rules are changed.
pub(crate) struct Rules<'a> {
    pub policy: &'a str,
    /// Only a project has `bulkhead allow`.
    pub is_of_a_project: bool,
    pub has_defaults: bool,
}

#[derive(Default)]
struct Group {
    count: u64,
    subjects: BTreeMap<String, u64>,
}

#[derive(Default)]
struct Tally {
    total: u64,
    /// The denials, grouped by cause and remedy.
    groups: BTreeMap<(String, Option<String>), Group>,
}

/// Returns no line if there were no denials. `which` is the flag that a command needs in order to find this box.
pub(super) fn compose(
    denials: impl Iterator<Item = Decision>,
    rules: &Rules<'_>,
    which: &str,
) -> Vec<String> {
    let mut refused = Tally::default();
    let mut shadowed = Tally::default();
    let mut masked = BTreeSet::new();
    for mut denial in denials {
        if denial.cause == MASKED {
            masked.extend((masked.len() < KEPT).then_some(denial.resource));
        } else if denial.cause == HELD_FOR_REVIEW {
            // It may have been found safe since. What is still held is listed from the store.
        } else if denial.cause == "shadowed" {
            denial.cause =
                if denial.rule == DEFAULT_DENY { "no_match" } else { "forbidden" }.into();
            shadowed.add(&denial, None);
        } else {
            refused.add(&denial, remedy(&denial, rules));
        }
    }
    let masked = masked_lines(&masked, rules);
    [masked, shadowed.lines("SHADOW: would have refused", which), refused.lines("refused", which)]
        .concat()
}

fn masked_lines(paths: &BTreeSet<String>, rules: &Rules<'_>) -> Vec<String> {
    if paths.is_empty() {
        return Vec::new();
    }
    let names: Vec<_> = paths.iter().take(SUBJECTS_SHOWN).cloned().collect();
    let rest = paths.len() - names.len();
    let more = if rest == 0 { String::new() } else { format!(" and {rest} more") };
    let first = paths.first().filter(|_| rules.is_of_a_project);
    let command = first.and_then(|path| allow_command(Lack::Unmasking, "fs:read", path, None));
    let remedy = command.unwrap_or_else(|| "pass --read with its path".into());
    vec![
        format!(
            "bulkhead: masked {}{more}; what the box has built may hold stand-ins for your secrets",
            names.join(", ")
        ),
        format!("    to unmask one: {remedy}"),
    ]
}

impl Tally {
    fn add(&mut self, denial: &Decision, remedy: Option<String>) {
        self.total += 1;
        let key = (cause(denial), remedy);
        if self.groups.len() == KEPT && !self.groups.contains_key(&key) {
            return;
        }
        let group = self.groups.entry(key).or_default();
        let subject = subject(denial);
        group.count += 1;
        if group.subjects.len() < KEPT || group.subjects.contains_key(&subject) {
            *group.subjects.entry(subject).or_default() += 1;
        }
    }

    fn lines(self, verb: &str, which: &str) -> Vec<String> {
        let Self { total, groups } = self;
        if total == 0 {
            return Vec::new();
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|(_, group)| std::cmp::Reverse(group.count));
        groups.truncate(GROUPS_SHOWN);

        let noun = if total == 1 { "operation" } else { "operations" };
        let mut lines = vec![format!(
            "bulkhead: {verb} {total} {noun} (`bulkhead log{which}` has every decision)"
        )];
        for ((cause, remedy), group) in &groups {
            let mut rest = group.count;
            for (subject, count) in group.subjects.iter().take(SUBJECTS_SHOWN) {
                rest -= count;
                lines.push(if *count == 1 {
                    format!("  {subject}")
                } else {
                    format!("  {subject} ({count} times)")
                });
            }
            if rest > 0 {
                lines.push(format!("  and {rest} more"));
            }
            lines.push(format!("    why: {cause}"));
            if let Some(remedy) = remedy {
                lines.push(format!("    to allow: {remedy}"));
            }
        }
        let rest = total - groups.iter().map(|(_, group)| group.count).sum::<u64>();
        if rest > 0 {
            lines.push(format!("  and {rest} for other reasons"));
        }
        lines
    }
}

fn subject(denial: &Decision) -> String {
    let verb = match (denial.action.as_str(), &denial.method) {
        (_, Some(method)) => method,
        ("net:connect", _) => "connect to",
        ("shell:exec" | "shell:spawn" | "python:run", _) => "run",
        ("git:fetch", _) => "fetch from",
        ("git:push", _) => "push to",
        ("mcp:call", _) => "call",
        (action, _) if Service::checkpoints().any(|(_, it)| it.actions.contains(&action)) => {
            action.strip_prefix("fs:").unwrap_or(action)
        }
        // An MCP tool has an action of its own.
        _ => "call",
    };
    let whole = [verb, &denial.resource]
        .into_iter()
        .chain(denial.subcommand.as_deref())
        .collect::<Vec<_>>()
        .join(" ");
    match whole.char_indices().nth(SUBJECT_CHARACTERS) {
        Some((cut, _)) => format!("{}…", whole.split_at(cut).0),
        None => whole,
    }
}

fn cause(denial: &Decision) -> String {
    let rule = &denial.rule;
    match (denial.cause.as_str(), &denial.description, &denial.reason) {
        ("no_match", ..) => "no rule permits it".into(),
        ("forbidden", Some(description), _) => format!("the rule {rule}: {description}"),
        ("forbidden", ..) | (.., None) => format!("the rule {rule}"),
        ("enforcement", _, Some(reason)) => format!("it {reason} ({rule})"),
        (.., Some(reason)) => format!("{rule}: {reason}"),
    }
}

/// How to allow what was denied, or `None` where no setting helps.
fn remedy(denial: &Decision, rules: &Rules<'_>) -> Option<String> {
    if let Some(flag) = flag_for_the_kernel(denial) {
        return Some(if rules.is_of_a_project { format!("bulkhead allow {flag}") } else { flag });
    }
    let names_its_file = denial.description.as_ref().is_some_and(|it| it.contains(RULE_IS_IN));
    let is_a_default = rules.has_defaults && !names_its_file;
    let lack = match (denial.cause.as_str(), denial.rule.as_str()) {
        ("no_match", _) => Some(Lack::Permit),
        (_, "enforcement:tunnel") => Some(Lack::Tunnel),
        // Where nothing can be masked, that rule refuses.
        ("forbidden", "secrets") if is_a_default => Some(Lack::Unmasking),
        _ => None,
    };
    let command =
        |lack| allow_command(lack, &denial.action, &denial.resource, denial.method.as_deref());
    if let Some(command) = lack.filter(|_| rules.is_of_a_project).and_then(command) {
        return Some(command);
    }
    let edit = |change: String| format!("{change} in {}", rules.policy);
    let is_network = matches!(denial.action.as_str(), "net:connect" | "http:request");
    // The operator may paste this, so it is offered only if it is a plain host.
    let authority =
        denial.resource.split('/').next().filter(|text| is_network && !text.contains(['*', '[']));
    let host = authority.and_then(|text| text.parse::<Host>().ok());
    match (denial.cause.as_str(), host) {
        (_, Some(host)) if denial.rule == "enforcement:tunnel" => {
            Some(format!("list {host} under `[network] tunnels` in the config"))
        }
        ("no_match", Some(host)) if is_closed(host.name()) => None,
        ("no_match", Some(host)) => Some(format!("--allow-host {host}")),
        ("no_match", None) if rules.is_of_a_project && rules.has_defaults => Some(format!(
            "add a permit for {} to the policy that `bulkhead init` writes",
            denial.action
        )),
        ("no_match", None) => Some(edit(format!("add a permit for {}", denial.action))),
        ("forbidden", _) if denial.reason.as_ref().is_some_and(|it| it.contains("approv")) => {
            Some("run `bulkhead approve` in another terminal while the box runs".into())
        }
        ("forbidden", _)
            if denial.description.as_ref().is_some_and(|it| it.contains("with --budget")) =>
        {
            Some("wait, or start with a higher --budget".into())
        }
        ("forbidden", _) => {
            let reset = denial.description.as_deref().and_then(reset_command);
            let rule = &denial.rule;
            Some(reset.unwrap_or_else(|| match (names_its_file, is_a_default) {
                (true, _) => format!("change {rule} in that file"),
                (_, true) => format!(
                    "list {rule} under `skip_defaults` in the config that `bulkhead init` writes"
                ),
                _ => edit(format!("change {rule}")),
            }))
        }
        _ => None,
    }
}

/// The grant that lifts a refusal of the kernel's, if one does.
fn flag_for_the_kernel(denial: &Decision) -> Option<String> {
    let gate = denial.rule.strip_prefix("enforcement:")?;
    if gate == Kind::Debugger.gate() && is_plain_name(&denial.resource) {
        return Some(format!("--debugger {}", denial.resource));
    }
    (gate == Kind::Gpu.gate()).then(|| "--gpu".into())
}

/// Extracts the reset command with which the decider ends a sticky rule's description.
fn reset_command(description: &str) -> Option<String> {
    let (_, rule) = description.strip_suffix("`.")?.rsplit_once("`bulkhead policy reset ")?;
    Some(format!("once the data is gone, run `bulkhead policy reset {rule}`"))
}

#[cfg(test)]
mod tests {
    use bulkhead_audit_log::Verdict;

    use super::*;

    const RULES: Rules<'_> =
        Rules { policy: "policy.dw", is_of_a_project: false, has_defaults: false };

    fn unmatched(action: &str, resource: String) -> Decision {
        Decision {
            time: std::time::UNIX_EPOCH,
            verdict: Verdict::Deny,
            action: action.into(),
            resource,
            rule: "<default-deny>".into(),
            caller: "agent".into(),
            cause: "no_match".into(),
            run_id: String::new(),
            operation: None,
            rename: None,
            method: None,
            args: Vec::new(),
            subcommand: None,
            cwd: None,
            description: None,
            reason: None,
            findings: Vec::new(),
            scores: Default::default(),
            score_failures: Default::default(),
        }
    }

    #[test]
    fn any_flood_is_short_and_every_denial_is_counted() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..20 {
            let total = random.u64(1..3000);
            let kinds = random.u64(1..1000);
            let denials = (0..total).map(|_| match (random.bool(), random.u64(..kinds)) {
                (true, kind) => unmatched("net:connect", format!("host{kind}.test:443")),
                (false, kind) => unmatched("fs:read", format!("/{kind}{}", "é".repeat(500))),
            });
            let lines = compose(denials, &RULES, "");
            assert!(lines.len() <= 2 + GROUPS_SHOWN * (SUBJECTS_SHOWN + 3));
            assert!(lines.iter().all(|line| line.chars().count() < 130), "{lines:#?}");
            let count =
                |line: &String| match (line.strip_prefix("  and "), line.strip_suffix(" times)")) {
                    (Some(rest), _) => rest.split(' ').next().unwrap().parse().unwrap(),
                    (_, Some(rest)) => rest.rsplit('(').next().unwrap().parse().unwrap(),
                    _ => u64::from(!line.starts_with("    ")),
                };
            assert_eq!(lines[1..].iter().map(count).sum::<u64>(), total);
        }
    }

    #[test]
    fn only_a_plain_host_is_offered_for_pasting() {
        let remedy =
            |resource: &str| remedy(&unmatched("http:request", resource.into()), &RULES).unwrap();
        assert_eq!(remedy("a.test:443/$(x)"), "--allow-host a.test");
        assert_eq!(remedy("a.test:8080/"), "--allow-host a.test:8080");
        for resource in ["a;x.test:443/", "*.test:443/"] {
            assert!(remedy(resource).contains("add a permit for http:request"));
        }
    }
}
