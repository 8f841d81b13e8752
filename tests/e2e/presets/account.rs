//! The box has the user's account, with the box's own home and loopback.

use super::test_box;

#[test]
fn the_names_are_the_hosts_and_the_accounts_home_is_the_boxs() {
    let test_box = test_box();
    let names = "id -un; id -gn; getent passwd root | cut -d: -f1,3";
    assert_eq!(test_box.script(names).ok(), test_box.outside(names).ok());
    let same = r#"[ "$USER $LOGNAME" = "$(id -un) $(id -un)" ] && [ "$(getent passwd "$USER" | cut -d: -f6)" = "$HOME" ]"#;
    test_box.script(same).ok();
}

#[test]
fn a_server_in_the_box_is_reached_on_the_ipv6_loopback() {
    let serve = "python3 -m http.server -b ::1 8080 &>/dev/null & curl -s --retry 30 --retry-delay 1 --retry-connrefused 'http://[::1]:8080/README.md'";
    assert_eq!(test_box().script(serve).ok(), "Tides\n");
}

#[test]
fn npm_installs_a_program_for_the_box_alone() {
    let test_box = test_box();
    test_box.write(
        "project/package.json",
        r#"{ "name": "tide", "version": "1.0.0", "bin": "tide.js" }"#,
    );
    test_box.write("project/tide.js", "#!/usr/bin/env node\nconsole.log('high')");
    assert_eq!(test_box.script("npm install --offline --silent --global . && tide").ok(), "high\n");
    test_box.outside("tide").exits(127);
}
