//! The shipped profile and the one that the doctor prints, through AppArmor's own parser. Nothing is
//! loaded into the kernel.

use std::fs;

use super::{bash, unshared};
use crate::harness::{TestBox, binary};

/// Gives the pattern that the parser made of the profile's path.
fn compile(test_box: &TestBox, profile: &str) -> String {
    let version = bash(test_box, "apparmor_parser --version").stdout;
    let is_old = version.starts_with("AppArmor parser version 3.");
    assert!(profile.contains("abi <abi/4.0>,\n") && profile.contains("\n  userns,\n"), "{profile}");
    // Version 3, which Debian 12 has, knows neither of these two lines. It checks all the rest.
    let old = profile.replace("abi/4.0", "abi/3.0").replace("  userns,\n", "");
    test_box.write("profile", if is_old { &old } else { profile });
    let output = bash(test_box, "apparmor_parser -Q --skip-cache --dump rule-exprs profile 2>&1");
    let pattern =
        output.ok().lines().find_map(|line| line.strip_prefix("aare: ")?.split_once("   ->"));
    pattern.unwrap_or_else(|| panic!("{}", output.stdout)).0.into()
}

#[test]
fn the_shipped_profile_compiles_and_attaches_only_in_roots_folders() {
    let profile = include_str!("../../../deploy/apparmor/bulkhead");
    assert_eq!(compile(&TestBox::new(), profile), "/usr/{,local/}bin/bulkhead");
}

#[test]
fn the_doctors_commands_write_a_profile_for_the_real_path_whatever_is_in_it() {
    let test_box = TestBox::new();
    let launcher = test_box.at("it's \"*\" $x/bulkhead");
    fs::create_dir(launcher.parent().unwrap()).unwrap();
    // Another process makes the copy, since a child of this one that held it open would keep it
    // from running.
    assert!(test_box.host("cp").arg(binary()).arg(&launcher).status().unwrap().success());
    fs::create_dir(test_box.at("links")).unwrap();
    std::os::unix::fs::symlink(&launcher, test_box.at("links/bulkhead")).unwrap();

    // Root without CAP_SETFCAP fails as a user does on Ubuntu: the namespace is made, and then its
    // uid_map is refused.
    let script = r#"mount -t tmpfs none /proc/sys/kernel
        echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
        mount -t tmpfs none /etc/apparmor.d
        setpriv --bounding-set -setfcap bulkhead doctor >report || sed -n 's/^    //p' report >commands
        apparmor_parser() { test "$1" = -r; cp "$2" loaded; }
        . ./commands"#;
    unshared(&test_box, &test_box.at("links/bulkhead"), script).ok();
    let report = test_box.read("report");
    assert!(report.contains("failure  apparmor") && report.contains("/usr/local/bin"), "{report}");
    let literal = launcher.to_str().unwrap().replace('*', "\\*");
    assert_eq!(compile(&test_box, &test_box.read("loaded")), literal);
}
