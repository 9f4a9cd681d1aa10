//! Hub ids, against a mock hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use dsconform_checkpoint::WeightFormat;
use dsconform_reference::Family;
use tempfile::TempDir;

use crate::{INDEX, Model, Run, inspect};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug, Default)]
struct Request {
    path: String,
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
                request.range = range.split_once('-').map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap()))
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
    CutsDownloads,
    StatesAnotherHash,
}

/// Like the real hub, it checks the token and redirects to a second host for the data.
struct Hub {
    model: Model,
    home: TempDir,
    endpoint: String,
    storage_requests: Arc<Mutex<Vec<Request>>>,
}

impl Hub {
    fn new(quirk: Quirk) -> Self {
        let model = Model::new(Family::V3, WeightFormat::FP8);
        let folder = model.path("");
        let (storage, storage_requests) = serve(move |request| {
            let Ok(bytes) = fs::read(folder.join(&request.path[1..])) else { return reply(404, "", b"") };
            match request.range {
                Some((first, last)) if quirk != Quirk::IgnoresRanges => {
                    let last = last.min(bytes.len() - 1);
                    reply(
                        206,
                        &format!("content-range: bytes {first}-{last}/{}\r\n", bytes.len()),
                        &bytes[first..=last],
                    )
                }
                _ if quirk == Quirk::CutsDownloads && request.path.ends_with(".safetensors") => {
                    reply(200, "", &bytes)[..999].to_vec()
                }
                _ => reply(200, "", &bytes),
            }
        });
        let (endpoint, _) = serve(move |request| match request.path.split('/').collect::<Vec<_>>()[..] {
            _ if request.token.as_deref() != Some("sesame") => reply(401, "", b""),
            ["", "org", "tiny", "resolve", "main" | "refs%2Fpr%2F1" | COMMIT, file] => {
                let is_wrong = quirk == Quirk::StatesAnotherHash && file.ends_with(".safetensors");
                let hash = if is_wrong {
                    format!("x-linked-etag: \"{}\"\r\n", "0".repeat(64))
                } else {
                    String::new()
                };
                reply(302, &format!("x-repo-commit: {COMMIT}\r\n{hash}location: {storage}/{file}\r\n"), b"")
            }
            _ => reply(404, "", b""),
        });
        Self { model, home: tempfile::tempdir().unwrap(), endpoint, storage_requests }
    }

    fn inspect_as(&self, token: &str, arguments: &[&str]) -> Run {
        inspect(
            self.home.path(),
            arguments,
            &[("HF_HUB_OFFLINE", "0"), ("HF_ENDPOINT", &self.endpoint), ("HF_TOKEN", token)],
        )
    }

    fn inspect(&self, arguments: &[&str]) -> Run {
        self.inspect_as("sesame", arguments)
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
    for request in hub.storage_requests.lock().unwrap().iter() {
        assert!(
            request.token.is_none() && (request.range.is_some() || request.path.ends_with(".json")),
            "{request:?}"
        );
    }
    inspect(hub.home.path(), &["org/tiny"], &[]).refuses(&[".safetensors", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.inspect(&["org/tiny", "--scan"]).code, 0);
    assert_eq!(inspect(hub.home.path(), &["org/tiny", "--scan"], &[]).code, 0);
}

#[test]
fn revisions_work_and_so_does_a_server_without_ranges() {
    let hub = Hub::new(Quirk::IgnoresRanges);
    hub.inspect(&["org/tiny@refs/pr/1"]).passes_cleanly();
    hub.inspect(&["org/tiny@v9"]).refuses(&["no such model or revision"]);
    hub.inspect_as("wrong", &["org/tiny"]).refuses(&["HF_TOKEN"]);
    let shard = hub.model.shard_of("lm_head.weight");
    fs::remove_file(hub.model.path(&shard)).unwrap();
    hub.inspect(&["org/tiny"]).fails(&[&shard, "missing"]);
}

#[test]
fn a_failed_download_leaves_nothing_behind() {
    for quirk in [Quirk::CutsDownloads, Quirk::StatesAnotherHash] {
        let hub = Hub::new(quirk);
        hub.inspect(&["org/tiny", "--scan"]).refuses(&["the download failed"]);
        assert_eq!(hub.cached_files(), ["config.json", INDEX]);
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
