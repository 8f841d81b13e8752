//! What the operator's client may put between a raw terminal and the job's.

use std::time::Duration;

use rustix::termios::Winsize;

/// How often [`Overlay::tick`] is called at least.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// Each method appends to `screen` what the real terminal is to be sent.
pub trait Overlay {
    fn show(&mut self, output: &[u8], screen: &mut Vec<u8>);
    /// Appends to `job` the part of `typed` that is the job's.
    fn take_keys(&mut self, typed: &[u8], job: &mut Vec<u8>, screen: &mut Vec<u8>);
    /// Called only in the foreground.
    fn tick(&mut self, screen: &mut Vec<u8>);
    fn resize(&mut self, size: Winsize, screen: &mut Vec<u8>);
    /// Takes back all that it has drawn.
    fn clear(&mut self, screen: &mut Vec<u8>);
    /// Whether the job's output has to wait.
    fn holds_output(&self) -> bool;
}
