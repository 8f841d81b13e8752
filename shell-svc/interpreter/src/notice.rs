//! What the box tells the agent. It goes to the process's own standard error, whatever the script
//! has redirected.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use crate::escape;

/// Past this many distinct sentences, the earlier ones may be said again.
const REMEMBERED: usize = 4096;

pub fn say(sentence: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if said.len() >= REMEMBERED {
        said.clear();
    }
    if said.insert(sentence.to_owned()) {
        let _ = io::stderr().write_all(&escape::decode(format!("bulkhead: {sentence}\n")));
    }
}

/// An error as `strerror` words it.
pub fn reason(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error ").next().unwrap_or_default().to_owned()
}
