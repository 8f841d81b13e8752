//! Finds the labels of a path. Every decision on a file needs all of them, so one pass matches all their patterns.

use std::collections::BTreeMap;

use bulkhead_policy_schema::globs_of;
use bulkhead_proto::v1::decider_setup::Label;
use dogwood_language::Value;
use globset::{Candidate, Glob, GlobBuilder, GlobSet};

pub struct Labels {
    /// Sorted.
    names: Vec<String>,
    /// Those of each name.
    patterns: Vec<Vec<String>>,
    /// There is one, unless the patterns are too many to be compiled together.
    groups: Vec<Group>,
}

struct Group {
    set: GlobSet,
    /// For each glob in the set, the index of its label.
    labels: Vec<usize>,
}

impl Labels {
    pub fn compile(labels: &[Label]) -> Result<Self, globset::Error> {
        let by_name: BTreeMap<_, _> = labels.iter().map(|it| (&it.name, &it.patterns)).collect();
        let mut globs = Vec::new();
        for (index, patterns) in by_name.values().enumerate() {
            globs.extend(globs_of(*patterns)?.into_iter().map(|glob| (index, glob)));
        }
        let groups = match Group::compile(&globs) {
            Ok(group) => vec![group],
            Err(_) => {
                let each_label = globs.chunk_by(|(one, _), (next, _)| one == next);
                each_label.map(Group::compile).collect::<Result<_, _>>()?
            }
        };
        let (names, patterns) =
            by_name.into_iter().map(|(name, own)| (name.clone(), own.clone())).unzip();
        Ok(Self { names, patterns, groups })
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Whether the absolute path has each label.
    pub fn of(&self, path: &str) -> BTreeMap<String, Value> {
        let candidate = Candidate::new(path);
        let mut found = Vec::new();
        for Group { set, labels } in &self.groups {
            let matches = set.matches_candidate(&candidate);
            found.extend(matches.into_iter().filter_map(|glob| labels.get(glob).copied()));
        }
        let names = self.names.iter().enumerate();
        names.map(|(index, name)| (name.clone(), Value::Bool(found.contains(&index)))).collect()
    }

    /// The value that a label has for a folder and for all that could lie below it, if they surely share one.
    pub fn below(&self, name: &str, folder: &str) -> Option<bool> {
        if self.of(folder).get(name)? == &Value::Bool(true) {
            return Some(true);
        }
        let (_, patterns) = self.names.iter().zip(&self.patterns).find(|(own, _)| *own == name)?;
        patterns.iter().all(|pattern| leads_elsewhere(pattern, folder)).then_some(false)
    }
}

/// Whether one of a pattern's names differs from the folder's name at that depth. It looks no further than the first
/// part that might match a `/`, which `**`, a class and a choice between paths all can.
fn leads_elsewhere(pattern: &str, folder: &str) -> bool {
    let is_one_name = |part: &&str| {
        !part.contains("**")
            && !part.contains(['[', '\\'])
            && part.matches('{').count() == part.matches('}').count()
    };
    pattern.split('/').take_while(is_one_name).zip(folder.split('/')).any(|(part, name)| {
        if !part.contains(['*', '?', '{']) {
            return part != name;
        }
        GlobBuilder::new(part).build().is_ok_and(|glob| !glob.compile_matcher().is_match(name))
    })
}

impl Group {
    fn compile(globs: &[(usize, Glob)]) -> Result<Self, globset::Error> {
        let set = GlobSet::new(globs.iter().map(|(_, glob)| glob))?;
        Ok(Self { set, labels: globs.iter().map(|(label, _)| *label).collect() })
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_policy_schema::label_globs;

    use super::*;

    #[test]
    fn each_label_is_as_its_own_patterns_say() {
        let label = |name: &str, patterns: &[&str]| Label {
            name: name.into(),
            patterns: patterns.iter().map(|it| it.to_string()).collect(),
            git_objects: Vec::new(),
        };
        let labels = [
            label("keys", &["/w/**/*.{key,pem}", "**/.env"]),
            label("all", &["/w"]),
            label("none", &[]),
            label("deep", &["/w/**/a/*", "/w/*.key"]),
        ];
        let compiled = Labels::compile(&labels).unwrap();
        let names = ["w", "a", ".env", "x.key", "y.pem", "b"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let parts = (0..random.usize(1..5)).map(|_| random.choice(names).unwrap());
            let path = format!("/{}", Vec::from_iter(parts).join("/"));
            let alone =
                |it: &Label| Value::Bool(label_globs(&it.patterns).unwrap().is_match(&path));
            let found = compiled.of(&path);
            let label = random.choice(&labels).unwrap();
            assert_eq!(found[&label.name], alone(label), "{path} {}", label.name);
        }
    }
}
