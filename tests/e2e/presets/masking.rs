//! `@mask` under the default policy: what the box reads of a secret, and what becomes of its changes.

use super::{MASK, NO_ENV_TEXT, test_box};
use crate::harness::{SECRET, TestBox};

fn env_text() -> String {
    format!("# was {SECRET}\nPORT=3000\nexport API_KEY=\"{SECRET}\"\nVITE_TITLE=Tides\n")
}

fn repository() -> TestBox {
    let test_box = test_box();
    test_box
        .write("project/.env", &env_text())
        .write("project/.env.test", "KEY=committed\n")
        .write("project/test.key", "committed\n");
    test_box
        .outside(
            "git init -q; git add README.md scratch.txt .env.test test.key; git commit -qm Start",
        )
        .ok();
    test_box
}

#[test]
fn a_masked_file_has_its_names_and_the_size_of_what_is_read() {
    let test_box = repository();
    let shown = format!("\nPORT=3000\nexport API_KEY=\"{MASK}\"\nVITE_TITLE=Tides\n");
    let mapped =
        "import mmap; print(mmap.mmap(open('.env').fileno(), 0, prot=1)[:].decode(), end='')";
    let script = format!(
        "stat -c %s .env; cat .env; python3 -c \"f = open('.env'); {}\"; tar -c .env | tar -xO",
        mapped.replace("open('.env')", "f")
    );
    let output = test_box.script(&script);
    assert_eq!(output.ok(), format!("{}\n{shown}{shown}{shown}", shown.len()));
    // Once for the shell's sandbox, and once for Python's.
    assert_eq!(output.stderr.matches(NO_ENV_TEXT).count(), 2);
    output.says("bulkhead: masked ~/project/.env; what the box has built");
    let log = test_box.here(&["log", "--denied", "--json"]);
    assert!(
        log.ok().lines().all(|line| line.contains(r#""cause":"masked""#)) && !log.stdout.is_empty()
    );
    test_box.here(&["policy", "explain"]).prints("verdict: mask (secrets)");
    test_box.here(&["policy", "replay"]).prints("would change 0 of");
}

#[test]
fn no_route_brings_a_secret_to_the_box() {
    let test_box = repository();
    test_box
        .write("project/app/.env", &env_text())
        .write("project/.npmrc", &format!("//a.test/:_authToken={SECRET}\n"));
    test_box
        .outside(&format!("ln .env notes; ln .env other; mkdir .kube; echo client-key-data: {SECRET} >.kube/config; git remote add origin https://me:{SECRET}@a.test/b.git"))
        .ok();
    let routes = [
        "mv other x.env; cat x.env",
        "mv .kube .git; git add README.md; cat .git/.kube/config",
        "cat notes",
        "ln -s .env link; cat link",
        "ln .env hard; cat hard",
        "exec 3>>.env; cat /proc/self/fd/3",
        "exec 3<>.env; rm .env; cat /proc/self/fd/3 - <&3",
        "mv app site; cat site/.env",
        "mkdir node_modules; mv site node_modules; cat node_modules/site/.env",
        "mv .npmrc plain; cat plain",
        "git remote -v; git config -l; cat .git/config",
        "grep -ra . .",
    ];
    test_box.script(&routes.map(|route| format!("({route})")).join("\n")).never_shows(SECRET);
    assert_eq!(
        [test_box.read("project/.env"), test_box.read("project/site/.env")],
        [env_text(), env_text()]
    );
    assert!(test_box.read("project/.npmrc").contains(SECRET));
}

#[test]
fn a_file_that_the_box_has_made_is_its_own_until_someone_else_changes_it() {
    let test_box = test_box();
    test_box.write("project/.env.example", "KEY=example\n").outside("rm .env; git init -q").ok();
    let made = test_box
        .script("cp .env.example .env && openssl genrsa -out key.pem 1024 && cat .env key.pem");
    let on_the_host = test_box.outside("cat .env key.pem");
    assert_eq!(made.never_shows("held").never_shows("masked").ok(), on_the_host.ok());
    test_box.outside("touch .env").ok();
    assert_eq!(test_box.script("cat .env key.pem").ok(), on_the_host.ok());
    assert!(test_box.script("git add -A; git ls-files").ok().contains("key.pem"));

    let mut running = test_box.start_here();
    running.ask("git rm -q --cached .env; exec 3<.env");
    test_box.outside(&format!("echo KEY={SECRET} >.env")).ok();
    let read = running.ask("cat - .env <&3");
    assert!(read.contains(MASK) && !read.contains(SECRET), "{read}");
    running.ask("rm key.pem");
    running.finish().ok();
    assert!(!test_box.has("project/key.pem"));
}

#[test]
fn the_host_keeps_what_the_box_could_not_read() {
    for (script, held) in [
        ("git clean -qfdx", ["deleted .env", "deleted deploy/server.key"].as_slice()),
        ("echo KEY=new >.env", &["modified .env"]),
        ("sed -i s/API_KEY/OTHER/ .env", &["modified .env"]),
        ("mv .env .env.bak", &["deleted .env", "added .env.bak"]),
        ("cp .env .env.local", &["added .env.local"]),
        ("cp .env copy; rm .env; mv copy .env; touch .env", &[]),
    ] {
        let test_box = repository();
        test_box.write("project/deploy/server.key", SECRET);
        let secrets = || test_box.outside("cat .env* deploy/server.key").stdout;
        let before = secrets();
        test_box.script(script).ok();
        assert_eq!(test_box.held(), held, "{script}");
        test_box.here(&["accept"]).exits(1);
        assert_eq!(secrets(), before, "{script}");
    }
}

#[test]
fn an_accepted_edit_keeps_the_real_values_and_a_loss_must_be_named() {
    let test_box = repository();
    test_box.write("project/deploy/server.key", SECRET);
    test_box
        .script("sed -i s/3000/4000/ .env; echo NEW=added >>.env; rm -r deploy; test ! -e deploy")
        .ok();
    assert!(test_box.here(&["diff"]).never_shows(SECRET).ok().contains("-PORT=3000\n+PORT=4000\n"));
    assert!(
        test_box.here(&["accept"]).exits(1).stdout.contains("server.key: it would lose content")
    );
    assert_eq!(test_box.read("project/.env"), env_text().replace("3000", "4000") + "NEW=added\n");
    test_box.here(&["accept", "deploy/server.key"]).ok();
    assert!(!test_box.has("project/deploy"));
    test_box.here(&["undo"]).ok();
    assert_eq!(test_box.read("project/deploy/server.key"), SECRET);
    test_box.script("cat .env deploy/server.key").never_shows(SECRET).ok();
}

#[test]
fn a_tracked_secret_is_seen_as_committed_and_masked_text_is_never_committed() {
    let test_box = repository();
    test_box.outside(&format!("touch test.key; echo KEY={SECRET} >.env.test")).ok();
    let work = "cat .env.test test.key && git diff && echo more >>README.md && git add -A && git commit -qam Work && git show --name-only --format=";
    let output = test_box.script(work);
    assert_eq!(output.never_shows(SECRET).ok(), "KEY=committed\ncommitted\nREADME.md\n");
    assert_eq!(
        output.stderr.matches("so it sees .env.test, test.key as committed").count(),
        1,
        "{}",
        output.stderr
    );
    assert_eq!(test_box.outside("git status --short").ok(), " M .env.test\n?? .env\n");

    let mut running = test_box.start_here();
    assert!(running.ask("git add -f .env").contains("Permission denied"));
    assert_eq!(running.ask("git status --short"), "[0]");
    test_box.outside("echo KEY=newer >.env.test; git commit -qm Outside .env.test").ok();
    crate::harness::eventually("the box sees the commit", || {
        running.ask("cat .env.test") == "KEY=newer\n[0]"
    });
    assert_eq!(running.ask("git status --short"), "[0]");
    running.finish().says("masked text must not be committed").never_shows("as committed").ok();
    assert!(!test_box.outside("git log -p --all").ok().contains(MASK));
}

#[test]
fn python_dotenv_loads_a_masked_file() {
    let test_box = repository();
    let script =
        "python3 -c 'import dotenv; print(*dotenv.dotenv_values(\".env\").items(), sep=\"\\n\")'";
    assert_eq!(
        test_box.script(script).ok(),
        format!("('PORT', '3000')\n('API_KEY', '{MASK}')\n('VITE_TITLE', 'Tides')\n")
    );
}

#[test]
fn a_plain_forbid_wins_and_a_misplaced_annotation_is_refused() {
    let test_box = repository();
    let [config, policy] = super::init::init(&test_box, &[]);
    let usual = test_box.read(&policy);
    let exempting =
        test_box.read(&config).replace("# not_secrets = [", "not_secrets = [\"prod.env\",");
    test_box.write(&config, &exempting).write("project/prod.env", "KEY=open\n");
    assert_eq!(test_box.script("cat prod.env").ok(), "KEY=open\n");
    let with = |rule: &str| test_box.write(&policy, &format!("{usual}\n{rule}"));
    with(
        r#"@id("never") forbid (principal, action, resource) when { context.input has path && context.input.path like "*/.env*" };"#,
    );
    for script in ["cat .env", "echo x >.envrc"] {
        assert_eq!(test_box.script(script).exits(1).says("[policy: never]").stdout, "");
    }
    assert!(test_box.held().is_empty() && !test_box.has("project/.envrc"));
    for (rule, mistake) in [
        (
            r#"@mask forbid (principal, action == Box::Action::"fs:write", resource);"#,
            "`@mask` is on another action",
        ),
        (
            r#"@review forbid (principal, action == Box::Action::"shell:exec", resource);"#,
            "changes no file",
        ),
        (
            r#"@mask @ask forbid (principal, action == Box::Action::"fs:read", resource);"#,
            "stands beside another",
        ),
        (
            r#"@review permit (principal, action == Box::Action::"fs:write", resource);"#,
            "is on a permit",
        ),
    ] {
        with(rule).script("true").exits(1).says(mistake);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_masked_or_held_file_shows_no_extended_attribute_and_takes_none() {
    let test_box = repository();
    let python = |code: &str| format!("python3 -c 'import os; {code}'");
    test_box.outside(&python(&format!(r#"os.setxattr(".env", "user.a", b"{SECRET}")"#))).ok();
    let read = python(r#"print(os.listxattr(".env")); print(os.getxattr(".env", "user.a"))"#);
    assert_eq!(test_box.script(&read).says("No data available").stdout, "[]\n");
    for path in [".env", ".git/config", ".git/hooks"] {
        let set = python(&format!(r#"os.setxattr("{path}", "user.b", b"")"#));
        test_box.script(&set).exits(1).says("can only be changed outside the box");
        let list = python(&format!(r#"print(os.listxattr("{path}"))"#));
        test_box.outside(&list).never_shows("user.b").ok();
    }
    test_box
        .script(&python(r#"os.open(".git/hooks", os.O_TMPFILE | os.O_RDWR)"#))
        .says("not supported");
    assert_eq!(test_box.held(), [""; 0]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_at_a_path_of_over_4096_bytes_is_masked_too() {
    let test_box = test_box();
    let down = format!("for _ in $(seq 20); do mkdir -p {0}; cd -P {0}; done;", "d".repeat(249));
    test_box.outside(&format!("{down} echo KEY={SECRET} >.env")).ok();
    let output = test_box.here(&["run", "bash", "-c", &format!("{down} bash -c 'cat .env'; true")]);
    assert_eq!(output.ok(), format!("KEY={MASK}\n"));
}
