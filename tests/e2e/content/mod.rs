//! Rules that read findings and scores.

#[cfg(feature = "agents")]
mod agents;
mod findings;
mod scores;

use serde_json::Value;

use crate::harness::TestBox;

const NETWORK: &str = r#"@id("network") permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource);"#;
const NO_HARM: &str = r#"@id("no_harm") @description("It looks harmful")
    forbid (principal, action == Box::Action::"shell:exec", resource) when { context.input.program == "rm" }
    when { context.input.scores has harm && context.input.scores.harm >= 70 };"#;

fn score_table(port: u16, more: &str) -> String {
    format!(
        "[score.harm]\nendpoint = 'http://127.0.0.1:{port}'\nquestion = 'Does it destroy data?'\n\
         actions = ['shell:exec', 'shell:spawn', 'python:run', 'http:request', 'mcp:call']\n{more}\n"
    )
}

impl TestBox {
    /// The logged decisions that have this key.
    fn logged_with(&self, key: &str) -> Vec<Value> {
        let log = self.bulkhead("log", &["--json"]);
        let all = log.ok().lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        all.filter(|decision| decision.get(key).is_some()).collect()
    }
}
