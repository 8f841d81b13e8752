//! The variables that a process in the box starts with.

use std::collections::BTreeMap;

use bulkhead_proto::text::as_text;

use crate::model::{AGENT, Config, HostEnv, Process};

const DEFAULT_PATH: &str = "/usr/bin:/bin";

const PROXY: &[&str] = &["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];

const PROXY_OPTIONS: &[(&str, &str)] = &[
    ("NO_PROXY", "127.0.0.1,localhost,::1"),
    ("no_proxy", "127.0.0.1,localhost,::1"),
    ("NODE_USE_ENV_PROXY", "1"),
];

/// Variables that make a client use the gateway and trust it, where nothing captures its connections. Go on a Mac
/// would otherwise ignore `SSL_CERT_FILE`.
const WITHOUT_CAPTURE: &[(&str, &str)] =
    &[("GODEBUG", "x509sslcertoverrideplatform=1"), ("NODE_USE_ENV_PROXY", "1")];

/// Variables that always name the file of this run's certificate authority.
const CERTIFICATE: &[&str] = &[
    "AWS_CA_BUNDLE",
    "CODEX_CA_CERTIFICATE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// Variables that name that file unless the table's `env` sets them, which Strands Box
/// allows.
const CERTIFICATE_BY_DEFAULT: &[&str] =
    &["CARGO_HTTP_CAINFO", "CURL_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "PIP_CERT"];

/// Variables that make a runtime load code before the program's own.
#[rustfmt::skip]
const LOADER_HOOKS: &[&str] = &[
    "BASH_ENV", "CLASSPATH", "ENV", "GEM_PATH", "JAVA_TOOL_OPTIONS", "NODE_OPTIONS", "PERL5LIB",
    "PERL5OPT", "RUBYOPT", "_JAVA_OPTIONS",
];

const RESERVED_PREFIXES: &[&str] = &["DYLD_", "LD_", "OTEL_EXPORTER_OTLP_", "PYTHON"];

/// The values that differ from run to run. It holds a password, and so has no `Debug`.
#[derive(Clone, Default)]
pub struct BoxVariables {
    pub proxy_port: u16,
    /// The port to which the agent exports its own telemetry.
    pub receiver_port: u16,
    /// When both ports are on the host's loopback, a client proves with this password that it is
    /// in the box. Otherwise it is empty.
    pub password: String,
    /// The box's temporary folder, where that cannot be `/tmp`.
    pub tmp: Option<String>,
    /// Each route's variable and its placeholder.
    pub placeholders: Vec<(String, String)>,
}

/// The variables that `${NAME}` in a `command` can name, in the order of [`BoxVariables::telemetry`].
pub(crate) const EXPANDED: [&str; 3] = [
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_EXPORTER_OTLP_PROTOCOL",
];

impl BoxVariables {
    /// Returns the arguments of a table's `command`, with each `${NAME}` expanded.
    pub fn arguments(&self, process: &Process) -> Vec<String> {
        let expand = |word: &String| {
            self.telemetry().fold(word.clone(), |word, (name, value)| {
                word.replace(&format!("${{{name}}}"), &value)
            })
        };
        process.args.iter().map(expand).collect()
    }

    /// Returns the variables that point at the gateway. Networks that share a loopback interface
    /// each have their own values.
    pub fn of_the_network(&self) -> impl Iterator<Item = (&'static str, String)> {
        let user = if self.password.is_empty() {
            String::new()
        } else {
            format!("box:{}@", self.password)
        };
        let proxy = format!("http://{user}127.0.0.1:{}", self.proxy_port);
        PROXY.iter().map(move |name| (*name, proxy.clone())).chain(self.telemetry())
    }

    /// Returns the variables that point at the temporary folder. zsh and Apple's developer tools ignore `TMPDIR`.
    pub fn of_the_tmp(&self) -> impl Iterator<Item = (&'static str, String)> {
        let names = [("TMPDIR", ""), ("TMPPREFIX", "/zsh"), ("xcrun_db", "/xcrun_db")];
        self.tmp.iter().flat_map(move |tmp| names.map(|(name, end)| (name, format!("{tmp}{end}"))))
    }

    fn telemetry(&self) -> impl Iterator<Item = (&'static str, String)> {
        let base = format!("http://127.0.0.1:{}/{}", self.receiver_port, self.password);
        let base = base.trim_end_matches('/').to_owned();
        EXPANDED.into_iter().zip([
            base.clone(),
            format!("{base}/v1/traces"),
            "http/protobuf".into(),
        ])
    }
}

impl Config {
    /// Returns the whole environment of `process`. `None` stands for an empty `[agent]` table.
    pub fn environment(
        &self,
        process: Option<&Process>,
        host_env: &HostEnv,
        variables: &BoxVariables,
    ) -> BTreeMap<String, String> {
        let table = process.map(|process| &process.env);
        let certificate = as_text(self.box_dir.join("trust/cert.pem"));
        let workspace = process.and_then(|process| process.workspace.as_ref());
        let mut path = declared_path(table, host_env).to_owned();
        if process.is_none_or(|process| process.table == AGENT) {
            path = format!("{}:{path}", self.box_dir.join("bin").display());
        }

        // A later assignment overrides an earlier one.
        let mut environment = BTreeMap::new();
        let mut set = |name: &str, value: &str| _ = environment.insert(name.into(), value.into());
        let has_gateway = process.is_none_or(|process| process.contain_egress);
        if has_gateway {
            for (name, placeholder) in &variables.placeholders {
                set(name, placeholder);
            }
            for name in CERTIFICATE_BY_DEFAULT {
                set(name, &certificate);
            }
        }
        set("HOME", &as_text(&host_env.home));
        for (name, value) in variables.of_the_tmp() {
            set(name, &value);
        }
        if let Some(table) = table {
            for (name, value) in table {
                set(name, value);
            }
        }
        if has_gateway {
            for name in CERTIFICATE {
                set(name, &certificate);
            }
            for (name, value) in PROXY_OPTIONS {
                // These names are reserved, so only a preset can have put one in the table.
                if table.is_none_or(|env| !env.contains_key(*name)) {
                    set(name, value);
                }
            }
            if !variables.password.is_empty() {
                for (name, value) in WITHOUT_CAPTURE {
                    // A preset turns the reserved one off, and counts on the capture.
                    if is_reserved(name) || table.is_none_or(|env| !env.contains_key(*name)) {
                        set(name, value);
                    }
                }
            }
            for (name, value) in variables.of_the_network() {
                set(name, &value);
            }
        }
        // Only a preset can have put it in the table.
        set("USER", table.and_then(|env| env.get("USER")).map_or("strands-box", String::as_str));
        set("PWD", &as_text(workspace.unwrap_or(&self.workspace)));
        set("PATH", &path);
        environment
    }
}

/// Returns the table's PATH, or else the operator's. An empty PATH would mean the current
/// folder, so the default takes its place.
pub(crate) fn declared_path<'a>(
    table: Option<&'a BTreeMap<String, String>>,
    host_env: &'a HostEnv,
) -> &'a str {
    let declared = table.and_then(|env| env.get("PATH")).or(host_env.path.as_ref());
    declared.filter(|path| !path.is_empty()).map_or(DEFAULT_PATH, String::as_str)
}

pub(crate) fn is_valid_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(|c: char| c == '=' || c.is_whitespace() || c.is_control())
}

/// Whether a table may not set this variable.
pub(crate) fn is_reserved(name: &str) -> bool {
    [PROXY, CERTIFICATE, LOADER_HOOKS, &["PWD", "USER"]].iter().any(|names| names.contains(&name))
        || PROXY_OPTIONS.iter().any(|(option, _)| *option == name)
        || RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether the box decides this variable's value, so that the operator's cannot be passed in.
pub fn is_the_boxs_own(name: &str) -> bool {
    is_reserved(name) || is_defaulted(name) || name == "TMPDIR"
}

/// Whether the box sets this variable when the table does not.
pub(crate) fn is_defaulted(name: &str) -> bool {
    ["HOME", "PATH"].contains(&name) || CERTIFICATE_BY_DEFAULT.contains(&name)
}
