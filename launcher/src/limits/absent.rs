//! Replaces the `limits` module on macOS, where a config with one of these limits is refused.

use std::fs::File;
use std::os::fd::BorrowedFd;

use bulkhead_config::Limits;
use bulkhead_proto::v1::InitSetup;
use bulkhead_sandbox::{Enclosure, SandboxError};
use rustix::process::Pid;

use crate::Result;

pub(crate) struct LimitMechanisms(());

#[derive(Default)]
pub(crate) struct LimitEnforcer {
    pub enforced: Vec<String>,
}

impl LimitMechanisms {
    pub fn choose(_: Limits) -> Result<Self> {
        Ok(Self(()))
    }

    pub fn release(self) {}
}

impl LimitEnforcer {
    pub const ALARM: &str = "";

    pub fn start(_: &LimitMechanisms, _: &mut Enclosure, _networks: usize) -> Result<Self> {
        Ok(Self::default())
    }

    pub fn last_warning(&self) -> Option<String> {
        None
    }

    pub fn add_limits_to(&self, setup: InitSetup) -> InitSetup {
        setup
    }

    pub fn memory_events(&self) -> Option<File> {
        None
    }

    pub fn watch(&self, spawned: std::result::Result<Pid, SandboxError>) -> Result<Pid> {
        Ok(spawned?)
    }

    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
