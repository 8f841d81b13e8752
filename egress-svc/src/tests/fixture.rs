//! A running gateway with everything around it.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;

use bulkhead_bus::{Channel, Endpoint, PeerSession};
use bulkhead_checkpoint::proto::ask::Input;
use bulkhead_checkpoint::proto::{
    Ask, Cause, EgressSetup, Notice, Noticed, Outcome, Recorded, Setup, Started, Verdict, Verdicts,
    egress_setup, reply, request, setup,
};
use bulkhead_checkpoint::service::Launch;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

pub use super::wire::{Message, READ_TIMEOUT, Wire};
use crate::certificates::{CertificateAuthority, crypto_provider};
pub use crate::limits::Limits;

pub const SECRET: &str = "sk-real-0123456789";
pub const PLACEHOLDER: &str = "placeholder-77";
/// The header that may use the secret, which is bound to `api.test/v1`.
pub const AUTHORIZED: &str = "Authorization: Bearer placeholder-77";
pub const HOST: &str = "Host: api.test";
pub const OK: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
pub const STREAM: &str = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";

pub struct TestCa {
    pub certificate_pem: String,
    pub key_pem: String,
}

impl TestCa {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::OrganizationName, "Tests");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate().unwrap();
        let certificate_pem = params.self_signed(&key).unwrap().pem();
        Self { certificate_pem, key_pem: key.serialize_pem() }
    }

    fn trusted(&self) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(self.certificate_pem.as_bytes()).unwrap())
            .unwrap();
        let builder = ClientConfig::builder_with_provider(crypto_provider());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
    }
}

/// Given a request's head, reads its body and replies. Returns the request as it arrived.
type Handler = dyn Fn(Message, &mut Wire) -> Option<Message> + Send + Sync;

#[derive(Default)]
pub struct Seen {
    /// Asks whose summary contains this are denied.
    pub denied: Option<&'static str>,
    pub refuses_outcomes: bool,
    pub ignores_body_bytes: bool,
    pub awaits_usage: bool,
    /// Each ask in one line, followed by the name of its hard deny if it has one.
    pub asks: Vec<String>,
    pub notices: Vec<String>,
    /// What reached a server.
    pub connections: usize,
    pub heads: Vec<Message>,
}

pub struct Fixture {
    seen: Arc<Mutex<Seen>>,
    requests: Receiver<Message>,
    outcomes: Receiver<Outcome>,
    pub port: u16,
    pub server_port: u16,
    pub client: Arc<ClientConfig>,
    _control: Channel,
    _folder: tempfile::TempDir,
}

pub fn route() -> egress_setup::Route {
    egress_setup::Route {
        name: "egress.model".into(),
        destinations: vec!["api.test/v1".into()],
        header: "Authorization".into(),
        prefix: "Bearer ".into(),
        placeholder: PLACEHOLDER.into(),
        secret: SECRET.into(),
        ..egress_setup::Route::default()
    }
}

impl Fixture {
    pub fn new() -> Self {
        Self::replying(OK)
    }

    pub fn replying(reply: impl Into<String>) -> Self {
        Self::limited(reply, Limits::default())
    }

    pub fn limited(reply: impl Into<String>, limits: Limits) -> Self {
        let reply = reply.into();
        let handler = move |head, wire: &mut Wire| {
            let request = wire.with_body(head)?;
            wire.send(&reply);
            Some(request)
        };
        Self::start(handler, limits, |_| {})
    }

    /// `api.test` and `other.test` lead to one server, whose certificate names only the first.
    pub fn start(
        handler: impl Fn(Message, &mut Wire) -> Option<Message> + Send + Sync + 'static,
        limits: Limits,
        adjust: impl FnOnce(&mut EgressSetup),
    ) -> Self {
        let seen = Arc::default();
        let folder = tempfile::tempdir().unwrap();
        let ours = TestCa::new();
        let theirs = TestCa::new();
        let (server_port, requests) = start_server(&theirs, Arc::new(handler), &seen);
        let pin = |name: &str| egress_setup::Host {
            name: name.into(),
            ip: "127.0.0.1".into(),
            port: Some(server_port.into()),
        };
        let mut egress = EgressSetup {
            ca_certificate_pem: ours.certificate_pem.clone(),
            ca_key_pem: ours.key_pem.clone(),
            routes: vec![route()],
            hosts: vec![pin("api.test"), pin("other.test")],
            extra_roots_pem: vec![theirs.certificate_pem],
            networks: vec![egress_setup::Network { caller: "agent".into(), ..Default::default() }],
            ..EgressSetup::default()
        };
        adjust(&mut egress);

        let endpoint = format!("{}/egress", folder.path().display());
        let outcomes =
            start_decider(Endpoint::listen(&endpoint, PeerSession::admit).unwrap(), &seen);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let (control, service_end) = Channel::pair().unwrap();
        let service = Some(setup::Service::Egress(egress));
        let launch = Launch {
            setup: Setup {
                endpoint,
                notices: start_shell(folder.path(), &seen),
                service,
                ..Setup::default()
            },
            descriptors: vec![
                unused_channel(),
                listener.into(),
                TcpListener::bind("127.0.0.1:0").unwrap().into(),
                UdpSocket::bind("127.0.0.1:0").unwrap().into(),
            ],
            control: Arc::new(service_end),
        };
        thread::spawn(move || crate::serve_within(launch, limits).unwrap());
        control.receive::<Started>().unwrap();
        let client = ours.trusted();
        Self {
            seen,
            requests,
            outcomes,
            port,
            server_port,
            client,
            _control: control,
            _folder: folder,
        }
    }

    pub fn seen(&self) -> std::sync::MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }

    /// The next request that a server has answered.
    pub fn received(&self) -> Message {
        self.requests.recv_timeout(READ_TIMEOUT).unwrap()
    }

    /// The next outcome of an `http:request`.
    pub fn outcome(&self) -> Outcome {
        self.outcomes.recv_timeout(READ_TIMEOUT).unwrap()
    }

    pub fn proxy(&self) -> Wire {
        Wire::new(TcpStream::connect(("127.0.0.1", self.port)).unwrap())
    }

    pub fn tunnel(&self, target: &str) -> Wire {
        let mut wire = self.proxy();
        assert_eq!(wire.request(&format!("CONNECT {target}"), &[]).status(), 200);
        wire
    }

    /// Trusts the box's authority alone.
    pub fn secured(&self, tunnel: Wire, name: &str) -> Wire {
        tunnel.tls_client(Arc::clone(&self.client), name)
    }

    pub fn https(&self) -> Wire {
        self.secured(self.tunnel("api.test:443"), "api.test")
    }
}

pub fn unused_channel() -> std::os::fd::OwnedFd {
    std::os::unix::net::UnixStream::pair().unwrap().0.into()
}

fn start_server(
    ca: &TestCa,
    handler: Arc<Handler>,
    seen: &Arc<Mutex<Seen>>,
) -> (u16, Receiver<Message>) {
    let authority = CertificateAuthority::new(&ca.certificate_pem, &ca.key_pem).unwrap();
    let mut tls = authority.server_config("api.test", std::time::SystemTime::now()).unwrap();
    Arc::make_mut(&mut tls).alpn_protocols.clear();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let (answered, requests) = mpsc::channel();
    let seen = Arc::clone(seen);
    let converse = move |socket: TcpStream| {
        seen.lock().unwrap().connections += 1;
        let mut first = [0];
        socket.peek(&mut first).ok()?;
        let wire = Wire::new(socket);
        let mut wire = if first == [0x16] { wire.tls_server(tls) } else { wire };
        while let Some(head) = wire.head() {
            seen.lock().unwrap().heads.push(head.clone());
            answered.send(handler(head, &mut wire)?).ok()?;
        }
        Some(())
    };
    thread::spawn(move || {
        for socket in listener.incoming() {
            let converse = converse.clone();
            thread::spawn(move || converse(socket.unwrap()));
        }
    });
    (port, requests)
}

/// Permits all but hard denies and what `Seen::denied` names, and awaits every `http:request`.
fn start_decider(endpoint: Endpoint, seen: &Arc<Mutex<Seen>>) -> Receiver<Outcome> {
    let (reported, outcomes) = mpsc::channel();
    let seen = Arc::clone(seen);
    thread::spawn(move || {
        while let Ok((body, responder)) = endpoint.receive() {
            let mut seen = seen.lock().unwrap();
            responder.send(match body {
                request::Body::Decide(decide) => {
                    let verdicts = decide.asks.iter().map(|ask| judge(ask, &mut seen)).collect();
                    reply::Body::Verdicts(Verdicts { verdicts })
                }
                request::Body::Catalog(_)
                | request::Body::Foresee(_)
                | request::Body::Waiting(_) => {
                    panic!("the gateway sent {body:?}")
                }
                request::Body::Report(_) if seen.refuses_outcomes => {
                    reply::Body::Refused("the disk is full".into())
                }
                request::Body::Report(report) => {
                    report.outcomes.into_iter().for_each(|outcome| drop(reported.send(outcome)));
                    reply::Body::Recorded(Recorded {})
                }
            });
        }
    });
    outcomes
}

fn judge(ask: &Ask, seen: &mut Seen) -> Verdict {
    let (mut summary, awaits_outcome) = match ask.input.as_ref().unwrap() {
        Input::Connect(to) => {
            let ip = to.ip.as_deref().unwrap_or("unresolved");
            (format!("connect {}:{} {ip}", to.host, to.port), false)
        }
        Input::Http(http) => {
            let route = if http.intercepted { "tunnel" } else { "plain" };
            let target = format!("{}:{}{}", http.host, http.port, http.path);
            (format!("{route} {} {target} {}", http.method, http.body_bytes), true)
        }
        other => panic!("the gateway raised {other:?}"),
    };
    summary.extend(ask.floor.iter().map(|floor| format!(" !{}", floor.gate)));
    seen.asks.push(summary.clone());
    let id = ask.id.clone();
    if ask.floor.is_some() || seen.denied.is_some_and(|text| summary.contains(text)) {
        let denial = format!("denied {summary}");
        return Verdict { id, cause: Cause::Forbidden.into(), denial, ..Verdict::default() };
    }
    let Seen { ignores_body_bytes, awaits_usage, .. } = *seen;
    let cause = Cause::Permitted.into();
    let denial = String::new();
    Verdict {
        id,
        cause,
        denial,
        awaits_outcome,
        ignores_body_bytes,
        awaits_usage,
        ..Verdict::default()
    }
}

/// Stands in for the shell checkpoint, and returns its socket.
fn start_shell(folder: &std::path::Path, seen: &Arc<Mutex<Seen>>) -> String {
    let socket = format!("{}/notices", folder.display());
    let seen = Arc::clone(seen);
    let listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    thread::spawn(move || {
        for link in listener.incoming().flatten().map(Channel::from) {
            let Notice { id, text, .. } = link.receive().unwrap();
            seen.lock().unwrap().notices.push(text);
            let _ = link.send(&Noticed { id });
        }
    });
    socket
}
