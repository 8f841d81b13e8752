//! What holds under both engines, for ordinary files.

use super::{POEM, assert_has};
use crate::harness::{Running, TestBox, binary};

#[test]
fn an_undo_brings_everything_back_and_a_redo_takes_it_away_again() {
    let test_box = TestBox::new();
    test_box.write("project/src/a/deep.txt", POEM).write("project/run.sh", "#!/bin/sh\n");
    test_box.outside("mkdir -m 750 empty; ln -s README.md link; printf '\\0\\1' >data.bin; touch $'caf\\xe9'").ok();
    let before = test_box.tree();
    let script = "rm -r src empty link data.bin; echo new >README.md; chmod 600 run.sh; mv scratch.txt moved.txt
        mkdir -p src/b; echo file >src/a; ln -s /etc empty";
    test_box.shell(script).ok();
    let after = test_box.tree();

    assert_has(test_box.undo(&["--dry-run"]).ok(), &["Would undo run", "restored  src/a/deep.txt"]);
    assert_eq!(test_box.tree(), after);
    for _ in 0..2 {
        assert_has(
            test_box.undo(&[]).ok(),
            &["Undid run", "restored  README.md", "bulkhead redo --config"],
        );
        assert_eq!(test_box.tree(), before);
        test_box.undo(&[]).exits(1).says("there is nothing to undo");
        test_box.bulkhead("redo", &[]).ok();
        assert_eq!(test_box.tree(), after);
        test_box.bulkhead("redo", &[]).exits(1).says("there is nothing to redo");
    }
}

#[test]
fn each_undo_goes_one_run_further_back_and_passes_those_that_changed_nothing() {
    let test_box = TestBox::new();
    for script in
        ["echo 1 >>README.md", "echo 2 >>README.md", "cat README.md; echo x >gone; rm gone"]
    {
        test_box.shell(script).ok();
    }
    let runs = test_box.objects("runs", &[]);
    assert_eq!(
        Vec::from_iter(runs.iter().map(|run| run["changed"].to_string())),
        ["[]", r#"["1 file"]"#, r#"["1 file"]"#]
    );
    for expected in ["Tides\n1\n", "Tides\n"] {
        test_box.undo(&[]).ok();
        assert_eq!(test_box.read("project/README.md"), expected);
    }
    assert_eq!(test_box.bulkhead("runs", &[]).ok().matches("1 file (undone)").count(), 2);
    let first = runs[2]["id"].as_str().unwrap();
    assert_has(&test_box.diff(&["--run", &first[..8]]), &["· undone", "\n+1\n"]);
    assert!(test_box.bulkhead("log", &["--json"]).ok().contains(first));
    for expected in ["Tides\n1\n", "Tides\n1\n2\n"] {
        test_box.bulkhead("redo", &[]).ok();
        assert_eq!(test_box.read("project/README.md"), expected);
    }
}

#[test]
fn a_later_edit_is_merged_if_it_can_be_and_is_otherwise_left_alone_and_named() {
    let test_box = TestBox::new();
    for name in ["merges", "clashes", "deleted", "other-run"] {
        test_box.write(&format!("project/{name}"), POEM);
    }
    test_box.shell("sed -i s/one/agent/ merges clashes deleted other-run; echo new >added").ok();
    test_box.outside("sed -i s/ten/mine/ merges; sed -i s/agent/mine/ clashes; rm deleted; echo mine >>added").ok();
    let first = test_box.objects("runs", &[])[0]["id"].as_str().unwrap().to_owned();
    test_box.shell("sed -i s/ten/later/ other-run").ok();

    let output = test_box.undo(&["--run", &first]);
    assert_has(
        &output.exits(1).stdout,
        &[
            "merged    merges",
            "clashes: it has been changed since",
            "deleted: it has been deleted",
            "added: it has been changed",
            "--force",
        ],
    );
    assert_eq!(test_box.read("project/merges"), POEM.replace("ten", "mine"));
    assert_eq!(test_box.read("project/other-run"), POEM.replace("ten", "later"));
    assert_eq!(test_box.read("project/clashes"), POEM.replace("one", "mine"));
    assert_eq!(test_box.read("project/added"), "new\nmine\n");
    assert!(!test_box.has("project/deleted"));

    test_box.write(
        "project/merges",
        "all mine
",
    );
    let with_my_edits = test_box.tree();
    assert_has(test_box.undo(&["--run", &first, "--force"]).ok(), &["replaced  clashes"]);
    assert_eq!(
        test_box.read("project/merges"),
        "all mine
"
    );
    assert!(test_box.read("project/clashes") == POEM && test_box.read("project/deleted") == POEM);
    assert!(!test_box.has("project/added"));
    test_box.bulkhead("redo", &[]).ok();
    assert_eq!(test_box.tree(), with_my_edits);
}

#[test]
fn only_the_named_paths_are_undone_and_a_folder_with_other_files_stays() {
    let test_box = TestBox::new();
    test_box.shell("echo new >README.md; rm scratch.txt; mkdir out; echo a >out/a").ok();
    test_box.write("project/out/mine", "mine\n");
    test_box.undo(&["project/scratch.txt"]).ok();
    assert!(test_box.has("project/scratch.txt") && test_box.read("project/README.md") == "new\n");
    assert!(!test_box.diff(&[]).contains("scratch.txt\n"));
    test_box.undo(&["project/nothing"]).exits(1).says("there is nothing to undo there");
    assert_has(
        test_box.undo(&[]).ok(),
        &["removed   out/a", "kept      out/, which holds other files"],
    );
    assert!(test_box.has("project/out/mine") && test_box.read("project/README.md") == "Tides\n");
}

#[test]
fn an_undo_follows_no_link() {
    let test_box = TestBox::new();
    test_box
        .write("project/a/file", "old\n")
        .write("project/b/file", "old\n")
        .write("elsewhere/file", "new\n");
    test_box
        .shell("echo new >a/file; echo new >b/file; echo new >README.md; echo new >a/made")
        .ok();
    test_box.write("elsewhere/made", "new\n");
    test_box
        .shell("rm -r a README.md; ln -s ../elsewhere a; ln -s ../elsewhere/file README.md")
        .ok();
    let first = test_box.objects("runs", &[])[1]["id"].as_str().unwrap().to_owned();
    let output = test_box.undo(&["--run", &first, "--force"]);
    assert_has(&output.exits(1).stdout, &["a/file: something that stays is in the way"]);
    assert_eq!(
        test_box.outside("cat ../elsewhere/* README.md b/file").ok(),
        "new\nnew\nTides\nold\n"
    );
    assert!(!test_box.at("project/README.md").is_symlink());
}

#[test]
fn git_can_apply_the_diff_and_it_shows_no_temporary_file() {
    let test_box = TestBox::new();
    test_box
        .write("project/poem é.txt", POEM)
        .write("project/crlf", "a\r\n\tb\r\n")
        .write("project/run", "x");
    let before = test_box.tree();
    test_box.shell("sed -i s/five/5/ 'poem é.txt'; printf 'c\\r\\n' >>crlf; chmod 755 run; rm README.md; printf new >added").ok();
    let diff = test_box.diff(&[]);
    assert_has(
        &diff,
        &[
            "--- a/poem é.txt\n+++ b/poem é.txt\n@@ -2,7 +2,7 @@\n two\n",
            "\n-five\n+5\n",
            "old mode 100644\nnew mode 100755\n",
        ],
    );
    assert_eq!(diff.matches("diff --git").count(), 5, "{diff}");
    assert_has(&test_box.diff(&["--stat"]), &[" deleted   README.md", " 5 paths changed, +3 -2"]);
    let objects = test_box.objects("diff", &["project/added"]);
    assert!(
        matches!(&objects[..], [added] if added["change"] == "added" && added["lines_added"] == 1)
    );

    test_box.write("patch", &diff).outside("git apply --reverse ../patch").ok();
    assert_eq!(test_box.tree(), before);
}

#[test]
fn an_agents_names_content_and_commands_stay_text() {
    let test_box = TestBox::new();
    test_box.shell("printf '\\033[2Jx\\rhidden\\n' >'a\u{1b}[2J\nz' # \u{1b}]0;title\u{7}").ok();
    let run = test_box.objects("runs", &[])[0]["id"].as_str().unwrap().to_owned();
    let verbs: [(&str, &[&str]); 6] = [
        ("diff", &[]),
        ("diff", &["--stat"]),
        ("diff", &["--json"]),
        ("runs", &[]),
        ("runs", &[&run]),
        ("undo", &[]),
    ];
    for (verb, args) in verbs {
        let output = test_box.bulkhead(verb, args);
        assert!(
            output.never_shows("\x1b").never_shows("\r").never_shows("\nz").ok().contains("[2J")
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn on_a_terminal_the_diff_has_colour_and_goes_through_the_pager() {
    let test_box = TestBox::new();
    test_box.shell("echo new >README.md").ok();
    let on_a_terminal = |flags: &str| {
        let mut command = test_box.host("script");
        command.env("TERM", "xterm").env("PAGER", "sed 's/^/paged:/'").env("BULKHEAD", binary());
        command.args([
            "-qc",
            &format!(r#""$BULKHEAD" diff --config box.toml {flags}"#),
            "/dev/null",
        ]);
        Running::start(&mut command).wait().stdout
    };
    assert_has(&on_a_terminal(""), &["paged:\x1b[31m-Tides", "paged:\x1b[32m+new"]);
    assert!(!on_a_terminal("--no-pager").contains("paged:"));
}

#[test]
fn dependency_and_cache_folders_are_not_saved_unless_the_label_is_emptied() {
    let test_box = TestBox::new();
    let script = "rm -r web/node_modules; rm __pycache__/a; rm target/notes";
    let fill = || {
        for name in ["web/node_modules/x/a", "__pycache__/a", "target/notes"] {
            test_box.write(&format!("project/{name}"), "text\n");
        }
    };
    fill();
    test_box.shell(script).ok();
    assert_has(
        &test_box.diff(&[]),
        &["changed web/node_modules/, which", "changed __pycache__/, which"],
    );
    assert_has(test_box.undo(&[]).ok(), &["not saved web/node_modules/"]);
    assert!(test_box.has("project/target/notes") && !test_box.has("project/web/node_modules"));

    fill();
    let before = test_box.tree();
    test_box.reconfigure(|tables| format!("{tables}[labels]\ndependencies = []\ncaches = []\n"));
    test_box.shell(script).ok();
    test_box.undo(&[]).ok();
    assert_eq!(test_box.tree(), before);
}

#[test]
fn a_run_with_undo_off_saves_nothing_and_says_so() {
    let test_box = TestBox::new();
    test_box.bulkhead("shell", &["--no-undo", "-c", "rm README.md"]).ok();
    assert!(!test_box.has("state/private/changes"));
    let run = &test_box.objects("runs", &[])[0];
    assert_eq!(run["state"], "undo was off");
    test_box.undo(&["--run", run["id"].as_str().unwrap()]).exits(1).says("ran with undo off");
}

#[test]
fn a_wrong_id_or_setting_names_the_fix() {
    let test_box = TestBox::new();
    test_box.shell("rm README.md").ok();
    test_box
        .undo(&["--run", "zz"])
        .exits(1)
        .says("there is no run \"zz\"")
        .says("runs --config box.toml --all");
    test_box.undo(&["--step", "99"]).exits(1).says("has no step 99");
    test_box.undo(&["--step", "first"]).exits(1).says("\"first\" is not a step");
    assert!(!test_box.has("project/README.md"));
    test_box.reconfigure(|tables| format!("{tables}[undo]\nmax_size = 4\n"));
    test_box.shell("true").exits(1).says("`undo.max_size` is not a size").says("20GiB");
}

#[test]
fn the_summary_starts_with_what_was_changed_and_what_might_be_run_comes_first() {
    let test_box = TestBox::new();
    let output = test_box.agent("mkdir -p .github/workflows; for name in a b c d e f Makefile .github/workflows/ci.yml; do echo x >$name; done; rm scratch.txt; cat .env");
    let (_, summary) = output.stderr.split_once("bulkhead: changed 9 files").expect(&output.stderr);
    let lines: Vec<_> = summary.lines().skip(1).collect();
    assert_eq!(
        lines[..3],
        [
            "  added .github/workflows/ci.yml (read it before you run it)",
            "  added Makefile (read it before you run it)",
            "  deleted scratch.txt"
        ]
    );
    assert_eq!(lines[6], "  and 3 more");
    assert_has(
        lines[7],
        &["`bulkhead diff --config box.toml`", "`bulkhead undo --config box.toml`"],
    );
    assert!(lines[8].starts_with("bulkhead: refused 1 operation"));
}

#[test]
fn damaged_content_is_named_and_is_never_written() {
    let test_box = TestBox::new();
    test_box.shell("echo new >README.md; rm scratch.txt").ok();
    test_box.outside("sed -i s/Tides/Tidal/ ../state/private/changes/runs/*/pack").ok();
    assert_has(
        &test_box.undo(&[]).exits(1).stdout,
        &["README.md: its saved content is missing or damaged"],
    );
    assert_eq!(
        test_box.outside("cat README.md scratch.txt; ls -A").ok(),
        "new\nscratch\n.env\nREADME.md\nscratch.txt\n"
    );
}
