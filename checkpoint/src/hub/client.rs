//! Ranged requests to a model hub.
//!
//! hf-hub's blocking client cannot make these. It also sends the token to whichever host the hub redirects to, has
//! no timeouts, and ignores the system's certificates.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{HeaderMap, Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::settings;

const MAX_REDIRECTS: usize = 10;
/// As in `huggingface_hub`. A machine with no route to the hub waits this long before it uses its cache.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The wait before each retry.
const BACKOFF: [Duration; 3] = [Duration::from_millis(500), Duration::from_secs(2), Duration::from_secs(8)];

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the file is missing from the repository")]
    NotFound,
    #[error("cannot reach {0}: {1}")]
    Unreachable(String, ureq::Error),
    /// The server was busy, or the transfer broke off.
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    Permanent(String),
    /// The cache cannot be read or written.
    #[error(transparent)]
    Cache(#[from] io::Error),
}

/// Repeats `attempt` with backoff while it fails in a way that `is_retried` accepts.
pub(super) fn retry<T>(
    is_retried: fn(&Failure) -> bool,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T, Failure> {
    for wait in BACKOFF {
        match attempt() {
            Err(failure) if is_retried(&failure) => std::thread::sleep(wait),
            result => return result,
        }
    }
    attempt()
}

impl Failure {
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Unreachable(..) | Self::Transient(_))
    }
}

pub(super) struct Client {
    agent: Agent,
    pub endpoint: String,
    token: Option<String>,
}

/// The response at the end of any redirects.
pub(super) struct Reply {
    response: Response<Body>,
    range: Range<u64>,
    /// The headers of every hop, the earliest winning: the hub describes a file before it redirects to the data.
    headers: HeaderMap,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The size of the whole file.
    pub fn file_bytes(&self) -> Option<u64> {
        match self.response.headers().get("content-range") {
            Some(range) => range.to_str().ok()?.rsplit_once('/')?.1.parse().ok(),
            None => self.response.body().content_length(),
        }
    }

    /// Passes `write` as much of the requested range as the file has, a chunk at a time.
    pub fn stream(self, write: &mut dyn FnMut(&[u8]) -> io::Result<()>) -> Result<(), Failure> {
        let Range { start, end } = self.range;
        let expected = self.file_bytes().map(|size| end.min(size).saturating_sub(start));
        // A server may ignore the range and send the file from its start.
        let skipped = if self.response.status() == 200 { start } else { 0 };
        let broken = |error: io::Error| Failure::Transient(error.to_string());
        let mut body = self.response.into_body().into_reader();
        io::copy(&mut (&mut body).take(skipped), &mut io::sink()).map_err(broken)?;
        let mut body = body.take(expected.unwrap_or(end - start));
        let mut chunk = vec![0; 1 << 16];
        while let length @ 1.. = body.read(&mut chunk).map_err(broken)? {
            write(&chunk[..length])?;
        }
        if expected.is_some() && body.limit() > 0 {
            return Err(Failure::Transient("the server's response ended early".to_owned()));
        }
        Ok(())
    }
}

impl Client {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
    pub fn from_environment() -> Self {
        let system = rustls_native_certs::load_native_certs().certs;
        let system: Vec<_> = system.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        let roots = if system.is_empty() { RootCerts::WebPki } else { RootCerts::new_with_certs(&system) };
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(roots);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(READ_TIMEOUT))
            .timeout_per_read(Some(READ_TIMEOUT))
            .user_agent(concat!("dsconform/", env!("CARGO_PKG_VERSION")));
        Self { agent: config.build().into(), endpoint: settings::endpoint(), token: settings::token() }
    }

    /// Requests `range` of `path` under the endpoint. The token goes to the endpoint's own origin, and to no other.
    pub fn get(&self, path: &str, range: Range<u64>) -> Result<Reply, Failure> {
        let last = if range.end == u64::MAX { String::new() } else { (range.end - 1).to_string() };
        let mut url = format!("{}/{path}", self.endpoint);
        let mut headers = HeaderMap::new();
        for _ in 0..MAX_REDIRECTS {
            let host = origin(&url)?;
            let mut request = self.agent.get(&url).header("range", format!("bytes={}-{last}", range.start));
            if let Some(token) = &self.token
                && host == origin(&self.endpoint)?
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let response = request.call().map_err(|error| Failure::Unreachable(host.clone(), error))?;
            for (name, value) in response.headers() {
                headers.entry(name).or_insert(value.clone());
            }
            let location = response.headers().get("location").and_then(|location| location.to_str().ok());
            url = match (response.status().as_u16(), location) {
                (300..400, Some(path)) if path.starts_with('/') => format!("{host}{path}"),
                (300..400, Some(other)) => other.to_owned(),
                // 416 says that the file ends before the range starts, as an empty file does.
                (200 | 206 | 416, _) => return Ok(Reply { response, range, headers }),
                (status, _) => return Err(failure(&host, status)),
            };
        }
        Err(Failure::Permanent(format!("{} redirects too many times", self.endpoint)))
    }
}

fn failure(host: &str, status: u16) -> Failure {
    let answer = format!("{host} answered with status {status}");
    match status {
        404 => Failure::NotFound,
        401 | 403 => Failure::Permanent(format!(
            "{answer}: the model is private, gated or does not exist; check HF_TOKEN"
        )),
        408 | 429 | 500 | 502..=504 => Failure::Transient(answer),
        _ => Failure::Permanent(answer),
    }
}

fn origin(url: &str) -> Result<String, Failure> {
    let uri = url.parse::<Uri>().ok();
    let origin = uri.and_then(|uri| Some(format!("{}://{}", uri.scheme_str()?, uri.authority()?)));
    origin.ok_or_else(|| Failure::Permanent("HF_ENDPOINT, or its redirect, is not a valid URL".to_owned()))
}

/// Tells the user about network traffic. A closed standard error must not stop the work.
pub(super) fn announce(text: impl Display) {
    let _ = write!(io::stderr(), "{text}");
}
