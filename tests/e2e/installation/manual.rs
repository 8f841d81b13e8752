//! `bulkhead man`, through the real `man` and `groff`.

use super::{bash, verbs};
use crate::harness::TestBox;

fn shown(test_box: &TestBox) -> String {
    let output = bash(test_box, "bulkhead man | LC_ALL=C.UTF-8 MANWIDTH=80 man --warnings=w -l -");
    assert_eq!(output.stderr, "");
    output.ok().into()
}

#[test]
fn the_page_has_the_usual_sections_and_draws_no_warning() {
    let test_box = TestBox::new();
    let page = shown(&test_box);
    let is_heading = |line: &&str| line.starts_with(char::is_uppercase) && !line.contains("  ");
    assert_eq!(
        page.lines().filter(is_heading).collect::<Vec<_>>().join(","),
        "NAME,SYNOPSIS,DESCRIPTION,OPTIONS,COMMANDS,EXIT STATUS,ENVIRONMENT,FILES,EXAMPLES,SEE ALSO"
    );
    for text in ["~/.local/state/bulkhead\n", "bulkhead run -- claude\n", "-c 'cat .env'\n"] {
        assert!(page.contains(text), "no {text:?} in:\n{page}");
    }
    let output = bash(&test_box, "bulkhead man >page.1; groff -man -ww -z page.1; lexgrog page.1");
    assert!(
        output.ok().contains("bulkhead - A sandbox") && output.stderr.is_empty(),
        "{}",
        output.stderr
    );
}

#[test]
fn every_verb_has_a_section_with_every_flag() {
    let test_box = TestBox::new();
    let page = shown(&test_box);
    for (verb, flags) in verbs(&test_box) {
        let (_, rest) = page.split_once(&format!("\n   bulkhead {verb}\n")).expect(&verb);
        let section = rest.lines().take_while(|line| line.is_empty() || line.starts_with("    "));
        let words: Vec<_> = section.flat_map(|line| line.split([' ', '='])).collect();
        for flag in flags {
            assert!(words.contains(&flag.as_str()), "no {flag} for {verb} in:\n{page}");
        }
    }
}

#[test]
fn every_variable_of_the_docs_is_on_the_page() {
    let page = shown(&TestBox::new());
    let words = include_str!("../../../docs/cli.md").split(|c: char| !c.is_uppercase() && c != '_');
    let variables: Vec<_> = words.filter(|word| word.starts_with("BULKHEAD_")).collect();
    assert!(!variables.is_empty());
    for variable in variables {
        assert!(page.contains(variable), "{variable}");
    }
}
