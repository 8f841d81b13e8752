//! The variables that an agent would have outside the box: the operator's, and those in the agent's own settings.

use std::collections::BTreeMap;

pub(crate) struct Variables(BTreeMap<String, String>);

impl Variables {
    /// The operator's environment wins over `below`, and `above` wins over both.
    pub fn new(below: Vec<(String, String)>, above: Vec<(String, String)>) -> Self {
        let own = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let mut all: BTreeMap<_, _> = below.into_iter().chain(own).chain(above).collect();
        all.retain(|_, value| !value.trim().is_empty());
        Self(all)
    }

    pub fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned()
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| {
            !["0", "false", "no", "off"].contains(&&*value.trim().to_lowercase())
        })
    }

    /// Those that are set. A name may end in `*`.
    pub fn named(&self, names: &[String]) -> Vec<(String, String)> {
        let is_named = |variable: &String| {
            names.iter().any(|name| {
                name.strip_suffix('*').map_or(variable == name, |start| variable.starts_with(start))
            })
        };
        self.0.clone().into_iter().filter(|(variable, _)| is_named(variable)).collect()
    }
}
