//! Tests of the whole decider, on a simulated disk and clock unless they are about real files.

mod connections;
mod corpus;
mod differential;
mod fast_path;
mod fixture;
mod history;
mod incremental;
mod leases;
mod loading;
mod log;
mod past;
mod python;
mod quotas;
mod reads;
mod requests;
mod reservations;
mod scores;
mod service;
mod store;
mod tools;
mod verdict_events;
