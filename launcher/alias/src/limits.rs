//! The resource limits that a job inherits from its caller in another sandbox.

use bulkhead_proto::v1::inheritance::Limit;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[rustfmt::skip]
const RESOURCES: [Resource; 9] = [
    Resource::As, Resource::Core, Resource::Cpu, Resource::Data, Resource::Fsize, Resource::Memlock,
    Resource::Nofile, Resource::Nproc, Resource::Stack,
];

pub(crate) fn current() -> Vec<Limit> {
    let limit = |resource| {
        let Rlimit { current, maximum } = getrlimit(resource);
        Limit { resource: resource as u32, soft: current, hard: maximum }
    };
    RESOURCES.map(limit).into()
}

pub(crate) fn apply(limits: &[Limit]) {
    for resource in RESOURCES {
        if let Some(limit) = limits.iter().find(|limit| limit.resource == resource as u32) {
            // It fails for a hard limit above the box's own, which then stands.
            let _ = setrlimit(resource, Rlimit { current: limit.soft, maximum: limit.hard });
        }
    }
}
