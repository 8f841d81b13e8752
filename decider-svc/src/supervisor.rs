//! The decider's requests to the supervisor.

use std::sync::Mutex;

use bulkhead_bus::proto::{DeciderRequest, decider_request::Body};
use bulkhead_bus::{Channel, ChannelError};
use prost::Message;

use crate::lock;

pub struct Supervisor(Mutex<Channel>);

impl Supervisor {
    pub fn new(channel: Channel) -> Self {
        Self(channel.into())
    }

    pub fn ask<Answer: Message + Default>(&self, body: Body) -> Result<Answer, ChannelError> {
        let channel = lock(&self.0);
        channel.send(&DeciderRequest { body: Some(body) })?;
        channel.receive()
    }
}
