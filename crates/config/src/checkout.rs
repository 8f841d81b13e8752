//! Makes a project's rules follow it to a worktree or a new name. Wherever the operator has written one of the
//! project's other folders, this run's folder is meant.

use std::path::{Path, PathBuf};

use bulkhead_policy_schema::statements;
use bulkhead_proto::text::as_text;

use crate::error::{ConfigError, Diagnostic};
use crate::source::Source;

/// Where a project lies for one run.
#[derive(Debug, Clone)]
pub struct Checkout {
    /// The project's top folder in the work tree of this run.
    pub top: PathBuf,
    /// Its top folder in the repository's main work tree.
    pub main: PathBuf,
    /// Each name that `main` has had, with the present one.
    pub names: Vec<PathBuf>,
    /// Its top folders in the other work trees, if it has any rules beyond the default ones.
    pub others: Vec<PathBuf>,
    /// The top folders of the other projects that it lies in.
    pub enclosing: Vec<PathBuf>,
}

impl Checkout {
    pub fn map(&self, path: &Path) -> PathBuf {
        self.split(path).map_or(path.into(), |(to, rest)| to.iter().chain(rest).collect())
    }

    /// Another work tree that a path outside this one reaches. This run's rules would not guard the files there.
    pub fn other_reached_by(&self, path: &Path) -> Option<&Path> {
        let is_here = path.starts_with(&self.top) || path.starts_with(self.main.join(".git"));
        let reaches = |other: &&PathBuf| path.starts_with(other) || other.starts_with(path);
        self.others.iter().find(reaches).filter(|_| !is_here).map(PathBuf::as_path)
    }

    /// Rewrites the paths in a policy's strings. A rule on history is refused instead, since runs in two folders would
    /// each see only their own events.
    pub fn map_rules(&self, policy: &Source, home: &Path) -> Result<String, ConfigError> {
        let mut mapped = policy.text.clone();
        let starts: Vec<_> = self.names.iter().map(|name| literal(name, home)).collect();
        for span in statements(&policy.text).into_iter().rev() {
            let rule = policy.text.get(span.clone()).unwrap_or_default();
            for (quote, _) in rule.rmatch_indices('"') {
                let (before, string) = rule.split_at(quote + 1);
                let Some((length, to)) = self.renaming(string, &starts) else { continue };
                let at = span.start + quote + 1..span.start + quote + 1 + length;
                let new = literal(to, home);
                if before.contains("temporal") || before.starts_with("def") || new.contains('*') {
                    let cause = format!(
                        "this rule names the project by a path, and would not follow it to {}",
                        to.display()
                    );
                    let fix = "give the files a label in box.toml, such as `data = [\"data\"]`, and name that";
                    let diagnostic = Diagnostic::new(cause, fix).at(&at);
                    return Err(diagnostic.in_file(&policy.as_typed, &policy.text));
                }
                mapped.replace_range(at, &new);
            }
        }
        Ok(mapped)
    }

    /// If a string begins with a name of the project that is not this run's: that name's length, and the new one.
    fn renaming(&self, string: &str, starts: &[String]) -> Option<(usize, &Path)> {
        self.names.iter().zip(starts).find_map(|(name, start)| {
            let rest = string.strip_prefix(start).filter(|it| it.starts_with(['"', '/', '*']))?;
            let below = rest.split(['"', '*']).next()?.trim_start_matches('/');
            let (to, _) = self.split(&name.join(below))?;
            (to != name).then_some((start.len(), to))
        })
    }

    /// The folder that a path's start stands for in this run, and the rest of the path.
    fn split<'p>(&self, path: &'p Path) -> Option<(&Path, &'p Path)> {
        let name = self.names.iter().filter(|name| path.starts_with(name)).max()?;
        // A worktree may lie inside the main one.
        if self.top.starts_with(name) && path.starts_with(&self.top) {
            return None;
        }
        let rest = path.strip_prefix(name).ok()?;
        Some((if rest.starts_with(".git") { &self.main } else { &self.top }, rest))
    }
}

/// A path as a policy's string has it, without the quotes.
pub fn literal(path: &Path, home: &Path) -> String {
    let short = path.strip_prefix(home).map_or(path.into(), |rest| Path::new("~").join(rest));
    as_text(short).replace('\\', "\\\\").replace('"', "\\\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapped(top: &str, text: &str) -> Result<String, ConfigError> {
        let names = vec!["/h/old".into(), "/h/p".into()];
        let checkout = Checkout {
            top: top.into(),
            main: "/h/p".into(),
            names,
            others: Vec::new(),
            enclosing: Vec::new(),
        };
        let source = Source { as_typed: "p.dw".into(), path: "/p.dw".into(), text: text.into() };
        checkout.map_rules(&source, Path::new("/h"))
    }

    #[test]
    fn only_the_projects_own_names_are_rewritten() {
        let rule = r#"a "~/old" "~/old/x*" "~/p*" "~/p2/x" "~/old/.git/hooks" "x ~/p/";"#;
        for (top, expected) in [
            ("/h/p", r#"a "~/p" "~/p/x*" "~/p*" "~/p2/x" "~/p/.git/hooks" "x ~/p/";"#),
            ("/w\"", r#"a "/w\"" "/w\"/x*" "/w\"*" "~/p2/x" "~/p/.git/hooks" "x ~/p/";"#),
        ] {
            assert_eq!(mapped(top, rule).unwrap(), expected);
        }
        assert_eq!(mapped("/h/p/w", r#""~/p/a" "~/p/w/a";"#).unwrap(), r#""~/p/w/a" "~/p/w/a";"#);
    }

    #[test]
    fn a_rule_on_history_is_refused_only_away_from_the_folder_that_it_names() {
        let rule = r#"when temporal { path: "~/p/data" };"#;
        assert_eq!(mapped("/h/p", rule).unwrap(), rule);
        assert!(mapped("/h/w", rule).unwrap_err().to_string().contains("p.dw:1:24"));
    }
}
