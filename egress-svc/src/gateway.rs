//! What all connections share.

use std::sync::Arc;

use bulkhead_canonical::Destination;
use bulkhead_checkpoint::proto::{EgressSetup, Granted, notice};
use bulkhead_checkpoint::{Channel, Notices};
use tokio::sync::Semaphore;

use crate::BoxError;
use crate::certificates::CertificateAuthority;
use crate::connections::Connections;
use crate::credential::Credentials;
use crate::decider::Bus;
use crate::fields::Field;
use crate::git::Git;
use crate::limits::{self, Limits};
use crate::mcp_servers::McpServers;
use crate::target::Server;
use crate::threads::BlockingPool;
use crate::upstream::{Connector, Dialer, Trust};
use crate::usage::{Overruns, Prices};

pub struct Gateway {
    pub authority: CertificateAuthority,
    pub credentials: Credentials,
    pub connections: Arc<Connections>,
    pub bus: Arc<Bus>,
    pub connector: Arc<Connector>,
    pub fields: Vec<Field>,
    pub git: Git,
    pub mcp: McpServers,
    pub overruns: Arc<Overruns>,
    pub prices: Prices,
    /// The fake secrets that the agent holds, which a scan must not report.
    pub placeholders: Arc<[String]>,
    pub scan_threads: BlockingPool,
    pub limits: Limits,
    /// One permit for each client's connection that may be open.
    pub slots: Arc<Semaphore>,
    /// One permit for each byte of request bodies that may be held.
    pub held_bytes: Arc<Semaphore>,
    tunnels: Vec<Destination>,
    granted_file: String,
    pub notices: Arc<Notices>,
    notice_threads: BlockingPool,
}

impl Gateway {
    /// Does no I/O: a box's start waits for it.
    pub fn new(
        setup: EgressSetup,
        notices: Arc<Notices>,
        connections: Arc<Connections>,
        launcher: Channel,
        limits: Limits,
    ) -> Result<Self, BoxError> {
        Ok(Self {
            authority: CertificateAuthority::new(&setup.ca_certificate_pem, &setup.ca_key_pem)
                .map_err(|error| format!("the box's certificate authority is unusable: {error}"))?,
            placeholders: setup.routes.iter().map(|route| route.placeholder.clone()).collect(),
            scan_threads: BlockingPool::new(limits::SCAN_THREADS),
            credentials: Credentials::new(setup.routes, launcher)?,
            connector: Arc::new(Connector {
                dialer: Dialer::new(
                    &setup.hosts,
                    &setup.proxy.unwrap_or_default(),
                    limits.sockets,
                )?,
                pool: Arc::default(),
                trust: Trust::new(&setup.extra_roots_pem)?,
                handshake_timeout: limits.handshake,
            }),
            overruns: Arc::default(),
            prices: Prices(setup.prices),
            git: Git {
                checkpoint_socket: setup.git_socket,
                logins_socket: setup.git_logins_socket,
                tickets: Default::default(),
            },
            mcp: McpServers::new(&setup.mcp_servers, setup.mcp_socket)?,
            fields: setup.fields.into_iter().map(Field::new).collect::<Result<_, _>>()?,
            bus: Arc::new(Bus::new(Arc::clone(&connections.bus))),
            connections,
            limits,
            slots: Arc::new(Semaphore::new(limits.connections)),
            held_bytes: Arc::new(Semaphore::new(limits::ALL_HELD_BYTES)),
            tunnels: setup.tunnels.iter().map(|entry| entry.parse()).collect::<Result<_, _>>()?,
            granted_file: setup.granted_file,
            notices,
            notice_threads: BlockingPool::new(limits::NOTICE_THREADS),
        })
    }

    /// Whether `[network] tunnels` or a grant lists the server, so that its traffic is relayed unread.
    pub fn is_opaque_tunnel(&self, server: &Server) -> bool {
        let lists = |entry: &Destination| entry.matches(&server.host, server.port, "/");
        let granted = self.granted().tunnels;
        self.tunnels.iter().any(lists)
            || granted.iter().flat_map(|it| it.parse()).any(|it| lists(&it))
    }

    pub fn has_a_git_remote(&self, server: &Server) -> bool {
        let start = format!("{server}/");
        self.granted().git_remotes.iter().any(|remote| remote.starts_with(&start))
    }

    pub fn granted(&self) -> Granted {
        bulkhead_checkpoint::read_granted(&self.granted_file)
    }

    /// Has the sentence printed by the command that connected from `client_port`.
    pub async fn notify(&self, client_port: u16, sentence: String) {
        let notices = Arc::clone(&self.notices);
        let subject = notice::Subject::ClientPort(client_port.into());
        if let Err(error) = self.notice_threads.run(move || notices.tell(subject, &sentence)).await
        {
            tracing::warn!(%error, "a refusal was not passed on to its command");
        }
    }
}
