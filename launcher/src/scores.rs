//! The only way from the score service to the network: sockets that the launcher has pointed at the configured endpoints.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use bulkhead_cli_args::{Ask, FoundModel};
use bulkhead_config::{Config, Endpoint, HostEnv, HostMapping, Score};
use bulkhead_preset::{Flags, Job, KnownBox};
use bulkhead_proto::v1::{Dial, Dialled, ScoreSetup, decider_setup, score_setup};
use bulkhead_proto::{Channel, ChannelError, MAX_SCORE_ADDRESSES};
use rustix::io::{Errno, FdFlags};
use rustix::net::{AddressFamily, SocketType};

use crate::Result;

/// For `bulkhead ask`, whose server may still be warming up.
const OPERATORS_TIMEOUT: Duration = Duration::from_secs(120);

/// By a score's name. Names are looked up once, so that no dial makes the supervisor wait.
#[derive(Default)]
pub struct Dialer(BTreeMap<String, Addresses>);

struct Addresses(std::result::Result<Vec<SocketAddr>, String>);

impl Dialer {
    pub fn new(config: &Config) -> Self {
        let find = |score: &Score| {
            (score.name.clone(), Addresses::of(&score.endpoint, &config.network.hosts))
        };
        Self(config.scores.iter().map(find).collect())
    }

    /// Answers one `Dial`.
    pub fn answer(&self, service: &Channel) -> std::result::Result<(), ChannelError> {
        let Dial { score, attempt } = service.receive()?;
        match self.0.get(&score).map_or(Ok(None), |addresses| addresses.dial(attempt)) {
            Ok(socket) => service
                .send_with(&Dialled::default(), &Vec::from_iter(socket.as_ref().map(AsFd::as_fd))),
            Err(cause) => service.send(&Dialled { refused: Some(cause) }),
        }
    }
}

impl Addresses {
    fn of(Endpoint { host, port, .. }: &Endpoint, hosts: &[HostMapping]) -> Self {
        Self(match hosts.iter().find(|mapping| mapping.name == *host) {
            Some(mapping) => Ok(vec![(mapping.ip, mapping.port.unwrap_or(*port)).into()]),
            None => (host.as_str(), *port)
                .to_socket_addrs()
                .map(|found| found.take(MAX_SCORE_ADDRESSES as usize).collect())
                .map_err(|error| format!("{host} was not found at the start: {error}")),
        })
    }

    fn dial(&self, attempt: u32) -> std::result::Result<Option<OwnedFd>, String> {
        let address = self.0.as_ref()?.get(attempt as usize);
        address.map(begin_to_connect).transpose().map_err(|error| error.to_string())
    }
}

fn begin_to_connect(address: &SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket(family, SocketType::STREAM, None)?;
    rustix::io::fcntl_setfd(&socket, FdFlags::CLOEXEC)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    match rustix::net::connect(&socket, address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

pub(crate) fn setup(config: &Config) -> ScoreSetup {
    let scores = config.scores.iter().map(for_service).collect();
    ScoreSetup { scores, extra_roots_pem: config.network.extra_roots_pem.clone() }
}

pub(crate) fn for_decider(Score { name, actions, timeout, .. }: &Score) -> decider_setup::Score {
    decider_setup::Score {
        name: name.clone(),
        actions: actions.clone(),
        timeout_ms: timeout.as_millis() as u64,
    }
}

fn for_service(score: &Score) -> score_setup::Score {
    let Score { name, endpoint, question, levels, timeout, window, .. } = score.clone();
    score_setup::Score {
        name,
        url: endpoint.url,
        question,
        levels,
        timeout_ms: timeout.as_millis() as u64,
        window,
    }
}

/// For `bulkhead ask`.
pub fn find_model(options: &Ask) -> std::result::Result<FoundModel, String> {
    let find = || -> Result<FoundModel> {
        let (mut score, hosts, extra_roots_pem) = match &options.score {
            Some(name) => {
                let operator = HostEnv::from_environment()?;
                let file = KnownBox::find(options.config.as_deref(), &operator)?.file;
                let config =
                    bulkhead_preset::prepare(&file, &operator, &Flags::default(), Job::Shell)?
                        .config;
                let score = config.scores.into_iter().find(|score| score.name == *name).ok_or_else(|| {
                    format!("{} has no `[score.{name}]`\n  fix: add it, or pass --endpoint and --question", file.path.display())
                })?;
                (score, config.network.hosts, config.network.extra_roots_pem)
            }
            None => {
                let endpoint = Endpoint::parse(&options.endpoint).ok_or_else(|| {
                    format!("--endpoint is not a plain http or https URL\n  fix: {}", Endpoint::FIX)
                })?;
                let score = Score {
                    name: String::new(),
                    endpoint,
                    question: String::new(),
                    levels: Vec::new(),
                    actions: Vec::new(),
                    timeout: OPERATORS_TIMEOUT,
                    window: Default::default(),
                };
                (score, Vec::new(), Vec::new())
            }
        };
        score.question = options.question.clone().unwrap_or(score.question);
        let addresses = Addresses::of(&score.endpoint, &hosts);
        let dial = Box::new(move |attempt| addresses.dial(attempt));
        Ok(FoundModel { score: for_service(&score), extra_roots_pem, dial })
    };
    find().map_err(|error| error.to_string())
}
