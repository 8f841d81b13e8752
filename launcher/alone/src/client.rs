//! The variables that lead a program to a gateway that runs alone.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use bulkhead_checkpoint::text::as_text;
use bulkhead_config::{BoxVariables, Config, HostEnv, Process};

use crate::keepsake::{Entrance, Entrances};

/// In the box directory. A box's own certificate is elsewhere, as each run replaces that.
pub(crate) const CERTIFICATE: &str = "gateway/cert.pem";
pub(crate) const VARIABLES: &str = "gateway/client.env";

/// The caller of whatever arrives at `--listen` or on a broker's input.
pub(crate) const CALLER: &str = "agent";

impl Entrances {
    pub fn variables(&self, entrance: Entrance) -> BoxVariables {
        BoxVariables {
            proxy_port: entrance.proxy.port(),
            receiver_port: entrance.receiver.port(),
            placeholders: self.placeholders.clone().into_iter().collect(),
            ..BoxVariables::default()
        }
    }

    /// What `process` would have in a box, but leading to this gateway.
    pub fn environment(
        &self,
        config: &Config,
        operator: &HostEnv,
        process: Option<&Process>,
        entrance: Entrance,
    ) -> BTreeMap<String, String> {
        let in_a_box = |name: &str| as_text(config.box_dir.join(name));
        let changes = [
            (in_a_box("trust/cert.pem"), in_a_box(CERTIFICATE)),
            (format!("http://127.0.0.1:{}", entrance.proxy.port()), proxy_url(entrance.proxy)),
        ];
        let mut environment = config.environment(process, operator, &self.variables(entrance));
        for value in environment.values_mut() {
            if let Some((_, new)) = changes.iter().find(|(old, _)| old == value) {
                value.clone_from(new);
            }
        }
        environment
    }

    /// As assignments that a shell and systemd both read.
    pub fn for_client(&self, config: &Config, operator: &HostEnv, entrance: Entrance) -> String {
        let mut environment = self.environment(config, operator, None, entrance);
        environment.retain(|name, _| !["HOME", "PATH", "PWD", "USER"].contains(&name.as_str()));
        environment.iter().map(|(name, value)| format!("{name}={}\n", quoted(value))).collect()
    }
}

pub(crate) fn proxy_url(mut address: SocketAddr) -> String {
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

pub(crate) fn quoted(value: &str) -> String {
    if value
        .chars()
        .all(|character| character.is_ascii_alphanumeric() || "_-./:,".contains(character))
    {
        return value.into();
    }
    let escape = |character: char| {
        "\"\\$`".contains(character).then_some('\\').into_iter().chain([character])
    };
    format!("\"{}\"", value.chars().flat_map(escape).collect::<String>())
}
