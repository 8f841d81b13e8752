//! Reads a model call's request, for a rule that reads its tokens, its cost or its model.

use std::sync::Arc;

use http::request::Parts;

use super::Exchange;
use super::inspect::codings;
use crate::limits;
use crate::refusal::Refusal;
use crate::upload::Upload;
use crate::usage::{Call, Estimate};

impl Exchange<'_> {
    pub(super) async fn model_call(
        &self,
        head: &Parts,
        upload: &mut Upload,
    ) -> Result<Call, Refusal> {
        let gateway = self.gateway;
        // A call may wait for minutes with its body in memory, so model calls leave half of the
        // memory for held bodies to other requests.
        let spare =
            gateway.held_bytes.available_permits().saturating_sub(limits::ALL_HELD_BYTES / 2);
        let limit = spare.clamp(limits::FREELY_HELD_BYTES, limits::HELD_BYTES);
        let limit = limit.max(upload.beginning().len());
        let path = self.input.path.clone();
        let codings = codings(head);
        let estimate = match self.whole_body(upload, limit).await? {
            Some(body) => {
                let read = move || Estimate::of_body(&path, &codings, &body);
                gateway.scan_threads.run(read).await.map_err(|error| {
                    Refusal::Request(format!("the request's tokens were not estimated: {error}"))
                })?
            }
            None => {
                let bytes = upload.declared().unwrap_or(upload.beginning().len() as u64);
                Estimate::of_unread_body(&path, &codings, bytes)
            }
        };
        let call =
            Call::new(&self.input.host, &self.input.path, estimate, Arc::clone(&gateway.overruns));
        Ok(call.priced(&gateway.prices, gateway.credentials.covering(&self.origin, head)))
    }
}
