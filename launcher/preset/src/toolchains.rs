//! The operator's installed software, which the box can read.

use std::path::{Path, PathBuf};

use bulkhead_config::Process;
use bulkhead_proto::text::as_text;

use crate::catalog::{Agent, Installation, Toolchain, Tools};
use crate::host_files::{TrustedPaths, children, links_in, variable};
use crate::overlay::PresetOverlay;
use crate::tool_settings::{Setting, ToolSettings};

/// Each may be a virtual environment in the project, whose Python is installed elsewhere.
pub const ENVIRONMENTS: [&str; 3] = [".venv", "venv", "env"];

pub(crate) fn add_to_overlay(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    tools: &Tools,
    agent: &Agent,
    process: &Process,
) {
    for toolchain in &tools.toolchain {
        let Some(folder) = folder_of(toolchain, trusted_paths) else { continue };
        let is_granted = overlay.grant(trusted_paths, &folder);
        if (is_granted && !toolchain.is_extended || trusted_paths.is_writable(&folder))
            && let Some(name) = &toolchain.variable
        {
            overlay.env.insert(name.clone(), as_text(&folder));
        }
        if let Some(versions) = &toolchain.versions {
            overlay.grant_links_in(trusted_paths, &folder.join(versions));
        }
    }
    for folder in &agent.installed_in {
        overlay.grant(trusted_paths, &trusted_paths.path(folder));
    }

    let path = trusted_paths.host_env.path.as_deref().unwrap_or_default();
    let on_path: Vec<_> = std::env::split_paths(path).filter(|it| !is_of_windows(it)).collect();
    for folder in &on_path {
        if overlay.grant(trusted_paths, folder) {
            overlay.searched.insert(folder.clone(), 1);
            grant_installation(overlay, trusted_paths, tools, folder);
            grant_node_modules(overlay, trusted_paths, folder);
        }
    }
    for file in [&process.program].into_iter().chain(&process.interpreters) {
        if trusted_paths.real_if_trusted(&file.found).is_some() {
            grant_node_modules(overlay, trusted_paths, &file.path);
            if let Some(folder) = file.found.parent() {
                grant_installation(overlay, trusted_paths, tools, folder);
            }
        }
    }

    let environments = ENVIRONMENTS.map(|name| trusted_paths.workspace.join(name).join("bin"));
    let pythons = on_path.iter().chain(&environments).map(|folder| folder.join("python3"));
    let nodes = on_path.iter().map(|folder| folder.join("node"));
    let own =
        [&process.program].into_iter().chain(&process.interpreters).map(|file| file.found.clone());
    for program in pythons.chain(nodes).chain(own).filter(|program| program.is_file()) {
        let hops = bulkhead_sandbox::links_along(&program)
            .into_iter()
            .filter_map(|(link, target)| Some(link.parent()?.join(target)));
        // The box may have made the link, which must gain it no more than an installed Python.
        let is_trusted = trusted_paths.real_if_trusted(&program).is_some();
        let kinds = || tools.installation.iter().filter(|kind| is_trusted || kind.is_a_base_python);
        for file in hops.filter(|hop| hop.is_file()).chain(program.canonicalize()) {
            if let Some(folder) = file.parent() {
                grant_installation_of(overlay, trusted_paths, kinds(), folder);
            }
        }
    }
    for folder in &on_path {
        grant_linked_programs(overlay, trusted_paths, tools, folder);
    }
}

/// WSL adds Windows' own `PATH`, with each drive at `/mnt/<letter>`. Those folders hold the user's data and nothing that
/// a box can run, and are slow to list.
fn is_of_windows(folder: &Path) -> bool {
    let drive = folder.strip_prefix("/mnt").ok().and_then(|rest| rest.iter().next());
    drive.is_some_and(|name| name.len() == 1) && variable("WSL_DISTRO_NAME").is_some()
}

/// Grants the folders that `pip install --user` has filled. Returns each as a path relative
/// to a home, and as the operator's absolute path.
pub(crate) fn user_packages(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
) -> Vec<(PathBuf, PathBuf)> {
    let folders = children(&trusted_paths.path("~/.local/lib"))
        .into_iter()
        .map(|version| version.join("site-packages"));
    let granted = folders.filter(|folder| overlay.grant(trusted_paths, folder));
    granted
        .filter_map(|folder| {
            Some((folder.strip_prefix(&trusted_paths.host_env.home).ok()?.into(), folder))
        })
        .collect()
}

/// Grants the rest of the runtime whose programs are in `bin`.
fn grant_installation(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    tools: &Tools,
    bin: &Path,
) {
    grant_installation_of(overlay, trusted_paths, tools.installation.iter(), bin);
}

fn grant_installation_of<'k>(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    kinds: impl Iterator<Item = &'k Installation>,
    bin: &Path,
) {
    if !bin.ends_with("bin") {
        return;
    }
    let Some(top) = bin.parent() else { return };
    // A folder directly in the home, and `~/.local/share`, also hold the operator's personal
    // files.
    let is_personal = |part: &str| {
        top == trusted_paths.host_env.home && !part.contains('/')
            || top.ends_with(".local") && part == "share"
    };
    let found = kinds.filter(|kind| top.join(&kind.landmark).exists());
    for part in found.flat_map(|kind| &kind.parts).filter(|part| !is_personal(part)) {
        overlay.grant(trusted_paths, &top.join(part));
    }
}

/// Grants the targets of the links in a folder on `PATH`. Installers and dotfile managers put
/// a link there, and the program elsewhere.
fn grant_linked_programs(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    tools: &Tools,
    folder: &Path,
) {
    const MAX_LINKS: usize = 200;
    if !overlay.read.contains(folder) && folder != Path::new("/usr/local/bin") {
        return;
    }
    let targets = links_in(folder)
        .into_iter()
        .filter_map(|link| Some((trusted_paths.real_if_trusted(&link)?, link)));
    let is_seen = |real: &Path| {
        real.starts_with("/usr") || real.ancestors().any(|above| overlay.read.contains(above))
    };
    let unseen: Vec<_> =
        targets.filter(|(real, _)| real.is_file() && !is_seen(real)).take(MAX_LINKS).collect();
    for (real, link) in unseen {
        overlay.grant(trusted_paths, &link);
        grant_node_modules(overlay, trusted_paths, &real);
        if let Some(bin) = real.parent() {
            grant_installation(overlay, trusted_paths, tools, bin);
        }
    }
}

/// Grants the outermost `node_modules` above `path`, since an npm package finds its
/// dependencies anywhere in it.
fn grant_node_modules(overlay: &mut PresetOverlay, trusted_paths: &TrustedPaths<'_>, path: &Path) {
    if let Some(folder) = path.ancestors().filter(|above| above.ends_with("node_modules")).last() {
        overlay.grant(trusted_paths, folder);
    }
}

/// Returns the links through which the box's own folder for a toolchain has the operator's versions.
pub(crate) fn version_links(trusted_paths: &TrustedPaths<'_>, tools: &Tools) -> ToolSettings {
    let mut links = ToolSettings::new();
    for toolchain in tools.toolchain.iter().filter(|it| it.is_extended) {
        let (Some(own), Some(versions)) = (&toolchain.folder, &toolchain.versions) else {
            continue;
        };
        let folder =
            folder_of(toolchain, trusted_paths).and_then(|it| trusted_paths.real_if_trusted(&it));
        for version in folder.iter().flat_map(|folder| children(&folder.join(versions))) {
            let name = as_text(version.file_name().unwrap_or_default());
            links.insert(format!("{own}/{versions}/{name}"), Setting::Link(version));
        }
    }
    links
}

/// The folder of the Node on `PATH`, which has npm's settings for the machine.
pub(crate) fn node_folder(trusted_paths: &TrustedPaths<'_>) -> Option<PathBuf> {
    let node = bulkhead_config::find_on_path("node", trusted_paths.host_env.path.as_deref()?)?;
    Some(trusted_paths.real_if_trusted(&node)?.parent()?.parent()?.into())
}

/// Where the operator's pnpm keeps its store. It records that path in `node_modules`, and refuses to work with another.
/// So the box's own store must appear there.
pub(crate) fn pnpm_store(trusted_paths: &TrustedPaths<'_>) -> Option<PathBuf> {
    let on_path = || bulkhead_config::find_on_path("pnpm", trusted_paths.host_env.path.as_deref()?);
    if !trusted_paths.workspace.join("pnpm-lock.yaml").exists() {
        on_path()?;
    }
    let data = variable("XDG_DATA_HOME").unwrap_or_else(|| "~/.local/share".into());
    let folder = variable("PNPM_HOME").unwrap_or_else(|| format!("{data}/pnpm"));
    let store = trusted_paths.path(&folder).join("store");
    // Programs that pnpm has installed for the operator may run from `links`, so that must stay in sight.
    let has_programs = children(&store).iter().any(|version| version.join("links").exists());
    let is_plain = store.is_absolute() && bulkhead_sandbox::links_along(&store).is_empty();
    (is_plain && !has_programs && !trusted_paths.is_writable(&store)).then_some(store)
}

fn folder_of(toolchain: &Toolchain, trusted_paths: &TrustedPaths<'_>) -> Option<PathBuf> {
    let named = toolchain.variable.as_deref().and_then(variable).map(PathBuf::from);
    named.or_else(|| Some(trusted_paths.path(toolchain.folder.as_ref()?)))
}
