//! The host's utilities, which are fed their files, and the tests of a file's mode.

use super::{NO_ENV_TEXT, both};
use crate::harness::{SECRET, forbid_program};

#[test]
fn a_hosts_utility_needs_no_exec_entry_and_its_files_are_decided() {
    let no_writes = r#"@id("no_writes") forbid (principal, action == Box::Action::"fs:write", resource)
        when { context.input.path like "*/README.md" };"#;
    for test_box in both("", "") {
        let output = test_box.shell("sort -o sorted scratch.txt README.md; cut -c1-2 \"$PWD/sorted\" | sort -f; expr 1 + 2 + 3");
        assert_eq!(output.ok(), "sc\nTi\n6\n");
        test_box.assert_logged(&[
            "permit shell shell:exec sort shell_commands",
            "permit shell fs:read ~/project/README.md project_read",
        ]);
        test_box.shell("sort .env").exits(2).says(NO_ENV_TEXT).never_shows(SECRET);
        test_box
            .also(&[no_writes])
            .shell("sort -o README.md sorted")
            .exits(1)
            .says("[policy: no_writes]");
        test_box.also(&[&forbid_program("sort")]).shell("sort -o README.md sorted").exits(126);
        assert_eq!(test_box.read("project/README.md"), "Tides\n");
    }
}

/// A box has no capabilities, so the mode binds root too.
#[test]
fn a_test_of_access_follows_the_mode() {
    let script = r#"own=$(mktemp); chmod 444 $own
        for f in README.md $own scratch.txt . nope; do
            for o in -r -w -x; do
                [ $o $f ]; printf $?; test $o $f; printf $?; eval "[[ $o $f ]]"; printf $?
                env test $o $f; printf "$? "
            done; echo
        done
        find README.md scratch.txt -exec test -w {} \; -print
        for f in README.md $own scratch.txt; do echo more 2>/dev/null >>$f; echo $?; done"#;
    let expected = "0000 1111 1111 \n0000 1111 1111 \n1111 0000 0000 \n0000 0000 0000 \n\
        1111 1111 1111 \nscratch.txt\n1\n1\n0\n";
    for test_box in both("", "") {
        test_box.outside("chmod 444 README.md; chmod 300 scratch.txt").ok();
        assert_eq!(test_box.shell(script).ok(), expected);
        assert_eq!(test_box.read("project/README.md"), "Tides\n");
    }
}
