//! [`facts`] and [`trials`] look at the host. [`diagnosis`] turns what they found into checks and
//! touches nothing, so that it can be tested for hosts that are not at hand.

mod apparmor;
mod diagnosis;
mod facts;
mod fixes;
#[cfg(test)]
mod tests;
mod trials;

use super::check::{Check, Fix, Status};
use super::trial_box;

pub(super) fn checks(empty_folder: &std::path::Path) -> crate::Result<Vec<Check>> {
    let facts = facts::Facts::gather()?;
    Ok(diagnosis::diagnose(&facts, &trials::Trials::run(&facts, empty_folder)))
}
