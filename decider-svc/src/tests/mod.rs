//! Tests of the whole decider, on a simulated disk and clock unless they are about real files.

mod connections;
mod corpus;
mod differential;
mod history;
mod leases;
mod loading;
mod log;
mod past;
mod python;
mod requests;
mod reservations;
mod review;
mod rig;
mod running;
mod scores;
mod service;
mod shares;
mod shortcuts;
mod store;
mod tools;
mod verdict_events;
