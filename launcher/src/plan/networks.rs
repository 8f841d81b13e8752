//! Decides which callers share a network and a `/tmp`, and to which caller the gateway attributes each network's
//! traffic.

use std::collections::BTreeMap;

use super::access::{AGENT, PYTHON, SHELL};
use crate::Result;

/// The number is limited, since each network takes several of the descriptors that the gateway is started with.
const MAX_NETWORKS: usize = 32;

#[derive(Debug, PartialEq)]
pub(crate) struct Networks {
    /// For each network, the caller to which its traffic is attributed. The first network is the shell's.
    pub identities: Vec<String>,
    of_caller: BTreeMap<String, usize>,
}

impl Networks {
    /// Nothing shares the network, or the name, of a `separate` caller. But Python goes with the shell
    /// unless it is separate itself, since a command line mixes the two freely.
    pub fn new(callers: &[String], separate: &[String]) -> Result<Self> {
        let is_separate = |caller: &str| separate.iter().any(|name| name == caller);
        let shared = [AGENT, SHELL].into_iter().find(|caller| !is_separate(caller));
        let mut networks = Self { identities: Vec::new(), of_caller: BTreeMap::new() };
        for caller in [SHELL].into_iter().chain(callers.iter().map(String::as_str)) {
            let like = if caller == PYTHON && !is_separate(caller) { SHELL } else { caller };
            let identity = if is_separate(like) { like } else { shared.unwrap_or(like) };
            let known = networks.identities.iter().position(|known| known == identity);
            networks.of_caller.insert(caller.into(), known.unwrap_or(networks.identities.len()));
            if known.is_none() {
                networks.identities.push(identity.into());
            }
        }
        if networks.identities.len() > MAX_NETWORKS {
            return Err(format!(
                "the box would need more than {MAX_NETWORKS} networks\n  \
                 fix: name fewer callers in `secret.holders` and in network rules"
            )
            .into());
        }
        Ok(networks)
    }

    /// `None` for a tool that has the host's network.
    pub fn of(&self, caller: &str) -> Option<usize> {
        self.of_caller.get(caller).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_separate_caller_has_its_network_and_its_name() {
        let callers = ["agent", "shell", "tool.a", "tool.b"].map(String::from);
        for chosen in 0..16 {
            let separate: Vec<_> = (0..4)
                .filter(|bit| chosen >> bit & 1 == 1)
                .map(|bit| callers[bit].clone())
                .collect();
            let networks = Networks::new(&callers, &separate).unwrap();
            let identity = |caller: &String| &networks.identities[networks.of(caller).unwrap()];
            assert_eq!(networks.of("shell"), Some(0));
            for name in &separate {
                let bearers: Vec<_> =
                    callers.iter().filter(|caller| identity(caller) == name).collect();
                assert_eq!(bearers, [name]);
            }
        }
        assert_eq!(Networks::new(&callers, &[]).unwrap().identities, ["agent"]);
    }

    #[test]
    fn python_goes_with_the_shell_unless_it_is_named() {
        let callers = ["agent", "shell", "python"].map(String::from);
        let of_python =
            |named: &str| Networks::new(&callers, &[named.into()]).unwrap().of("python");
        assert_eq!(["agent", "shell", "python"].map(of_python), [Some(0), Some(0), Some(1)]);
    }
}
