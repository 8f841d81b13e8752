//! The operator's installed software, which the box can read, and the mirrors that it downloads from.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bulkhead_config::Process;
use bulkhead_proto::text::as_text;

use crate::catalog::{Agent, Installation, Mirror, Tools};
use crate::ground::{Ground, children, links_in, variable};
use crate::offer::Offer;
use crate::rules::{self, Server};

/// Each may be a virtual environment in the project, whose Python is installed elsewhere.
const ENVIRONMENTS: [&str; 3] = [".venv", "venv", "env"];

pub(crate) fn offer(
    offer: &mut Offer,
    ground: &Ground<'_>,
    tools: &Tools,
    agent: &Agent,
    process: &Process,
) {
    for toolchain in &tools.toolchain {
        let named = toolchain.variable.as_deref().and_then(variable).map(PathBuf::from);
        let Some(folder) = named.or_else(|| Some(ground.path(toolchain.folder.as_ref()?))) else {
            continue;
        };
        if offer.grant(ground, &folder) || ground.is_writable(&folder) {
            offer.env.extend(toolchain.variable.clone().zip(Some(as_text(&folder))));
        }
        toolchain
            .versions
            .iter()
            .for_each(|versions| offer.grant_links_in(ground, &folder.join(versions)));
    }
    for folder in &agent.installed_in {
        offer.grant(ground, &ground.path(folder));
    }

    let on_path: Vec<_> =
        std::env::split_paths(ground.operator.path.as_deref().unwrap_or_default()).collect();
    for folder in &on_path {
        if offer.grant(ground, folder) {
            offer.searched.insert(folder.clone(), 1);
            installation(offer, ground, tools, folder);
            packages(offer, ground, folder);
        }
    }
    for file in [&process.program].into_iter().chain(&process.interpreters) {
        if ground.trusted(&file.found).is_some() {
            packages(offer, ground, &file.path);
            file.found.parent().inspect(|folder| installation(offer, ground, tools, folder));
        }
    }

    let environments = ENVIRONMENTS.map(|name| ground.workspace.join(name).join("bin"));
    let pythons = on_path.iter().chain(&environments).map(|folder| folder.join("python3"));
    let nodes = on_path.iter().map(|folder| folder.join("node"));
    let own =
        [&process.program].into_iter().chain(&process.interpreters).map(|file| file.found.clone());
    for program in pythons.chain(nodes).chain(own).filter(|program| program.is_file()) {
        let hops = bulkhead_sandbox::links_along(&program)
            .into_iter()
            .filter_map(|(link, target)| Some(link.parent()?.join(target)));
        // The box may have made the link, which must gain it no more than an installed Python.
        let is_trusted = ground.trusted(&program).is_some();
        let kinds = || tools.installation.iter().filter(|kind| is_trusted || kind.is_a_base_python);
        for file in hops.filter(|hop| hop.is_file()).chain(program.canonicalize()) {
            file.parent().inspect(|folder| installation_of(offer, ground, kinds(), folder));
        }
    }
    on_path.iter().for_each(|folder| linked_programs(offer, ground, tools, folder));
    mirrors(offer, ground, &tools.mirror);
}

/// What `pip install --user` has put in the operator's home, each with the same place in the box's.
pub(crate) fn user_packages(offer: &mut Offer, ground: &Ground<'_>) -> Vec<(PathBuf, PathBuf)> {
    let folders = children(&ground.path("~/.local/lib"))
        .into_iter()
        .map(|version| version.join("site-packages"));
    let granted = folders.filter(|folder| offer.grant(ground, folder));
    granted
        .filter_map(|folder| {
            Some((folder.strip_prefix(&ground.operator.home).ok()?.into(), folder))
        })
        .collect()
}

/// The rest of the runtime whose programs are in `bin`.
fn installation(offer: &mut Offer, ground: &Ground<'_>, tools: &Tools, bin: &Path) {
    installation_of(offer, ground, tools.installation.iter(), bin);
}

fn installation_of<'k>(
    offer: &mut Offer,
    ground: &Ground<'_>,
    kinds: impl Iterator<Item = &'k Installation>,
    bin: &Path,
) {
    let Some(top) = bin.parent().filter(|_| bin.ends_with("bin")) else { return };
    // What else these hold is personal.
    let is_personal = |part: &str| {
        top == ground.operator.home && !part.contains('/')
            || top.ends_with(".local") && part == "share"
    };
    let found = kinds.filter(|kind| top.join(&kind.landmark).exists());
    for part in found.flat_map(|kind| &kind.parts).filter(|part| !is_personal(part)) {
        offer.grant(ground, &top.join(part));
    }
}

/// Installers and dotfile managers put a link on `PATH`, and the program elsewhere.
fn linked_programs(offer: &mut Offer, ground: &Ground<'_>, tools: &Tools, folder: &Path) {
    const MAX_LINKS: usize = 200;
    if !offer.read.contains(folder) && folder != Path::new("/usr/local/bin") {
        return;
    }
    let targets =
        links_in(folder).into_iter().filter_map(|link| Some((ground.trusted(&link)?, link)));
    let is_seen = |real: &Path| {
        real.starts_with("/usr") || real.ancestors().any(|above| offer.read.contains(above))
    };
    let unseen: Vec<_> =
        targets.filter(|(real, _)| real.is_file() && !is_seen(real)).take(MAX_LINKS).collect();
    for (real, link) in unseen {
        offer.grant(ground, &link);
        packages(offer, ground, &real);
        real.parent().inspect(|bin| installation(offer, ground, tools, bin));
    }
}

/// An npm package finds its dependencies anywhere in the outermost `node_modules`.
fn packages(offer: &mut Offer, ground: &Ground<'_>, path: &Path) {
    if let Some(folder) = path.ancestors().filter(|above| above.ends_with("node_modules")).last() {
        offer.grant(ground, folder);
    }
}

/// Without this, a name that is private to the mirror would be fetched from the public registry.
fn mirrors(offer: &mut Offer, ground: &Ground<'_>, mirrors: &[Mirror]) {
    let mut hosts = BTreeSet::new();
    for mirror in mirrors {
        let in_file = |file: &String| {
            let text = ground.read(&ground.path(file))?;
            let (_, value) = text
                .lines()
                .filter_map(|line| line.split_once('='))
                .rfind(|(key, _)| key.trim() == mirror.key)?;
            Some(value.trim().trim_matches(['"', '\'']).to_owned())
        };
        let url = mirror
            .variables
            .iter()
            .find_map(|name| variable(name))
            .or_else(|| mirror.files.iter().find_map(in_file));
        let Some((url, name)) = url.zip(mirror.variables.first()) else { continue };
        let url = without_password(&url);
        hosts.extend(Server::of(&url).map(|server| server.host).filter(|host| !host.is_loopback()));
        offer.env.insert(name.clone(), url);
    }
    offer.rules += &rules::permit("preset_mirror", &hosts, rules::DOWNLOADS_ONLY);
}

fn without_password(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.into() };
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}://{}", rest.split_at(authority.rfind('@').map_or(0, |at| at + 1)).1)
}
