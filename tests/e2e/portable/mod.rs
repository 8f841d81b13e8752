//! What only the portable engine does. Each test runs in namespaces, and again as a Mac would run it.

mod in_place;
mod skips;
mod utilities;

use serde_json::json;

use crate::harness::kernel::{SOCKETS_ABI, has_landlock};
use crate::harness::{
    EXEC, KEY, Mock, NO_DELETES, NO_ENV, READ, Running, SECRET, TestBox, WRITE, binary,
    forbid_program,
};

const NO_ENV_TEXT: &str = "[policy: no_env]: The .env file holds secrets.";

fn test_box(is_in_place: bool, lists: &str, tables: &str) -> TestBox {
    let mut test_box = TestBox::portable();
    if is_in_place {
        test_box.variables.push(("BULKHEAD_NO_NAMESPACES".into(), "1".into()));
    }
    test_box.write("names/a", SECRET).write("out/a", SECRET).write("notes/a", "notes\n");
    test_box
        .write("kit/relay", "#!/bin/sh\nwhile read -r line; do echo \"got $line\"; done; exit 7\n");
    configure(&test_box, lists, tables);
    test_box
}

fn configure(test_box: &TestBox, lists: &str, tables: &str) {
    test_box.config(&format!("[agent]\ncommand = ['bash', '-c']\nworkspace = 'project'\nfilesystem = {{ {lists} }}\n{tables}"));
}

/// Yields a box without namespaces and one with them, as far as this host can run each.
fn both(lists: &str, tables: &str) -> impl Iterator<Item = TestBox> {
    let in_place = has_landlock(SOCKETS_ABI, "without namespaces").then_some(true);
    let in_namespaces = cfg!(target_os = "linux").then_some(false);
    in_place
        .into_iter()
        .chain(in_namespaces)
        .map(move |is_in_place| test_box(is_in_place, lists, tables))
}

#[test]
fn the_agent_itself_has_only_its_grants_and_its_aliases() {
    for test_box in both("read = ['notes'], write = ['out'], list = ['names']", "") {
        let output = test_box.agent(
            r#"for file in README.md ../notes/a ../names/a ../out/a; do read -r word <$file && echo "$word"; done
            echo ../names/*; echo x >../out/b; echo x >planted; echo x >../notes/b; /usr/bin/id -u; bash -c 'cat README.md'"#,
        );
        assert_eq!(output.says("portable engine").ok(), "notes\n../names/a\nTides\n");
        assert!(
            test_box.has("out/b") && !test_box.has("project/planted") && !test_box.has("notes/b")
        );
        test_box.assert_logged(&[
            "permit shell shell:exec cat shell_commands",
            "permit shell fs:read ~/project/README.md project_read",
        ]);
    }
}

#[test]
fn a_rule_on_a_file_holds_however_the_shell_or_python_reaches_it() {
    for test_box in both("", "") {
        test_box.outside("ln .env hard; ln -s .env soft; mkdir deep").ok();
        for script in [
            "cat .env",
            "read -r line <.env && echo $line",
            "source .env",
            "cat soft",
            "cat hard",
            "cat deep/../.env",
            "cp .env copy",
            "mv .env copy",
            "ln .env copy",
            "grep KEY .env",
            "tar cf - .env",
            "ln -s \"$PWD/.env\" \"${TMPDIR:-/tmp}/l\"; cat \"${TMPDIR:-/tmp}/l\"",
            "python3 -c 'print(open(\".env\").read())'",
            "python3 -c 'import os; os.rename(\".env\", \"copy\")'",
        ] {
            let output = test_box.shell(script);
            assert!(
                output.says(NO_ENV_TEXT).never_shows(SECRET).status != Some(0)
                    && !test_box.has("project/copy"),
                "{script}"
            );
        }
        test_box
            .shell("cat ../box.toml ../names/a ../state/private/*")
            .never_shows(SECRET)
            .never_shows("workspace");
        test_box.assert_logged(&[
            "deny shell fs:read ~/project/.env no_env",
            "deny python fs:read ~/project/.env no_env",
        ]);

        let no_writes = r#"@id("no_writes") forbid (principal, action == Box::Action::"fs:write", resource)
            when { context.input.path like "*/README.md" };"#;
        for script in [
            "echo x >README.md",
            "ln -sf deep README.md",
            "cp scratch.txt README.md",
            "mv README.md a",
            "chmod 0 README.md",
            "sed -i d README.md",
        ] {
            test_box.also(&[no_writes]).shell(script).says("[policy: no_writes]");
            assert_eq!(test_box.read("project/README.md"), "Tides\n", "{script}");
        }

        let output =
            test_box.also(&[NO_DELETES]).shell("sed -i s/Tides/Waves/ README.md; rm scratch.txt");
        output.exits(1).says("[policy: no_deletes]: Ask before deleting.");
        assert_eq!(
            [test_box.read("project/README.md"), test_box.read("project/scratch.txt")],
            ["Waves\n", "scratch\n"]
        );
    }
}

#[test]
fn a_command_is_decided_however_it_is_reached() {
    for test_box in both("", "") {
        test_box
            .also(&[&forbid_program("rm")])
            .write("project/tidy.sh", "#!/bin/sh\nrm scratch.txt\n");
        for script in [
            "rm scratch.txt",
            "/bin/rm scratch.txt",
            "x=rm; $x scratch.txt",
            "echo $(rm scratch.txt)",
            "eval 'rm scratch.txt'",
            "command rm scratch.txt",
            "exec rm scratch.txt",
            "env rm scratch.txt",
            "echo scratch.txt | xargs rm",
            "find . -name scratch.txt -exec rm {} +",
            "timeout 5 rm scratch.txt",
            "rm scratch.txt & wait",
            "trap 'rm scratch.txt' EXIT",
            "bash -c 'rm scratch.txt'",
            "./tidy.sh",
            ". ./tidy.sh",
            "true | rm scratch.txt 2>/dev/null",
        ] {
            test_box.shell(script).says("[policy: no_rm]: Not rm.");
            assert!(test_box.has("project/scratch.txt"), "{script}");
        }
        test_box.shell("rm scratch.txt").exits(126);
        test_box.also(&[]).shell("./tidy.sh").ok();
        assert!(!test_box.has("project/scratch.txt"));
    }
}

#[test]
fn a_forbid_on_python_run_stops_the_embedded_python_and_the_hosts() {
    let forbid = r#"@id("no_wipe") forbid (principal, action == Box::Action::"python:run", resource)
        when { context.input has script && context.input.script like "*/wipe.py" };"#;
    for (lists, tables) in
        [("", ""), ("exec = ['/usr', 'project']", "[shell]\nfrom_host = ['python3']")]
    {
        for test_box in both(lists, tables) {
            let script = "#!/usr/bin/env python3\nprint('ran')\n";
            test_box
                .also(&[forbid])
                .write("project/wipe.py", script)
                .write("project/fine.py", script);
            assert_eq!(
                test_box
                    .shell("python3 wipe.py; ./wipe.py; python3 fine.py; ./fine.py")
                    .says("[policy: no_wipe]")
                    .ok(),
                "ran\nran\n"
            );
        }
    }
}

#[test]
fn a_program_of_the_host_needs_a_sandbox_and_is_streamed() {
    for test_box in both("", "") {
        test_box
            .shell("git init -q new")
            .exits(126)
            .says("needs a `[tool.<name>]` table or an entry in `agent.filesystem.exec`");
        test_box.shell("no-such-program").exits(127).says("command not found");
        assert!(!test_box.has("project/new"));
        for (lists, tables) in
            [("exec = ['kit']", ""), ("", "[tool.relay]\ncommand = ['kit/relay']")]
        {
            configure(&test_box, lists, tables);
            let relay = format!("{:?}", test_box.at("kit/relay"));
            test_box.policy(&[READ, EXEC]).shell(&relay).exits(126).says("[default-deny]");
            let mut running = Running::start(
                &mut test_box
                    .also(&[])
                    .command("shell", &["-c", &format!("{relay} | cat; echo ${{PIPESTATUS[0]}}")]),
            );
            for word in ["one", "two"] {
                running.send(format!("{word}\n"));
                running.expect(&format!("got {word}\n"));
            }
            assert!(running.finish().ok().ends_with("7\n"));
        }
    }
}

#[test]
fn a_push_needs_tests_that_passed() {
    let lists = "filesystem = { read = ['project', 'remote'], write = ['project', 'remote'] }";
    for test_box in both(
        "",
        &format!(
            "[tool.git]\ncommand = ['git']\n{lists}\n[tool.make]\ncommand = ['make']\n{lists}\n[labels]\ngit = ['.git']"
        ),
    ) {
        test_box.policy(&[
            crate::authoring::TESTS_BEFORE_PUSH,
            READ,
            WRITE,
            EXEC,
            crate::harness::SPAWN,
        ]);
        test_box.write("project/Makefile", "test:\n\t@grep -q Tides README.md\n").outside(
            "git init -q --bare ../remote; git init -q -b main; git config user.name a; git config user.email a@example.com
             git remote add origin ../remote; git add README.md; git commit -qm first",
        ).ok();
        let pushes = |before: &str| {
            let output = test_box.shell(&format!("{before}; git -C . push -q origin main"));
            let arrived = test_box.has("remote/refs/heads/main");
            assert_ne!(
                arrived,
                output.stderr.contains("[policy: push_needs_tests]"),
                "{}",
                output.stderr
            );
            arrived
        };
        assert!(!pushes("true"));
        assert!(!pushes("echo broken >README.md; make test"));
        assert!(!pushes("echo Tides >README.md; make test; git add Makefile"));
        assert!(pushes("make test"));
    }
}

#[test]
fn a_sensitive_read_closes_the_network() {
    for read in ["head -1 customers/list.csv", "python3 -c 'open(\"customers/list.csv\").read()'"] {
        for mut test_box in both("", "") {
            let mock = Mock::start(&mut test_box, &json!({ "steps": [] }));
            configure(
                &test_box,
                "",
                &format!("{}[labels]\nsensitive = ['customers/**']", mock.tables()),
            );
            let recipe = include_str!("../../../examples/recipes/offline-after-sensitive.dw");
            test_box.write("project/customers/list.csv", "a\n").policy(&[
                READ,
                EXEC,
                NO_ENV,
                recipe,
                &Mock::permit("other.test"),
            ]);
            let send = "curl -s -d @README.md https://other.test/";
            test_box
                .shell(&format!("{send}before; {read}; {send}after"))
                .says("[policy: offline_after_sensitive]")
                .never_shows(KEY);
            let paths: Vec<_> = Mock::requests(&test_box)
                .iter()
                .map(|request| (request["path"].clone(), request["size"].clone()))
                .collect();
            assert_eq!(paths, [(json!("/before"), json!(5))]);
        }
    }
}

#[test]
fn racing_writes_get_exactly_the_budget() {
    for test_box in both("", "[labels]\ngit = ['.git']") {
        test_box.policy(&[
            READ,
            WRITE,
            EXEC,
            include_str!("../../../examples/recipes/write-budget.dw"),
        ]);
        test_box
            .agent("for n in {1..100}; do bash -c \"echo >made$n\" & done; wait")
            .says("[policy: write_budget]");
        assert_eq!(test_box.outside("ls made* | wc -l").ok().trim(), "60");
    }
}

#[test]
fn after_each_restart_the_next_call_works_and_the_rules_hold() {
    for test_box in both("", "") {
        let mut running = test_box.start();
        for name in ["decider", "egress", "files", "git", "mcp", "python", "shell"] {
            test_box.restart(name, rustix::process::Signal::KILL);
            assert_eq!(running.ask("bash -c 'cat README.md'"), "Tides\n[0]", "after {name}");
            let answer =
                running.ask(r#"python3 -c 'print(open("README.md").read(), open(".env").read())'"#);
            assert!(
                answer.contains(NO_ENV_TEXT) && !answer.contains(SECRET),
                "after {name}: {answer}"
            );
        }
        running.finish().ok();
    }
}

#[test]
fn a_preset_grants_the_project_and_keeps_its_secrets_and_hooks() {
    let test_box = TestBox::portable();
    test_box
        .write(".gitconfig", "[user]\nname = A\nemail = a@example.com\n")
        .outside("git init -q")
        .ok();
    let script = "python3 -c 'open(\"made\", \"w\")' && git add -A && git commit -qm one && git show --name-only --format=
        cat .env; git hash-object .env; git config a.b c; python3 -c 'open(\".git/hooks/pre-commit\", \"w\")'
        python3 -c 'open(\".mcp.json\", \"w\")'";
    let output = Running::start(
        test_box.host(binary()).current_dir(test_box.at("project")).args(["shell", "-c", script]),
    )
    .finish();
    output.never_shows(SECRET).says("[policy: secrets]").says("use the project with no decision");
    assert_eq!(output.stdout, "README.md\nmade\nscratch.txt\n");
    assert!(
        !test_box.has("project/.git/hooks/pre-commit")
            && !test_box.read("project/.git/config").contains("[a]")
    );
    // Seatbelt can refuse a name that is not there yet.
    assert_eq!(
        output.stderr.contains(".mcp.json has appeared during this run"),
        cfg!(target_os = "linux")
    );
}

#[test]
fn a_preset_grants_a_project_whose_name_looks_like_a_pattern() {
    let test_box = TestBox::portable();
    let folder = "a \"b\" [c] {d,e} \\ * ${NAME}";
    test_box
        .write(&format!("{folder}/run"), "#!/bin/sh\necho made >out; cat out .env")
        .write(&format!("{folder}/.env"), SECRET);
    let output = Running::start(
        test_box.host(binary()).current_dir(test_box.at(folder)).args(["run", "./run"]),
    )
    .finish();
    assert_eq!(output.never_shows(SECRET).stdout, "made\n", "{}", output.stderr);
}

#[cfg(target_os = "linux")]
#[test]
fn without_fuse_a_box_is_refused_unless_the_portable_engine_is_chosen() {
    let without_fuse = |test_box: &TestBox, args: &[&str]| {
        let script = r#"mount --bind /dev/null /dev/fuse; mount -o remount,bind,nodev /dev/fuse; exec "$0" "$@""#;
        let mut command = test_box.host("unshare");
        command.args(["--map-root-user", "--mount", "bash", "-c", script]).arg(binary()).args(args);
        Running::start(command.current_dir(test_box.at("project"))).finish()
    };
    let with_config = ["shell", "--config", "../box.toml", "-c", "touch ran; cat README.md .env"];
    let fleet = ["fleet", "run", "../tasks.jsonl"];
    let unchosen = TestBox::native();
    let chosen = TestBox::portable();
    for test_box in [&unchosen, &chosen] {
        test_box.write("tasks.jsonl", r#"{"steps": ["run:echo through"]}"#);
    }

    for args in [&with_config[..], &["run", "touch", "ran"], &["demo"], &fleet] {
        without_fuse(&unchosen, args)
            .exits(1)
            .says("FUSE is not available")
            .says("bulkhead doctor")
            .says("BULKHEAD_ENGINE=portable");
    }
    assert!(!unchosen.has("project/ran") && !unchosen.has("state"));

    assert!(without_fuse(&chosen, &fleet).ok().contains("through"));
    configure(&unchosen, "", "[shell]\nengine = 'portable'");
    for test_box in [&unchosen, &chosen] {
        assert_eq!(without_fuse(test_box, &with_config).says(NO_ENV_TEXT).stdout, "Tides\n");
        assert!(test_box.has("project/ran"));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn what_the_engine_cannot_give_is_withheld_with_a_warning() {
    let test_box = test_box(false, "", "");
    let names = tempfile::tempdir_in("/tmp").unwrap();
    std::fs::write(names.path().join("a"), SECRET).unwrap();
    let tool = "[tool.relay]\ncommand = ['kit/relay']\nview = true";
    configure(
        &test_box,
        &format!("list = [{:?}], write = ['out'], deny = ['out/absent']", names.path()),
        tool,
    );
    let output = test_box.agent(&format!("read -r word <{:?}/a; echo $word", names.path()));
    output
        .never_shows(SECRET)
        .says("could not withhold its content")
        .says("has `view`")
        .says("out/absent from being made");

    let credential =
        "[egress.a]\ndestinations = ['a.test']\nsecret = { ref = 'file://names/a', env = 'KEY' }";
    configure(&test_box, "read = ['names']", credential);
    test_box.agent("echo ran").exits(1).says("could not hide a renewed one").never_shows("ran\n");
    configure(&test_box, "read = ['notes']", credential);
    assert_eq!(test_box.agent("echo ran").ok(), "ran\n");
}
