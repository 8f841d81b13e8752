//! Whole boxes, through the real binaries and real clients. `make test` runs them as an ordinary
//! user and, for root, some again as itself.

// Parts of the harness serve only the tests that need Linux.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

#[cfg(feature = "agents")]
mod agents;
mod alone;
mod authoring;
mod clients;
mod commands;
#[cfg(target_os = "linux")]
mod confinement;
mod content;
mod corpus;
mod credentials;
mod faults;
mod fleet;
mod forbidden_files;
mod gateway;
mod grants;
mod grpc;
mod harness;
mod history;
mod installation;
mod joining;
mod leases;
#[cfg(target_os = "linux")]
mod letter_case;
mod limits;
mod log;
mod mcp;
mod network;
mod portable;
mod presets;
mod profiles;
mod python;
mod recipes;
mod replacements;
mod restarts;
mod services;
mod start;
#[cfg(target_os = "linux")]
mod stored;
mod telemetry;
#[cfg(target_os = "linux")]
mod terminal;
mod tools;
#[cfg(target_os = "linux")]
mod tutorial;
mod undo;
mod view;
mod view_restart;
