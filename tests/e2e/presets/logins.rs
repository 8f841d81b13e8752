//! A log-in that is renewed, or damaged, in a box. The files have the shapes that the real agents write.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::test_box;
use crate::harness::{Running, TestBox, eventually, processes};

const AGENTS: [Agent; 3] = [
    Agent { name: "claude", file: ".claude/.credentials.json" },
    Agent { name: "codex", file: ".codex/auth.json" },
    Agent { name: "pi", file: ".pi/agent/auth.json" },
];
const KEPT: &str = "so yours is kept";

struct Agent {
    name: &'static str,
    file: &'static str,
}

impl Agent {
    fn login_with(&self, access: &str, refresh: &str, day: u32) -> Value {
        match self.name {
            "claude" => {
                json!({ "claudeAiOauth": { "accessToken": access, "refreshToken": refresh, "expiresAt": day } })
            }
            "codex" => json!({
                "OPENAI_API_KEY": null,
                "tokens": { "access_token": access, "refresh_token": refresh },
                "last_refresh": format!("2026-01-{day:02}T10:00:00.123456789Z"),
            }),
            _ => {
                json!({ "anthropic": { "type": "oauth", "access": access, "refresh": refresh, "expires": day } })
            }
        }
    }

    fn login(&self, day: u32) -> Value {
        self.login_with(&format!("access-{day}"), &format!("refresh-{day}"), day)
    }

    fn logged_in(&self) -> TestBox {
        let mut test_box = test_box();
        test_box.stand_in_for(self.name).write(self.file, &self.login(2).to_string());
        test_box.write("other/README.md", "");
        test_box
    }

    fn outside(&self, test_box: &TestBox) -> Value {
        test_box.read(self.file).parse().unwrap_or_default()
    }

    /// Returns a script that rewrites the log-in file in place, as Codex and pi do.
    fn in_place(&self, text: impl std::fmt::Display) -> String {
        format!("printf %s '{text}' >~/{}", self.file)
    }

    /// Returns a script that replaces the log-in file by a rename, as Claude Code does.
    fn by_rename(&self, text: impl std::fmt::Display) -> String {
        format!("printf %s '{text}' >~/{0}.new; mv ~/{0}.new ~/{0}", self.file)
    }

    /// Starts a box that runs `script` once it is sent a line.
    fn waiting(&self, test_box: &TestBox, folder: &str, script: &str) -> Running {
        let script = format!("echo up; read -r; {script}");
        let mut running =
            Running::start(&mut test_box.in_folder(folder, &["run", self.name, &script]));
        running.expect("up\n");
        running
    }
}

#[test]
fn a_renewal_comes_back_and_a_blank_half_written_or_older_file_does_not() {
    for agent in AGENTS {
        let test_box = agent.logged_in();
        let half = &agent.login(3).to_string()[..40];
        for script in [
            agent.by_rename(agent.login_with("", "", 3)),
            agent.by_rename(agent.login_with("access", "", 3)),
            agent.by_rename(agent.login(1)),
            agent.in_place(half),
            agent.in_place("{}"),
        ] {
            // Each run starts with the good one again.
            let output =
                test_box.here(&["run", agent.name, &format!("cat ~/{}; {script}", agent.file)]);
            assert_eq!(agent.outside(&test_box), agent.login(2), "{script}");
            assert_eq!(output.says(KEPT).ok(), agent.login(2).to_string());
        }
        for (day, script) in
            [(3, agent.in_place(agent.login(3))), (4, agent.by_rename(agent.login(4)))]
        {
            test_box.here(&["run", agent.name, &script]).never_shows(KEPT).ok();
            assert_eq!(agent.outside(&test_box), agent.login(day), "{script}");
        }
    }
}

#[test]
fn a_renewal_outlasts_another_runs_failure_to_renew_whichever_ends_first() {
    for agent in AGENTS {
        for order in [[0, 1], [1, 0]] {
            let test_box = agent.logged_in();
            let mut runs = [
                Some(agent.waiting(
                    &test_box,
                    "project",
                    &agent.by_rename(agent.login_with("", "", 1)),
                )),
                Some(agent.waiting(&test_box, "other", &agent.by_rename(agent.login(3)))),
            ];
            for index in order {
                runs[index].take().unwrap().finish().ok();
            }
            assert_eq!(agent.outside(&test_box), agent.login(3), "{} {order:?}", agent.name);
        }
    }
}

#[test]
fn a_renewal_reaches_the_host_and_another_box_while_both_run() {
    let agent = &AGENTS[0];
    let test_box = agent.logged_in();
    let wait = format!("until grep -q refresh-3 ~/{}; do sleep 0.05; done", agent.file);
    let other = agent.waiting(&test_box, "other", &wait);
    let mut renewing =
        agent.waiting(&test_box, "project", &(agent.by_rename(agent.login(3)) + "; read -r"));
    renewing.send("\n");
    eventually("the host has it", || agent.outside(&test_box) == agent.login(3));
    other.finish().never_shows(KEPT).ok();
    // The launcher has a second thread now, which must not take the agent's signals.
    processes::signal(renewing.pid(), Signal::TERM);
    renewing.wait().exits(143);
}

#[test]
fn a_log_out_or_another_account_outside_is_not_undone() {
    let agent = &AGENTS[0];
    let test_box = agent.logged_in();
    let running = agent.waiting(&test_box, "project", "true");
    test_box.write(agent.file, &agent.login(1).to_string());
    running.finish().ok();
    assert_eq!(agent.outside(&test_box), agent.login(1));

    let running = agent.waiting(&test_box, "project", &agent.by_rename(agent.login(3)));
    std::fs::remove_file(test_box.at(agent.file)).unwrap();
    running.finish().ok();
    assert!(!test_box.has(agent.file));
}

#[test]
fn only_tokens_come_back_to_pi_whose_keys_can_be_commands() {
    let agent = &AGENTS[2];
    let test_box = agent.logged_in();
    let command = json!({ "type": "api_key", "key": "!true" });
    let mut changed = agent.login(3);
    changed["openai"] = command.clone();
    changed["anthropic"].as_object_mut().unwrap().extend(command.as_object().unwrap().clone());
    test_box.here(&["run", "pi", &agent.in_place(changed)]).ok();
    assert_eq!(agent.outside(&test_box), agent.login(3));
}

#[test]
fn a_file_that_was_blanked_outside_does_not_replace_the_boxs_good_copy_but_a_log_out_does() {
    for agent in AGENTS {
        let test_box = agent.logged_in();
        let show = format!("cat ~/{}", agent.file);
        test_box.here(&["run", agent.name, "true"]).ok();
        test_box.write(agent.file, &agent.login_with("", "", 1).to_string());
        assert_eq!(test_box.here(&["run", agent.name, &show]).ok(), agent.login(2).to_string());
        test_box.write(agent.file, "{}");
        test_box.here(&["run", agent.name, &show]).never_shows("refresh-2");
    }
}

#[test]
fn a_renewal_keeps_the_other_tokens_in_the_file_and_undoes_no_log_out() {
    let agent = &AGENTS[0];
    let test_box = agent.logged_in();
    let with_mcp = |mut login: Value| {
        login["mcpOAuth"] = json!({ "docs": { "accessToken": "mcp" } });
        login
    };
    test_box.write(agent.file, &with_mcp(agent.login(2)).to_string());
    test_box.here(&["run", agent.name, &agent.by_rename(agent.login(3))]).never_shows(KEPT).ok();
    assert_eq!(agent.outside(&test_box), with_mcp(agent.login(3)));

    let running = agent.waiting(&test_box, "project", &agent.by_rename(agent.login(4)));
    test_box.write(agent.file, &with_mcp(json!({})).to_string());
    running.finish().ok();
    assert_eq!(agent.outside(&test_box), with_mcp(json!({})));
}
