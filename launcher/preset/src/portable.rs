//! A preset under the portable engine. There the agent and the host's programs have only direct grants, so
//! they are given the project, and the kernel keeps from them what the default policy would have.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_config::Config;
use bulkhead_proto::text::as_text;

use crate::catalog::Agent;
use crate::ground::{MAX_SEARCHED, entries_below};
use crate::offer::Offer;
use crate::{hooks, quoting};

const DEPTH: usize = 64;
const RUN_OUTSIDE: [&str; 2] = [hooks::GIT, hooks::SETTINGS];

pub(crate) fn offer(offer: &mut Offer, config: &Config, agent: &Agent, own_folders: &[&PathBuf]) {
    let is_writable = |root: &&PathBuf| {
        offer.labels.get("writable").is_some_and(|all| all.contains(&quoting::glob(root)))
    };
    offer.write.extend(
        offer
            .roots
            .iter()
            .filter(is_writable)
            .chain([&config.workspace])
            .cloned()
            .collect::<Vec<_>>(),
    );
    let folders: Vec<_> = offer.roots.iter().chain([&config.workspace]).cloned().collect();
    offer.searched.extend(folders.iter().map(|folder| (folder.clone(), DEPTH)));
    offer.read.extend(folders);
    let system = ["/bin", "/sbin", "/usr"].map(PathBuf::from);
    offer.exec.extend(offer.read.iter().chain(own_folders.iter().copied()).cloned().chain(system));
    // The project's tests need its packages, which the embedded Python cannot load.
    offer.from_host = vec!["python", "python3"];
    offer.env.insert("SHELL".into(), as_text(config.box_dir.join("bin/bash")));
    for (name, value) in &agent.portable_env {
        let value = quoting::expand(value, |name| offer.env.get(name).cloned());
        offer.env.extend(value.map(|value| (name.clone(), value)));
    }
    offer.warnings.push(
        "under the portable engine the agent and your programs use the project with no decision. The .env files, keys, \
         hooks and settings that it has now are kept from them, and only the shell's own file calls meet the policy"
            .into(),
    );
}

/// What would run outside the box, as far as it is there now. The warning is for a project too large to search.
pub(crate) fn run_outside(config: &Config) -> (BTreeSet<PathBuf>, Option<String>) {
    let [runs, data] =
        [RUN_OUTSIDE.as_slice(), &["submodule_data"]].map(|names| hooks::globs_of(config, names));
    let (mut found, mut warning) = (BTreeSet::new(), None);
    for root in config.roots.iter().chain([&config.workspace]) {
        let entries = entries_below(root.clone(), DEPTH);
        if entries.len() >= MAX_SEARCHED {
            warning = Some(format!(
                "only the first {MAX_SEARCHED} files of {} were searched for secrets and hooks",
                root.display()
            ));
        }
        // A submodule's own folder may be called `config` too.
        let is_a_git_folder =
            |path: &Path| path.join("HEAD").is_file() && path.join("config").is_file();
        let is_data = |path: &Path| {
            is_a_git_folder(path) || path.ancestors().any(|above| data.is_match(above))
        };
        let is_one = |path: &PathBuf| {
            runs.is_match(path) && !is_data(path)
                || path.ends_with(".git") && path.is_file()
                || *path == config.workspace.join("HEAD")
        };
        found.extend(entries.into_iter().filter(is_one));
    }
    (found, warning)
}

/// The names at the project's top that would run outside the box, whether or not they are there.
pub(crate) fn usual_places(config: &Config) -> Vec<PathBuf> {
    let any = format!("{}/**/", quoting::glob(&config.workspace));
    let labels = config.labels.iter().filter(|label| RUN_OUTSIDE.contains(&label.name.as_str()));
    let patterns =
        labels.flat_map(|label| &label.patterns).filter_map(|pattern| pattern.strip_prefix(&any));
    let plain = patterns.flat_map(choices).filter(|name| !name.contains(['*', '?', '[']));
    plain.chain(["HEAD".into()]).map(|name| config.workspace.join(name)).collect()
}

/// `a/{b,c}` gives `a/b` and `a/c`.
fn choices(pattern: &str) -> Vec<String> {
    let parts =
        pattern.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
    let Some((before, (inside, after))) = parts else { return vec![pattern.into()] };
    inside.split(',').flat_map(|choice| choices(&format!("{before}{choice}{after}"))).collect()
}
