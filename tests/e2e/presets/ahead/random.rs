//! Random operations under random policies give the same results with folders decided ahead and without.

use fastrand::Rng;

use crate::harness::{BASH_AGENT, EXEC, READ, SPAWN, TestBox, WRITE, binary, seeds};

const TOPS: [&str; 5] = ["node_modules", "app/node_modules", ".venv", "app", "src"];
const NAMES: [&str; 3] = ["a", "b", "a/b"];
const STEPS: usize = 60;

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn path(random: &mut Rng) -> String {
    format!("{}/{}", pick(random, &TOPS), pick(random, &NAMES))
}

fn rule(random: &mut Rng) -> String {
    let action = pick(random, &["fs:read", "fs:write", "fs:delete", "fs:move"]);
    let condition = match random.u8(..8) {
        0 => format!(r#"context.input.path like "*/{}""#, pick(random, &NAMES)),
        1..=3 => format!(r#"context.input.path like "~/project/{}*""#, path(random)),
        4 => format!(r#"context.input.path == "~/project/{}""#, path(random)),
        5 => r#"context.input.path like "*/b" && !context.input.labels.packages"#.into(),
        6 => "context.input.labels.private".into(),
        _ => {
            return format!(
                r#"forbid (principal, action == Box::Action::"shell:exec", resource) when {{ context.input.program == "sync" }}
                   when temporal {{ formerly within 1h Box::Action::"fs:write"::request{{ input.labels.{}: true }} }};"#,
                pick(random, &["private", "packages"])
            );
        }
    };
    // The kernel keeps lookups, so a rule on them holds from a moment that no test can know.
    let not_a_lookup = r#"context.input.operation != Box::FsReadOperation::"read_metadata""#;
    let more = if action == "fs:read" { not_a_lookup } else { "true" };
    format!(
        r#"forbid (principal, action == Box::Action::"{action}", resource) when {{ {condition} && {more} }};"#
    )
}

/// A rename across the edge of such a folder is a copy, with other verdicts. So each stays in one, or takes it whole.
fn operation(random: &mut Rng) -> String {
    let top = pick(random, &TOPS);
    let [one, other] = [(); 2].map(|()| format!("{top}/{}", pick(random, &NAMES)));
    match random.u8(..16) {
        0..=2 => format!("mkdir -p {one}"),
        3..=5 => format!("mkdir -p {top} && echo {} >>{one}", random.u8(..)),
        6 | 7 => format!("cat {one}"),
        8 => format!("ls {top}"),
        9 => format!("rm -r {}", if random.bool() { top } else { &one }),
        10 => format!("mv -T {one} {other}"),
        11 => format!("mv -T {top} {}", pick(random, &TOPS)),
        12 => format!("ln {one} {other}"),
        13 => format!("ln -s ~/project/{} {one}", path(random)),
        14 => format!("rmdir {top}"),
        _ => "sync --version >/dev/null".into(),
    }
}

/// Returns what each step printed, then the project's files, and whether a folder was ever mounted.
fn play(seed: u64, decides_ahead: bool) -> (Vec<String>, bool) {
    let mut random = Rng::with_seed(seed);
    let test_box = TestBox::native();
    let labels =
        format!("packages = ['**/node_modules', '.venv']\nprivate = ['{}']", path(&mut random));
    test_box.config(&format!(
        "{BASH_AGENT}[files]\ndecide_ahead = {decides_ahead}\n[labels]\n{labels}\n"
    ));
    let write_policy = |random: &mut Rng| {
        let rules: Vec<_> = (0..random.usize(..3)).map(|_| rule(random)).collect();
        test_box.policy(&[READ, WRITE, EXEC, SPAWN, &rules.join("\n")]);
    };
    write_policy(&mut random);
    let mut agent = test_box.start();
    let mut results = Vec::new();
    let mut has_mounted = false;
    for _ in 0..STEPS {
        if random.u8(..20) == 0 {
            write_policy(&mut random);
            test_box.outside(&format!("{:?} policy reload --config ../box.toml", binary())).ok();
        }
        let operation = operation(&mut random);
        results.push(format!("{operation}: {}", agent.ask(&format!("({operation}) 2>/dev/null"))));
        has_mounted |= agent.ask("[[ $(</proc/self/mountinfo) == */project/* ]]") == "[0]";
    }
    agent.finish();
    let files =
        "find . -printf '%p %y %m\\n' -type f -printf '%p %n\\n' -exec grep -H . {} ';' | sort";
    results.extend(test_box.outside(files).ok().lines().map(String::from));
    (results, has_mounted)
}

#[test]
fn the_verdicts_and_the_files_are_the_same_either_way() {
    let mut has_mounted = false;
    for seed in seeds() {
        let [(native, was_mounted), (viewed, is_wrong)] = [true, false].map(|it| play(seed, it));
        for (step, (native, viewed)) in native.iter().zip(&viewed).enumerate() {
            assert_eq!(native, viewed, "step {step} of seed {seed}");
        }
        assert!(native.len() == viewed.len() && !is_wrong, "seed {seed}");
        has_mounted |= was_mounted;
    }
    assert!(has_mounted);
}
