//! Remembers what a server has asked for in `inputRequests`. A client answers by calling again, on
//! any connection, so this is kept for the server and not for a session.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use bulkhead_canonical::json::Object;

use crate::{limits, lock};

/// All that the protocol lets a server ask for in this way.
const METHODS: [&str; 3] = ["elicitation/create", "roots/list", "sampling/createMessage"];

/// For each key, a bit for each of `METHODS` that it has been used for.
#[derive(Default)]
pub struct InputRequests(Mutex<HashMap<String, u8>>);

impl InputRequests {
    /// Remembers the method of each member of a result's `inputRequests`.
    pub fn record(&self, requests: &Object<'_>) {
        for (key, request) in requests.members().filter(|(key, _)| key.len() <= limits::ID_BYTES) {
            let method = Object::parse(request.get()).and_then(|request| request.text("method"));
            let bit = METHODS.iter().position(|known| Some(*known) == method.as_deref());
            let mut known = lock(&self.0);
            if known.len() >= limits::OPEN_REQUESTS {
                known.clear();
            }
            *known.entry(key.into()).or_default() |= bit.map_or(u8::MAX, |bit| 1 << bit);
        }
    }

    /// The methods that these keys of `inputResponses` answer. A key that is not known could answer any.
    pub fn methods_of(&self, keys: &[String]) -> BTreeSet<String> {
        let bits =
            keys.iter().fold(0, |bits, key| bits | lock(&self.0).get(key).unwrap_or(&u8::MAX));
        (0..)
            .zip(METHODS)
            .filter(|(bit, _)| bits >> bit & 1 == 1)
            .map(|(_, method)| method.into())
            .collect()
    }
}
