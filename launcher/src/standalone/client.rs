//! The variables that lead a program to a gateway that runs alone.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use bulkhead_config::{BoxVariables, Config, HostEnv, Process};
use bulkhead_proto::text::as_text;

use super::persisted_state::{GatewayAddresses, GatewayState};

/// Relative to the box directory. A box's own certificate is elsewhere, as each run replaces that.
pub(super) const CERTIFICATE: &str = "gateway/cert.pem";
pub(super) const VARIABLES: &str = "gateway/client.env";

/// The caller of whatever arrives at `--listen` or on a broker's input.
pub(super) const CALLER: &str = "agent";

impl GatewayState {
    pub fn variables(&self, addresses: GatewayAddresses) -> BoxVariables {
        BoxVariables {
            proxy_port: addresses.proxy.port(),
            receiver_port: addresses.receiver.port(),
            placeholders: self.placeholders.clone().into_iter().collect(),
            ..BoxVariables::default()
        }
    }

    /// The variables that `process` would have in a box, but leading to this gateway.
    pub fn environment(
        &self,
        config: &Config,
        host_env: &HostEnv,
        process: Option<&Process>,
        addresses: GatewayAddresses,
    ) -> BTreeMap<String, String> {
        let in_a_box = |name: &str| as_text(config.box_dir.join(name));
        let changes = [
            (in_a_box("trust/cert.pem"), in_a_box(CERTIFICATE)),
            (format!("http://127.0.0.1:{}", addresses.proxy.port()), proxy_url(addresses.proxy)),
        ];
        let mut environment = config.environment(process, host_env, &self.variables(addresses));
        for value in environment.values_mut() {
            if let Some((_, new)) = changes.iter().find(|(old, _)| old == value) {
                value.clone_from(new);
            }
        }
        environment
    }

    /// The variables as assignments that a shell and systemd both read.
    pub fn for_client(
        &self,
        config: &Config,
        host_env: &HostEnv,
        addresses: GatewayAddresses,
    ) -> String {
        let mut environment = self.environment(config, host_env, None, addresses);
        environment.retain(|name, _| !["HOME", "PATH", "PWD", "USER"].contains(&name.as_str()));
        environment.iter().map(|(name, value)| format!("{name}={}\n", quoted(value))).collect()
    }
}

pub(super) fn proxy_url(mut address: SocketAddr) -> String {
    match address {
        SocketAddr::V4(_) if address.ip().is_unspecified() => {
            address.set_ip(Ipv4Addr::LOCALHOST.into())
        }
        SocketAddr::V6(_) if address.ip().is_unspecified() => {
            address.set_ip(Ipv6Addr::LOCALHOST.into())
        }
        _ => {}
    }
    format!("http://{address}")
}

pub(super) fn quoted(value: &str) -> String {
    if value
        .chars()
        .all(|character| character.is_ascii_alphanumeric() || "_-./:,".contains(character))
    {
        return value.into();
    }
    let mut escaped = String::new();
    for character in value.chars() {
        if "\"\\$`".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    format!("\"{escaped}\"")
}
