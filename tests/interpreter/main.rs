//! Tests of the real `bulkhead-interpreter`, against stand-ins for its checkpoints.
#![cfg(test)]

mod checkpoints;
mod decisions;
mod harness;
mod language;
mod likeness;
mod network;
mod python;
mod redirections;
mod utilities;
