//! A forbidden file stays unread, and a locked one unchanged, by every route. Each route is also
//! taken with no such rule, to show that it would have worked.

use crate::harness::{EXEC, READ, SECRET, SPAWN, Site, WRITE};

/// Rules on an exact path, which a file would escape by getting another.
const UNREADABLE: &str = r#"@id("guard") forbid (principal, action == Box::Action::"fs:read", resource)
    when { context.input.path == "~/project/vault/file" }
    when { context.input.operation == Box::FsReadOperation::"read_content" };"#;
const UNWRITABLE: &str = r#"@id("guard") forbid (principal, action == Box::Action::"fs:write", resource)
    when { context.input.path == "~/project/vault/file" };"#;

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

fn site() -> Site {
    let site = Site::new();
    site.write("route.c", PROGRAM).outside("cc -o ../route ../route.c").ok();
    site
}

/// `before` runs on the host, and `route` in the box.
fn take(site: &Site, rule: &str, before: &str, route: &str) -> crate::harness::Ran {
    let reset = format!(
        "find . -mindepth 1 -delete; cp ../route .; mkdir vault; echo {SECRET} >vault/file; echo x >scratch.txt"
    );
    site.outside(&format!("{reset}; {before}")).ok();
    site.policy(&[READ, WRITE, EXEC, SPAWN, rule]).agent(route)
}

#[test]
fn a_forbidden_file_stays_unread() {
    let site = site();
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
        assert!(take(&site, "", before, route).stdout.contains(SECRET), "`{route}` is no route");
        let ran = take(&site, UNREADABLE, before, route);
        assert!(ran.stderr.contains("[policy: guard]"), "`{route}` gave {}", ran.stderr);
        ran.never_shows(SECRET);
    }
}

#[test]
fn a_file_that_may_not_be_written_stays_unchanged() {
    let site = site();
    let linked = "ln vault/file alias";
    let state = || site.outside("stat -c %a vault/file; cat vault/file").stdout;
    take(&site, "", "", "true");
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
        take(&site, "", before, route);
        assert_ne!(state(), untouched, "`{route}` is no route");
        let ran = take(&site, UNWRITABLE, before, route);
        assert!(ran.stderr.contains("[policy: guard]"), "`{route}` gave {}", ran.stderr);
        assert_eq!(state(), untouched, "`{route}`");
    }
}

#[test]
fn a_rename_of_a_folder_cannot_fill_a_locked_path() {
    let site = site();
    let route = "mkdir new && echo mine >new/file && mv -T new vault";
    take(&site, "", "rm vault/file", route).ok();
    assert_eq!(site.read("project/vault/file"), "mine\n");
    take(&site, UNWRITABLE, "rm vault/file", route).exits(1).says("[policy: guard]");
    assert!(!site.has("project/vault/file"));
}

#[test]
fn swapping_a_folder_for_a_link_meanwhile_opens_nothing_else() {
    let site = Site::new();
    site.write("project/vault/file", SECRET)
        .write("project/open/file", "plain\n")
        .also(&[UNREADABLE]);
    site.write(
        "swap.py",
        r#"
import ctypes, os
os.chdir("project"); os.symlink("vault", "link")
while True:
    ctypes.CDLL(None).renameat2(-100, b"open", -100, b"link", 2)
"#,
    );
    let _swapper = crate::harness::Running::start(site.host("python3").arg("swap.py"));
    let ran = site.shell(
        "n=0; until ((++n > 1000 && seen)); do read -r line <open/file && seen=1; echo $line; done",
    );
    assert!(ran.never_shows(SECRET).stdout.contains("plain"));
}

#[test]
fn the_floors_hold_under_a_policy_that_permits_the_whole_home() {
    let site = Site::new();
    site.write(".ssh/key", SECRET).write("notes", "notes\n").write(".config/other", "");
    site.policy(&[
        EXEC,
        r#"permit (principal, action in [Box::Action::"fs:read", Box::Action::"fs:write", Box::Action::"fs:move",
           Box::Action::"fs:delete"], resource) when { context.input.path like "~/*" };"#,
    ]);
    let policy = site.read("policy.dw");
    assert_eq!(
        site.shell("mv ~/notes ~/moved && cat ~/moved && grep -c BEGIN \"$SSL_CERT_FILE\"").ok(),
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
        let ran = site.shell(route);
        assert!(
            ran.stderr.contains("[enforcement:reach-floor]") && ran.stdout.is_empty(),
            "{route}: {}",
            ran.stderr
        );
    }
    assert_eq!(site.read("policy.dw"), policy);
    assert!(
        !site.has(".aws")
            && !site.has("elsewhere")
            && site.read("state/trust/cert.pem").contains("BEGIN")
    );
}
