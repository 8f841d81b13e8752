//! The programs of macOS that only start another. An agent that may run one must be able to run that other too.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::lies_in;

/// A link that only root can change. It leads to the shell that `/bin/sh` starts.
const SHELL_CHOICE: &str = "private/var/select/sh";
const DEVELOPER_FOLDERS: [&str; 2] =
    ["/Applications/Xcode.app/Contents/Developer", "/Library/Developer/CommandLineTools"];
/// Stubs, each with what it needs in a developer folder. `/usr/bin` has dozens, so all of it needs all of that folder.
const DEVELOPER_STUBS: [(&str, &[&str]); 3] = [
    ("/usr/bin", &[""]),
    ("/usr/bin/git", &["usr/bin/git", "usr/libexec/git-core"]),
    ("/usr/bin/python3", &["Library/Frameworks/Python3.framework"]),
];

/// What the stubs among these files and trees start, on the Mac whose root folder is `root`.
pub(super) fn targets(root: &Path, programs: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let may_run = |stub: &str| lies_in(Path::new(stub), programs);
    let mut targets = Vec::new();
    if may_run("/bin/sh") {
        let chosen = root.join(SHELL_CHOICE).read_link().ok().filter(|it| it.is_absolute());
        targets.push(chosen.unwrap_or_else(|| "/bin/bash".into()));
    }
    let parts = DEVELOPER_STUBS.iter().filter(|(stub, _)| may_run(stub)).flat_map(|it| it.1);
    for part in parts {
        // Joining an empty part would leave a slash at the end.
        let inside = |folder| Path::new(folder).join(part).components().collect::<PathBuf>();
        targets.extend(DEVELOPER_FOLDERS.map(inside));
    }
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sh_brings_the_shell_that_the_mac_has_chosen_and_another_program_brings_none() {
        let root = tempfile::tempdir().unwrap();
        let of = |program: &str| targets(root.path(), &[program.into()].into());
        assert_eq!(of("/bin/sh"), [Path::new("/bin/bash")]);
        let link = root.path().join(SHELL_CHOICE);
        std::fs::create_dir_all(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink("/bin/dash", link).unwrap();
        assert_eq!(of("/bin/sh"), [Path::new("/bin/dash")]);
        assert!(of("/bin/zsh").is_empty());
    }
}
