//! The operator's home, which policies, denials and the log write as `~`.

#[derive(Debug, Clone)]
pub struct Home {
    /// Without a trailing slash, so empty when the home is the root.
    prefix: String,
}

impl Home {
    pub fn new(path: &str) -> Self {
        Self { prefix: path.trim_end_matches('/').into() }
    }

    pub fn path(&self) -> &str {
        if self.prefix.is_empty() { "/" } else { &self.prefix }
    }

    /// The canonical form of an absolute path, by which a policy names it.
    pub fn canonical(&self, path: &str) -> String {
        match path.strip_prefix(&self.prefix) {
            _ if path == self.path() => "~".into(),
            Some(rest) if rest.starts_with('/') => format!("~{rest}"),
            _ => path.into(),
        }
    }

    /// The absolute form of a path in a policy, if it has one.
    pub fn expand(&self, spelled: &str) -> Option<String> {
        match spelled.strip_prefix('~') {
            Some("") => Some(self.path().into()),
            Some(rest) if rest.starts_with('/') => Some(format!("{}{rest}", self.prefix)),
            _ => spelled.starts_with('/').then(|| spelled.into()),
        }
    }

    /// Every path below this folder has one of these prefixes. All are in canonical form.
    pub fn beginnings_below(&self, folder: &str) -> Vec<String> {
        let inside = format!("{}/", folder.trim_end_matches('/'));
        if self.prefix.starts_with(&inside) { vec![inside, "~".into()] } else { vec![inside] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_components_of_the_home_become_a_tilde() {
        let cases = [
            ("/home/é", "/home/é", "~"),
            ("/home/é", "/home/é/a b", "~/a b"),
            ("/home/é", "/home/éa", "/home/éa"),
            ("/home/é", "/", "/"),
            ("/", "/", "~"),
            ("/", "/etc", "~/etc"),
        ];
        for (home, path, spelled) in cases {
            assert_eq!(Home::new(home).canonical(path), spelled);
            assert_eq!(Home::new(home).expand(spelled).unwrap(), path);
        }
        assert_eq!(Home::new("/home/é").expand("~other"), None);
    }
}
