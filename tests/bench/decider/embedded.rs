//! A decider inside the calling process, with its real history and log.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_bus::proto::{Ask, DeciderSetup, Role, reply, request};
use bulkhead_bus::service::ServiceError;
use bulkhead_decider::policy::history::{History, Store, SystemClock};
use bulkhead_decider::policy::policy::Policy;
use bulkhead_decider::policy::record::Record;
use bulkhead_decider::policy::request::{Request, describe};
use bulkhead_decider::policy::vocabulary::Vocabulary;
use bulkhead_decider::{Decider, Log, Tools};

pub struct Embedded {
    decider: Decider,
    log: Arc<Log>,
}

impl Embedded {
    pub fn open(setup: &DeciderSetup) -> Result<Self, ServiceError> {
        let vocabulary = Vocabulary::new(&setup.home, &setup.labels, &setup.fields)?;
        let file = setup.policy.clone().unwrap_or_default();
        let (policy, _) = Policy::load(&file.path, &file.text, &vocabulary)?;
        let store = Store::open(Path::new(&setup.history_folder), setup.has_history)?;
        let clock = SystemClock::new(Duration::ZERO, &setup.boot_id);
        let (history, _) = History::open(store, &policy, Box::new(clock))?;
        let log =
            Arc::new(Log::open(setup, Record::control("box_started", &setup.box_id, None), None)?);
        let tools = Tools::new(setup.history_folder.clone().into());
        let roles = setup.endpoints.iter().map(|endpoint| endpoint.role());
        let decider = Decider::new(policy, vocabulary, history, tools, Arc::clone(&log), roles);
        Ok(Self { decider, log })
    }

    pub fn serve(
        &self,
        role: Role,
        body: request::Body,
        respond: impl FnOnce(reply::Body) + Send + 'static,
    ) {
        self.decider.serve(role, body, respond);
    }

    /// The schema which, with [`Self::request`], lets another engine decide the same ask.
    pub fn action_schema(&self) -> String {
        self.decider.vocabulary().action_schema()
    }

    pub fn request(&self, ask: &Ask) -> Option<Request> {
        let vocabulary = self.decider.vocabulary();
        let action = describe(ask, &vocabulary.home, |_| false)?.action;
        Request::check(ask, action, vocabulary).ok()
    }

    pub fn close(self) -> Result<(), ServiceError> {
        let stopped = self.decider.stop();
        let closed = self.log.close();
        stopped?;
        Ok(closed?)
    }
}
