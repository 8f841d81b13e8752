//! Whole boxes, through the real binaries and real clients. `make test` runs them as the current
//! user and, for root, again as an ordinary one.

#[cfg(feature = "agents")]
mod agents;
mod alone;
mod clients;
mod commands;
mod confinement;
mod corpus;
mod credentials;
mod faults;
mod forbidden_files;
mod gateway;
mod grants;
mod grpc;
mod harness;
mod history;
mod installation;
mod limits;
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
mod telemetry;
mod terminal;
mod tools;
mod view;
mod view_restart;
