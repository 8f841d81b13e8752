//! The flags that say which box is meant, and what a run adds to its config.

use std::path::PathBuf;

use bulkhead_config::HostEnv;
use bulkhead_preset::{Budget, Flags, Host, KnownBox, PRESETS};
use clap::{Args, ValueHint};

use crate::{Result, grants};

#[derive(Args)]
pub(crate) struct Which {
    /// The box's box.toml [default: the box of the current folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct BoxOptions {
    #[command(flatten)]
    pub which: Which,
    /// Print the full start-up report
    #[arg(long)]
    pub verbose: bool,
    /// Let pass what the policy would refuse, and log it. Hard denies still hold.
    #[arg(long)]
    pub shadow: bool,
    /// Use this preset, and not the one that the command suggests
    #[arg(long, value_name = "NAME", value_parser = PRESETS)]
    preset: Option<String>,
    /// Permit every request to HOST, HOST:PORT or '*.DOMAIN' in this run
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_hint = ValueHint::Hostname)]
    allow_host: Vec<Host>,
    /// Dial this IP address, with an optional port, for a name. It permits nothing.
    #[arg(long, value_name = "NAME=ADDR", value_parser = name_and_address)]
    map_host: Vec<(String, String)>,
    /// Trust the PEM roots in this file too, for servers outside the box
    #[arg(long, value_name = "FILE")]
    ca_file: Vec<PathBuf>,
    /// Make the box's PORT reachable on the host's 127.0.0.1. HOST_PORT:PORT changes the number.
    #[arg(long, value_name = "PORT", value_delimiter = ',')]
    publish: Vec<String>,
    /// Stop model calls once they have cost this much, as in '$5/day'
    #[arg(long, value_name = "DOLLARS/PERIOD")]
    budget: Option<Budget>,
    /// Save no earlier state of any file, so that this run cannot be undone
    #[arg(long)]
    no_undo: bool,
    #[command(flatten)]
    pub grants: grants::command::Flags,
}

impl Which {
    /// A box that has run, or has rules.
    pub fn find(&self, host_env: &HostEnv) -> Result<KnownBox> {
        KnownBox::find(self.config.as_deref(), host_env)
    }
}

impl BoxOptions {
    pub fn flags(&self) -> Flags {
        Flags {
            preset: self.preset.clone(),
            allow_hosts: self.allow_host.clone(),
            map_hosts: self.map_host.clone(),
            ca_files: self.ca_file.clone(),
            publish: self.publish.clone(),
            no_undo: self.no_undo,
            budget: self.budget.clone(),
            ..Flags::default()
        }
    }
}

fn name_and_address(text: &str) -> std::result::Result<(String, String), &'static str> {
    let (name, address) = text.split_once('=').ok_or("write it as in api.test=127.0.0.1:8443")?;
    Ok((name.into(), address.into()))
}
