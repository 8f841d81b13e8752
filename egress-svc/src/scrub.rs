//! Removes a secret from a reply while it streams.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{HeaderMap, HeaderValue};
use hyper::body::{Body, Frame};
use memchr::memmem::Finder;

const REDACTED: &[u8] = b"[REDACTED]";

#[derive(Clone)]
pub struct Scrubber {
    secret: Arc<Finder<'static>>,
}

/// A body without the secret. Its length is not known in advance.
pub struct Scrubbed<B> {
    body: B,
    scrubber: Scrubber,
    /// The end of what has arrived, which may be the start of a copy.
    tail: Vec<u8>,
    trailers: Option<HeaderMap>,
    ended: bool,
}

impl Scrubber {
    /// `secret` is not empty and has no line break.
    pub fn new(secret: &str) -> Self {
        Self { secret: Arc::new(Finder::new(secret).into_owned()) }
    }

    pub fn headers(&self, headers: &HeaderMap) -> HeaderMap {
        // Names are lowercased when they are parsed.
        let lowercase = String::from_utf8_lossy(self.secret.needle()).to_ascii_lowercase();
        let kept = headers.iter().filter(|(name, _)| !name.as_str().contains(&lowercase));
        let scrubbed = kept.filter_map(|(name, value)| {
            let (mut clean, rest) = self.replace(value.as_bytes());
            clean.extend(rest);
            Some((name.clone(), HeaderValue::try_from(clean).ok()?))
        });
        scrubbed.collect()
    }

    pub fn body<B>(&self, body: B) -> Scrubbed<B> {
        Scrubbed { body, scrubber: self.clone(), tail: Vec::new(), trailers: None, ended: false }
    }

    /// Returns the scrubbed text up to the end of the last copy, and what follows it.
    fn replace<'a>(&self, mut text: &'a [u8]) -> (Vec<u8>, &'a [u8]) {
        let mut clean = Vec::with_capacity(text.len());
        while let Some((before, copy)) = self.secret.find(text).map(|at| text.split_at(at)) {
            clean.extend(before);
            clean.extend(REDACTED);
            text = copy.get(self.secret.needle().len()..).unwrap_or_default();
        }
        (clean, text)
    }

    /// Returns what can be passed on now, and leaves the rest in `tail`.
    ///
    /// What is kept back depends on the secret's length but not on its bytes. Keeping only a true
    /// prefix would let a client that can have text echoed learn the secret one byte at a time.
    /// No copy spans a line break, so a finished line, and so an SSE event, is never kept back.
    fn advance(&self, tail: &mut Vec<u8>, chunk: &[u8]) -> Vec<u8> {
        tail.extend(chunk);
        let (mut clean, rest) = self.replace(tail);
        let in_line = rest.iter().rev().take_while(|byte| !matches!(byte, b'\n' | b'\r'));
        let kept = in_line.take(self.secret.needle().len().saturating_sub(1)).count();
        clean.extend(rest.split_at(rest.len() - kept).0);
        tail.drain(..tail.len() - kept);
        clean
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Scrubbed<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.get_mut();
        while !this.ended {
            let frame = ready!(Pin::new(&mut this.body).poll_frame(context)).transpose()?;
            let clean = match frame.map(Frame::into_data) {
                Some(Ok(chunk)) => this.scrubber.advance(&mut this.tail, &chunk),
                last => {
                    let trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    this.trailers = trailers.map(|trailers| this.scrubber.headers(&trailers));
                    this.ended = true;
                    std::mem::take(&mut this.tail)
                }
            };
            if !clean.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(clean.into()))));
            }
        }
        Poll::Ready(this.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_chunking_gives_the_same_text() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut text = |length, alphabet: &str| -> String {
            let length = random.usize(1..length);
            (0..length)
                .map(|_| random.choice(alphabet.as_bytes()).map(|b| *b as char).unwrap())
                .collect()
        };
        for round in 0..5000 {
            let (secret, body) = (text(6, "ab"), text(40, "aaabbb\n"));
            let (scrubber, mut tail) = (Scrubber::new(&secret), Vec::new());
            let chunks = body.as_bytes().chunks(1 + round % 7);
            let mut seen: Vec<u8> =
                chunks.flat_map(|chunk| scrubber.advance(&mut tail, chunk)).collect();
            assert!(tail.len() < secret.len() && !tail.contains(&b'\n'));
            seen.extend(tail);
            assert_eq!(seen, body.replace(&secret, "[REDACTED]").as_bytes(), "{secret} {body:?}");
        }
    }

    #[test]
    fn what_is_kept_back_says_nothing_about_the_secret() {
        let passed = |guess: &str| {
            Scrubber::new("sk-secret").advance(&mut Vec::new(), guess.as_bytes()).len()
        };
        assert_eq!(passed("echoed: sk-se"), passed("echoed: sk-sx"));
        assert_eq!(passed("data: sk-se\n\n"), 13);
    }

    #[test]
    fn a_header_loses_the_secret_from_its_value_and_its_name() {
        let headers = [("x-echo", "a Key9 b Key9"), ("x-echo", "plain"), ("x-key9", "1")];
        let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let scrubbed = Scrubber::new("Key9").headers(&headers.into_iter().collect());
        let values: Vec<_> = scrubbed.values().collect();
        assert_eq!(values, ["a [REDACTED] b [REDACTED]", "plain"]);
    }
}
