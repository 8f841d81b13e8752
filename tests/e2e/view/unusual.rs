//! Extended attributes, unnamed files, long paths, closed folders and linked pipes.

use crate::harness::{Running, SECRET, TestBox, binary};

/// `attempt` prints what a call gives, or its error.
const PRELUDE: &str = "import errno, os, socket
def attempt(call, *args, **named):
    try: print(call(*args, **named))
    except OSError as error: print(errno.errorcode[error.errno])
";
const NO_VAULT: &str = r#"@id("no_vault") forbid (principal, action, resource)
    when { context.input has path && context.input.path like "*/vault/*" };"#;

fn python(code: &str) -> String {
    format!("python3 - <<'END'\n{PRELUDE}{code}\nEND\n")
}

/// Checks that a script prints the same in the box as on the host, and so does `after` on the host. Returns the box.
#[track_caller]
fn assert_as_on_the_host(before: &str, script: &str, after: &str) -> TestBox {
    let [host, test_box] = [TestBox::new(), TestBox::new()];
    host.outside(before).ok();
    test_box.outside(before).ok();
    assert_eq!(test_box.shell(script).ok(), host.outside(script).ok());
    assert_eq!(test_box.outside(after).ok(), host.outside(after).ok());
    test_box
}

#[test]
fn extended_attributes_are_the_hosts() {
    let script = python(
        r#"attempt(os.getxattr, "README.md", "user.old")
os.mkdir("folder")
for path in ["scratch.txt", "folder"]:
    attempt(os.getxattr, path, "user.a")
    attempt(os.setxattr, path, "user.a", b"1", os.XATTR_REPLACE)
    attempt(os.setxattr, path, "user.a", b"\0" * 1000)
    attempt(os.setxattr, path, "user.a", b"2", os.XATTR_CREATE)
    attempt(os.setxattr, path, "user.b", b"")
    print(sorted(os.listxattr(path)), len(os.getxattr(path, "user.a")))
    attempt(os.removexattr, path, "user.a")
    attempt(os.removexattr, path, "user.a")"#,
    );
    assert_as_on_the_host(
        &python(r#"os.setxattr("README.md", "user.old", b"value")"#),
        &format!("{script}cp -a README.md copy"),
        &python(r#"print([os.listxattr(path) for path in ["scratch.txt", "folder", "copy"]])"#),
    );
}

#[test]
fn an_extended_attribute_is_decided_as_content_is_and_gives_no_rights() {
    let test_box = TestBox::new();
    test_box.write("project/vault/file", "").also(&[NO_VAULT]);
    let label = format!(
        r#"for path in [".env", "vault/file"]: os.setxattr(path, "user.a", b"{SECRET}")
os.link("vault/file", "alias")"#
    );
    test_box.outside(&python(&label)).ok();
    let output = test_box.shell(&python(
        r#"attempt(os.listxattr, "vault/file")
attempt(os.getxattr, ".env", "user.a")
for path in ["vault/file", "alias"]:
    attempt(os.getxattr, path, "user.a")
    attempt(os.setxattr, path, "user.b", b"")
    attempt(os.removexattr, path, "user.a")
attempt(os.setxattr, "README.md", "system.posix_acl_access", b"\2\0\0\0")"#,
    ));
    output.says("[policy: no_env]").says("[policy: no_vault]");
    assert_eq!(output.ok(), "EACCES\n".repeat(8) + "ENOTSUP\n");
    assert_eq!(test_box.outside(&python(r#"print(os.listxattr("alias"))"#)).ok(), "['user.a']\n");
}

#[test]
fn an_attribute_that_undo_could_not_bring_back_stays() {
    let test_box = TestBox::new();
    test_box.outside(&python(r#"os.setxattr("README.md", "user.a", b"mine")"#)).ok();
    let script = python(
        r#"for value in [b"mine", b"other"]: attempt(os.setxattr, "README.md", "user.a", value)
attempt(os.removexattr, "README.md", "user.a")"#,
    );
    assert_eq!(
        test_box.shell(&script).says("undo could not bring").ok(),
        "None\nENOTSUP\nENOTSUP\n"
    );
    let read = python(r#"attempt(os.getxattr, "README.md", "user.a")"#);
    assert_eq!(test_box.outside(&read).ok(), "b'mine'\n");
    assert_eq!(test_box.bulkhead("shell", &["--no-undo", "-c", &script]).ok(), "None\n".repeat(3));
    assert_eq!(test_box.outside(&read).ok(), "ENODATA\n");
}

#[test]
fn an_unnamed_file_can_be_used_and_given_a_name() {
    let script = python(
        r#"top = os.open(".", os.O_PATH)
def link(file, name): os.link(f"/proc/self/fd/{file}", name, dst_dir_fd=top)
file = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o640)
os.write(file, b"one\n")
print(os.pread(file, 9, 0), os.fstat(file).st_nlink, sorted(os.listdir()))
link(file, "new")
os.write(file, b"two\n")
os.fchmod(file, 0o600)
print(os.path.samestat(os.fstat(file), os.stat("new")), os.fstat(file).st_nlink)
os.rename("new", "README.md")
attempt(link, os.open(".", os.O_TMPFILE | os.O_WRONLY | os.O_EXCL), "never")"#,
    );
    let test_box = assert_as_on_the_host("", &script, "ls -A; stat -c %a README.md; cat README.md");
    test_box.bulkhead("undo", &[]).ok();
    assert_eq!(test_box.outside("ls; cat README.md").ok(), "README.md\nscratch.txt\nTides\n");
}

#[test]
fn an_unnamed_file_is_neither_made_nor_named_where_no_file_may_be() {
    let test_box = TestBox::new();
    test_box.also(&[NO_VAULT]).outside("mkdir vault").ok();
    let output = test_box.shell(&python(
        r#"attempt(os.open, "vault", os.O_TMPFILE | os.O_RDWR)
file = os.open(".", os.O_TMPFILE | os.O_RDWR)
attempt(os.link, f"/proc/self/fd/{file}", "vault/new", dst_dir_fd=os.open(".", os.O_PATH))"#,
    ));
    assert_eq!(output.says("vault/#unnamed'").ok(), "EACCES\nEACCES\n");
    assert_eq!(test_box.outside("ls -A vault").ok(), "");
}

/// Enters folders whose path is about 250 bytes longer for each level, and makes those that are absent.
fn descend(levels: usize) -> String {
    let name = "d".repeat(249);
    format!("for _ in $(seq {levels}); do mkdir -p {name} && cd -P {name} || exit; done\n")
}

#[test]
fn a_path_of_over_4096_bytes_works_and_is_decided() {
    let down = descend(36);
    let script = format!(
        "({down} echo text >a; ln a b; mv b c; cat c; python3 -c 'print(len(open(\"c\").read()))'; ls; pwd -P | tail -c 5000 | wc -c); mv ddd* moved; \
         find . -name c -execdir cat {{}} +"
    );
    let test_box =
        assert_as_on_the_host("", &script, "find moved -type f -printf '%d %f %s\n' | sort");
    test_box.bulkhead("undo", &[]).ok();
    assert_eq!(test_box.outside("ls").ok(), "README.md\nscratch.txt\n");

    test_box.outside(&format!("{down} echo {SECRET} >.env")).ok();
    test_box
        .shell(&format!("{down} cat .env"))
        .exits(1)
        .never_shows(SECRET)
        .says("[policy: no_env]");
    test_box.shell(&descend(70)).exits(1).says("File name too long");
}

#[test]
fn a_closed_folder_leaves_files_with_hard_links_readable() {
    let test_box = assert_as_on_the_host(
        "ln README.md ../store; mkdir -p shut/inner listed/inner; chmod 000 shut/inner shut; chmod 400 listed",
        "cat README.md",
        "stat -c %a shut listed; chmod 700 shut listed; stat -c %a shut/inner; chmod 700 shut/inner",
    );
    test_box.also(&[NO_VAULT]).write("project/shut/vault/file", SECRET);
    test_box.outside("ln shut/vault/file alias; chmod 000 shut/vault shut").ok();
    test_box.shell("cat alias").exits(1).never_shows(SECRET).says("[policy: no_vault]");
    let no_chmod = r#"@id("no_chmod") forbid (principal, action == Box::Action::"fs:write", resource)
        when { context.input.operation == Box::FsWriteOperation::"set_permissions" };"#;
    let changed = test_box.outside("stat -c %z shut").stdout;
    test_box.also(&[no_chmod]).shell("cat README.md").exits(1).says("cannot be searched");
    assert_eq!(test_box.outside("stat -c %z shut").ok(), changed);
    test_box.outside("chmod 700 shut shut/vault").ok();
}

#[test]
fn the_names_of_a_pipe_or_a_socket_lead_to_the_same_one() {
    let script = python(
        r#"def through(one, other):
    reader = os.open(one, os.O_RDONLY | os.O_NONBLOCK)
    os.write(os.open(other, os.O_WRONLY | os.O_NONBLOCK), other.encode())
    print(os.read(reader, 99))
through("a", "b")
os.link("a", "c")
through("c", "b")
held = os.open("a", os.O_RDWR | os.O_NONBLOCK)
os.unlink("a"); os.unlink("b"); os.rename("c", "d"); os.chmod("d", 0o600)
os.write(os.open("d", os.O_WRONLY | os.O_NONBLOCK), b"last")
print(os.read(held, 99), os.stat("d").st_nlink)
server = socket.socket(socket.AF_UNIX); server.bind("first"); server.listen()
os.link("first", "second"); os.unlink("first")
attempt(socket.socket(socket.AF_UNIX).connect, "second")"#,
    );
    assert_as_on_the_host("mkfifo a; ln a b", &script, "stat -c '%n %F %h %a' *");
}

#[test]
fn a_file_with_many_names_is_decided_under_each_of_them() {
    const NAMES: usize = 30;
    let test_box = TestBox::new();
    test_box.write("project/one", "text\n");
    let link =
        format!("mkdir many last; for n in {{1..{NAMES}}}; do ln one many/$n; done; ln one last/a");
    // A file that has just changed gets no lease.
    test_box.outside(&format!("{link}; sleep 0.12")).ok();
    let mut running = test_box.start();
    let mut count = |script: &str| running.ask(&format!("{script}; cat many/* 2>&- | wc -l"));
    let (all, none) = (format!("{NAMES}\n[0]"), "0\n[0]");
    assert_eq!(count("true"), all);
    test_box.outside("mv last/a last/.env").ok();
    assert_eq!(count("sleep 0.12"), none);
    test_box.outside("mv last/.env last/a").ok();
    assert_eq!(count("sleep 0.12"), all);

    let in_the_vault = r#"forbid (principal, action == Box::Action::"fs:read", resource)
        when { context.input.path like "*/vault/*" };"#;
    let mut command = test_box.also(&[in_the_vault]).host(binary());
    assert_eq!(count("mv last vault"), all);
    Running::start(command.args(["policy", "reload", "--config", "box.toml"])).finish().ok();
    assert_eq!(count("true"), none);
    test_box.outside("mv vault last").ok();
    assert_eq!(count("true"), all);
    assert_eq!(count("mv last vault"), none);

    running.finish().ok();
    let log = test_box.bulkhead("log", &[]);
    let is_a_read = |it: &&str| it.contains(" permit ") && it.contains("(read_content)");
    let reads = log.ok().lines().filter(is_a_read).filter(|it| it.contains("project/many/"));
    assert_eq!(reads.count(), 4 * NAMES);
}
