//! The command lines of `bulkhead fleet` and `bulkhead console`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, value_parser};

#[derive(Parser)]
#[command(name = "bulkhead fleet", bin_name = "bulkhead fleet")]
pub enum Fleet {
    /// Run each task of a file in a fresh box, and print one JSON line for each result
    Run(FleetRun),
    /// Take tasks from a NATS queue, and run each in a fresh box
    Worker(FleetWorker),
    /// Show the jobs of this machine and, with --nats, the queue and its workers
    Status(FleetStatus),
    /// Fail unless the workspace and the box directory of CONFIG are below its folder
    #[command(hide = true)]
    CheckCopy { config: PathBuf },
    /// Become `bulkhead ARGS`, which is killed when the process PARENT ends
    #[command(hide = true)]
    Leash {
        parent: i32,
        #[arg(last = true)]
        args: Vec<OsString>,
    },
}

#[derive(Args)]
pub struct FleetRun {
    /// One JSON object on each line, or - for standard input
    #[arg(value_name = "TASKS.jsonl")]
    pub tasks: PathBuf,
    #[command(flatten)]
    pub boxes: Boxes,
    #[command(flatten)]
    pub nats: Nats,
    /// Start over, though an earlier run of these tasks was interrupted
    #[arg(long)]
    pub fresh: bool,
}

#[derive(Args)]
#[command(mut_arg("url", |url| url.required(true)))]
pub struct FleetWorker {
    #[command(flatten)]
    pub boxes: Boxes,
    #[command(flatten)]
    pub nats: Nats,
    /// After this long, finish the tasks in flight and exit
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub max_lifetime: Option<Duration>,
    /// Exit after this long with no task
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub idle_exit: Option<Duration>,
    /// A task whose worker is silent for this long goes to another. The queue's first worker sets it.
    #[arg(long, value_name = "TIME", value_parser = time, default_value = "30s")]
    pub lease: Duration,
    /// Give a task an error once it has been delivered this often without a result
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..), default_value_t = 5)]
    pub attempts: u8,
}

#[derive(Args)]
pub struct FleetStatus {
    #[command(flatten)]
    pub nats: Nats,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Boxes {
    /// The template: each task gets a copy of this box.toml's folder [default: the demo's]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// How many tasks are in flight at once [default: two for each processor]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    pub jobs: Option<u16>,
    /// How long one task may take [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub timeout: Option<Duration>,
}

#[derive(Args, Clone)]
pub struct Nats {
    /// The servers of a JetStream work queue, separated by commas
    #[arg(long = "nats", value_name = "URL", value_delimiter = ',')]
    pub url: Vec<String>,
    /// The queue's name. All of its workers should have one template.
    #[arg(long, value_name = "NAME", default_value = "bulkhead", value_parser = name, requires = "url")]
    pub queue: String,
    /// Log in with this credentials file. NATS_USER and NATS_PASSWORD, or NATS_TOKEN, are read too.
    #[arg(long, value_name = "FILE", requires = "url")]
    pub nats_creds: Option<PathBuf>,
    /// Require TLS, and trust the PEM roots in this file
    #[arg(long, value_name = "FILE", requires = "url")]
    pub nats_ca: Option<PathBuf>,
    /// A client certificate
    #[arg(long, value_name = "FILE", requires_all = ["url", "nats_key"])]
    pub nats_cert: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "nats_cert")]
    pub nats_key: Option<PathBuf>,
    /// Copies of a queue that does not exist yet [default: 3 in a cluster, otherwise 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=5), requires = "url")]
    pub replicas: Option<u8>,
}

#[derive(Parser)]
#[command(name = "bulkhead console", bin_name = "bulkhead console")]
pub struct Console {
    /// The box.toml of the box to watch [default: the box of the current folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long)]
    pub port: Option<u16>,
    /// The playground's boxes are copies of this box.toml's folder [default: the demo's]
    #[arg(long, value_name = "FILE")]
    pub template: Option<PathBuf>,
    #[command(flatten)]
    pub nats: Nats,
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text)
        .ok()
        .filter(|time| (1..=366 * 24 * 60 * 60).contains(&time.as_secs()));
    time.ok_or("write a time from 1s to a year, such as 90s or 8h")
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    (is_plain && (1..=32).contains(&text.len()))
        .then(|| text.into())
        .ok_or("write up to 32 lowercase letters, digits and dashes")
}
