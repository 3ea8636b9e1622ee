//! The stores that the command line named.

mod aws;
mod azure;
mod connect;
mod failure;
mod hub;
mod mount;
mod reader;

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use url::Url;

pub use hub::hub_home;
use mount::{Mount, Place};
pub(crate) use reader::Reader;

/// Requests in flight. S3 gives one connection under 100 MB/s.
pub(crate) const AT_ONCE: usize = 32;

static MOUNTS: Mutex<Vec<Arc<Mount>>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn wait<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(AT_ONCE / 2);
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
        runtime.expect("a process that has come this far can start a thread")
    });
    RUNTIME.block_on(future)
}

pub(crate) fn scheme(path: &Path) -> Option<&str> {
    let (scheme, _) = path.to_str()?.split_once("://")?;
    (!scheme.is_empty() && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'+')).then_some(scheme)
}

/// Where a URL leads.
#[derive(Clone, PartialEq)]
enum Address {
    S3(String),
    Google(String),
    Azure(String),
    /// A server, or one file of it if the URL has a query.
    Web(Url),
    Hub(hub::Repository),
}

/// Lets the program reach a URL that the user typed, and the files around it. Gives the path that stands for it, which
/// has no password and no query. Nothing is sent yet.
pub fn admit(typed: &Path) -> Result<PathBuf, String> {
    let (Some(scheme), Some(text)) = (scheme(typed), typed.to_str()) else { return Ok(typed.to_owned()) };
    let rest = &text[scheme.len() + "://".len()..];
    let bucket = rest.split('/').next().unwrap_or_default();
    let in_bucket = |address: fn(String) -> Address| {
        let is_name = !bucket.is_empty() && bucket.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it));
        let refusal = format!("write {scheme}://BUCKET/KEY, and give credentials in the environment");
        is_name.then(|| (format!("{scheme}://{bucket}"), text.to_owned(), address(bucket.to_owned()))).ok_or(refusal)
    };
    let (root, path, address) = match scheme.to_ascii_lowercase().as_str() {
        "s3" | "s3a" => in_bucket(Address::S3)?,
        "gs" => in_bucket(Address::Google)?,
        "az" => in_bucket(Address::Azure)?,
        "http" | "https" => on_the_web(text)?,
        "hf" => {
            let (within, repository) = hub::Repository::parse(rest)?;
            (format!("{scheme}://{within}"), text.to_owned(), Address::Hub(repository))
        }
        "file" => {
            return Url::parse(text).ok().and_then(|url| url.to_file_path().ok()).ok_or("write file:///PATH".into());
        }
        _ => return Err(format!("{scheme}:// is not read; use s3://, gs://, az://, https:// or hf://")),
    };
    let (root, path) = (PathBuf::from(root), PathBuf::from(path));
    let mut mounts = lock(&MOUNTS);
    let known = mounts.iter().position(|mount| mount.root == root).unwrap_or_else(|| {
        mounts.push(Arc::new(Mount::new(root, address.clone())));
        mounts.len() - 1
    });
    if mounts[known].address != address {
        return Err(
            "another URL is the same but for its query or its user, so a report could not tell them apart".into()
        );
    }
    lock(&mounts[known].typed).push((path.clone(), typed.to_owned()));
    Ok(path)
}

fn on_the_web(text: &str) -> Result<(String, String, Address), String> {
    let mut url = Url::parse(text).map_err(|error| format!("it is no URL: {error}"))?;
    url.set_fragment(None);
    let server = url.origin().ascii_serialization();
    let path = format!("{server}{}", url.path());
    // A signed URL opens one file, and its signature goes to no other.
    let root = if url.query().is_some() { path.clone() } else { server };
    if url.query().is_none() {
        url.set_path("");
    }
    Ok((root, path, Address::Web(url)))
}

/// What [`admit`] was given for a path, to pass on to another process.
pub fn as_typed(path: &Path) -> PathBuf {
    let of = |mount: &Arc<Mount>| lock(&mount.typed).iter().find(|(own, _)| own == path).map(|(_, it)| it.clone());
    lock(&MOUNTS).iter().find_map(of).unwrap_or_else(|| path.to_owned())
}

/// The variables of this process that say how to reach the stores of these paths.
pub fn variables_for(paths: &[PathBuf]) -> Vec<String> {
    let prefix = |path: &PathBuf| match find(path).ok()?.mount.address {
        Address::S3(_) => Some("AWS_"),
        Address::Google(_) => Some("GOOGLE_"),
        Address::Azure(_) => Some("AZURE_"),
        Address::Hub(_) => Some("HF_"),
        Address::Web(_) => None,
    };
    let prefixes: Vec<_> = paths.iter().filter_map(prefix).collect();
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix))).collect()
}

pub(crate) fn find(path: &Path) -> io::Result<Place> {
    let place = |mount: &Arc<Mount>| {
        let mut parts = Vec::new();
        for part in path.strip_prefix(&mount.root).ok()?.components() {
            match part {
                Component::Normal(name) => parts.push(name.to_str()?),
                Component::ParentDir => _ = parts.pop()?,
                _ => {}
            }
        }
        Some(Place { mount: mount.clone(), key: parts.join("/") })
    };
    lock(&MOUNTS).iter().filter_map(place).min_by_key(|place| place.key.len()).ok_or_else(failure::absent)
}

/// The requests that failed, each with its path. To a caller that only asked whether a file exists, they looked like no.
pub fn take_failures() -> Vec<(PathBuf, String)> {
    lock(&MOUNTS).iter().flat_map(|mount| mount.take_failures()).collect()
}

pub(crate) fn is_in_use() -> bool {
    !lock(&MOUNTS).is_empty()
}
