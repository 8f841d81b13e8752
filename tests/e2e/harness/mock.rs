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
    pub fn start(site: &mut TestBox, script: &Value) -> Self {
        certify(site, "mock", &["model.test", "other.test", "api.anthropic.com", "api.openai.com"]);
        site.write("mock/script.json", &script.to_string());
        site.write("mock/model.py", include_str!("../../fixtures/mock_model.py"));

        let options = "model.py --port 0 --ready port --log log --script script.json --cert cert.pem --key key.pem";
        let mut command = site.host("python3");
        command.current_dir(site.at("mock")).args(options.split(' ')).args(["--expect-key", KEY]);
        let server = Running::start(&mut command);
        eventually("the mock listens", || {
            site.has("mock/port") && !site.read("mock/port").is_empty()
        });
        site.variables.push(("MODEL_KEY".into(), KEY.into()));
        Self { _server: server, port: site.read("mock/port").parse().unwrap() }
    }

    /// Maps the names to the mock, and binds the key to `model.test`. `wrong.test` is not in its
    /// certificate.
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

    pub fn permit(host: &str) -> String {
        format!(
            r#"@id("{host}") permit (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"],
            resource) when {{ context.input.host == "{host}" }};"#
        )
    }

    /// The requests that reached it.
    pub fn requests(site: &TestBox) -> Vec<Value> {
        let log = site.read("mock/log");
        let events = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["event"] == "request").collect()
    }
}
