//! The hosts that the config names as MCP servers. Their requests also go to the MCP checkpoint.

use bulkhead_canonical::Destination;
use bulkhead_checkpoint::proto::egress_setup;

use crate::BoxError;

pub struct McpServers {
    /// The path of the MCP checkpoint's socket.
    pub socket: String,
    /// Each destination, with the name of its server.
    hosts: Vec<(Destination, String)>,
}

impl McpServers {
    pub fn new(servers: &[egress_setup::McpServer], socket: String) -> Result<Self, BoxError> {
        let mut hosts = Vec::new();
        for server in servers {
            for destination in &server.destinations {
                hosts.push((destination.parse()?, server.name.clone()));
            }
        }
        Ok(Self { socket, hosts })
    }

    /// Returns the name of the MCP server at `host`. The path is ignored, so that no other way of
    /// writing it bypasses the checkpoint.
    pub fn at(&self, host: &str) -> Option<&str> {
        self.hosts
            .iter()
            .find(|(destination, _)| destination.has_host(host))
            .map(|(_, name)| name.as_str())
    }
}
