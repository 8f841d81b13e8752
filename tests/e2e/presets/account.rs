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
