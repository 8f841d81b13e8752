//! Shows each request for an MCP server, and its reply, to the MCP checkpoint. The gateway does
//! not interpret either.

use std::io;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_checkpoint::DEADLINE;
use bulkhead_checkpoint::proto::mcp_exchange::Header;
use bulkhead_checkpoint::proto::mcp_passage::Passage;
use bulkhead_checkpoint::proto::{McpExchange, McpPassage, McpReply};
use bytes::BytesMut;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::Frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::Exchange;
use super::reply::ChannelBody;
use crate::credential::Credential;
use crate::framed::{receive, send};
use crate::refusal::Refusal;
use crate::upload::Upload;
use crate::{BoxError, ReplyBody, limits};

const NAME_HEADER: &str = "mcp-name";

/// The connection to the checkpoint once it has let a request through and waits for the reply.
pub struct McpStream(UnixStream);

impl Exchange<'_> {
    /// Reads the body of a request for an MCP server. It is then measured, and can be decided exactly.
    pub(super) async fn read_mcp_request(
        &self,
        head: &Parts,
        upload: &mut Upload,
    ) -> Result<Option<McpExchange>, Refusal> {
        let Some(server) = self.gateway.mcp.at(&self.origin.server.host) else { return Ok(None) };
        let body = upload.read_whole(self.gateway.limits.body_pause, limits::MCP_FRAME_BYTES).await;
        let body = body.map_err(Refusal::malformed)?;
        let body = if self.upgrade.is_some() { None } else { body };
        let shown = head.headers.iter().filter(|(name, _)| {
            [CONTENT_TYPE, CONTENT_ENCODING].contains(name) || name.as_str().starts_with("mcp-")
        });
        Ok(Some(McpExchange {
            server: server.into(),
            caller: self.peer.client.caller.to_string(),
            traceparent: self.decider.traceparent.clone(),
            headers: shown
                .map(|(name, value)| Header {
                    name: name.to_string(),
                    value: value.as_bytes().into(),
                })
                .collect(),
            body: body.filter(|body| body.len() <= limits::MCP_FRAME_BYTES).map(Vec::from),
        }))
    }

    /// Has the MCP checkpoint decide the request, and takes over any change that it made to the body.
    pub(super) async fn ask_mcp_checkpoint(
        &mut self,
        exchange: McpExchange,
        head: &mut Parts,
        upload: &mut Upload,
        credential: Option<&mut Credential>,
    ) -> Result<(), Refusal> {
        let lost = |cause: &dyn std::fmt::Display| {
            Refusal::Unreachable(format!("the MCP checkpoint did not answer: {cause}"))
        };
        let asked = timeout(DEADLINE, ask(&self.gateway.mcp.socket, &exchange)).await;
        let mut stream = asked.map_err(|error| lost(&error))?.map_err(|error| lost(&error))?;
        let forward = loop {
            let received = timeout(2 * DEADLINE, receive::<McpPassage>(&mut stream)).await;
            let received = received.map_err(|error| lost(&error))?.map_err(|error| lost(&error))?;
            match received.passage.ok_or_else(|| lost(&"its message is empty"))? {
                Passage::Forward(forward) => break forward,
                Passage::Refusal(refusal) => return Err(Refusal::Mcp(refusal)),
                Passage::Waiting(_) => {}
            }
        };
        if let Some(body) = forward.body {
            if let Some(Credential::Signed(signer)) = credential
                && let Err(hard_deny) = signer.take_body(head, Some(&body))
            {
                return Err(self.enforce(hard_deny).await);
            }
            update_name_header(head, &body);
            upload.replace(head, body);
        }
        self.mcp_stream = Some(McpStream(stream));
        Ok(())
    }
}

impl McpStream {
    /// Sends the reply through the checkpoint, and returns what comes back. `body` must have been
    /// scrubbed, since the checkpoint may hold no secret.
    pub(super) fn relay_reply(mut self, mut body: ReplyBody, media_type: String) -> ChannelBody {
        let (client, pieces) = mpsc::channel(1);
        tokio::spawn(async move {
            let (mut from_checkpoint, mut to_checkpoint) = self.0.split();
            let show = async {
                send(&mut to_checkpoint, &McpReply { media_type }).await?;
                while let Some(frame) = body.frame().await {
                    to_checkpoint.write_all(&frame?.into_data().unwrap_or_default()).await?;
                }
                Ok::<_, BoxError>(to_checkpoint.shutdown().await?)
            };
            let pass_on = async {
                loop {
                    let mut chunk = BytesMut::with_capacity(limits::RELAY_BYTES);
                    if from_checkpoint.read_buf(&mut chunk).await? == 0 {
                        return Ok::<_, BoxError>(());
                    }
                    client
                        .send(Ok(Frame::data(chunk.freeze())))
                        .await
                        .map_err(|_| "the client has gone")?;
                }
            };
            let mut pass_on = std::pin::pin!(pass_on);
            let relay = async {
                tokio::select! {
                    biased;
                    shown = show => shown?,
                    _ = &mut pass_on => return Err("the MCP checkpoint ended the reply".into()),
                }
                pass_on.await
            };
            tokio::select! {
                relayed = relay => if let Err(error) = relayed {
                    drop(client.send(Err(error)).await);
                },
                () = client.closed() => {}
            }
        });
        ChannelBody(pieces)
    }
}

/// The checkpoint has checked that `Mcp-Name` repeats the frame's URI, and may then have made that
/// URI canonical. This makes the header match again.
fn update_name_header(head: &mut Parts, frame: &[u8]) {
    #[derive(serde::Deserialize)]
    struct Frame {
        method: String,
        params: Params,
    }
    #[derive(serde::Deserialize)]
    struct Params {
        uri: String,
    }
    if !head.headers.contains_key(NAME_HEADER) {
        return;
    }
    let Ok(Frame { method, params: Params { uri } }) = serde_json::from_slice(frame) else {
        return;
    };
    if matches!(method.as_str(), "tools/call" | "prompts/get") || method.starts_with("tasks/") {
        return;
    }
    let is_plain = uri.is_ascii() && !uri.starts_with("=?base64?");
    let value = if is_plain { uri } else { format!("=?base64?{}?=", STANDARD.encode(uri)) };
    if let Ok(value) = value.try_into() {
        head.headers.insert(NAME_HEADER, value);
    }
}

async fn ask(socket: &str, exchange: &McpExchange) -> io::Result<UnixStream> {
    let mut stream = UnixStream::connect(socket).await.map_err(|error| match error.kind() {
        // A launcher keeps the socket open, so this is a gateway that runs alone.
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            io::Error::other("bulkhead-mcp is not running; start it with this gateway's config")
        }
        _ => error,
    })?;
    send(&mut stream, exchange).await?;
    Ok(stream)
}
