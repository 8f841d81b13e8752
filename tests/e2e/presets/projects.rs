//! A day's work under the default policy: a dependency from the registry, a build, a test and a commit.

use std::path::PathBuf;

use serde_json::json;

use super::{Web, test_box};
use crate::harness::{TestBox, folder, rust_folder};

/// Also checks that nothing was refused, and that no cache was written in the operator's home.
#[track_caller]
pub fn work_and_commit(test_box: &TestBox, web: &Web, work: &str) -> String {
    test_box.outside("git init -q").ok();
    let home = || {
        test_box.outside("cd; find . \\( -path ./project -o -path ./.local -o -path ./servers \\) -prune -o -print | sort").stdout
    };
    let before = home();
    let output = web.run(
        test_box,
        "run",
        &["bash", "-lec", &format!("{work}\ngit add -A; git commit -qm Work")],
    );
    output.never_shows("bulkhead: refused").never_shows("bulkhead: warning").ok();
    assert_eq!(test_box.outside("git log --format='%s %an'").ok(), "Work Test User\n");
    assert_eq!(home(), before);
    output.stdout
}

/// Gives the home a rustup, whose default toolchain is the one that built the tests.
pub fn install_rustup(test_box: &mut TestBox) {
    let on_path = || {
        std::env::split_paths(&std::env::var_os("PATH").unwrap())
            .find(|folder: &PathBuf| folder.join("rustup").exists())
    };
    let rustup = folder("E2E_RUSTUP", || on_path().expect("this test needs rustup")).join("rustup");
    test_box.outside(&format!(
        "cd; mkdir -p .cargo/bin; cp {rustup:?} .cargo/bin; cd .cargo/bin; for name in cargo rustc rustdoc; do ln -s rustup $name; done
         ./rustup toolchain link own {:?} && ./rustup default own",
        rust_folder()
    ))
    .ok();
    let path = format!("{}:/usr/bin:/bin", test_box.at(".cargo/bin").display());
    test_box.set("PATH", &path);
}

#[test]
fn a_rust_project_through_rustup() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    install_rustup(&mut test_box);

    let package =
        |name: &str| format!("[package]\nname = '{name}'\nversion = '1.0.0'\nedition = '2021'\n");
    test_box
        .write("servers/tides-1.0.0/Cargo.toml", &package("tides"))
        .write("servers/tides-1.0.0/src/lib.rs", "pub const HIGH: u8 = 6;");
    let packed = test_box.outside(
        "cd ../servers; to=hosts/static.crates.io/crates/tides/1.0.0; mkdir -p $to; tar cz tides-1.0.0 | tee $to/download | sha256sum",
    );
    let entry = json!({ "name": "tides", "vers": "1.0.0", "deps": [], "features": {}, "cksum": &packed.ok()[..64] });
    test_box.write("servers/hosts/index.crates.io/ti/de/tides", &entry.to_string())
        .write("servers/hosts/index.crates.io/config.json", r#"{"dl": "https://static.crates.io/crates"}"#)
        .write("project/Cargo.toml", &package("harbour"))
        .write("project/.gitignore", "/target\n")
        .write("project/src/main.rs", "fn main() { println!(\"{}\", tides::HIGH) }\n#[test] fn high() { assert_eq!(tides::HIGH, 6) }");
    let output = work_and_commit(&test_box, &web, "cargo add tides; cargo run; cargo test");
    assert!(output.starts_with("6\n") && output.contains("1 passed"), "{output}");
    assert!(web.server.paths().contains(&"/crates/tides/1.0.0/download".into()));

    // The same work teaches a policy that keeps the default one's forbids.
    let again = "rm -r target ~/.cargo/registry; cargo test; git commit -q --allow-empty -m More";
    let [config, policy] = super::init::init(&test_box, &[]);
    web.run(&test_box, "shell", &["--shadow", "-c", again]).ok();
    let learned = test_box.here(&["policy", "learn"]);
    assert!((3..25).contains(&learned.ok().matches("\n@id(").count()), "{}", learned.stdout);
    let skipping = learned.stderr.split("the config: ").nth(1).unwrap().lines().next().unwrap();
    test_box
        .write(&policy, &learned.stdout)
        .write(&config, &format!("{skipping}\n{}", test_box.read(&config)));
    web.script(&test_box, "cat .env").never_shows(crate::harness::SECRET);
    web.script(&test_box, again).never_shows("denied").ok();
    web.script(&test_box, "curl -s https://pypi.org/other").says("[default-deny]");
    assert!(!web.server.paths().contains(&"/other".into()));
}

#[test]
fn a_python_project_in_a_virtual_environment() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    test_box.publish_wheel("servers/hosts/pypi.org/simple");
    test_box.write("project/.gitignore", ".venv\n__pycache__\n").write(
        "project/test_tides.py",
        "import tides, unittest\nclass Tides(unittest.TestCase):\n    def test(self): print(tides.HIGH)\n",
    );
    // The machine's own pip settings may name another index.
    let work = "python3 -m venv --without-pip --system-site-packages .venv; . .venv/bin/activate
        PIP_CONFIG_FILE=/dev/null python -m pip install -q tides; python -m compileall -q .; python -m unittest -q";
    assert_eq!(work_and_commit(&test_box, &web, work), "6\n");
    assert_eq!(
        test_box.outside(".venv/bin/python -c 'import tides; print(tides.HIGH)'").ok(),
        "6\n"
    );
}

#[test]
fn a_python_from_a_version_manager_runs_and_cannot_be_changed() {
    let mut test_box = test_box();
    // As pyenv lays it out: a shim on PATH asks the manager, which finds its root through a variable or the home.
    test_box.write(
        ".pyenv/shims/python3",
        "#!/usr/bin/env bash\nexec \"${PYENV_ROOT:-$HOME/.pyenv}/versions/3/bin/python3\" \"$@\"\n",
    );
    test_box.outside("cd; python3 -m venv --without-pip --copies .pyenv/versions/3; python3 -m venv --without-pip elsewhere").ok();
    let packages = test_box.outside("python3 -m site --user-site; true").stdout;
    test_box.write(&format!("{}/tides.py", packages.trim()), "HIGH = 6");
    assert_eq!(test_box.script("python3 -c 'import tides; print(tides.HIGH)'").ok(), "6\n");

    for (bin, prefix) in [(".pyenv/shims", ".pyenv/versions/3"), ("elsewhere/bin", "elsewhere")] {
        let path = format!("{}:/usr/bin:/bin", test_box.at(bin).display());
        let output = test_box.set("PATH", &path).here(&[
            "run",
            "python3",
            "-c",
            "import sys; print(sys.prefix); open(sys.prefix + '/lib/x', 'w')",
        ]);
        assert_eq!(
            output.exits(1).says("Read-only file system").stdout.trim(),
            test_box.at(prefix).to_str().unwrap()
        );
    }
}
