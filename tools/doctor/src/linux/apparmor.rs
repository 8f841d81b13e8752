//! `deploy/apparmor/bulkhead`, made to fit wherever the launcher is installed.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const SHIPPED: &str = include_str!("../../../../deploy/apparmor/bulkhead");
const SHIPPED_NAME: &str = "bulkhead";
const SHIPPED_ATTACHMENT: &str = "/usr/{,local/}bin/bulkhead";
const SHIPPED_PATHS: [&str; 2] = ["/usr/bin/bulkhead", "/usr/local/bin/bulkhead"];
/// The limit on a profile's name, which is also the name of a file.
const MAX_NAME_BYTES: usize = 200;

pub(super) struct Profile {
    pub name: String,
    /// Free of single quotes, so a shell can be given each between two.
    pub lines: Vec<String>,
}

impl Profile {
    pub fn shipped() -> Self {
        Self::new(SHIPPED_NAME.into(), SHIPPED_ATTACHMENT)
    }

    /// Named after the path, so that one user's profile does not replace another's.
    pub fn attached_to(launcher: &Path) -> Self {
        if SHIPPED_PATHS.iter().any(|path| launcher == Path::new(path)) {
            return Self::shipped();
        }
        let folder = launcher.parent().unwrap_or(launcher).to_string_lossy();
        let words = folder.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
        let mut name = [SHIPPED_NAME].into_iter().chain(words).collect::<Vec<_>>().join("-");
        name.truncate(MAX_NAME_BYTES);
        let path: String = launcher.as_os_str().as_bytes().iter().copied().map(literal).collect();
        Self::new(name, &format!("\"{path}\""))
    }

    fn new(name: String, attachment: &str) -> Self {
        let shipped = format!("{SHIPPED_NAME} {SHIPPED_ATTACHMENT}");
        let fitted = format!("{name} {attachment}");
        let rules = SHIPPED.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
        Self { lines: rules.map(|line| line.replace(&shipped, &fitted)).collect(), name }
    }
}

/// An attachment is a pattern, and must match this one path.
fn literal(byte: u8) -> String {
    if byte.is_ascii_alphanumeric() || b"/._-".contains(&byte) {
        char::from(byte).into()
    } else {
        format!("\\{byte:03o}")
    }
}
