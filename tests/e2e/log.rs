//! `bulkhead log`: permitted reads, renames and filters. And what the summary says that a run did.

use serde_json::Value;

use crate::harness::{BASH_AGENT, Mock, Output, Running, Sink, TestBox};

const READS: &str = "state/private/telemetry/records.reads.000001.gz";

fn logged(test_box: &TestBox, flags: &[&str]) -> Vec<Value> {
    let log = test_box.bulkhead("log", &[&["--json"], flags].concat());
    log.ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Each decision as `<verdict> <resource>`.
fn filtered(test_box: &TestBox, flags: &[&str]) -> Vec<String> {
    let line = |it: &Value| ["verdict", "resource"].map(|key| it[key].as_str().unwrap()).join(" ");
    logged(test_box, flags).iter().map(line).collect()
}

/// Adds the files `project/many/<number>.txt`, from 0.
fn add_files(test_box: &TestBox, count: usize) {
    (0..count).for_each(|number| _ = test_box.write(&format!("project/many/{number}.txt"), "x\n"));
}

/// The size of the log and the journal together.
fn stored_bytes(test_box: &TestBox) -> u64 {
    let script = "cd ../state/private; cat telemetry/records.* history/journal.* | wc -c";
    test_box.outside(script).ok().trim().parse().unwrap()
}

#[test]
fn reads_are_small_and_keep_their_places_among_the_other_decisions() {
    let test_box = TestBox::new();
    add_files(&test_box, 300);
    test_box.shell("for n in {0..19}; do : <many/$n.txt; done; cat .env").exits(1);
    let few = stored_bytes(&test_box);
    let script = "for n in {0..299}; do : <many/$n.txt; ((n % 100)) || echo >made-$n; done";
    test_box.shell(script).ok();
    let with_one_pass = stored_bytes(&test_box);
    test_box.shell(&format!("{script}; for turn in {{1..5}}; do grep -r y many; done")).exits(1);
    let added = stored_bytes(&test_box) - with_one_pass;
    // The second run has the same fixed costs as the third, which has 1,500 more reads.
    assert!(added < with_one_pass - few + 1500 * 100, "{few}, {with_one_pass}, {added}");

    let mut expected = Vec::new();
    for number in 0..300 {
        expected.push(format!("~/project/many/{number}.txt"));
        expected.extend((number % 100 == 0).then(|| format!("~/project/made-{number}")));
    }
    let opens = logged(&test_box, &["--run", "last"]).into_iter().filter(|it| {
        it["operation"] == "read_content" && it["resource"].as_str().unwrap().contains("many/")
            || it["operation"] == "write_content"
    });
    let opens: Vec<_> = opens.map(|it| it["resource"].as_str().unwrap().to_owned()).collect();
    assert_eq!((&opens[..expected.len()], opens.len()), (&*expected, expected.len() + 1500));

    test_box
        .bulkhead("log", &[])
        .prints("fs:read       ~/project/many/299.txt (read_content)  [project_read]");
    test_box
        .bulkhead("log", &["--verify"])
        .prints("\nreads 1 to ")
        .prints("nothing has been dropped");
    test_box.policy_tool("explain", &[]).prints("verdict: deny (no_env)");
    test_box
        .policy_tool("explain", &["--find", "many/299"])
        .prints("verdict: permit (project_read)");
}

#[test]
fn strands_boxs_recipe_shows_the_first_reads_and_every_denial() {
    let test_box = TestBox::new();
    add_files(&test_box, 40);
    test_box.shell("cat README.md many/*; cat .env").exits(1);
    let recipe = r#"jq -r '.resourceLogs[]?.scopeLogs[] | select(.scope.name == "strands-box.policy")
        | .logRecords[].attributes | from_entries | select(.["file.path"])
        | .["strands.box.policy.verdict"].stringValue + " " + .["file.path"].stringValue
        ' ../state/private/telemetry/records.jsonl"#;
    let output = test_box.outside(recipe);
    output.prints("permit ~/project/README.md\n").prints("deny ~/project/.env\n");
    assert_eq!(output.ok().matches("permit ").count(), 16);
}

#[test]
fn changed_or_removed_reads_fail_verification() {
    let test_box = TestBox::new();
    add_files(&test_box, 40);
    test_box.shell("cat many/*").ok();
    test_box.bulkhead("log", &["--verify"]).ok();
    let whole = std::fs::read(test_box.at(READS)).unwrap();
    let text = test_box.outside(&format!("gzip -dc <../{READS}")).stdout;
    assert!(text.contains(r#""resource":"~/project/many/9.txt""#), "{text}");
    for (edit, cause) in [
        (format!("rm ../{READS}"), "reads are missing at its end"),
        (format!("truncate -s 10 ../{READS}"), "reads are missing at its end"),
        (format!("gzip -dc <../{READS} | sed /many.9/d | gzip >new; mv new ../{READS}"), "changed"),
    ] {
        std::fs::write(test_box.at(READS), &whole).unwrap();
        test_box.outside(&edit).ok();
        let output = test_box.bulkhead("log", &["--verify"]);
        output.exits(1).says("fails verification at ").says("records.reads.000001.gz").says(cause);
    }
}

#[test]
fn replay_and_learn_say_when_the_journal_has_dropped_reads() {
    let test_box = TestBox::new();
    let run = || test_box.bulkhead("shell", &["--shadow", "-c", "cat README.md; sort </dev/null"]);
    let folder = test_box.at("state/private/history");
    run().ok();
    test_box.policy_tool("learn", &[]).prints("README.md").never_shows("dropped");
    test_box.policy_tool("replay", &[]).prints("would change 0 of ").never_shows("dropped");
    // To a reader, this is a series whose first file has been rotated away.
    let [first, second] =
        [1, 2].map(|number| folder.join(format!("journal.reads.00000{number}.gz")));
    std::fs::rename(first, &second).unwrap();
    for verb in ["learn", "replay"] {
        test_box.policy_tool(verb, &[]).exits(0).says("has dropped permitted reads from before 2");
    }
    run().ok();
    test_box.policy_tool("learn", &[]).prints("README.md").never_shows("dropped");

    std::fs::write(second, "garbage").unwrap();
    test_box.policy_tool("replay", &[]).exits(1).says("journal.reads.000002.gz is damaged");
}

#[test]
fn a_rename_is_logged_with_both_names_even_if_it_is_denied() {
    let test_box = TestBox::new();
    test_box.shell("mv scratch.txt kept.txt; mv .env open").exits(1);
    assert!(test_box.has("project/.env") && !test_box.has("project/open"));
    let renames = logged(&test_box, &[]).into_iter().filter(|it| it["moved_from"].is_string());
    let line = |it: Value| {
        ["verdict", "moved_from", "moved_to"].map(|key| it[key].as_str().unwrap()).join(" ")
    };
    assert_eq!(
        renames.map(line).collect::<Vec<_>>(),
        ["permit ~/project/scratch.txt ~/project/kept.txt", "deny ~/project/.env ~/project/open"]
    );
    test_box
        .bulkhead("log", &[])
        .prints("fs:move       ~/project/scratch.txt -> ~/project/kept.txt (rename)")
        .prints(
            "~/project/.env (read_content, to move ~/project/.env -> ~/project/open)  [no_env]",
        );
}

#[test]
fn the_filters_combine() {
    let test_box = TestBox::new();
    let frozen = r#"@id("frozen") forbid (principal, action == Box::Action::"fs:write", resource)
        when { context.input.path like "*/README.md" };"#;
    test_box.also(&[frozen]).shell("echo >one; cat .env").exits(1);
    test_box.shell("rm scratch.txt; echo >README.md").exits(1);
    let all = logged(&test_box, &[]);
    let first_run = &all[0]["run_id"].as_str().unwrap()[..8].to_uppercase();
    let second_run = logged(&test_box, &["--run", "last"]);
    let second_start = second_run[0]["time"].as_str().unwrap();
    assert_eq!([logged(&test_box, &["--run", first_run]), second_run.clone()].concat(), all);
    assert_eq!(logged(&test_box, &["--since", second_start]), second_run);

    let [one, env, scratch, readme] = [
        "permit ~/project/one",
        "deny ~/project/.env",
        "permit ~/project/scratch.txt",
        "deny ~/project/README.md",
    ];
    for (flags, expected) in [
        (&["--denied"][..], &[env, readme][..]),
        (&["--changes"], &[one, scratch, readme]),
        (&["--changes", "--denied"], &[readme]),
        (&["--changes", "--run", first_run], &[one]),
        (&["--denied", "--since", "2h"], &[env, readme]),
        (&["--denied", "--since", "2020-01-01", "--run", "last"], &[readme]),
        (&["--since", "9999-01-01"], &[]),
    ] {
        assert_eq!(filtered(&test_box, flags), expected, "{flags:?}");
    }
    test_box.bulkhead("log", &["--since", "noon"]).exits(1).says("is not a time").says("15m or 2h");
    let unknown = test_box.bulkhead("log", &["--run", "first"]);
    unknown.exits(1).says("has no run \"first\"").says(&first_run.to_lowercase());
    test_box.bulkhead("log", &["--verify", "--denied"]).exits(2).says("cannot be used with");
}

#[test]
fn following_shows_new_reads_and_obeys_a_filter() {
    let test_box = TestBox::new();
    add_files(&test_box, 40);
    let mut running = test_box.start();
    let follow = |flag| Running::start(&mut test_box.command("log", &["--follow", flag]));
    let mut all = follow("--run=last");
    let mut denied = follow("--denied");
    running.ask("cat many/*");
    all.expect("many/9.txt (read_content)");
    running.ask("cat .env");
    all.expect("[no_env]");
    assert!(!denied.expect("[no_env]").contains('\n'));
    running.finish().ok();
}

/// Two calls to a model, a reply that only looks like one, and a host that is refused.
fn call_models(rules: &str) -> Output {
    let test_box = TestBox::new();
    let usage = r#"{"usage":{"input_tokens":1200,"output_tokens":34}}"#;
    let sink = Sink::answering(|_| (200, usage.into()));
    test_box
        .config(&format!("{BASH_AGENT}{}", sink.hosts(&["model.test", "b.test", "c.test"])))
        .also(&[&Mock::permit("model.test"), &Mock::permit("b.test"), rules]);
    let output = test_box.agent(
        "for path in messages chat/completions; do curl -sd {} model.test/v1/$path; done
         curl -sd {} b.test/upload; curl -s c.test >/dev/null; true",
    );
    assert_eq!(output.ok(), usage.repeat(3));
    output
}

#[test]
fn the_summary_counts_commands_hosts_and_tokens_whether_or_not_a_rule_does() {
    let budget = include_str!("../../examples/recipes/token-budget.dw");
    let budget = budget.replace("api.anthropic.com", "model.test");
    for rules in ["", &budget] {
        call_models(rules)
            .says("ran 4 commands · reached 2 hosts (model.test, b.test) · used 2,400 input and 68 output tokens")
            .says("refused 1 operation");
    }
}
