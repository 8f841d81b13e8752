//! Memory for tests, which stops taking changes at a chosen byte.

use std::io;
use std::sync::{Arc, Mutex};

use super::{Memory, WORD};
use crate::lock;

#[derive(Clone, Default)]
pub(crate) struct TestMemory(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    bytes: Vec<u8>,
    /// How many more bytes may be written. A change of size counts as one.
    allowance: Option<usize>,
}

impl TestMemory {
    pub fn cut_after(&self, allowance: Option<usize>) {
        lock(&self.0).allowance = allowance;
    }

    pub fn size(&self) -> usize {
        lock(&self.0).bytes.len()
    }

    pub fn copy(&self) -> Self {
        Self(Arc::new(Mutex::new(State { bytes: lock(&self.0).bytes.clone(), allowance: None })))
    }
}

impl State {
    fn spend(&mut self, wanted: usize) -> usize {
        let granted = self.allowance.map_or(wanted, |left| left.min(wanted));
        self.allowance = self.allowance.map(|left| left - granted);
        granted
    }
}

impl Memory for TestMemory {
    fn read(&self) -> io::Result<Vec<u8>> {
        Ok(lock(&self.0).bytes.clone())
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut state = lock(&self.0);
        let offset = offset as usize;
        let granted = state.spend(bytes.len());
        // The kernel stops a write only between pages, so never within the first word.
        if offset + granted >= WORD && granted > 0 {
            let length = state.bytes.len().max(offset + granted);
            state.bytes.resize(length, 0);
            state.bytes[offset..][..granted].copy_from_slice(&bytes[..granted]);
        }
        if granted == bytes.len() { Ok(()) } else { Err(io::ErrorKind::OutOfMemory.into()) }
    }

    fn resize(&self, length: u64) -> io::Result<()> {
        let mut state = lock(&self.0);
        if state.spend(1) == 0 {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        state.bytes.resize(length as usize, 0);
        Ok(())
    }
}
