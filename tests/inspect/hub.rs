//! Hub ids, against a mock hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use dsconform_checkpoint::WeightFormat;
use dsconform_reference::Family;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{INDEX, Model, Run, inspect};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const NEXT_COMMIT: &str = "89abcdef0123456789abcdef0123456789abcdef";
/// How much of a shard the mock sends before it hangs up.
const CUT: usize = 9000;

#[derive(Clone, Debug, Default)]
struct Request {
    path: String,
    /// The first and last byte.
    range: Option<(usize, usize)>,
    token: Option<String>,
}

/// Answers each request with `answer`, until the test ends. Returns the address and the requests so far.
fn serve(answer: impl Fn(&Request) -> Vec<u8> + Send + 'static) -> (String, Arc<Mutex<Vec<Request>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let log = Arc::new(Mutex::new(Vec::new()));
    let handles = (format!("http://{}", listener.local_addr().unwrap()), log.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request = read_request(&stream);
            log.lock().unwrap().push(request.clone());
            // The client may hang up once it has the headers.
            let _ = stream.write_all(&answer(&request));
        }
    });
    handles
}

fn read_request(stream: &TcpStream) -> Request {
    let mut request = Request::default();
    for line in BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        match line.split([' ', '=']).collect::<Vec<_>>()[..] {
            ["GET", path, _] => request.path = path.to_owned(),
            ["authorization:", "Bearer", token] => request.token = Some(token.to_owned()),
            ["range:", "bytes", range] => {
                request.range =
                    range.split_once('-').map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap_or(usize::MAX)))
            }
            _ => {}
        }
    }
    request
}

fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    [
        format!(
            "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n",
            body.len()
        )
        .as_bytes(),
        body,
    ]
    .concat()
}

#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    None,
    IgnoresRanges,
    /// Hangs up after `CUT` bytes of each response.
    CutsDownloads,
    /// The same, and then refuses to send the rest.
    RefusesToResume,
    /// Of the requests for shards, the first gets status 503 and the second no response.
    FailsTwice,
    StatesAnotherHash,
    /// `main` is at `NEXT_COMMIT`, whose config has another `rope_theta`.
    MainMoved,
    /// Hangs up on every request.
    Down,
}

/// Like the real hub, it checks the token, states each file's hash and redirects to a second host for the data.
struct Hub {
    model: Model,
    home: TempDir,
    endpoint: String,
    quirk: Arc<Mutex<Quirk>>,
    requests: Arc<Mutex<Vec<Request>>>,
    storage_requests: Arc<Mutex<Vec<Request>>>,
}

fn content(folder: &Path, commit: &str, file: &str) -> Option<Vec<u8>> {
    let bytes = fs::read(folder.join(file)).ok()?;
    if (commit, file) != (NEXT_COMMIT, "config.json") {
        return Some(bytes);
    }
    let mut config: serde_json::Value = serde_json::from_slice(&bytes).unwrap();
    config["rope_theta"] = json!(4321);
    Some(config.to_string().into_bytes())
}

fn storage_reply(request: &Request, bytes: &[u8], quirk: Quirk) -> Vec<u8> {
    let (first, last) = request.range.unwrap();
    let cuts = matches!(quirk, Quirk::CutsDownloads | Quirk::RefusesToResume) && request.is_download();
    if quirk == Quirk::IgnoresRanges {
        return reply(200, "", bytes);
    }
    if cuts && first > 0 && quirk == Quirk::RefusesToResume {
        return reply(400, "", b"");
    }
    if first >= bytes.len() {
        return reply(416, &format!("content-range: bytes */{}\r\n", bytes.len()), b"no such range");
    }
    let last = last.min(bytes.len() - 1);
    let body = &bytes[first..=last];
    let mut whole = reply(206, &format!("content-range: bytes {first}-{last}/{}\r\n", bytes.len()), body);
    whole.truncate(whole.len() - if cuts { body.len().saturating_sub(CUT) } else { 0 });
    whole
}

impl Request {
    fn is_download(&self) -> bool {
        self.path.ends_with(".safetensors") && self.range.is_some_and(|(_, last)| last == usize::MAX)
    }
}

impl Hub {
    fn new(quirk: Quirk) -> Self {
        let model = Model::new(Family::V3, WeightFormat::FP8);
        let quirk = Arc::new(Mutex::new(quirk));
        let folder = model.path("");
        let current = quirk.clone();
        let failures = AtomicUsize::new(0);
        let (storage, storage_requests) = serve(move |request| {
            let quirk = *current.lock().unwrap();
            let (commit, file) = request.path[1..].split_once('/').unwrap();
            let fails = quirk == Quirk::FailsTwice && file.ends_with(".safetensors");
            match fails.then(|| failures.fetch_add(1, Ordering::Relaxed)) {
                Some(0) => reply(503, "", b""),
                Some(1) => Vec::new(),
                _ => storage_reply(request, &content(&folder, commit, file).unwrap(), quirk),
            }
        });
        let folder = model.path("");
        let current = quirk.clone();
        let (endpoint, requests) = serve(move |request| {
            let quirk = *current.lock().unwrap();
            let (commit, file) = match request.path.split('/').collect::<Vec<_>>()[..] {
                _ if quirk == Quirk::Down => return Vec::new(),
                _ if request.token.as_deref() != Some("sesame") => return reply(401, "", b""),
                ["", "org", "tiny", "resolve", "main", file] if quirk == Quirk::MainMoved => {
                    (NEXT_COMMIT, file)
                }
                ["", "org", "tiny", "resolve", "main" | "refs%2Fpr%2F1" | COMMIT, file] => (COMMIT, file),
                ["", "org", "tiny", "resolve", NEXT_COMMIT, file] => (NEXT_COMMIT, file),
                _ => return reply(404, "", b""),
            };
            let Some(mut bytes) = content(&folder, commit, file) else { return reply(404, "", b"") };
            if quirk == Quirk::StatesAnotherHash && file.ends_with(".safetensors") {
                bytes.push(0);
            }
            let hash: String = Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect();
            let location = format!("location: {storage}/{commit}/{file}\r\n");
            reply(302, &format!("x-repo-commit: {commit}\r\nx-linked-etag: \"{hash}\"\r\n{location}"), b"")
        });
        Self { model, home: tempfile::tempdir().unwrap(), endpoint, quirk, requests, storage_requests }
    }

    /// Changes the hub's behaviour, and forgets the requests so far.
    fn switch_to(&self, quirk: Quirk) {
        *self.quirk.lock().unwrap() = quirk;
        self.requests.lock().unwrap().clear();
        self.storage_requests.lock().unwrap().clear();
    }

    /// The offsets at which downloads of shards started.
    fn download_offsets(&self) -> Vec<usize> {
        let requests = self.storage_requests.lock().unwrap();
        requests
            .iter()
            .filter(|request| request.is_download())
            .map(|request| request.range.unwrap().0)
            .collect()
    }

    fn inspect_with(&self, variables: &[(&str, &str)], arguments: &[&str]) -> Run {
        let online = [("HF_HUB_OFFLINE", "0"), ("HF_ENDPOINT", &self.endpoint)];
        inspect(self.home.path(), arguments, &[&online, variables].concat())
    }

    fn inspect(&self, arguments: &[&str]) -> Run {
        self.inspect_with(&[("HF_TOKEN", "sesame")], arguments)
    }

    fn cached_files(&self) -> Vec<String> {
        let entries = fs::read_dir(repository(self.home.path()).join("snapshots").join(COMMIT)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

fn repository(home: &Path) -> PathBuf {
    home.join("hub/models--org--tiny")
}

#[test]
fn headers_come_by_range_and_shards_only_for_their_values() {
    let hub = Hub::new(Quirk::None);
    let remote = hub.inspect(&["org/tiny"]);
    remote.passes_cleanly();
    assert_eq!(remote.json["weights"], hub.model.inspect(&[]).json["weights"]);
    assert_eq!(hub.cached_files(), ["config.json", INDEX]);
    assert!(hub.download_offsets().is_empty());
    inspect(hub.home.path(), &["org/tiny"], &[]).refuses(&[".safetensors", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.inspect(&["org/tiny", "--scan"]).code, 0);
    assert_eq!(inspect(hub.home.path(), &["org/tiny", "--scan"], &[]).code, 0);
    assert!(hub.storage_requests.lock().unwrap().iter().all(|request| request.token.is_none()));
}

#[test]
fn a_gguf_is_named_by_its_file_and_its_headers_come_by_range() {
    const SOURCE: &str = "org/tiny/q-00001-of-00002.gguf";
    let hub = Hub::new(Quirk::None);
    let mut file = crate::gguf::parsed("v3");
    file.metadata
        .insert("general.description".to_owned(), json!("longer than the first read ".repeat(10_000)));
    file.write(&hub.model.path("q"), 2).unwrap();
    hub.inspect(&[SOURCE]).passes_cleanly();
    assert!(!repository(hub.home.path()).join("blobs").exists());
    hub.inspect(&[SOURCE, "--scan"]).passes_cleanly();
    assert_eq!(hub.cached_files(), ["q-00001-of-00002.gguf", "q-00002-of-00002.gguf"]);
    inspect(hub.home.path(), &[SOURCE, "--scan"], &[]).passes_cleanly();
    hub.inspect(&["org/tiny/other.gguf"]).refuses(&["with that file"]);
}

#[test]
fn revisions_work_and_so_does_a_server_without_ranges() {
    let hub = Hub::new(Quirk::IgnoresRanges);
    hub.inspect(&["org/tiny@refs/pr/1"]).passes_cleanly();
    hub.inspect(&["org/tiny@v9"]).refuses(&["no such model or revision"]);
    hub.inspect_with(&[("HF_TOKEN", "wrong")], &["org/tiny"]).refuses(&["HF_TOKEN"]);
    let shard = hub.model.shard_of("lm_head.weight");
    fs::remove_file(hub.model.path(&shard)).unwrap();
    hub.inspect(&["org/tiny"]).fails(&[&shard, "missing"]);
}

#[test]
fn a_cached_branch_is_refreshed_and_unchanged_shards_are_kept() {
    let hub = Hub::new(Quirk::None);
    let is_new = |run: Run| run.code == 0 && run.json.to_string().contains("theta 4321");
    assert!(!is_new(hub.inspect(&["org/tiny", "--scan"])));
    hub.switch_to(Quirk::MainMoved);
    assert!(is_new(hub.inspect(&["org/tiny", "--scan"])));
    assert!(!cfg!(unix) || hub.download_offsets().is_empty());
    assert!(is_new(inspect(hub.home.path(), &["org/tiny", "--scan"], &[])));

    hub.switch_to(Quirk::MainMoved);
    let pinned = hub.inspect(&[&format!("org/tiny@{COMMIT}")]);
    pinned.passes_cleanly();
    assert!(!is_new(pinned) && hub.requests.lock().unwrap().is_empty());
}

#[test]
fn without_the_hub_a_cached_branch_is_used_only_if_asked_for() {
    let hub = Hub::new(Quirk::Down);
    hub.inspect(&["org/tiny"]).refuses(&["cannot reach", &hub.endpoint]);
    hub.switch_to(Quirk::None);
    assert_eq!(hub.inspect(&["org/tiny", "--scan"]).stderr.matches(COMMIT).count(), 1);
    hub.switch_to(Quirk::Down);
    hub.inspect(&["org/tiny"]).refuses(&[COMMIT, "HF_HUB_OFFLINE=1"]);
    hub.inspect(&[&format!("org/tiny@{COMMIT}")]).passes_cleanly();
    inspect(hub.home.path(), &["org/tiny"], &[("HF_HUB_OFFLINE", "1")]).passes_cleanly();
}

#[test]
fn failed_requests_are_retried_and_broken_downloads_resume() {
    let hub = Hub::new(Quirk::FailsTwice);
    hub.inspect(&["org/tiny"]).passes_cleanly();
    hub.switch_to(Quirk::CutsDownloads);
    assert_eq!(hub.inspect(&["org/tiny", "--scan"]).code, 0);
    assert!(hub.download_offsets().contains(&(2 * CUT)));
}

#[test]
fn the_next_run_resumes_a_failed_download() {
    for next in [Quirk::None, Quirk::IgnoresRanges] {
        let hub = Hub::new(Quirk::RefusesToResume);
        hub.inspect(&["org/tiny", "--scan"]).refuses(&[".safetensors", "the download failed", "status 400"]);
        for file in hub.cached_files() {
            let cached = repository(hub.home.path()).join("snapshots").join(COMMIT).join(&file);
            assert_eq!(fs::read(cached).unwrap(), fs::read(hub.model.path(&file)).unwrap());
        }
        hub.switch_to(next);
        assert_eq!(hub.inspect(&["org/tiny", "--scan"]).code, 0);
        assert!(hub.download_offsets().contains(&CUT));
    }
}

#[test]
fn a_download_with_another_hash_is_discarded() {
    let hub = Hub::new(Quirk::StatesAnotherHash);
    hub.inspect(&["org/tiny", "--scan"]).refuses(&["the download failed", "SHA-256"]);
    assert_eq!(hub.cached_files(), ["config.json", INDEX]);
    assert_eq!(fs::read_dir(repository(hub.home.path()).join("blobs")).unwrap().count(), 2);
}

#[test]
fn the_token_comes_from_the_variable_or_else_from_its_file() {
    let hub = Hub::new(Quirk::None);
    let token_sent = |variables: &[(&str, &str)]| {
        hub.switch_to(Quirk::None);
        hub.inspect_with(variables, &["org/tiny"]);
        hub.requests.lock().unwrap()[0].token.clone()
    };
    assert_eq!(token_sent(&[]), None);
    fs::write(hub.home.path().join("token"), "in-home\n").unwrap();
    fs::write(hub.home.path().join("other"), "\u{feff}sesame\r\n").unwrap();
    assert_eq!(token_sent(&[]).unwrap(), "in-home");
    assert_eq!(token_sent(&[("HF_TOKEN_PATH", "other")]).unwrap(), "sesame");
    assert_eq!(token_sent(&[("HF_TOKEN_PATH", "other"), ("HF_TOKEN", "given")]).unwrap(), "given");
}

#[test]
fn the_cache_is_where_huggingface_hub_keeps_it() {
    let hub = Hub::new(Quirk::None);
    for (variable, cache) in [("HF_HUB_CACHE", "a"), ("XDG_CACHE_HOME", "a/huggingface/hub")] {
        hub.inspect_with(&[("HF_TOKEN", "sesame"), ("HF_HOME", ""), (variable, "a")], &["org/tiny"])
            .passes_cleanly();
        let reference = hub.home.path().join(cache).join("models--org--tiny/refs/main");
        assert_eq!(fs::read_to_string(reference).unwrap(), COMMIT);
    }
}

#[test]
fn a_mistyped_path_is_not_fetched() {
    let hub = Hub::new(Quirk::None);
    fs::create_dir(hub.home.path().join("org")).unwrap();
    for path in ["org/tiny", "./org/tiny", "tiny"] {
        hub.inspect(&[path]).refuses(&[path, "os error 2"]);
    }
    assert!(hub.storage_requests.lock().unwrap().is_empty());
    hub.inspect(&["hf://org/tiny"]).passes_cleanly();
}

#[cfg(unix)]
#[test]
fn the_links_of_a_hub_cache_are_followed() {
    let model = Model::new(Family::V3, WeightFormat::FP8);
    let home = tempfile::tempdir().unwrap();
    let [blobs, refs, snapshot] =
        ["blobs", "refs", &format!("snapshots/{COMMIT}")].map(|part| repository(home.path()).join(part));
    [&blobs, &refs, &snapshot].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(refs.join("main"), COMMIT).unwrap();
    for (number, entry) in fs::read_dir(model.path("")).unwrap().flatten().enumerate() {
        fs::copy(entry.path(), blobs.join(number.to_string())).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{number}"), snapshot.join(entry.file_name()))
            .unwrap();
    }
    for source in ["org/tiny", snapshot.to_str().unwrap(), snapshot.join("config.json").to_str().unwrap()] {
        assert_eq!(inspect(home.path(), &[source, "--scan"], &[]).code, 0, "{source}");
    }
}
