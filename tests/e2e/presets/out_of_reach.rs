//! What the kernel refuses by itself is explained too: a file outside the box, a read-only mount, and the box's own /tmp.

use super::test_box;

#[cfg(target_os = "linux")]
#[test]
fn a_document_that_is_lost_with_tmp_is_named_and_a_tools_scratch_is_not() {
    let test_box = test_box();
    let scratch = "mkdir -p /tmp/out /tmp/pytest-1; echo x >/tmp/pytest-1/a.txt; echo x >/tmp/a.o; : >/tmp/empty.md; ln -s /etc /tmp/etc";
    test_box.script(scratch).never_shows("/tmp is gone").ok();
    let reports = "echo x >/tmp/report.md; echo x >/tmp/out/$'\\e[2J'.csv";
    test_box
        .here(&["run", "--", "bash", "-c", &format!("{scratch}; {reports}")])
        .says(r"the box's own /tmp is gone, with /tmp/out/\u{1b}[2J.csv, /tmp/report.md; ")
        .says("bulkhead allow --write")
        .never_shows("\u{1b}")
        .ok();
}

mod explained {
    use super::super::allow::follow;
    use super::super::init::init;
    use super::test_box;
    use crate::harness::{Output, SECRET, TestBox};

    /// Runs a script as an agent does, since `shell -c` has no such summary.
    fn run(test_box: &TestBox, script: &str) -> Output {
        test_box.here(&["run", "--", "bash", "-c", script])
    }

    /// The lines of the summary that name a path.
    fn summary(output: &Output) -> Vec<&str> {
        output
            .stderr
            .lines()
            .filter(|line| line.starts_with("bulkhead: the box could not"))
            .collect()
    }

    /// Each logged path, as `<action> <resource> <gate>`.
    fn logged(test_box: &TestBox) -> Vec<String> {
        let line = |json: &str| {
            let denial: serde_json::Value = json.parse().unwrap();
            let words = ["action", "resource", "rule"].map(|key| denial[key].as_str().unwrap());
            words.join(" ").replace("enforcement:", "")
        };
        test_box
            .here(&["log", "--denied", "--json", "--run", "last"])
            .ok()
            .lines()
            .map(line)
            .collect()
    }

    #[test]
    fn the_agent_is_told_the_same_whether_or_not_a_file_exists_and_only_the_user_learns_which() {
        let test_box = test_box();
        test_box.outside("ln -s ../sets data").ok();
        test_box.write("project/load.py", &format!("open({:?})", test_box.at("d.txt")));
        let script = r"cat ../notes/a.txt; cat ~/b.txt 2>&1 | head; ls data/c.csv; cat ../.ssh/id_rsa; cat ../notes/$'\e[2J'
             python3 load.py; cd ../other";
        let without = run(&test_box, script);
        assert_eq!(summary(&without), [""; 0]);
        without
            .says("bulkhead: '~/notes/a.txt' is outside the box, where every file looks absent. If it exists, the user can run `bulkhead allow --read ~/notes/a.txt` outside the box.\n")
            .says("the box has a home of its own, so the user's '~/b.txt' looks absent.")
            .says("'~/.ssh/id_rsa' is outside the box, where every file looks absent. No grant can allow it.\n")
            .never_shows("\u{1b}");
        let paths = ["notes/a.txt", "b.txt", "sets/c.csv", ".ssh/id_rsa", "d.txt", "other"];
        let expected = paths.map(|path| format!("fs:read ~/{path} outside-box"));
        assert_eq!(logged(&test_box), expected);

        for path in paths {
            test_box.write(&path.replace("other", "other/e"), SECRET);
        }
        test_box.script(script).never_shows("the box could not");
        let with = run(&test_box, script);
        let told: Vec<_> =
            with.stderr.lines().filter(|line| !summary(&with).contains(line)).collect();
        assert_eq!(told, Vec::from_iter(without.stderr.lines()));
        assert_eq!(with.never_shows(SECRET).stdout, without.stdout);
        assert_eq!(logged(&test_box), expected);
        let lines = summary(&with);
        assert_eq!(lines.len(), paths.len());
        assert_eq!(
            lines[0],
            "bulkhead: the box could not see ~/.ssh/id_rsa; no grant can allow that"
        );
        for line in &lines[1..] {
            follow(&test_box, line);
        }
        let allowed = "cat ../notes/a.txt ~/b.txt data/c.csv ../d.txt && cd ../other";
        let output = test_box.script(allowed);
        assert_eq!(output.never_shows("bulkhead: ").ok(), test_box.outside(allowed).ok());
    }

    #[test]
    fn a_probe_and_an_ordinary_failure_are_not_explained() {
        let test_box = test_box();
        test_box.write("notes/a.txt", "a").outside("git init -q").ok();
        let probes = "/usr/bin/test -e ../notes/a.txt; ls ../notes 2>/dev/null; grep /home/nobody README.md
            sed -n /api/p missing; cat /usr/missing; cat missing; sort missing -o /tmp/sorted; /bin/echo ../notes
            python3 -c 'import subprocess; subprocess.run(\"cat ../notes/a.txt\", shell=True, capture_output=True)'
            python3 -c 'import os; os.path.exists(\"../notes\") or 1 / 0'; git grep /home/nobody
            [ -d ../notes ] && cd ../notes";
        test_box.script(probes).never_shows("bulkhead: ").exits(1);
        assert_eq!(logged(&test_box), [""; 0]);
    }

    #[test]
    fn a_write_that_a_mount_refuses_names_the_folder_to_allow() {
        let test_box = test_box();
        test_box.write("common/a", "a").write("out/a", "a");
        let [config, _] = init(&test_box, &[]);
        let granted = test_box
            .read(&config)
            .replace("# filesystem.read = [\"~/datasets\"]", "filesystem.read = [\"~/common\"]");
        test_box.write(&config, &granted);
        let script = "touch ../common/b; touch /usr/b; python3 -c 'open(\"../out/c\", \"w\")'; echo b >../out/b";
        let output = run(&test_box, script);
        output
            .says("bulkhead: '~/common/b' is read-only in the box. To allow it, the user can run `bulkhead allow --write ~/common` outside the box.\n")
            .says("bulkhead: '/usr/b' is read-only in the box. No grant can allow it.\n")
            .says("`bulkhead allow --write ~/out`");
        assert!(!test_box.has("common/b") && !test_box.has("out/b"));
        assert_eq!(
            logged(&test_box),
            [
                "fs:write ~/common/b read-only",
                "fs:write /usr/b read-only",
                "fs:write ~/out/c outside-box",
                "fs:write ~/out/b outside-box"
            ]
        );
        for line in summary(&output).iter().filter(|line| !line.contains("/usr/b")) {
            follow(&test_box, line);
        }
        test_box.script(script).ok();
        assert!(test_box.has("common/b") && test_box.has("out/b"));
    }

    #[test]
    fn a_new_file_in_the_home_must_be_made_before_it_is_granted() {
        let test_box = test_box();
        let output = run(&test_box, "echo a >../report.md");
        output
            .says("Once '~/report.md' exists on the host,")
            .says("to allow: create it, and then ");
        assert!(!test_box.has("report.md"));
        follow(test_box.write("report.md", ""), summary(&output)[0]);
        run(&test_box, "echo a >../report.md").ok();
        assert_eq!(test_box.read("report.md"), "a\n");
    }

    #[test]
    fn a_running_agent_gets_the_file_once_the_user_has_pasted_the_command() {
        let test_box = test_box();
        test_box.write("notes.txt", "High tide\n");
        let shared = tempfile::tempdir_in("/tmp").unwrap();
        std::fs::write(shared.path().join("a.txt"), "High tide\n").unwrap();
        let mut agent = test_box.start_here();
        for path in ["~/notes.txt".into(), format!("{}/a.txt", shared.path().display())] {
            let refusal = agent.ask(&format!("bash -c 'cat {path}'"));
            assert!(!refusal.contains("High tide"));
            assert_eq!(follow(&test_box, &refusal), format!("--read {path}"));
            assert!(agent.ask(&format!("bash -c 'cat {path}'")).contains("High tide"), "{path}");
        }
        assert_eq!(summary(&agent.finish()), [""; 0]);
    }

    #[test]
    fn a_box_with_its_own_config_names_the_flag_and_says_so_once() {
        let test_box = TestBox::new();
        test_box.write("notes", "a\n");
        let output = test_box.agent("bash -c 'timeout 9 cat ../notes; exit 3'");
        output.exits(3).says("the box could not see ~/notes; to allow: --read ~/notes\n");
        assert_eq!(
            output.stderr.matches("the user can start the box with `--read ~/notes`").count(),
            1
        );
        assert_eq!(
            test_box.bulkhead("shell", &["--read", "~/notes", "-c", "cat ../notes"]).ok(),
            "a\n"
        );
    }
}
