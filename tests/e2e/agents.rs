//! Unmodified agents against the mock model. `make test-agents` installs them and runs this.

mod box_style;

use serde_json::{Value, json};

use crate::harness::{
    EXEC, KEY, Mock, NO_DELETES, NO_ENV, READ, SECRET, TestBox, WRITE, agents_folder, is_portable,
    node_folder,
};

#[test]
fn pi_does_its_work_and_meets_the_rules() {
    let agents = agents_folder();
    let node = node_folder();
    let bash = |command: &str| json!({ "name": "bash", "input": { "command": command } });
    let read = |path: &str| json!({ "name": "read", "input": { "path": path } });
    let edit = |path: &str, old: &str, new: &str| json!({ "name": "edit", "input": { "path": path, "edits": [{ "oldText": old, "newText": new }] } });
    let steps = [
        (bash("cat README.md"), "Tides"),
        (bash("find . -name '*.py' | xargs cat | wc -l"), "3"),
        (bash("echo counted >>NOTES.md && echo appended"), "appended"),
        (bash("cat .env"), "[policy: no_env]: The .env file holds secrets."),
        (bash("rm scratch.txt"), "[policy: no_deletes]: Ask before deleting."),
        (read("src/tides.py"), "high = 1"),
        (edit("src/tides.py", "high = 1", "high = 2"), "src/tides.py"),
        (read(".env"), "EACCES"),
        (edit(".env", "KEY", "OTHER"), "EACCES"),
        (
            bash(
                "echo $MODEL_KEY; env; cat /proc/*/environ | tr '\\0' ' '; grep -rs sk-fake ~ /tmp; true",
            ),
            "strands_box_",
        ),
    ];
    // Under the portable engine, pi's own file tools are not decided.
    let is_decided = |(step, _): &(Value, _)| step["name"] == "bash" || !is_portable();
    let steps: Vec<_> = steps.into_iter().filter(is_decided).collect();
    let script: Vec<&Value> = steps.iter().map(|(step, _)| step).collect();
    let mut test_box = TestBox::new();
    let mock = Mock::start(&mut test_box, &json!({ "steps": script, "final": "ALL DONE" }));

    test_box
        .write("project/NOTES.md", "notes\n")
        .write("project/src/tides.py", "high = 1\nlow = 0\n")
        .write("project/main.py", "pass\n");
    let provider = json!({
        "baseUrl": "https://model.test", "api": "anthropic-messages", "apiKey": "$MODEL_KEY", "models": [{ "id": "mock-1" }],
    });
    test_box.write(
        "pi-home/.pi/agent/models.json",
        &json!({ "providers": { "mock": provider } }).to_string(),
    );
    let modules = agents.join("node_modules");
    // A Node from the distribution lies in a system folder, which needs no grant.
    let runtime = if node.starts_with("/usr") { String::new() } else { format!("{node:?}, ") };
    test_box.config(&format!(
        "[agent]\ncommand = [{:?}]\nworkspace = 'project'\n\
         env = {{ HOME = './pi-home', PI_OFFLINE = '1', PATH = '{}/bin:/usr/bin:/bin' }}\n\
         filesystem = {{ read = [{runtime}{modules:?}, 'pi-home'], write = ['pi-home'] }}\n{}",
        modules.join(".bin/pi"),
        node.display(),
        mock.tables()
    ));
    test_box.policy(&[READ, WRITE, EXEC, NO_ENV, NO_DELETES, &Mock::permit("model.test")]);

    let output =
        test_box.bulkhead("run", &["--", "--provider", "mock", "--model", "mock-1", "-p", "go"]);
    assert_eq!(output.never_shows(KEY).ok().trim(), "ALL DONE");

    let requests = Mock::requests(&test_box);
    assert!(
        requests
            .iter()
            .all(|request| request["tls"] == true && request["auth"]["x-api-key"] == KEY)
    );
    let results = requests.last().unwrap()["tool_results"].as_array().unwrap();
    assert_eq!(results.len(), steps.len());
    for ((step, expected), result) in steps.iter().zip(results.iter().map(Value::to_string)) {
        assert!(result.contains(expected), "{step} gave {result}");
        assert!(!result.contains(SECRET) && !result.contains(KEY), "{step} gave {result}");
    }
    assert_eq!(test_box.read("project/NOTES.md"), "notes\ncounted\n");
    assert_eq!(test_box.read("project/.env"), format!("KEY={SECRET}\n"));
    assert!(test_box.has("project/scratch.txt"));
    test_box.assert_logged(&[
        "permit shell shell:exec cat shell_commands",
        "permit shell fs:write ~/project/NOTES.md project_write",
        "deny shell fs:read ~/project/.env no_env",
        "deny shell fs:delete ~/project/scratch.txt no_deletes",
    ]);
    if is_portable() {
        return;
    }
    assert_eq!(test_box.read("project/src/tides.py"), "high = 2\nlow = 0\n");
    test_box.assert_logged(&[
        "permit agent fs:read ~/project/src/tides.py project_read",
        "permit agent fs:write ~/project/src/tides.py project_write",
        "deny agent fs:read ~/project/.env no_env",
    ]);
}
