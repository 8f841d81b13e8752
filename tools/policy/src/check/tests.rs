//! Seeded tests of the code that reads or writes a policy's text without Dogwood's parser.

use bulkhead_policy::policy::{Policy, Source, Text, statements};
use bulkhead_policy::vocabulary::Vocabulary;

use super::review::review;

const PIECES: [&str; 18] = [
    "\"",
    "\\",
    ";",
    "//",
    "*",
    "\n",
    "\r",
    "\0",
    "{",
    ")",
    "'",
    " or ",
    "@ask",
    "é",
    "\u{1b}[2J",
    "\u{202e}",
    "\\u{41}",
    "permit",
];
const RECIPES: [&str; 3] = [
    include_str!("../../../../examples/recipes/base.dw"),
    include_str!("../../../../examples/recipes/ask-before-push.dw"),
    include_str!("../../../../examples/recipes/token-budget.dw"),
];

fn noise(random: &mut fastrand::Rng) -> String {
    (0..random.usize(..6)).map(|_| random.choice(PIECES).unwrap()).collect()
}

fn vocabulary() -> Vocabulary {
    Vocabulary::new("/home/a", &[], &[]).unwrap()
}

#[test]
fn any_text_in_a_rule_is_read_back_as_that_text_and_ends_no_rule() {
    let mut random = fastrand::Rng::with_seed(1);
    let vocabulary = vocabulary();
    let texts: Vec<_> = (0..150).map(|_| [(); 2].map(|()| noise(&mut random))).collect();
    let rule = |[first, second]: &[String; 2]| {
        let literal = Text::literal(first);
        let pattern = Text { pieces: vec![first.clone(), second.clone()] };
        format!(
            "@description({literal}) permit (principal, action == Box::Action::\"shell:exec\", resource)
             when {{ context.input.command like {pattern} }};"
        )
    };
    let rules: Vec<_> = texts.iter().map(rule).collect();
    let source = rules.join(" // ; \"\n");
    let found: Vec<_> = statements(&source).into_iter().map(|span| &source[span]).collect();
    assert_eq!(found, rules);

    let (policy, _) = Policy::load("policy.dw", &source, &vocabulary).unwrap();
    assert_eq!(policy.rules().len(), texts.len());
    for (rule, [first, _]) in policy.rules().iter().zip(&texts) {
        let description = rule.label.description.as_deref().unwrap_or_default();
        assert_eq!(description.trim(), first.trim(), "{first:?}");
    }
}

#[test]
fn a_review_of_damaged_rules_agrees_with_the_load_and_points_inside_the_text() {
    let mut random = fastrand::Rng::with_seed(2);
    let vocabulary = vocabulary();
    let mut refused = 0;
    for _ in 0..120 {
        let mut text = random.choice(RECIPES).unwrap().to_owned();
        for _ in 0..random.usize(1..4) {
            let start = text.floor_char_boundary(random.usize(..text.len()));
            let end = text.floor_char_boundary(start + random.usize(..8));
            text.replace_range(start..end, &noise(&mut random));
        }
        let source = Source { path: "policy.dw", text: &text };
        let found = review(&source, &vocabulary);
        let loads = Policy::load("policy.dw", &text, &vocabulary).is_ok();
        assert_eq!((found.errors.is_empty(), found.policy.is_some()), (loads, loads), "{text}");
        for finding in found.errors.iter().chain(&found.warnings) {
            assert!(finding.at.is_none_or(|at| at <= text.len()), "{text}");
            assert!(!source.report("error", finding).contains(['\u{1b}', '\u{202e}']), "{text}");
        }
        refused += usize::from(!loads);
    }
    assert!((60..120).contains(&refused), "{refused}");
}
