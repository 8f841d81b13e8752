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
fn the_ipv6_loopback_is_the_boxs_own_and_not_the_gateways_business() {
    // Nothing listens there, and some machines have no IPv6. The gateway would have sent a 403.
    let output = test_box().script("curl -s 'http://[::1]:8080/'");
    output.never_shows("refused").exits(7);
}

#[cfg(target_os = "linux")]
#[test]
fn ssh_accepts_a_file_of_roots_that_its_config_includes() {
    let test_box = test_box();
    test_box.write("ssh/ssh_config", "Include parts/*.conf\n").write("ssh/parts/a.conf", "");
    // A test cannot make a file of root's, so the system's own config is the included one.
    let setup =
        "mount --bind /etc/ssh/ssh_config ../ssh/parts/a.conf && mount --rbind ../ssh /etc/ssh";
    let settings = "ssh -G a.test </dev/null | grep -E '^(hostname|sendenv|hashknownhosts) '";
    let in_box = format!(
        "unshare --map-user=daemon --map-group=daemon {:?} run -- {settings}",
        crate::harness::binary()
    );
    test_box.write("in-box", &format!("{setup} && {in_box}"));
    assert_eq!(
        test_box.outside("unshare --map-root-user --mount bash ../in-box").ok(),
        test_box.outside(settings).ok()
    );
}

#[test]
fn git_trusts_the_repositories_of_others_that_the_user_trusts() {
    let test_box = test_box();
    test_box.outside("git config --global safe.directory /opt/flutter; git init -q; git config safe.directory '*'").ok();
    assert_eq!(
        test_box.script("git config --global --get-all safe.directory").ok(),
        "/opt/flutter\n"
    );
}
