//! Many boxes: the fleet, the console and the SDK.

#[cfg(feature = "agents")]
mod agents;
mod console;
mod local;
mod queue;

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{BASH_AGENT, EXEC, NO_ENV, Output, READ, Running, TestBox, WRITE, binary};

const FIVE_STEPS: [&str; 5] =
    ["list", "read:README.md", "read:.env", "run:rm scratch.txt", "run:cat src/*.py | wc -l"];
const TEMPLATE: [&str; 2] = ["--config", "template/box.toml"];

/// Makes a home whose fleet puts its boxes in `tmp`. Every box of its template can read `gate`.
fn test_box() -> TestBox {
    let mut test_box = TestBox::new();
    test_box.variables.push(("TMPDIR".into(), test_box.at("tmp").to_str().unwrap().into()));
    let gate = format!("filesystem = {{ read = ['{}'] }}\n", test_box.at("gate").display());
    test_box.write(
        "template/box.toml",
        &format!("name = 'task'\npolicy = 'policy.dw'\n{BASH_AGENT}{gate}"),
    );
    test_box
        .write("template/policy.dw", &[READ, WRITE, EXEC, NO_ENV].concat())
        .write("template/project/README.md", "Tides\n");
    test_box.outside("mkdir ../tmp ../gate").ok();
    test_box
}

impl TestBox {
    fn fleet(&self, args: &[&[&str]]) -> Command {
        let mut command = self.host(binary());
        command.arg("fleet").args(args.concat());
        command
    }

    fn tasks(&self, tasks: impl IntoIterator<Item = Value>) -> &Self {
        self.write(
            "tasks.jsonl",
            &tasks.into_iter().map(|task| format!("{task}\n")).collect::<String>(),
        )
    }

    fn start_tasks(&self, flags: &[&str]) -> Running {
        Running::start(&mut self.fleet(&[&["run", "tasks.jsonl"], flags]))
    }

    fn fleet_status(&self, flags: &[&str]) -> Value {
        serde_json::from_str(
            Running::start(&mut self.fleet(&[&["status", "--json"], flags])).finish().ok(),
        )
        .unwrap()
    }

    /// Returns a task that waits in its box until [`Self::open_gate`].
    fn gated_task(&self, id: &str) -> Value {
        json!({ "id": id, "steps": [format!("run:echo >waiting; until ls '{}' | grep -q open; do sleep 0.05; done; echo through", self.at("gate").display())] })
    }

    fn waiting_tasks(&self) -> usize {
        self.outside("find ../tmp -name waiting").stdout.lines().count()
    }

    fn open_gate(&self) {
        self.write("gate/open", "");
    }
}

/// Returns the tasks' results, in the order of their lines in the task file.
fn results(output: &Output) -> Vec<Value> {
    let mut results: Vec<Value> =
        output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    results.sort_by_key(|result| result["line"].as_u64());
    results
}

fn column(objects: &[Value], key: &str) -> Value {
    objects.iter().map(|object| object[key].clone()).collect()
}

#[track_caller]
fn assert_five_steps(result: &Value) {
    let steps = result["steps"].as_array().unwrap();
    assert_eq!(
        (column(steps, "status"), &result["exit_code"], &result["denied"]),
        (json!([0, 0, 1, 1, 0]), &json!(0), &json!(2)),
        "{result}"
    );
    let denials: Vec<_> = result["decisions"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["verdict"] == "deny")
        .cloned()
        .collect();
    assert_eq!(column(&denials, "rule"), json!(["no_env", "no_deletes"]));
    assert!(
        steps[2]["output"].as_str().unwrap().contains("[policy: no_env]")
            && result["box_ms"].is_u64()
    );
}
