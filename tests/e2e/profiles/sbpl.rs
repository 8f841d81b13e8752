//! Reads a Seatbelt profile, and says what it allows. It is a model of Apple's rules, and not their code: the last
//! rule that names the operation and matches wins, then the last that has a wildcard for it, then the default.
//! A call with no operation of its own, such as `setattrlist`, is asked about by its wildcard.

use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

use regex::Regex;

/// Version 1 allows these unless a rule other than the default denies them.
const PAST_THE_DEFAULT: [&str; 5] =
    ["file-link", "file-map-executable", "file-mount", "process-info-pidinfo", "system-fcntl"];

#[derive(Debug, Clone, PartialEq)]
enum Form {
    Word(String),
    Text(String),
    List(Vec<Form>),
}

#[derive(Clone, Copy)]
pub enum Target<'a> {
    File(&'a Path),
    Folder(&'a Path),
    Link(&'a Path),
    /// A host and a port.
    Remote(&'a str),
    Local(&'a str),
    /// The name of a Mach service or a sysctl, the number of an `fcntl`, or `self`, `same-sandbox` or `others` for a process.
    Name(&'a str),
}

struct Rule {
    allows: bool,
    operations: Vec<String>,
    filters: Vec<Form>,
}

pub struct Profile(Vec<Rule>);

fn forms(text: &mut Peekable<Chars<'_>>, is_inside: bool) -> Vec<Form> {
    let mut found = Vec::new();
    while let Some(character) = text.next() {
        match character {
            ';' => _ = text.find(|next| *next == '\n'),
            '(' => found.push(Form::List(forms(text, true))),
            ')' if is_inside => return found,
            ')' => panic!("a bracket closes nothing"),
            '#' if text.next_if_eq(&'"').is_some() => {
                found.push(Form::Text(text.take_while(|next| *next != '"').collect()))
            }
            '"' => {
                let mut string = String::new();
                loop {
                    match text.next().expect("a string has no end") {
                        '"' => break,
                        '\\' => string.push(
                            text.next_if(|next| "\\\"".contains(*next)).expect("an unknown escape"),
                        ),
                        plain => string.push(plain),
                    }
                }
                found.push(Form::Text(string));
            }
            space if space.is_whitespace() => {}
            first => {
                let rest = std::iter::from_fn(|| {
                    text.next_if(|next| !next.is_whitespace() && !"()\"".contains(*next))
                });
                found.push(Form::Word([first].into_iter().chain(rest).collect()));
            }
        }
    }
    assert!(!is_inside, "a bracket is never closed");
    found
}

impl Form {
    fn parts(&self) -> (&str, &[Form]) {
        let Self::List(parts) = self else { panic!("{self:?} is no list") };
        let [Self::Word(head), rest @ ..] = parts.as_slice() else {
            panic!("{self:?} has no head")
        };
        (head, rest)
    }

    fn matches(&self, target: Target<'_>) -> bool {
        use {Form::*, Target::*};
        let path =
            if let File(path) | Folder(path) | Link(path) = target { Some(path) } else { None };
        let name = if let Name(name) = target { Some(name) } else { None };
        let address = |pattern: &str, address: &str| {
            pattern
                .split(':')
                .zip(address.split(':'))
                .all(|(wanted, part)| wanted == "*" || wanted == part)
        };
        match self.parts() {
            ("literal", [Text(it)]) => path == Some(Path::new(it)),
            ("subpath", [Text(it)]) => path.is_some_and(|path| path.starts_with(it)),
            ("regex", [Text(it)]) => {
                path.is_some_and(|path| Regex::new(it).unwrap().is_match(path.to_str().unwrap()))
            }
            ("vnode-type", [Word(it)]) => {
                matches!((it.as_str(), target), ("DIRECTORY", Folder(_)) | ("SYMLINK", Link(_)))
            }
            ("require-all", all) => all.iter().all(|filter| filter.matches(target)),
            ("remote", [Word(_), Text(it)]) => {
                matches!(target, Remote(it_is) if address(it, it_is))
            }
            ("local", [Word(_), Text(it)]) => matches!(target, Local(it_is) if address(it, it_is)),
            ("global-name" | "sysctl-name", [Text(it)])
            | ("target" | "socket-domain", [Word(it)]) => name == Some(it),
            ("sysctl-name-prefix", [Text(it)]) => name.is_some_and(|name| name.starts_with(it)),
            ("fcntl-command", numbers) => {
                numbers.iter().any(|number| matches!(number, Word(it) if name == Some(it)))
            }
            // Only a terminal that the sandbox has made has one.
            ("extension", [Text(_)]) => false,
            _ => panic!("an unknown filter: {self:?}"),
        }
    }
}

impl Profile {
    pub fn parse(text: &str) -> Self {
        let all = forms(&mut text.chars().peekable(), false);
        assert_eq!(all[0].parts(), ("version", [Form::Word("1".into())].as_slice()));
        let rule = |form: &Form| {
            let (verdict, rest) = match form.parts() {
                ("if", [condition, rule]) if condition.parts().0 == "defined?" => rule.parts(),
                plain => plain,
            };
            assert!(["allow", "deny"].contains(&verdict), "{form:?}");
            let operations: Vec<_> = rest
                .iter()
                .map_while(
                    |part| if let Form::Word(word) = part { Some(word.clone()) } else { None },
                )
                .collect();
            let filters = rest[operations.len()..].to_vec();
            filters.iter().for_each(|filter| _ = filter.matches(Target::File("/".as_ref())));
            Rule { allows: verdict == "allow", operations, filters }
        };
        Self(all[1..].iter().map(rule).collect())
    }

    pub fn allows(&self, operation: &str, target: Target<'_>) -> bool {
        let last = |is_for: &dyn Fn(&str) -> bool| {
            let matches = |rule: &&Rule| {
                rule.filters.is_empty() || rule.filters.iter().any(|filter| filter.matches(target))
            };
            self.0
                .iter()
                .filter(|rule| rule.operations.iter().any(|name| is_for(name)))
                .rfind(matches)
        };
        let by_wildcard =
            |name: &str| name.strip_suffix('*').is_some_and(|start| operation.starts_with(start));
        let rule = last(&|name| name == operation)
            .or_else(|| last(&by_wildcard))
            .or_else(|| last(&|name| name == "default" && !PAST_THE_DEFAULT.contains(&operation)));
        rule.is_none_or(|rule| rule.allows)
    }
}
