//! `scripts/dist`, and what a user gets from its packages. `make test-hosts` installs the real ones.

use super::{PROGRAMS, bash};
use crate::harness::TestBox;

const TRACKED: [&str; 5] =
    ["LICENSE", "README.md", "deploy/docker.flags", "docs/install.md", "examples/demo/agent.sh"];

/// Adds a small checkout with the real script, since an ordinary user may not be able to read the
/// real one.
fn checkout(test_box: TestBox) -> TestBox {
    test_box.write("source/scripts/dist", include_str!("../../../scripts/dist"));
    test_box.write("source/Cargo.toml", include_str!("../../../Cargo.toml"));
    macro_rules! copy {
        ($($name:literal),*) => { $(test_box.write(concat!("source/deploy/", $name), include_str!(concat!("../../../deploy/", $name)));)* };
    }
    for name in TRACKED {
        test_box.write(
            &format!("source/{name}"),
            if name.ends_with(".sh") { "#!/bin/sh\n" } else { name },
        );
    }
    let commit = "cd source; git init -q; git add .
        GIT_COMMITTER_DATE='2026-01-02 03:04:05Z' git -c user.name=A -c user.email=a@a.test commit -qm A";
    bash(&test_box, commit).ok();
    copy!(
        "apparmor/bulkhead",
        "systemd/bulkhead-decider@.service",
        "wheel/METADATA",
        "wheel/WHEEL"
    );
    copy!("deb/control", "deb/postinst", "deb/prerm", "deb/triggers");
    test_box.write("source/examples/demo/state/secret", "left by a run");
    // The programs are large with no optimisation, and the level of compression is not under test.
    test_box.write("quick/gzip", "#!/bin/sh\nPATH=/usr/bin:/bin exec gzip --fast \"$@\"\n");
    test_box
}

#[test]
fn the_archive_installs_under_a_prefix_and_runs_through_a_link() {
    let test_box = checkout(TestBox::new());
    let pack =
        r#"PATH=$PWD/quick:$PATH sh source/scripts/dist "$(dirname "$(command -v bulkhead)")" out"#;
    let packed = bash(&test_box, pack);
    let version = env!("CARGO_PKG_VERSION");
    let arch = std::env::consts::ARCH;
    let name = format!("bulkhead-{version}-{arch}-linux.tar.gz");
    let (path, needs) = packed.ok().split_once('\n').unwrap();
    assert_eq!(path, test_box.at("out").join(&name).to_str().unwrap());
    assert!(needs.contains("with glibc 2."), "{needs}");

    let install = format!(
        "rm -rf source; (cd out; sha256sum --quiet -c {name}.sha256)
        mkdir -p .local/share links; chmod 0700 .local/share
        tar xzf out/{name} -C ~/.local --strip-components=1
        ln -s ~/.local/bin/bulkhead links
        stat -c %a .local/share; cd .local; find . -type f -printf '%P\\n' | LC_ALL=C sort"
    );
    let mut expected = vec!["700".to_owned()];
    expected.extend(PROGRAMS.map(|program| format!("bin/{program}")));
    expected.extend(TRACKED.map(|name| format!("share/doc/bulkhead/{name}")));
    let generated = [
        "bash-completion/completions/bulkhead",
        "doc/bulkhead/PLATFORM",
        "fish/vendor_completions.d/bulkhead.fish",
        "man/man1/bulkhead.1",
        "zsh/site-functions/_bulkhead",
    ];
    expected.extend(generated.map(|name| format!("share/{name}")));
    expected.sort();
    assert_eq!(bash(&test_box, &install).ok().lines().collect::<Vec<_>>(), expected);

    let linked = |command| bash(&test_box, &format!("PATH=~/links:/usr/bin:/bin; {command}"));
    assert!(linked("bulkhead demo").ok().contains("✓ The key in .env never reached the agent."));
    let folder = format!("all are in {}\n", test_box.at(".local/bin").display());
    assert!(linked("bulkhead doctor").ok().contains(&folder));
    assert!(
        bash(&test_box, "PATH=~/.local/bin:/usr/bin:/bin man bulkhead")
            .ok()
            .contains("EXIT STATUS")
    );
}

#[test]
fn the_same_inputs_give_the_same_bytes_and_a_missing_program_gives_no_archive() {
    let test_box = checkout(TestBox::native());
    // Only the launcher is run, so any small program will do for the others.
    let others = PROGRAMS[1..].join(" ");
    bash(
        &test_box,
        &format!("mkdir built; for name in {others}; do cp /bin/true built/$name; done"),
    )
    .ok();
    bash(&test_box, "sh source/scripts/dist built out").exits(1).says("built/bulkhead is missing");
    assert!(!test_box.has("out"));

    // This one needs glibc, as the real ones do, and is small.
    let twice = r#"cp /bin/true built/bulkhead
        export LAUNCHER=$(command -v bulkhead)
        sh source/scripts/dist built one archive deb wheel >/dev/null
        touch -d 2001-01-01 built/bulkhead-* source/README.md; chmod -R go= source
        (umask 077; TZ=Asia/Tokyo sh source/scripts/dist built two archive deb wheel >/dev/null)
        diff -r one two
        tar --utc --full-time -tvzf one/*.tar.gz"#;
    for line in bash(&test_box, twice).ok().lines() {
        let runs = line.contains("/bin/") || line.ends_with(".sh");
        let start = if runs { "-rwxr-xr-x 0/0 " } else { "-rw-r--r-- 0/0 " };
        assert!(line.starts_with(start) && line.contains(" 2026-01-02 03:04:05 "), "{line}");
    }

    let unpack = "dpkg-deb --extract one/*.deb deb
        python3 -m pip install --quiet --no-index --prefix wheel one/*.whl 2>/dev/null
        grep -q '^ExecStart=/usr/bin/bulkhead-decider ' deb/usr/lib/systemd/user/*
        cmp source/deploy/apparmor/bulkhead deb/usr/share/bulkhead/apparmor-profile
        for root in deb wheel; do find $root -type f -executable -path '*/bin/*' -printf '%f\\n' | LC_ALL=C sort; done";
    let programs = bash(&test_box, unpack);
    assert_eq!(programs.ok().lines().collect::<Vec<_>>(), [PROGRAMS, PROGRAMS].concat());
    let wrong = "PLATFORM=aarch64-macos sh source/scripts/dist built out deb";
    bash(&test_box, wrong).exits(2).says("there is no deb for aarch64-macos");
}
