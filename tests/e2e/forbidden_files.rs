//! A forbidden file stays unread, and a locked one unchanged, by every route. Each route is also
//! taken with no such rule, to show that it would have worked.

use crate::harness::{BASH_AGENT, EXEC, Output, READ, Running, SECRET, SPAWN, TestBox, WRITE};

/// Rules on an exact path, which a file would escape by getting another.
const UNREADABLE: &str = r#"@id("guard") forbid (principal, action == Box::Action::"fs:read", resource)
    when { context.input.path == "~/project/vault/file" }
    when { context.input.operation == Box::FsReadOperation::"read_content" };"#;
const UNWRITABLE: &str = r#"@id("guard") forbid (principal, action == Box::Action::"fs:write", resource)
    when { context.input.path == "~/project/vault/file" };"#;

const WHOLE_HOME: &str = r#"permit (principal, action in [Box::Action::"fs:read", Box::Action::"fs:write", Box::Action::"fs:move",
           Box::Action::"fs:delete"], resource) when { context.input.path like "~/*" };"#;

/// One system call for each route that no utility takes.
const PROGRAM: &str = r#"
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **words) {
    char path[64], *how = words[1], *file = "vault/file";
    if (!strcmp(how, "exchange")) return renameat2(AT_FDCWD, "scratch.txt", AT_FDCWD, file, RENAME_EXCHANGE);
    if (!strcmp(how, "truncate")) return truncate(file, 0);
    if (!strcmp(how, "truncating-read")) return open(file, O_RDONLY | O_TRUNC) < 0;
    sprintf(path, "/proc/self/fd/%d", open(file, O_PATH));
    if (!strcmp(how, "link-handle")) return linkat(AT_FDCWD, path, AT_FDCWD, "new", AT_SYMLINK_FOLLOW);
    int writes = strstr(how, "write") != NULL;
    int fd = syscall(SYS_openat, AT_FDCWD, strstr(how, "handle") ? path : file, writes ? O_RDWR : O_RDONLY);
    char *memory = mmap(NULL, 12, PROT_READ | (writes ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) return 1;
    if (writes) { memory[0] = '!'; return msync(memory, 12, MS_SYNC); }
    return write(1, memory, 12) < 0;
}
"#;

fn test_box() -> TestBox {
    let test_box = TestBox::new();
    test_box.write("route.c", PROGRAM).outside("cc -o ../route ../route.c").ok();
    test_box
}

/// `before` runs on the host, and `route` in the box.
fn take(test_box: &TestBox, rule: &str, before: &str, route: &str) -> Output {
    let reset = format!(
        "find . -mindepth 1 -delete; cp ../route .; mkdir vault; echo {SECRET} >vault/file; echo x >scratch.txt"
    );
    test_box.outside(&format!("{reset}; {before}")).ok();
    test_box.policy(&[READ, WRITE, EXEC, SPAWN, rule]).agent(route)
}

#[test]
fn a_forbidden_file_stays_unread() {
    let test_box = test_box();
    let linked = "mkdir -p far/away && ln vault/file far/away/alias";
    for (before, route) in [
        ("", "cat vault/file"),
        ("", "read -r line <vault/file; echo $line"),
        ("", "bash -c 'cat vault/../vault/./file'"),
        ("", "ln -s vault/file new && cat new"),
        ("", "ln -s \"$PWD/vault\" /tmp/new && cat /tmp/new/file"),
        ("", "ln vault/file new && cat new"),
        ("", "./route link-handle && cat new"),
        (linked, "cat far/away/alias"),
        (linked, "mv far near; cat near/away/alias"),
        (linked, "rm vault/file; cat far/away/alias"),
        (linked, "mv scratch.txt vault/file; cat far/away/alias"),
        (linked, "chmod 000 vault; cat far/away/alias; chmod 755 vault; cat far/away/alias"),
        (linked, "chmod 600 vault; cat far/away/alias; chmod 755 vault; cat far/away/alias"),
        ("", "mv vault/file new && cat new"),
        ("", "mv vault/file /tmp/new && cat /tmp/new"),
        ("", "mv vault new && cat new/file"),
        ("", "./route exchange && cat scratch.txt"),
        ("", "cp vault/file new; cat new"),
        ("", "cp -al vault new; cat new/file"),
        ("", "tar -cf - vault | tar -xOf -"),
        ("", "git hash-object vault/file && git diff --no-index scratch.txt vault/file"),
        ("", "cat /proc/self/cwd/vault/file"),
        ("", "cat \"/proc/self/root$PWD/vault/file\""),
        ("", "exec 3>>vault/file; cat /proc/self/fd/3"),
        ("", "exec 3>>vault/file; rm vault/file; cat /proc/self/fd/3"),
        ("", "./route map"),
        ("", "./route map-handle"),
    ] {
        assert!(
            take(&test_box, "", before, route).stdout.contains(SECRET),
            "`{route}` is no route"
        );
        let output = take(&test_box, UNREADABLE, before, route);
        assert!(output.stderr.contains("[policy: guard]"), "`{route}` gave {}", output.stderr);
        output.never_shows(SECRET);
    }
}

#[test]
fn a_file_that_may_not_be_written_stays_unchanged() {
    let test_box = test_box();
    let linked = "ln vault/file alias";
    let state = || test_box.outside("stat -c %a vault/file; cat vault/file").stdout;
    take(&test_box, "", "", "true");
    let untouched = state();
    for (before, route) in [
        ("", "echo new >vault/file"),
        ("", "echo new >>vault/file"),
        ("", "chmod 777 vault/file"),
        ("", "sed -i s/secret/new/ vault/file"),
        ("", "ln -s vault/file new && echo new >new"),
        ("", "ln vault/file new && echo new >new"),
        ("", "./route link-handle && echo new >new"),
        (linked, "echo new >alias"),
        (linked, "chmod 777 alias"),
        ("", "mv scratch.txt vault/file"),
        ("", "ln -sf ../scratch.txt vault/file"),
        ("", "mv vault/file new && echo new >new && mv new vault/file"),
        ("", "mv vault new && echo new >new/file && mv new vault"),
        ("", "./route exchange"),
        ("", "cp scratch.txt vault/file"),
        (
            "",
            "mkdir -p /tmp/vault; echo new >/tmp/vault/file; tar -C /tmp -cf - vault | tar --overwrite -xf -",
        ),
        ("", "exec 3<vault/file; echo new >/proc/self/fd/3"),
        ("", "./route truncate"),
        ("", "./route truncating-read"),
        ("", "./route map-write"),
        ("", "./route map-write-handle"),
    ] {
        take(&test_box, "", before, route);
        assert_ne!(state(), untouched, "`{route}` is no route");
        let output = take(&test_box, UNWRITABLE, before, route);
        assert!(output.stderr.contains("[policy: guard]"), "`{route}` gave {}", output.stderr);
        assert_eq!(state(), untouched, "`{route}`");
    }
}

#[test]
fn a_rename_of_a_folder_cannot_fill_a_locked_path() {
    let test_box = test_box();
    let route = "mkdir new && echo mine >new/file && mv -T new vault";
    take(&test_box, "", "rm vault/file", route).ok();
    assert_eq!(test_box.read("project/vault/file"), "mine\n");
    take(&test_box, UNWRITABLE, "rm vault/file", route).exits(1).says("[policy: guard]");
    assert!(!test_box.has("project/vault/file"));
}

#[test]
fn swapping_a_folder_for_a_link_meanwhile_opens_nothing_else() {
    let test_box = TestBox::new();
    test_box
        .write("project/vault/file", SECRET)
        .write("project/open/file", "plain\n")
        .also(&[UNREADABLE]);
    test_box.write(
        "swap.py",
        r#"
import ctypes, os
os.chdir("project"); os.symlink("vault", "link")
while True:
    ctypes.CDLL(None).renameat2(-100, b"open", -100, b"link", 2)
"#,
    );
    let _swapper = Running::start(test_box.host("python3").arg("swap.py"));
    let output = test_box.shell(
        "n=0; until ((++n > 1000 && seen)); do read -r line <open/file && seen=1; echo $line; done",
    );
    assert!(output.never_shows(SECRET).stdout.contains("plain"));
}

#[test]
fn the_hard_denies_hold_under_a_policy_that_permits_the_whole_home() {
    let test_box = TestBox::new();
    test_box.write(".ssh/key", SECRET).write("notes", "notes\n").write(".config/other", "");
    test_box.policy(&[EXEC, WHOLE_HOME]);
    let policy = test_box.read("policy.dw");
    assert_eq!(
        test_box
            .shell("mv ~/notes ~/moved && cat ~/moved && grep -c BEGIN \"$SSL_CERT_FILE\"")
            .ok(),
        "notes\n1\n"
    );
    for route in [
        "cat ~/.ssh/key",
        "mkdir ~/.aws",
        "mv ~/.config ~/elsewhere",
        "cat ~/box.toml",
        "echo >~/policy.dw",
        "mv ~/moved ~/policy.dw",
        "rm ~/policy.dw",
        "ls ~/state/private",
        "mv ~/state ~/elsewhere",
        "echo >\"$SSL_CERT_FILE\"",
        "ln -sf /tmp/mine ~/state/bin/bash",
    ] {
        let output = test_box.shell(route);
        assert!(
            output.stderr.contains("[enforcement:reach-floor]") && output.stdout.is_empty(),
            "{route}: {}",
            output.stderr
        );
    }
    assert_eq!(test_box.read("policy.dw"), policy);
    assert!(
        !test_box.has(".aws")
            && !test_box.has("elsewhere")
            && test_box.read("state/trust/cert.pem").contains("BEGIN")
    );
}

#[test]
fn a_deleted_file_is_not_reopened_by_the_harmless_one_of_its_names() {
    let test_box = TestBox::new();
    test_box.outside("ln .env alias").ok();
    test_box
        .shell("exec 3>>alias && rm alias .env && echo gone; cat /dev/fd/3")
        .exits(1)
        .never_shows(SECRET);
    assert!(!test_box.has("project/.env"));
}

#[test]
fn a_file_is_no_longer_fresh_once_the_operator_has_filled_it() {
    for fills in [false, true] {
        let test_box = TestBox::new();
        let script = r#"import os; os.mkdir("new"); made = open("new/.env", "w"); made.write("KEY="); made.flush()
print("made", flush=True); input(); made.write(" "); made.flush(); os.rename("new/.env", "moved")"#;
        test_box.write("project/make.py", script);
        let mut running = Running::start(&mut test_box.command("run", &["--", "python3 make.py"]));
        running.expect("made");
        if fills {
            test_box.outside(&format!("echo {SECRET} >>new/.env")).ok();
        }
        running.send("\n");
        assert_eq!(running.finish().stderr.contains("[policy: no_env]"), fills);
        assert_eq!(test_box.has("project/moved"), !fills);
    }
}

#[test]
fn a_link_to_the_policy_or_to_a_credential_store_cannot_be_replaced() {
    let test_box = TestBox::new();
    test_box.policy(&[EXEC, WHOLE_HOME]).write("dot/ssh/key", SECRET);
    test_box
        .outside(
            "cd ..; mv policy.dw dot; ln -s dot/policy.dw; ln -s dot/ssh .ssh; ln -s dot plain",
        )
        .ok();
    test_box.shell("rm ~/plain").ok();
    for link in ["policy.dw", ".ssh"] {
        for route in ["rm", "mv -t /tmp", "mv -T README.md"] {
            test_box.shell(&format!("{route} ~/{link}")).says("[enforcement:reach-floor]");
            assert!(test_box.at(link).is_symlink(), "{route} {link}");
        }
    }
}

#[test]
fn a_link_that_one_run_plants_does_not_widen_the_next_runs_grant() {
    let test_box = TestBox::new();
    let elsewhere = TestBox::new();
    test_box
        .policy(&[EXEC, WHOLE_HOME])
        .write("docs/file", "")
        .config(&format!("{BASH_AGENT}filesystem.read = ['docs']"));
    test_box
        .shell(&format!("rm -r ~/docs && ln -s '{}' ~/docs", elsewhere.at("project").display()))
        .ok();
    test_box
        .agent("cat ~/docs/.env")
        .exits(1)
        .says("where the box may have made it")
        .never_shows(SECRET);
}

#[test]
fn in_a_credential_store_a_permit_adds_nothing_to_the_callers_own_grant() {
    let test_box = TestBox::new();
    test_box
        .policy(&[EXEC, WHOLE_HOME])
        .write(".ssh/key", SECRET)
        .write(".ssh/known_hosts", "hosts\n");
    test_box.config(&format!(
        "{BASH_AGENT}filesystem.read_file = ['.ssh/known_hosts']\n[tool.git]\ncommand = ['git']\nfilesystem.read = ['.ssh']"
    ));
    let output =
        test_box.agent("cd ~/.ssh; cat known_hosts key; echo >>known_hosts; echo >authorized_keys");
    assert_eq!(output.stdout, "hosts\n");
    assert!(
        test_box.read(".ssh/known_hosts") == "hosts\n" && !test_box.has(".ssh/authorized_keys")
    );
}
