//! The command line of `bulkhead ask`.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use bulkhead_proto::v1::score_setup;
use clap::Parser;

#[derive(Parser)]
pub struct Ask {
    /// The question. Without --choice or --level, its answer is yes or no.
    #[arg(short, long, required_unless_present = "score")]
    pub question: Option<String>,
    /// One of the answers to choose from; give it for each
    #[arg(long, value_name = "NAME[=DESCRIPTION]", conflicts_with = "level")]
    pub choice: Vec<String>,
    /// One step of a scale; give it for each, from low to high
    #[arg(long, value_name = "TEXT")]
    pub level: Vec<String>,
    /// Take the endpoint and the question from this [score.NAME] table
    #[arg(long, value_name = "NAME")]
    pub score: Option<String>,
    /// The box.toml that has the table [default: the box of the current folder]
    #[arg(long, value_name = "FILE", requires = "score")]
    pub config: Option<PathBuf>,
    /// The model's server
    #[arg(
        long,
        value_name = "URL",
        default_value = "http://127.0.0.1:8000",
        conflicts_with = "score"
    )]
    pub endpoint: String,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// What the question is about, such as a command [default: standard input]
    #[arg(trailing_var_arg = true)]
    pub text: Vec<String>,
}

pub struct FoundModel {
    pub score: score_setup::Score,
    pub extra_roots_pem: Vec<String>,
    pub dial: Box<Dial>,
}

/// As the launcher answers `Dial`.
type Dial = dyn Fn(u32) -> Result<Option<OwnedFd>, String>;

pub type FindModel = fn(&Ask) -> Result<FoundModel, String>;

impl Ask {
    /// For a process whose first argument is `ask`.
    pub fn of_this_process() -> Option<Self> {
        let mut words = std::env::args_os().skip(1).peekable();
        words.peek().filter(|first| *first == "ask")?;
        Some(Self::parse_from(words))
    }
}
