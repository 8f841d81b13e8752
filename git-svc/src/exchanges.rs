//! Serves the gateway, which brings each request of git over HTTP.

use std::io::{BufReader, Read};

use bulkhead_checkpoint::proto::git_exchange::Request;
use bulkhead_checkpoint::proto::git_passage::{Forward, Passage, Refusal};
use bulkhead_checkpoint::proto::{Ask, GitExchange, GitFetchInput, GitPassage};
use bulkhead_checkpoint::{Channel, ChannelError};
use flate2::read::GzDecoder;

use crate::checkpoint::{Checkpoint, PUSH_TIMEOUT, Requester, unframed};
use crate::commands;
use crate::push::{self, Push};

pub fn serve(checkpoint: &Checkpoint, gateway: &Channel) -> Result<(), ChannelError> {
    gateway.set_receive_timeout(Some(PUSH_TIMEOUT))?;
    gateway.set_send_timeout(Some(PUSH_TIMEOUT))?;
    let GitExchange { caller, traceparent, host, repository, needs_permit, has_login, request } =
        gateway.receive()?;
    let answer = |passage| gateway.send(&GitPassage { passage: Some(passage) });
    let refuse = |sentence| answer(Passage::Refusal(Refusal { sentence, report: Vec::new() }));
    let requester = Requester {
        caller,
        traceparent,
        remote: GitFetchInput { host, repository },
        needs_permit,
        has_login,
        keep_waiting: &|notice| answer(Passage::Waiting(notice.into())).is_ok(),
    };
    let ask = match request {
        Some(Request::Fetch(fetch)) => Ask { intermediate: fetch.continues, ..requester.fetch() },
        Some(Request::LfsUpload(name)) => match commands::check_name(&name) {
            Ok(()) => push::ask(&requester, &name, "update"),
            Err(error) => return refuse(format!("the upload is refused, since {error}")),
        },
        Some(Request::Push(push)) => {
            let body = BufReader::new(unframed(gateway)?);
            let body: Box<dyn Read> =
                if push.is_gzipped { Box::new(GzDecoder::new(body)) } else { Box::new(body) };
            return match Push::receive(checkpoint, &requester, Vec::new(), body) {
                Ok(push) => {
                    answer(Passage::Forward(Forward {
                        is_permitted: push.is_permitted,
                        body_bytes: push.bytes(),
                    }))?;
                    Ok(push.send(unframed(gateway)?)?)
                }
                Err(refusal) => answer(Passage::Refusal(refusal)),
            };
        }
        None => return Ok(()),
    };
    match checkpoint.decide(&requester, vec![ask]) {
        Ok(is_permitted) => answer(Passage::Forward(Forward { is_permitted, body_bytes: 0 })),
        Err(refusal) => refuse(refusal.to_string()),
    }
}
