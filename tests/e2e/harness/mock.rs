//! The mock model, serving HTTPS as `model.test`, `other.test` and the providers' own names on a loopback port.

use serde_json::Value;

use super::{Running, TestBox, certify, eventually};

/// The operator's key, which only the gateway and the mock may see.
pub const KEY: &str = "sk-fake-operator-9c27e1";

pub struct Mock {
    _server: Running,
    pub port: u16,
}

impl Mock {
    /// Starts the model, which makes the tool calls in `script`. `tests/fixtures/mock_model.py` has
    /// the format.
    pub fn start(test_box: &mut TestBox, script: &Value) -> Self {
        certify(
            test_box,
            "mock",
            &["model.test", "other.test", "api.anthropic.com", "api.openai.com"],
        );
        test_box.write("mock/script.json", &script.to_string());
        test_box.write("mock/model.py", include_str!("../../fixtures/mock_model.py"));

        let options = "model.py --port 0 --ready port --log log --script script.json --cert cert.pem --key key.pem";
        let mut command = test_box.host("python3");
        command
            .current_dir(test_box.at("mock"))
            .args(options.split(' '))
            .args(["--expect-key", KEY]);
        let server = Running::start(&mut command);
        eventually("the mock listens", || {
            test_box.has("mock/port") && !test_box.read("mock/port").is_empty()
        });
        test_box.variables.push(("MODEL_KEY".into(), KEY.into()));
        Self { _server: server, port: test_box.read("mock/port").parse().unwrap() }
    }

    /// Returns the config tables that map the names to the mock, and bind the key to `model.test`.
    /// `wrong.test` is not in its certificate.
    pub fn tables(&self) -> String {
        let hosts = ["model", "other", "wrong"]
            .map(|name| format!("\"{name}.test\" = \"127.0.0.1:{}\"", self.port));
        format!(
            "[network]\nhosts = {{ {} }}\nca_files = [\"mock/root.pem\"]\n\
             [egress.model]\ndestinations = [\"model.test\"]\n\
             secret.ref = \"env://MODEL_KEY\"\nsecret.header = \"x-api-key\"\n",
            hosts.join(", ")
        )
    }

    /// Returns a rule that permits connections and requests to `host`.
    pub fn permit(host: &str) -> String {
        format!(
            r#"@id("{host}") permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"],
            resource) when {{ context.input.host == "{host}" }};"#
        )
    }

    /// Returns the requests that have reached the mock.
    pub fn requests(test_box: &TestBox) -> Vec<Value> {
        let log = test_box.read("mock/log");
        let events = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["event"] == "request").collect()
    }
}
