//! Loads `box.toml`, and keeps the folder that holds a box's state.
//!
//! Trusts the intent of the operator (the person who writes the config and starts the box), but
//! expects mistakes: whatever is not understood is refused. Does not trust the paths that a config
//! names, since an earlier run may have changed them. Starts no thread, so the launcher can use it
//! and still fork.

mod box_dir;
mod checkout;
mod checkpoints;
mod context;
mod credentials;
mod defaults;
mod document;
mod environment;
mod error;
pub mod fetch;
mod fields;
mod folders;
mod forbidden;
mod grants;
mod host_env;
mod labels;
mod layer;
mod limits;
mod links;
mod load;
pub mod login;
mod mcp;
mod model;
mod network;
mod partial;
mod paths;
mod prices;
mod process;
mod program;
mod proxy;
mod routes;
mod scores;
mod secret_sources;
mod source;
mod telemetry;
#[cfg(test)]
mod tests;
mod undo;

pub use box_dir::{
    BoxDir, BoxDirError, Change, added_rules, config_in_force, note_reload, rules_in_force,
    running_pid,
};
pub use checkout::{Checkout, literal};
pub use credentials::Credential;
pub use defaults::{DEFAULT_CONFIG, DEFAULT_RULES};
pub use environment::{BoxVariables, is_the_boxs_own};
pub use error::ConfigError;
pub use folders::{check_current_folder, folder_name, grantable};
pub use forbidden::Ungrantable;
pub use layer::{CONFIG_NAME, ConfigFile, GRANTS_NAME, Layer, POLICY_NAME, PROJECTS};
pub use limits::{Bytes, Cpus, Limits};
pub use load::{load, load_anywhere, load_with};
pub use model::*;
pub use partial::{
    Placement, PolicyTerms, locate_box_dir, policy_terms, read_names, read_placement, read_policy,
    read_preset, read_server_names, read_shared_rules,
};
pub use paths::resolve;
pub use program::search as find_on_path;
pub use scores::{Endpoint, Score};
pub use source::Source;
