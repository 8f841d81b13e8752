//! `bulkhead man`, through the real `man` and `groff`.

use super::{bash, verbs};
use crate::harness::TestBox;

fn shown(site: &TestBox) -> String {
    let ran = bash(site, "bulkhead man | LC_ALL=C.UTF-8 MANWIDTH=80 man --warnings=w -l -");
    assert_eq!(ran.stderr, "");
    ran.ok().into()
}

#[test]
fn the_page_has_the_usual_sections_and_draws_no_warning() {
    let site = TestBox::new();
    let page = shown(&site);
    let is_heading = |line: &&str| line.starts_with(char::is_uppercase) && !line.contains("  ");
    assert_eq!(
        page.lines().filter(is_heading).collect::<Vec<_>>().join(","),
        "NAME,SYNOPSIS,DESCRIPTION,OPTIONS,COMMANDS,EXIT STATUS,ENVIRONMENT,FILES,EXAMPLES,SEE ALSO"
    );
    for text in ["~/.local/state/bulkhead\n", "bulkhead run -- claude\n", "-c 'cat .env'\n"] {
        assert!(page.contains(text), "no {text:?} in:\n{page}");
    }
    let ran = bash(&site, "bulkhead man >page.1; groff -man -ww -z page.1; lexgrog page.1");
    assert!(ran.ok().contains("bulkhead - A sandbox") && ran.stderr.is_empty(), "{}", ran.stderr);
}

#[test]
fn every_verb_has_a_section_with_every_flag() {
    let site = TestBox::new();
    let page = shown(&site);
    for (verb, flags) in verbs(&site) {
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
