//! `bulkhead fleet run` on one machine, with a box for each task.

use rustix::process::Signal;
use serde_json::json;

use super::{FIVE_STEPS, TEMPLATE, assert_five_steps, column, results, test_box};
use crate::harness::{SECRET, eventually, processes};

#[test]
fn each_task_gets_a_fresh_box_of_the_demo_and_nothing_is_left() {
    let test_box = test_box();
    let fresh = json!({ "steps": ["list", "run:echo x >>made; cat made", "read:new/it's é"], "files": { "new/it's é": "given\n" } });
    test_box.tasks([json!({ "id": "five", "steps": FIVE_STEPS }), fresh.clone(), fresh]);
    let output = test_box.start_tasks(&["--jobs", "1"]).finish();
    let all = results(output.says("3 of 3 done").exits(0));
    assert_eq!(column(&all, "task_id"), json!(["five", "line-2", "line-3"]));
    assert_five_steps(&all[0]);
    for result in &all[1..] {
        let outputs = column(result["steps"].as_array().unwrap(), "output");
        assert!(
            !outputs[0].as_str().unwrap().contains("made")
                && outputs[1] == "x\n"
                && outputs[2] == "given\n",
            "{result}"
        );
    }
    assert_eq!(test_box.outside("ls ../tmp").ok(), "");
    assert_eq!(test_box.fleet_status(&[])["jobs"][0]["state"], "finished");
    test_box.start_tasks(&[]).finish().never_shows("resuming").ok();
}

#[test]
fn a_bad_line_gets_an_error_with_its_number_and_no_file_leaves_the_project() {
    let test_box = test_box();
    test_box.write("outside/kept", SECRET).outside("ln -s \"$HOME/outside\" ../template/project/out; ln -s \"$HOME/outside/kept\" ../template/project/link").ok();
    let writing =
        |name: &str| json!({ "steps": ["read:link"], "files": { name: "changed" } }).to_string();
    let lines = [
        ("{\"id\": \"a\", \"steps\": [\"list\"]}".into(), ""),
        ("{\"id\": \"a\", \"steps\": [\"list\"]}".into(), "line 1 has the same id"),
        ("{\"steps\": [".into(), "at column 11"),
        ("[]".into(), "not a JSON object"),
        ("{\"step\": []}".into(), "unknown field `step`"),
        ("{\"steps\": [\"list\", \"cat x\"]}".into(), "step 2 is not"),
        (writing("../policy.dw"), "without `..`"),
        (writing(test_box.at("outside/kept").to_str().unwrap()), "without `..`"),
        (writing("out/kept"), "a link or a file stands where it needs a folder"),
        (writing("link"), ""),
    ];
    let text: String = lines.iter().map(|(line, _)| format!("{line}\r\n")).collect();
    let output = test_box
        .write("tasks.jsonl", &format!("\u{feff}{text}\r\n"))
        .start_tasks(&TEMPLATE)
        .finish();
    let all = results(output.exits(1));
    assert_eq!(all.len(), lines.len());
    for (number, (result, (_, cause))) in (1..).zip(all.iter().zip(lines)) {
        let error = result["error"].as_str().unwrap_or_default();
        let is_right = if cause.is_empty() {
            result["exit_code"] == 0
        } else {
            error.starts_with(&format!("line {number}: ")) && error.contains(cause)
        };
        assert!(is_right, "{result}");
    }
    assert!(all[9]["steps"][0]["output"] == "changed" && test_box.read("outside/kept") == SECRET);
}

#[test]
fn a_file_of_over_a_million_lines_runs_nothing() {
    let test_box = test_box();
    let run = |lines: usize| {
        let text = format!("{{\"steps\": []}}{}", "\n".repeat(lines));
        test_box.write("tasks.jsonl", &text).start_tasks(&[]).finish()
    };
    assert_eq!(run(1_000_001).says("tasks.jsonl has over a million lines").exits(1).stdout, "");
    assert_eq!(results(run(1_000_000).exits(0)).len(), 1);
}

#[test]
fn a_prompt_goes_to_the_templates_agent_and_a_template_that_cannot_work_runs_nothing() {
    let test_box = test_box();
    test_box.tasks([json!({ "prompt": "bash -c 'cat README.md; cat .env'; exit 3", "files": { ".env": SECRET } })]);
    let [result] = results(
        test_box.start_tasks(&TEMPLATE).finish().never_shows(SECRET).prints("Tides").exits(0),
    )
    .try_into()
    .unwrap();
    assert!(result["exit_code"] == 3 && result["denied"] == 1, "{result}");
    test_box.start_tasks(&[]).finish().prints("a prompt needs an agent").exits(1);

    let config = test_box.read("template/box.toml");
    let original = test_box.at("template").display().to_string();
    test_box.outside(&format!("ln -s '{original}/project' ../template/link")).ok();
    let workspaces = ["../project", "link", &format!("{original}/project")]
        .map(|path| config.replace("\"project\"", &format!("'{path}'")));
    for shared in workspaces.into_iter().chain([format!("box_dir = '{original}/state'\n{config}")])
    {
        let output = test_box.write("template/box.toml", &shared).start_tasks(&TEMPLATE).finish();
        assert_eq!(output.says("so tasks would share it").exits(1).stdout, "", "{shared}");
    }
    test_box.write("template/box.toml", &format!("{config}[limits]\nwall_time = '3s'\n"));
    let output = test_box
        .tasks([json!({ "prompt": "bash -c 'sleep 600'" })])
        .start_tasks(&TEMPLATE)
        .finish();
    assert!(results(output.exits(1))[0]["exit_code"] == 124, "{}", output.stdout);
    test_box.write("template/box.toml", &config).write("template/policy.dw", "permit (");
    assert_eq!(
        test_box.start_tasks(&TEMPLATE).finish().says("policy.dw will not load").exits(1).stdout,
        ""
    );
}

#[test]
fn a_task_is_cut_off_in_time_and_in_output_and_cannot_keep_its_folder() {
    let test_box = test_box();
    let loud =
        json!({ "steps": vec!["run:cat big"; 20], "files": { "big": "\u{1b}".repeat(100_000) } });
    test_box.tasks([loud, json!({ "steps": ["run:mkdir -p a/b && chmod 0 a"] })]);
    let output = test_box.start_tasks(&TEMPLATE).finish();
    let all = results(output.never_shows("\u{1b}").exits(0));
    assert!(
        output.stdout.len() < 1 << 20
            && all[0]["steps"][19]["truncated"] == true
            && all[1]["steps"][0]["status"] == 0
    );

    test_box.tasks([json!({ "steps": ["run:echo before; sleep 600", "list"] })]);
    let [result] =
        results(test_box.start_tasks(&["--timeout", "5s"]).finish().exits(1)).try_into().unwrap();
    assert!(
        result["exit_code"] == 124
            && column(result["steps"].as_array().unwrap(), "output") == json!(["before\n"]),
        "{result}"
    );
    assert_eq!(test_box.outside("ls ../tmp").ok(), "");
}

#[test]
fn an_interrupted_run_leaves_no_box_and_resumes_where_it_was() {
    for signal in [Signal::INT, Signal::KILL] {
        let test_box = test_box();
        let prompt = test_box.gated_task("")["steps"][0].as_str().unwrap().replace("run:", "");
        let prompt = json!({ "id": "c", "prompt": format!("bash -c \"{prompt}\"") });
        test_box.tasks([
            json!({ "id": "a", "steps": ["run:echo $RANDOM$RANDOM"] }),
            test_box.gated_task("b"),
            prompt,
        ]);
        let mut running = test_box.start_tasks(&TEMPLATE);
        let first = running.expect("\n");
        eventually("two wait", || test_box.waiting_tasks() == 2);
        assert_eq!(test_box.fleet_status(&[])["jobs"][0]["state"], "running");
        let boxes = processes::descendants(running.pid());
        processes::signal(running.pid(), signal);
        running.wait();
        eventually("the boxes are gone", || boxes.iter().all(|pid| !processes::is_alive(*pid)));
        assert_eq!(test_box.fleet_status(&[])["jobs"][0]["state"], "interrupted");

        test_box.outside("printf '{\"version\":1,\"ta' >>\"$(echo ../.local/state/bulkhead/fleet/*/results.jsonl)\"").ok();
        test_box.open_gate();
        let output = test_box.start_tasks(&TEMPLATE).finish();
        assert!(output.says("with 1 of 3 done").ok().starts_with(&first));
        assert_eq!(column(&results(&output), "task_id"), json!(["a", "b", "c"]));
        assert_eq!(
            test_box.outside("ls ../tmp; cat ../.local/state/bulkhead/fleet/*/results.jsonl").ok(),
            output.stdout
        );
    }
}
