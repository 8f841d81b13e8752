//! The real program, against stand-ins for its checkpoints.
#![cfg(test)]

mod checkpoints;
mod decisions;
mod likeness;
mod network;
mod python;
mod redirections;
mod site;
