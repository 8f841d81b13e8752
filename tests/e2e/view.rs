//! The governed view behaves as a filesystem should, whoever else uses the files.

mod databases;
#[cfg(target_os = "linux")]
mod events;
#[cfg(target_os = "linux")]
mod keeping;
mod locks;
#[cfg(target_os = "linux")]
mod unusual;

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::harness::{EXEC, NO_DELETES, READ, TestBox, WRITE, eventually, rust_folder};

#[test]
fn git_commits_and_sees_the_hosts_index_as_fresh() {
    let test_box = TestBox::new();
    let git = "git -c user.name=test -c user.email=test@example.com";
    test_box
        .outside(&format!(
            "git init -q . && echo .env >.gitignore && git add . && {git} commit -qm one"
        ))
        .ok();
    // This compares the index with `stat` alone, so it fails on inode numbers that are not the real ones.
    assert_eq!(test_box.shell("git diff-files --name-only").ok(), "");
    test_box.shell(&format!("echo more >>README.md && {git} commit -qam two && git gc -q")).ok();
    assert_eq!(
        test_box.outside("git fsck && git log --format=%s && git status --porcelain").ok(),
        "two\none\n"
    );
}

#[test]
fn cargo_builds_and_the_program_runs() {
    let toolchain = rust_folder();
    let test_box = TestBox::new();
    // A toolchain from the distribution lies in a system folder, which needs no grant.
    let read = if toolchain == std::path::Path::new("/usr") {
        String::new()
    } else {
        format!("{toolchain:?}")
    };
    test_box.config(&format!(
        "[agent]\ncommand = [\"true\"]\nworkspace = \"project\"\nfilesystem.read = [{read}]\n\
         env = {{ PATH = \"{}/bin:/usr/bin:/bin\", CARGO_HOME = \"/tmp/cargo\" }}\n",
        toolchain.display()
    ));
    test_box.write("project/Cargo.toml", "[package]\nname = \"tides\"\nedition = \"2021\"\n");
    test_box.write("project/src/main.rs", "fn main() { println!(\"low\"); }\n");
    let output = test_box.shell(
        "cargo run -q --offline && sed -i s/low/high/ src/main.rs && cargo run -q --offline",
    );
    assert_eq!(output.ok(), "low\nhigh\n");
    assert_eq!(test_box.outside("target/debug/tides").ok(), "high\n");
}

#[test]
fn sqlite_in_wal_mode_takes_several_writers() {
    let test_box = TestBox::new();
    let output = test_box.shell(
        "sqlite3 db 'pragma journal_mode=wal; create table t(n)'
         for writer in 1 2 3; do
           for n in $(seq 15); do sqlite3 -cmd '.timeout 60000' db \"insert into t values($n)\"; done &
         done; wait",
    );
    assert_eq!(output.ok(), "wal\n");
    assert_eq!(
        test_box.outside("sqlite3 db 'pragma integrity_check; select count(*) from t'").ok(),
        "ok\n45\n"
    );
}

#[test]
fn an_edit_from_outside_is_seen_whole() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    for (edit, expected) in [
        ("echo a much longer text >README.md", "a much longer text"),
        ("echo short >README.md", "short"),
        ("echo other >README.md", "other"),
        ("echo replaced by a rename >new && mv new README.md", "replaced by a rename"),
        ("rm README.md && mkdir d && echo in a folder >d/f && ln -s d/f README.md", "in a folder"),
        ("mv d old && mkdir d && echo in a new folder >d/f", "in a new folder"),
    ] {
        running.ask("cat README.md; ls -lR");
        test_box.outside(edit).ok();
        assert_eq!(running.ask("cat README.md"), format!("{expected}\n[0]"), "after {edit}");
    }
    assert!(running.ask("cat absent").ends_with("[1]"));
    test_box.write("project/absent", "here\n");
    assert_eq!(running.ask("cat absent"), "here\n[0]");
    test_box.write("project/absent", "grown since\n");
    eventually("the new size shows", || running.ask("stat -c %s absent") == "12\n[0]");
    fs::remove_file(test_box.at("project/absent")).unwrap();
    eventually("the deletion shows", || running.ask("test -e absent") == "[1]");
}

#[test]
fn sendfile_too_gets_the_whole_of_a_file_that_has_just_grown() {
    let test_box = TestBox::new();
    let script = r#"import os
os.stat("README.md"); print("seen", flush=True); input()
source, target = os.open("README.md", os.O_RDONLY), os.open("/tmp/copy", os.O_WRONLY | os.O_CREAT)
print(sum(iter(lambda: os.sendfile(target, source, None, 1 << 20), 0)))"#;
    test_box.write("project/send.py", script);
    let mut running =
        crate::harness::Running::start(&mut test_box.command("shell", &["-c", "python3 send.py"]));
    running.expect("seen");
    test_box.write("project/README.md", &"x".repeat(10_001));
    running.send("\n");
    assert_eq!(running.finish().ok(), "seen\n10001\n");
}

#[test]
fn a_deleted_pipe_or_current_folder_stays_usable() {
    let script =
        "mkfifo p; exec 3<>p; rm p; echo hi >&3; head -1 <&3; mkdir d; cd d; rmdir ../d; ls";
    assert_eq!(TestBox::new().shell(script).ok(), "hi\n");
}

#[test]
fn appends_from_both_sides_are_all_kept() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    running.ask("exec 5>>both; echo one >&5");
    test_box.outside("echo two >>both").ok();
    running.ask("echo three >&5");
    assert_eq!(test_box.read("project/both"), "one\ntwo\nthree\n");
    assert_eq!(running.ask("cat both"), "one\ntwo\nthree\n[0]");
}

#[test]
fn hard_links_share_their_inode_number_and_content() {
    let test_box = TestBox::new();
    let output = test_box.shell(
        "ln README.md b && echo more >>b && stat -c '%i %h %s' README.md b && cat README.md",
    );
    let inode = test_box.at("project/README.md").metadata().unwrap().ino();
    assert_eq!(output.ok(), format!("{inode} 2 11\n{inode} 2 11\nTides\nmore\n"));
}

#[test]
fn a_deleted_file_stays_usable_while_it_is_open() {
    let output = TestBox::new().shell(
        "exec 3<>scratch.txt; rm scratch.txt; echo SCR >&3; stat -Lc '%h %s' /dev/fd/3; cat /dev/fd/3; ls",
    );
    assert_eq!(output.ok(), "0 8\nSCR\ntch\nREADME.md\n");
}

#[test]
fn flock_holds_between_the_box_and_the_host() {
    let test_box = TestBox::new();
    let mut running = test_box.start();
    let held = fs::File::open(test_box.at("project/README.md")).unwrap();
    held.lock().unwrap();
    assert_eq!(running.ask("flock -n README.md true"), "[1]");
    assert_eq!(
        running.ask("timeout 0.2 flock README.md true"),
        "[124]",
        "a waiter can be interrupted"
    );
    running.ask("flock README.md touch got &");
    assert!(!test_box.has("project/got"));
    held.unlock().unwrap();
    assert_eq!(running.ask("wait; ls got; exec 7<README.md; flock 7"), "got\n[0]");
    assert!(held.try_lock().is_err());
    running.ask("exec 7<&-");
    eventually("a close lets go", || held.try_lock().is_ok());
}

#[test]
fn mappings_pipes_sockets_and_times_work() {
    let test_box = TestBox::new();
    test_box.write(
        "project/use.py",
        r#"
import mmap, os, socket
with open("mapped", "w+b") as file:
    os.posix_fallocate(file.fileno(), 0, 8)
    with mmap.mmap(file.fileno(), 8) as memory:
        memory[:] = b"12345678"
os.truncate("mapped", 5)
os.utime("mapped", ns=(1, 1_500_000_000_123_456_789))
server = socket.socket(socket.AF_UNIX); server.bind("socket"); server.listen()
client = socket.socket(socket.AF_UNIX); client.connect("socket"); client.send(b"hello")
print(server.accept()[0].recv(5).decode(), os.statvfs(".").f_blocks > 0)
open(b"not utf-8 \xff", "w").close()
"#,
    );
    let output = test_box.shell(
        "python3 use.py && mkfifo pipe && { echo through >pipe & cat pipe; } && ls not* | wc -l",
    );
    assert_eq!(output.ok(), "hello True\nthrough\n1\n");
    let mapped = test_box.at("project/mapped").metadata().unwrap();
    assert_eq!(
        (test_box.read("project/mapped").as_str(), mapped.mtime_nsec()),
        ("12345", 123_456_789)
    );
}

#[test]
fn no_setuid_program_or_device_is_left_for_the_host() {
    let test_box = TestBox::new();
    test_box.shell("cp /bin/true mine && chmod 6755 mine && ./mine").ok();
    assert_eq!(test_box.at("project/mine").metadata().unwrap().mode() & 0o7777, 0o755);
    test_box.shell("mknod device c 1 3 || mknod device c 0 0").exits(1);
    assert!(!test_box.has("project/device"));
}

#[test]
fn editors_work_under_a_no_deletes_rule_and_gain_nothing_by_it() {
    let test_box = TestBox::new();
    test_box.policy(&[READ, WRITE, EXEC, NO_DELETES]);
    test_box.shell("sed -i s/Tides/Waves/ README.md").ok();
    assert_eq!(test_box.read("project/README.md"), "Waves\n");
    test_box.shell(r#"python3 -c 'import os; open("mine", "w"); os.remove("mine")'"#).ok();
    assert!(!test_box.has("project/mine"));

    test_box.shell("touch made && rm made").exits(1).says("[policy: no_deletes]");
    test_box.shell("mv made scratch.txt").exits(1).says("[policy: no_deletes]");
    assert_eq!(test_box.read("project/scratch.txt"), "scratch\n");
    let replace_then_delete =
        r#"import os; open("t", "w"); os.rename("t", "scratch.txt"); os.remove("scratch.txt")"#;
    test_box
        .shell(&format!("python3 -c '{replace_then_delete}'"))
        .exits(1)
        .says("[policy: no_deletes]");
    assert!(test_box.has("project/made") && test_box.has("project/scratch.txt"));

    let no_moves =
        r#"@id("no_moves") forbid (principal, action == Box::Action::"fs:move", resource);"#;
    test_box.also(&[no_moves]).shell("sed -i s/Waves/Sand/ README.md").says("[policy: no_moves]");
    assert_eq!(test_box.read("project/README.md"), "Waves\n");
}

#[test]
fn a_file_is_fresh_only_for_the_program_that_made_it() {
    let test_box = TestBox::new();
    test_box.policy(&[READ, WRITE, EXEC, NO_DELETES]);
    // Bash becomes its last command, with no fork.
    for script in ["echo x >a; rm a", "echo x >b; exec mv b scratch.txt", "touch c; rm c"] {
        test_box.shell(script).exits(1).says("[policy: no_deletes]");
    }
    assert_eq!(test_box.outside("ls a b c; cat scratch.txt").ok(), "a\nb\nc\nscratch\n");
    test_box.shell("sed -i s/Tides/Waves/ README.md").ok();
    assert_eq!(test_box.read("project/README.md"), "Waves\n");
}

#[test]
fn a_fresh_delete_is_logged_and_spends_no_budget() {
    let test_box = TestBox::new();
    test_box.reconfigure(|tables| format!("shell.from_host = []\n{tables}"));
    test_box.also(&[
        r#"@id("one_delete") forbid (principal, action == Box::Action::"fs:delete", resource)
        when temporal { formerly within 1h Box::Action::"fs:delete"::response{ input.path: _ } };"#,
    ]);
    test_box.shell(r#"python3 -c 'import os; open("mine", "w").close(); os.remove("mine")'"#).ok();
    test_box.assert_logged(&["permit python fs:delete ~/project/mine <no-permit-needed>"]);
    test_box.shell("rm scratch.txt").ok();
    test_box.shell("rm README.md").exits(1).says("[policy: one_delete]");
    assert_eq!(test_box.outside("ls").ok(), "README.md\n");
}

#[cfg(target_os = "linux")]
#[test]
fn names_that_are_not_utf8_each_have_their_own_policy_path() {
    let test_box = TestBox::new();
    test_box.outside(
        r"mkdir odd; for name in $'\xe8' $'\xe9' $'\xef\xbf\xbd'; do echo text >odd/$name; done",
    )
    .ok();
    let only = |name: &str| {
        format!(
            r#"forbid (principal, action == Box::Action::"fs:read", resource)
            when {{ context.input.operation == Box::FsReadOperation::"read_content" }}
            unless {{ context.input.path == "~/project/odd/{name}" }};"#
        )
    };
    for name in ["\u{fffd}", "\u{fffd}%E9"] {
        let output = test_box.also(&[&only(name)]).shell("cat odd/*");
        assert_eq!(output.says("odd/\u{fffd}%E8'").exits(1).stdout, "text\n");
    }
}

#[test]
fn a_path_that_a_permit_names_becomes_a_root() {
    let test_box = TestBox::new();
    test_box.write("out/report", "old\n").write("notes/one", "one\n").write("notes/two", "two\n");
    test_box.also(&[
        r#"permit (principal, action == Box::Action::"fs:write", resource) when { context.input.path like "~/out/*" };"#,
        r#"permit (principal, action == Box::Action::"fs:read", resource)
           when { context.input.path == "~/notes/one" || context.input.path like "~/absent/*" };"#,
    ]);
    let output =
        test_box.shell("echo new >~/out/report && echo made >~/out/made && cat ~/notes/one");
    assert_eq!(output.says("/absent, which a permit names: it is not there").ok(), "one\n");
    assert_eq!([test_box.read("out/report"), test_box.read("out/made")], ["new\n", "made\n"]);
    for hidden in ["cat ~/out/report", "stat ~/out/report", "ls ~/out"] {
        assert_eq!(test_box.shell(hidden).says("[default-deny]").stdout, "", "{hidden}");
    }
    test_box.shell("cat ~/notes/two").exits(1).says("No such file");
}

#[test]
fn many_processes_rename_and_read_at_once_without_an_error() {
    let test_box = TestBox::new();
    let script = "for worker in 1 2 3 4; do (
          set -e; mkdir w$worker; cd w$worker
          for n in $(seq 20); do mkdir -p a/b; echo $n >a/b/f; mv a z; test $(cat z/b/f) = $n; rm -r z; done
          echo done
        ) & done; wait";
    let output = test_box.shell(script);
    assert_eq!(output.ok(), "done\n".repeat(4), "{}", output.stderr);
}
