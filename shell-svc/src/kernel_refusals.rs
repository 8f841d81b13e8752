//! Logs what the kernel has refused a program. No checkpoint has seen it, and init has told the agent already.

use bulkhead_checkpoint::proto::{Ask, CommandInput, Floor, KernelRefusal, ask};

use crate::Checkpoint;
use crate::job::Place;

impl Checkpoint {
    pub(crate) fn log_kernel_refusal(&self, place: &Place, refusal: KernelRefusal) {
        let gate = refusal.kind().gate().into();
        let input = CommandInput { program: refusal.program, ..CommandInput::default() };
        let ask = Ask {
            caller: place.caller(),
            floor: Some(Floor { gate, reason: refusal.reason, before_policy: true }),
            input: Some(ask::Input::Command(input)),
            ..Ask::default()
        };
        // The answer is always a denial.
        drop(self.bus.decide(vec![ask]));
    }
}
