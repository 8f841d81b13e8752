//! A missing score never lets more pass than some value of it would, and is not missed where none could matter.

use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{Ask, CommandInput, Score, decider_setup};
use bulkhead_policy::action::Action;
use bulkhead_policy::policy::Policy;
use bulkhead_policy::request::Request;
use bulkhead_policy::vocabulary::Vocabulary;
use fastrand::Rng;

const NAMES: [&str; 2] = ["a", "b"];

fn condition(random: &mut Rng, depth: usize) -> String {
    let kind = if depth == 0 { random.usize(..2) } else { random.usize(2..6) };
    let name = random.choice(NAMES).unwrap();
    let sign = random.choice(["<", ">"]).unwrap();
    let program = random.choice(["rm", "ls"]).unwrap();
    let mut part = || condition(random, depth - 1);
    match kind {
        0 => format!("(context.input.scores has {name} && context.input.scores.{name} {sign} 50)"),
        1 => format!("(context.input.program == \"{program}\")"),
        2 => format!("!({})", part()),
        3 => format!("({} && {})", part(), part()),
        4 => format!("({} || {})", part(), part()),
        _ => format!("(if {} then {} else {})", part(), part(), part()),
    }
}

#[test]
fn a_request_that_passes_without_a_score_passes_with_any() {
    let scores = NAMES.map(|name| decider_setup::Score {
        name: name.into(),
        actions: vec!["shell:exec".into()],
        timeout_ms: 1,
    });
    let vocabulary = Vocabulary::new("/h", &[], &[]).unwrap().with_scores(&scores);
    let request = |program: &str, values: &[u32]| {
        let input = Input::Command(CommandInput {
            program: program.into(),
            cwd: "/".into(),
            ..CommandInput::default()
        });
        let score = |(name, value): (&&str, &u32)| Score {
            name: name.to_string(),
            value: Some(*value),
            failure: String::new(),
        };
        let ask = Ask {
            caller: "shell".into(),
            input: Some(input),
            scores: NAMES.iter().zip(values).map(score).collect(),
            ..Ask::default()
        };
        Request::check(&ask, Action::ShellExec, &vocabulary).unwrap()
    };
    let mut random = Rng::with_seed(1);
    let mut spared = 0;
    let mut wanted = 0;
    for round in 0..60 {
        let scope = r#"(principal, action == Box::Action::"shell:exec", resource)"#;
        let text = format!(
            "permit {scope}; forbid {scope} when {{ {} }};",
            condition(&mut random, 1 + round % 3)
        );
        let (policy, _) =
            Policy::load("p.dw", &text, &vocabulary).unwrap_or_else(|why| panic!("{why}"));
        for program in ["rm", "ls"] {
            let passes = |values: &[u32]| {
                policy.decide(&request(program, values), |_| unreachable!()).permits()
            };
            let with_values = [[0, 0], [0, 99], [99, 0], [99, 99]].map(|values| passes(&values));
            if policy
                .wanted_scores(&request(program, &[]), &vocabulary.home, |_| unreachable!())
                .is_empty()
            {
                assert_eq!(with_values, [passes(&[]); 4], "{program}: {text}");
                spared += usize::from(text.contains("scores"));
            } else {
                assert!(!passes(&[]), "{program}: {text}");
                wanted += 1;
            }
        }
    }
    assert!(spared > 15 && wanted > 15, "{spared} {wanted}");
}
