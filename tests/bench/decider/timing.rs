//! Times two sides in turns, so that a change in the machine's load falls on both.

use std::time::Duration;

use serde_json::{Value as Json, json};

use crate::Result;

/// Each side's `[q1, median, q3]`, in seconds.
pub struct Pair {
    pub ours: [f64; 3],
    pub theirs: [f64; 3],
}

/// Each side runs `turns * runs` times. It is given the number of the run, and times itself.
pub fn compare(
    turns: usize,
    runs: usize,
    mut ours: impl FnMut(usize) -> Result<Duration>,
    mut theirs: impl FnMut(usize) -> Result<Duration>,
) -> Result<Pair> {
    let mut our_times = Vec::new();
    let mut their_times = Vec::new();
    for _ in 0..turns {
        for _ in 0..runs {
            our_times.push(ours(our_times.len())?);
        }
        for _ in 0..runs {
            their_times.push(theirs(their_times.len())?);
        }
    }
    Ok(Pair { ours: quartiles(our_times), theirs: quartiles(their_times) })
}

impl Pair {
    pub fn row(&self, title: &str, peer: &str) -> Json {
        json!({ "title": title, "peer": peer, "ours": self.ours, "theirs": self.theirs })
    }
}

fn quartiles(mut times: Vec<Duration>) -> [f64; 3] {
    times.sort();
    [1, 2, 3].map(|it| times.get(times.len() * it / 4).map_or(f64::NAN, Duration::as_secs_f64))
}
