//! Reads a request's findings and content, for a rule that needs them. All of it is read before any
//! secret is added.

use std::sync::Arc;

use bulkhead_body_scanner::{MAX_BODY_BYTES, scan_body};
use bulkhead_checkpoint::MAX_SCORED_BYTES;
use bulkhead_checkpoint::proto::{Content, Findings};
use bulkhead_scanner::Scan;
use http::header::CONTENT_ENCODING;
use http::request::Parts;

use super::Exchange;
use crate::refusal::Refusal;
use crate::upload::Upload;

impl Exchange<'_> {
    pub(super) async fn findings(
        &self,
        head: &Parts,
        upload: &mut Upload,
    ) -> Result<Findings, Refusal> {
        let body = self.whole_body(upload, MAX_BODY_BYTES).await?;
        let is_whole = body.is_some();
        let body = body
            .unwrap_or_else(|| upload.beginning().iter().take(MAX_BODY_BYTES).copied().collect());
        let url = head.uri.to_string();
        let headers = head.headers.clone();
        let codings = codings(head);
        let placeholders = Arc::clone(&self.gateway.placeholders);
        let scanned = self.gateway.scan_threads.run(move || {
            let mut scan = Scan::new(&placeholders);
            scan.text(url.as_bytes());
            headers.values().for_each(|value| scan.header(value.as_bytes()));
            // gRPC compresses each message by itself.
            if !is_whole
                || headers.get_all("grpc-encoding").iter().any(|coding| coding != "identity")
            {
                scan.skip();
            }
            scan_body(&mut scan, &body, &codings);
            Findings { kinds: scan.names() }
        });
        scanned
            .await
            .map_err(|error| Refusal::Request(format!("the request could not be scanned: {error}")))
    }

    pub(super) async fn content(
        &self,
        head: &Parts,
        upload: &mut Upload,
    ) -> Result<Content, Refusal> {
        let body = self.whole_body(upload, MAX_SCORED_BYTES).await?;
        let is_uncompressed = matches!(codings(head).as_str(), "" | "identity");
        let body = if is_uncompressed { body } else { None };
        let query = head.uri.query().unwrap_or_default().into();
        Ok(Content { query, body: body.and_then(|body| String::from_utf8(body).ok()) })
    }

    /// Returns the whole body, or `None` if it is too large, too slow or a WebSocket's, whose
    /// content is not yet known.
    pub(super) async fn whole_body(
        &self,
        upload: &mut Upload,
        limit: usize,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let body = upload
            .read_whole(self.gateway.limits.body_pause, limit)
            .await
            .map_err(Refusal::malformed)?;
        Ok(body.filter(|body| body.len() <= limit && self.upgrade.is_none()).map(Vec::from))
    }
}

/// The values of the request's `Content-Encoding`, joined by commas.
pub(super) fn codings(head: &Parts) -> String {
    let values = head.headers.get_all(CONTENT_ENCODING).iter();
    values.map(|value| String::from_utf8_lossy(value.as_bytes())).collect::<Vec<_>>().join(",")
}
