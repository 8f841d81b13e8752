//! The batch API of Git LFS. Its reply has URLs and headers that are credentials, so the box gets a ticket for each.
//!
//! Both messages are written anew from the fields that are known here, so no other field crosses the gateway.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::Instant;

use bulkhead_checkpoint::text::random_hex;
use http::Method;
use http::header::AUTHORIZATION;
use serde::{Deserialize, Serialize};

use super::request::{LFS, TICKETS};
use super::{Link, Login};
use crate::target::Origin;
use crate::{BoxError, limits, lock};

#[derive(Deserialize, Serialize)]
pub struct BatchRequest {
    pub operation: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#ref: Option<Ref>,
    objects: Vec<Pointer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hash_algo: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct Ref {
    name: String,
}

#[derive(Deserialize, Serialize)]
struct Pointer {
    oid: String,
    size: u64,
}

#[derive(Deserialize, Serialize)]
struct BatchReply {
    objects: Vec<Object>,
}

#[derive(Deserialize, Serialize)]
struct Object {
    oid: String,
    #[serde(default)]
    size: u64,
    /// The actions need no log-in besides their own headers.
    authenticated: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    actions: Option<BTreeMap<String, Action>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ObjectError>,
}

#[derive(Deserialize, Serialize)]
struct Action {
    href: String,
    #[serde(skip_serializing)]
    header: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize, Serialize)]
struct ObjectError {
    code: u16,
    message: String,
}

/// Oldest first.
#[derive(Default)]
pub struct Tickets(Mutex<VecDeque<(String, Instant, Ticket)>>);

/// One request that a server has offered.
#[derive(Clone)]
pub struct Ticket {
    pub method: Method,
    pub link: Link,
    pub login: Login,
}

impl BatchRequest {
    pub fn parse(body: &[u8]) -> Result<Self, BoxError> {
        let batch: Self = serde_json::from_slice(body)?;
        if !["download", "upload"].contains(&batch.operation.as_str()) {
            return Err("its operation is neither a download nor an upload".into());
        }
        Ok(batch)
    }

    /// For an upload, the ref that it is made for.
    pub fn uploaded_for(&self) -> Option<String> {
        let name = self.r#ref.as_ref().map_or("HEAD", |it| &it.name);
        let full_name =
            if name.starts_with("refs/") { name.into() } else { format!("refs/heads/{name}") };
        (self.operation == "upload").then_some(full_name)
    }
}

impl Tickets {
    /// The start of each ticket's URL, for a remote that the box reaches at `origin`.
    pub fn base_url(origin: &Origin, repository: &str) -> String {
        format!("https://{}/{repository}.git{LFS}{TICKETS}", origin.authority())
    }

    /// Returns the ticket's URL.
    pub fn issue(&self, base_url: &str, ticket: Ticket) -> std::io::Result<String> {
        let id = random_hex::<16>()?;
        let mut tickets = lock(&self.0);
        if tickets.len() == limits::LFS_TICKETS {
            tickets.pop_front();
        }
        tickets.push_back((id.clone(), Instant::now(), ticket));
        Ok(format!("{base_url}{id}"))
    }

    pub fn find(&self, id: &str, method: &Method) -> Option<Ticket> {
        let tickets = lock(&self.0);
        let (_, issued, ticket) = tickets.iter().rfind(|(own, ..)| own == id)?;
        (issued.elapsed() < limits::LFS_TICKET_TIME && ticket.method == method)
            .then(|| ticket.clone())
    }

    /// Puts a ticket in the place of each action. `server` has answered, and was sent `login`.
    pub fn rewrite(
        &self,
        reply: &[u8],
        is_upload: bool,
        base_url: &str,
        (server, login): (&Origin, &Login),
    ) -> Result<Vec<u8>, BoxError> {
        let mut reply: BatchReply =
            serde_json::from_slice(reply).map_err(|_| "its list of objects is malformed")?;
        for object in &mut reply.objects {
            let needs_login = object.authenticated.replace(true) != Some(true);
            for (name, action) in object.actions.iter_mut().flatten() {
                let method = match name.as_str() {
                    "upload" if is_upload => Method::PUT,
                    "verify" if is_upload => Method::POST,
                    _ => Method::GET,
                };
                let link = Link::parse(&action.href)?;
                let mut own = Login::of(action.header.take().unwrap_or_default())?;
                if needs_login && link.origin == *server && !own.headers.contains_key(AUTHORIZATION)
                {
                    own.headers.extend(login.headers.clone());
                }
                own.secrets.extend(login.secrets.iter().cloned());
                action.href = self.issue(base_url, Ticket { method, link, login: own })?;
            }
        }
        Ok(serde_json::to_vec(&reply)?)
    }
}
