//! Only Linux has a view, so no folder is decided ahead here.

use bulkhead_proto::v1::{AheadAnswer, AheadRequest};
use bulkhead_sandbox::Enclosure;
use rustix::process::Pid;

use super::supervised::Supervised;
use crate::plan::Plan;

#[derive(Default)]
pub(super) struct Ahead {}

impl Ahead {
    pub fn add_sandbox(&mut self, _: Pid) {}

    pub fn serve(
        &mut self,
        _: AheadRequest,
        _: &Enclosure,
        _: &Plan<'_>,
        _: &mut [Supervised],
    ) -> AheadAnswer {
        AheadAnswer::default()
    }

    pub fn report(&self) -> Vec<String> {
        Vec::new()
    }
}
