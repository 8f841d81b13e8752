//! Under the native engine, each change is saved as it is made, with the command that makes it.

mod random;
mod steps;
mod store;

use std::os::unix::fs::MetadataExt;

use super::{POEM, assert_has};
use crate::harness::{BASH_AGENT, TestBox};

impl TestBox {
    fn inode(&self, path: &str) -> u64 {
        self.at(path).symlink_metadata().unwrap().ino()
    }
}

#[test]
fn an_edit_between_two_of_the_runs_own_is_neither_shown_nor_undone() {
    let test_box = TestBox::native();
    test_box.write("project/poem", POEM);
    let mut running = test_box.start();
    running.ask("bash -c 'sed -i s/one/first/ poem'");
    test_box.outside("sed -i s/five/mine/ poem; echo mine >README.md; echo mine >mine").ok();
    running.ask("bash -c 'sed -i s/ten/second/ poem; rm mine'");
    let diff = test_box.diff(&[]);
    assert_has(&diff, &["still running", "+first\n", "+second\n"]);
    assert!(!diff.contains("+mine"), "{diff}");

    test_box.undo(&[]).ok();
    let seen_in_the_box = running.ask("cat poem README.md mine");
    assert_eq!(seen_in_the_box, POEM.replace("five", "mine") + "mine\nmine\n[0]");
    running.ask("bash -c 'echo later >poem'");
    running.finish().ok();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.read("project/poem"), POEM.replace("five", "mine"));
}

#[test]
fn a_moved_folder_is_moved_back_with_later_edits_and_its_dependencies() {
    let test_box = TestBox::native();
    for name in ["web/poem", "web/same", "web/lost", "web/node_modules/x/a"] {
        test_box.write(&format!("project/{name}"), POEM);
    }
    let inode = test_box.inode("project/web/same");
    test_box.shell("mv web site; sed -i s/one/agent/ site/poem").ok();
    assert_has(
        &test_box.diff(&["project/site/poem"]),
        &["rename from web/poem\nrename to site/poem\n", "-one\n+agent\n"],
    );
    test_box.outside("sed -i s/ten/mine/ site/poem; rm site/lost").ok();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.read("project/web/poem"), POEM.replace("ten", "mine"));
    assert_eq!(test_box.inode("project/web/same"), inode);
    assert!(test_box.has("project/web/lost") && test_box.has("project/web/node_modules/x/a"));
    assert!(!test_box.has("project/site"));
}

#[test]
fn what_is_moved_into_a_folder_that_is_not_saved_is_saved_first() {
    let test_box = TestBox::native();
    test_box.write("project/src/poem", POEM);
    let before = test_box.tree();
    test_box.shell("mkdir node_modules; mv README.md node_modules; mv src __pycache__; rm -r node_modules __pycache__").ok();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
}

#[test]
fn hard_links_come_back_as_links() {
    let test_box = TestBox::native();
    test_box.outside("ln README.md written; ln scratch.txt removed").ok();
    let before = test_box.tree();
    test_box.shell("echo new >written; rm removed").ok();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
    assert_eq!(test_box.inode("project/written"), test_box.inode("project/README.md"));
    assert_eq!(test_box.inode("project/removed"), test_box.inode("project/scratch.txt"));
}

#[test]
fn closed_folders_and_files_are_no_obstacle() {
    let test_box = TestBox::native();
    test_box
        .write("project/a/b/file", POEM)
        .write("project/fixed/file", POEM)
        .write("project/closed", POEM);
    test_box.outside("chmod 555 fixed").ok();
    let before = test_box.tree();
    test_box.outside("chmod 0 closed").ok();
    test_box.shell("echo new >a/b/file; chmod 0 a/b/file a/b a; chmod u+w fixed; rm -f fixed/file closed; chmod u-w fixed").ok();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.at("project/closed").metadata().unwrap().mode() & 0o777, 0);
    test_box.outside("chmod 644 closed").ok();
    assert_eq!(test_box.tree(), before);
    test_box.outside("chmod u+w fixed").ok();
}

#[test]
fn a_mapping_a_hole_and_an_exchange_are_undone() {
    let test_box = TestBox::native();
    test_box.write("project/a/file", POEM).write("project/b/other", "other\n");
    test_box.outside("seq 400000 >mapped; cp mapped punched").ok();
    let before = test_box.tree();
    let python = "import ctypes, mmap
with open('mapped', 'r+b') as file: mmap.mmap(file.fileno(), 0)[70000:70004] = b'oops'
assert ctypes.CDLL(None).renameat2(-100, b'a', -100, b'b', 2) == 0";
    test_box
        .shell(&format!(
            "python3 -c \"{python}\" && fallocate --punch-hole -o 9000 -l 9000 punched"
        ))
        .ok();
    assert_eq!(
        test_box.objects("diff", &["project/mapped", "project/punched", "project/a"]).len(),
        4
    );
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
}

#[test]
fn a_tool_with_its_own_grant_on_the_project_is_covered() {
    let test_box = TestBox::native();
    let tool =
        "[tool.rm]\ncommand = ['rm']\nfilesystem = { read = ['project'], write = ['project'] }\n";
    test_box.config(&format!("{BASH_AGENT}{tool}")).shell("rm README.md").ok();
    test_box.assert_logged(&["permit shell shell:spawn /usr/bin/rm programs"]);
    test_box.undo(&[]).ok();
    assert_eq!(test_box.read("project/README.md"), "Tides\n");
}

#[test]
fn a_root_that_is_one_file_is_restored_and_nothing_is_written_beside_it() {
    let test_box = TestBox::native();
    let permit = r#"permit (principal, action, resource) when { context.input has path && context.input.path == "~/notes/todo" };"#;
    test_box.write("notes/todo", POEM).also(&[permit]);
    test_box.config(&format!("{BASH_AGENT}[files]\nroots = ['notes/todo']\n"));
    test_box.shell("echo new >~/notes/todo").ok();
    let changed = test_box.at("notes").metadata().unwrap().modified().unwrap();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.read("notes/todo"), POEM);
    assert_eq!(test_box.at("notes").metadata().unwrap().modified().unwrap(), changed);
}

#[test]
fn a_folder_that_is_not_saved_gets_its_name_back() {
    let test_box = TestBox::native();
    test_box.write("project/node_modules/x/a", POEM);
    let before = test_box.tree();
    test_box.shell("mv node_modules node_modules.old").ok();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
}

#[test]
fn a_write_is_saved_whatever_has_become_of_the_name_that_the_file_was_opened_by() {
    let test_box = TestBox::native();
    test_box.write("project/locked", POEM).write("project/moved", POEM);
    let mut running = test_box.start();
    running.ask("mkdir node_modules; ln README.md node_modules/x; exec 3<>node_modules/x; rm -r node_modules");
    running.ask("exec 4<>locked 5<>moved; flock 4");
    test_box.restart("files", rustix::process::Signal::KILL);
    test_box.outside("mv moved renamed").ok();
    let before = test_box.tree();
    assert_eq!(running.ask("for n in 3 4 5; do echo oops >&$n; done"), "[0]");
    running.finish().ok();
    let changes = test_box.objects("diff", &[]);
    assert_eq!(changes.iter().filter(|it| it["change"] == "modified").count(), 3, "{changes:?}");
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
}

#[test]
fn an_append_to_a_long_text_is_merged_with_a_later_edit() {
    let test_box = TestBox::native();
    test_box.outside("seq 50000 >long; sed s/^1$/mine/ long >../expected").ok();
    test_box.shell("echo agent >>long").ok();
    test_box.outside("sed -i s/^1$/mine/ long").ok();
    test_box.undo(&[]).ok();
    test_box.outside("cmp long ../expected").ok();
}
