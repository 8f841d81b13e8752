//! Summarises what a run did and what it was refused. The text comes from an agent, so printing must escape it.

mod activity;
mod out_of_reach;
mod refusals;

use std::io;
use std::path::Path;

use bulkhead_config::HostEnv;
use bulkhead_log_reader::{Activity, activity_from_now};

use crate::grants::Grants;
use activity::Totals;
use out_of_reach::OutOfReach;
pub(crate) use out_of_reach::lost_with_tmp;
pub(crate) use refusals::Rules;

/// The part of a box's log that one run has written.
pub(crate) struct RunLog(Box<dyn Iterator<Item = Activity>>);

/// What the log says of a run.
pub(crate) struct Summary {
    /// Each is one kind of thing that the run did, such as "ran 12 commands".
    pub activity: Vec<String>,
    /// Whole lines, of which there are none if nothing was refused.
    pub refusals: Vec<String>,
}

impl RunLog {
    /// Call it once the box has started, and before its job does.
    pub fn open(log_folder: &Path, run_id: &str) -> io::Result<Self> {
        Ok(Self(Box::new(activity_from_now(log_folder, run_id)?)))
    }

    /// `which` is the flag that a command needs in order to find this box. Without `host`, the summary says nothing of
    /// the files outside the box.
    pub fn summarise(
        self,
        rules: &Rules<'_>,
        which: &str,
        host: Option<(&Grants, &HostEnv)>,
    ) -> Summary {
        let mut totals = Totals::default();
        let mut out_of_reach = OutOfReach::default();
        let denials = self.0.filter_map(|activity| {
            match activity {
                Activity::Refusal(denial) if OutOfReach::covers(&denial) => {
                    out_of_reach.add(*denial)
                }
                Activity::Refusal(denial) => return Some(*denial),
                Activity::Command { caller } => totals.add_command(&caller),
                Activity::Host(host) => totals.add_host(host),
                Activity::Tokens { input, output } => totals.add_tokens(input, output),
            }
            None
        });
        let mut refusals = refusals::compose(denials, rules, which);
        if let Some((grants, host_env)) = host {
            refusals.extend(out_of_reach.lines(grants, host_env, which));
        }
        Summary { activity: totals.phrases(), refusals }
    }
}
