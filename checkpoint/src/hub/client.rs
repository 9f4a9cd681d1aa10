//! Requests to a model hub.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{HeaderMap, Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const MAX_REDIRECTS: usize = 10;
const PATIENCE: Duration = Duration::from_secs(30);
/// The waits before each retry of a request that the server was too busy for.
const BACKOFF: [Duration; 3] = [Duration::from_millis(500), Duration::from_secs(2), Duration::from_secs(8)];

pub(super) struct Client {
    agent: Agent,
    pub endpoint: String,
    token: Option<String>,
}

/// The answer at the end of any redirects.
pub(super) struct Reply {
    pub response: Response<Body>,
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
}

impl Client {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
    pub fn new(token: Option<String>) -> Self {
        let system = rustls_native_certs::load_native_certs().certs;
        let system: Vec<_> = system.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(if system.is_empty() {
                RootCerts::WebPki
            } else {
                RootCerts::new_with_certs(&system)
            });
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(PATIENCE))
            .timeout_recv_response(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE))
            .user_agent(concat!("dsconform/", env!("CARGO_PKG_VERSION")));
        let endpoint = super::variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.to_owned());
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').to_owned(), token }
    }

    /// Gets `path` under the endpoint. The token goes to the endpoint's own origin, and to no other.
    pub fn get(&self, path: &str, range: Option<&Range<u64>>) -> io::Result<Reply> {
        let mut url = format!("{}/{path}", self.endpoint);
        let mut headers = HeaderMap::new();
        for _ in 0..MAX_REDIRECTS {
            let response = self.request(&url, range)?;
            for (name, value) in response.headers() {
                headers.entry(name).or_insert(value.clone());
            }
            let location = response.headers().get("location").and_then(|location| location.to_str().ok());
            match location.filter(|_| response.status().is_redirection()) {
                Some(path) if path.starts_with('/') => url = format!("{}{path}", origin(&url)?),
                Some(other) => url = other.to_owned(),
                None => return Ok(Reply { response, headers }),
            }
        }
        Err(io::Error::other("too many redirects"))
    }

    fn request(&self, url: &str, range: Option<&Range<u64>>) -> io::Result<Response<Body>> {
        let is_hub = origin(url)? == origin(&self.endpoint)?;
        let mut waits = BACKOFF.into_iter();
        loop {
            let mut request = self.agent.get(url);
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let response = request.call().map_err(ureq::Error::into_io)?;
            match (response.status().as_u16(), waits.next()) {
                (429 | 502..=504, Some(wait)) => std::thread::sleep(wait),
                _ => return Ok(response),
            }
        }
    }
}

fn origin(url: &str) -> io::Result<String> {
    let uri = url.parse::<Uri>().ok();
    let origin = uri.and_then(|uri| Some(format!("{}://{}", uri.scheme_str()?, uri.authority()?)));
    origin.ok_or_else(|| io::Error::other("the address is not a valid URL"))
}

/// Percent-encodes all but unreserved characters.
pub(super) fn escape(segment: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'~' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    segment.bytes().map(escape).collect()
}
