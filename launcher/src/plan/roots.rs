//! The governed paths: the workspace, `[files] roots`, and what the policy's permits name.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_config::{Config, HostEnv};
use bulkhead_proto::v1::NamedPath;

use super::{System, lies_in};

/// Returns the governed paths, and a warning for each named path that a permit cannot open.
pub(super) fn governed(
    config: &Config,
    operator: &HostEnv,
    system: &System,
    named: &[NamedPath],
) -> (BTreeSet<PathBuf>, Vec<String>) {
    let mut governed: BTreeSet<PathBuf> =
        config.roots.iter().chain([&config.workspace]).cloned().collect();
    let mut warnings = Vec::new();
    // A folder sorts before what is in it, which then needs no root and no warning.
    for path in named.iter().map(place).collect::<BTreeSet<_>>() {
        if lies_in(&path, &governed) || system.holds(&path) || !config.may_govern(&path, operator) {
            continue;
        }
        let obstacle = match path.canonicalize() {
            Ok(real) if real != path => {
                format!("leads through a link; name {} instead", real.display())
            }
            Ok(_) if path.is_dir() || path.is_file() => {
                governed.insert(path);
                continue;
            }
            Ok(_) => "is neither a regular file nor a directory".into(),
            // The box has its own /tmp, where it can make whatever it likes.
            Err(_) if path.starts_with("/tmp") && !path.starts_with(&operator.home) => continue,
            Err(_) => "is not there; create it, or add its folder to `[files] roots`".into(),
        };
        warnings.push(format!(
            "the box cannot reach {}, which a permit names: it {obstacle}",
            path.display()
        ));
    }
    (governed, warnings)
}

/// `~/out/*` and `~/out*` stand for `~/out`, and `~/logs/day-*` for `~/logs`.
fn place(named: &NamedPath) -> PathBuf {
    let path: PathBuf = Path::new(&named.text).components().collect();
    let ends_in_a_name = named.pattern && !named.text.ends_with('/');
    match path.parent() {
        Some(folder) if ends_in_a_name && !path.exists() => folder.into(),
        _ => path,
    }
}
