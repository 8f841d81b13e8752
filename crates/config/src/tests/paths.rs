//! How paths are read, and which may be the workspace, a root or the box's folder.

use super::*;
use crate::paths::Resolved;

#[test]
fn a_path_starts_at_the_config_or_the_home() {
    let fixture = Fixture::new();
    let roots = [
        fixture.folder("conf/a b"),
        fixture.folder("home/é"),
        fixture.folder("up"),
        fixture.path("bin"),
    ];
    let config = fixture.load("[files]\nroots = ['./a b/', '~//é', '../up', '@/bin/.']").unwrap();
    assert_eq!(config.roots, roots);
    assert_eq!(config.warnings, [""; 0]);
    for (root, expected) in [
        ("", "the path is empty"),
        ("~root/x", "`~root` is not expanded"),
        ("$HOME/x", "`$HOME` is not expanded"),
        ("a\tb", "the path holds a control character"),
    ] {
        fixture.assert_refused(fixture.load(&format!("[files]\nroots = ['{root}']")), expected);
    }
}

#[test]
fn resolving_agrees_with_the_kernel() {
    let fixture = Fixture::new();
    fixture.folder("a/b/c");
    for (name, target) in [("l", "a/b"), ("a/l", ".."), ("a/b/l", "@/a/l/l/c"), ("a/b/c/l", "l")] {
        fixture.link(name, target);
    }
    let mut random = fastrand::Rng::with_seed(3);
    let mut linked = 0;
    for _ in 0..5000 {
        let mut path = fixture.root.clone();
        path.extend(
            (0..random.u8(..6)).map(|_| random.choice(["a", "b", "l", "l", ".."]).unwrap()),
        );
        if let Ok(real) = path.canonicalize() {
            let resolved = Resolved::new(path).unwrap();
            assert_eq!(resolved.path, real, "{resolved:?}");
            assert!(resolved.links.iter().all(|link| link.is_symlink()), "{resolved:?}");
            linked += usize::from(!resolved.links.is_empty());
        }
    }
    assert!(linked > 500, "{linked}");
    fixture.assert_refused(fixture.load("[files]\nroots = ['@/a/b/c/l']"), "cannot be resolved");
}

#[test]
fn a_workspace_is_a_project() {
    let mut fixture = Fixture::new();
    let work = fixture.folder("home/work");
    assert_eq!(fixture.load_agent("workspace = '~/work'").unwrap().workspace, work);
    assert_eq!(fixture.load_agent("workspace = '.'").unwrap().workspace, fixture.path("conf"));
    fixture.folder("home/.ssh");
    for (workspace, expected) in [
        ("~", "@/home is your home directory"),
        ("..", "@ contains your home directory"),
        ("/", "/ contains your home directory"),
        ("/usr", "it is a system directory"),
        ("/proc/self", "/proc leads to the host's"),
        ("~/.ssh", "inside the credential store"),
        ("box.toml", "is not a directory"),
        ("absent", "@/conf/absent is not there"),
    ] {
        fixture.assert_refused(fixture.load_agent(&format!("workspace = '{workspace}'")), expected);
    }
    fixture.host_env.cwd = fixture.path("home");
    fixture.assert_refused(fixture.load(""), "the current directory as the workspace is refused");
    fixture.load_agent("workspace = '~/work'").unwrap();
}

#[test]
fn a_root_is_no_part_of_the_system_or_the_box() {
    let fixture = Fixture::new();
    fixture.folder("conf/state/private");
    fixture.fifo("pipe");
    let load =
        |root: &str| fixture.load(&format!("box_dir = 'state'\n[files]\nroots = ['{root}']"));
    assert_eq!(load("box.toml").unwrap().roots, [fixture.path("conf/box.toml")]);
    for (root, expected) in [
        ("/run/user", "/run leads to the host's"),
        ("/tmp", "it is a system directory"),
        ("state/private", "inside the box directory"),
        ("../pipe", "neither a regular file nor a directory"),
    ] {
        fixture.assert_refused(load(root), expected);
    }
}

#[test]
fn the_box_folder_stands_apart() {
    let fixture = Fixture::new();
    let long = format!("@/{}", "x".repeat(200));
    let box_dir = fixture.load(&format!("box_dir = '{long}'")).unwrap().box_dir;
    assert_eq!(box_dir, PathBuf::from(fixture.expand(&long)));
    fixture.link("link", "home");
    assert_eq!(
        fixture.load("box_dir = '@/link/state'").unwrap().box_dir,
        fixture.path("home/state")
    );
    for (box_dir, expected) in [
        ("@/link", "@/link is a symbolic link"),
        ("absent/state", "its parent @/conf/absent is not there"),
        (".", "it contains @/conf/box.toml"),
        ("@/project/state", "it lies at or below the workspace @/project"),
        ("a:b", "cannot be on PATH"),
    ] {
        fixture.assert_refused(fixture.load(&format!("box_dir = '{box_dir}'")), expected);
    }
}
