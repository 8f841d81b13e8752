//! The mock model, serving HTTPS as `model.test`, `other.test` and the providers' own names on a loopback port.

use serde_json::Value;

use super::{Running, TestBox, certify, eventually};

/// The operator's key, which only the gateway and the mock may see.
pub const KEY: &str = "sk-fake-operator-9c27e1";

const NAMES: [&str; 12] = [
    "model.test",
    "other.test",
    "api.anthropic.com",
    "api.openai.com",
    "auth.openai.com",
    "bedrock-runtime.eu-west-1.amazonaws.com",
    "bedrock.eu-west-1.amazonaws.com",
    "chatgpt.com",
    "generativelanguage.googleapis.com",
    "github.com",
    "platform.claude.com",
    "us-east5-aiplatform.googleapis.com",
];

pub struct Mock {
    _server: Running,
    pub port: u16,
}

impl Mock {
    /// Starts the model, which makes the tool calls in `script`. `tests/fixtures/mock_model.py` has
    /// the format.
    pub fn start(test_box: &mut TestBox, script: &Value) -> Self {
        Self::start_with(test_box, script, &["--expect-key", KEY])
    }

    /// Like [`Self::start`], for a model that takes a log-in's tokens and renews them.
    pub fn with_logins(test_box: &mut TestBox, script: &Value) -> Self {
        Self::start_with(test_box, script, &["--login", "--hosts", &NAMES.join(",")])
    }

    pub fn start_with(test_box: &mut TestBox, script: &Value, flags: &[&str]) -> Self {
        certify(test_box, "mock", &NAMES);
        test_box.write("mock/script.json", &script.to_string());
        test_box.write("mock/model.py", include_str!("../../fixtures/mock_model.py"));

        let options = "model.py --port 0 --ready port --log log --script script.json --cert cert.pem --key key.pem";
        let mut command = test_box.host("python3");
        command.current_dir(test_box.at("mock")).args(options.split(' ')).args(flags);
        let server = Running::start(&mut command);
        eventually("the mock listens", || {
            test_box.has("mock/port") && !test_box.read("mock/port").is_empty()
        });
        test_box.variables.push(("MODEL_KEY".into(), KEY.into()));
        Self { _server: server, port: test_box.read("mock/port").parse().unwrap() }
    }

    /// The flags that make it answer for each provider, in a box that starts one folder below the home.
    pub fn flags(&self) -> Vec<String> {
        let mapped = NAMES.map(|name| format!("--map-host={name}=127.0.0.1:{}", self.port));
        [mapped.as_slice(), &["--ca-file=../mock/root.pem".into()]].concat()
    }

    /// Makes the current access token void, as its expiry would.
    pub fn expire(&self, test_box: &TestBox) {
        test_box.outside(&format!("curl -fsd '' http://127.0.0.1:{}/expire", self.port)).ok();
    }

    /// The status of each attempt to renew a log-in.
    pub fn renewals(test_box: &TestBox) -> Vec<u64> {
        Self::requests(test_box).iter().filter_map(|request| request["status"].as_u64()).collect()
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
