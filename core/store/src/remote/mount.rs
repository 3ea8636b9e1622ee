//! One store as a tree of folders. What it says of a path is kept, so that a run sees one state of it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use object_store::path::Path as Location;
use object_store::{GetOptions, GetResult, ObjectMeta, ObjectStoreExt};

use super::connect::{self, Client};
use super::failure::{absent, explain};
use super::{Address, lock, wait};
use crate::{Entry, Kind, Version, changed};

/// When this many paths have failed the store is down, and each further one would only wait out its retries.
const MOST_FAILURES: usize = 8;

type Listing = BTreeMap<String, Entry>;
/// An `io::Error` that can be given out again.
type Kept<T> = Result<T, (ErrorKind, String)>;

fn keep<T>(outcome: io::Result<T>) -> Kept<T> {
    outcome.map_err(|error| (error.kind(), error.to_string()))
}

fn again((kind, text): &(ErrorKind, String)) -> io::Error {
    io::Error::new(*kind, text.clone())
}

pub struct Mount {
    pub(super) root: PathBuf,
    pub(super) address: Address,
    /// Each path that was admitted, and how it was typed.
    pub(super) typed: Mutex<Vec<(PathBuf, PathBuf)>>,
    client: OnceLock<Kept<Client>>,
    listings: Mutex<HashMap<String, Kept<Arc<Listing>>>>,
    entries: Mutex<HashMap<String, Kept<Entry>>>,
    failures: Mutex<BTreeMap<String, String>>,
}

impl Mount {
    pub(super) fn new(root: PathBuf, address: Address) -> Self {
        let (typed, client, listings, entries, failures) = Default::default();
        Self { root, address, typed, client, listings, entries, failures }
    }

    pub(super) fn take_failures(self: &Arc<Self>) -> Vec<(PathBuf, String)> {
        let failures = std::mem::take(&mut *lock(&self.failures));
        failures.into_iter().map(|(key, cause)| (Place { mount: self.clone(), key }.path(), cause)).collect()
    }

    fn client(&self) -> io::Result<&Client> {
        let connect = || match &self.address {
            Address::Hub(repository) => repository.open(&self.address).map(|(client, files)| {
                *lock(&self.listings) = folders_of(files).into_iter().map(|(key, it)| (key, Ok(it.into()))).collect();
                client
            }),
            other => connect::client(other),
        };
        self.client.get_or_init(|| keep(connect())).as_ref().map_err(again)
    }
}

/// The files' versions are left to be asked for.
fn folders_of(files: Vec<String>) -> HashMap<String, Listing> {
    let mut folders: HashMap<String, Listing> = HashMap::new();
    for key in files {
        let (mut key, mut entry) = (key.as_str(), Entry::of_kind(Kind::File));
        while !key.is_empty() {
            let (folder, name) = split(key);
            folders.entry(folder.to_owned()).or_default().insert(name.to_owned(), entry);
            (key, entry) = (folder, Entry::of_kind(Kind::Folder));
        }
    }
    folders
}

fn split(key: &str) -> (&str, &str) {
    key.rsplit_once('/').unwrap_or(("", key))
}

/// A listing gives finer times than a reply does, and some give an ETag without its quotes.
fn version_of(object: &ObjectMeta) -> Version {
    let tag = object.e_tag.as_ref().map(|tag| tag.replace('"', "")).filter(|tag| !tag.is_empty());
    let seconds = std::time::Duration::from_secs(object.last_modified.timestamp().unsigned_abs());
    Version { size: object.size, modified: tag.is_none().then(|| std::time::UNIX_EPOCH + seconds), tag }
}

/// A path in a store.
#[derive(Clone)]
pub struct Place {
    pub(super) mount: Arc<Mount>,
    pub(super) key: String,
}

impl Place {
    pub fn path(&self) -> PathBuf {
        if self.key.is_empty() { self.mount.root.clone() } else { self.mount.root.join(&self.key) }
    }

    fn at(&self, key: &str) -> Self {
        Self { mount: self.mount.clone(), key: key.to_owned() }
    }

    /// Fails at once where an earlier request did.
    pub(super) fn prepare(&self) -> io::Result<(&Client, Location)> {
        let failures = lock(&self.mount.failures);
        let is_down = failures.len() >= MOST_FAILURES;
        if let Some(cause) = failures.get(&self.key).or(failures.values().next().filter(|_| is_down)) {
            return Err(io::Error::other(cause.clone()));
        }
        drop(failures);
        let location = match self.mount.address {
            Address::Web(_) => Location::from_url_path(&self.key),
            _ => Location::parse(&self.key),
        };
        Ok((self.mount.client()?, location.map_err(|_| absent())?))
    }

    /// Records a failure, but for an answer such as "absent". Without the right to list, S3 says "denied" for that.
    pub(super) fn record(&self, error: io::Error) -> io::Error {
        if error.kind() == ErrorKind::Other {
            lock(&self.mount.failures).entry(self.key.clone()).or_insert_with(|| error.to_string());
        }
        error
    }

    pub(super) fn explain(&self, error: &object_store::Error) -> io::Error {
        explain(error, &self.mount.address)
    }

    pub fn entry(&self) -> io::Result<Entry> {
        self.mount.client()?;
        if let Some(known) = lock(&self.mount.entries).get(&self.key) {
            return known.clone().map_err(|kept| again(&kept));
        }
        let found = keep(match self.as_listed() {
            Some(Ok(Entry { kind: Kind::File, .. })) if matches!(self.mount.address, Address::Hub(_)) => self.as_file(),
            listed => listed.unwrap_or_else(|| self.ask()),
        });
        lock(&self.mount.entries).entry(self.key.clone()).or_insert(found).clone().map_err(|kept| again(&kept))
    }

    /// What the listings so far say of it.
    fn as_listed(&self) -> Option<io::Result<Entry>> {
        let (listings, mut key) = (lock(&self.mount.listings), self.key.as_str());
        while !key.is_empty() {
            let (folder, name) = split(key);
            match listings.get(folder).and_then(|it| it.as_ref().ok()).map(|listing| listing.get(name)) {
                Some(Some(entry)) if key == self.key => return Some(Ok(entry.clone())),
                Some(Some(entry)) if entry.kind == Kind::Folder => return None,
                Some(_) => return Some(Err(absent())),
                None => key = folder,
            }
        }
        None
    }

    fn ask(&self) -> io::Result<Entry> {
        let as_folder = || match self.listing()? {
            listing if listing.is_empty() && !self.key.is_empty() => Err(absent()),
            _ => Ok(Entry::of_kind(Kind::Folder)),
        };
        let has_slash = |(path, _): &(PathBuf, _)| *path == self.path() && path.to_string_lossy().ends_with('/');
        if self.key.is_empty() && !self.is_signed() || lock(&self.mount.typed).iter().any(has_slash) {
            return as_folder();
        }
        match self.as_file() {
            // Some programs mark a folder with an empty object.
            Ok(file) if file.version.size == 0 => as_folder().or(Ok(file)),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                as_folder().map_err(|why| if why.kind() == ErrorKind::Unsupported { error } else { why })
            }
            // A listing tells a file that may not be read from one that is absent, and a reply to it says why.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => match self.at(split(&self.key).0).listing() {
                Ok(_) => self.as_listed().unwrap_or(Err(error)),
                Err(why) => as_folder().or(Err(if why.kind() == error.kind() { why } else { error })),
            },
            other => other,
        }
    }

    fn as_file(&self) -> io::Result<Entry> {
        self.version_now().map(|version| Entry { version, ..Entry::default() })
    }

    fn is_signed(&self) -> bool {
        matches!(&self.mount.address, Address::Web(url) if url.query().is_some())
    }

    pub(super) fn version_now(&self) -> io::Result<Version> {
        let (client, location) = self.prepare()?;
        // A URL is signed for GET alone.
        let options =
            if self.is_signed() { GetOptions::new().with_range(Some(0..1)) } else { GetOptions::new().with_head(true) };
        let reply = wait(client.get_opts(&location, options));
        reply.map(|reply| version_of(&reply.meta)).map_err(|error| self.record(self.explain(&error)))
    }

    pub fn list(&self) -> io::Result<Vec<(OsString, Kind)>> {
        match self.entry()?.kind {
            Kind::Folder => Ok(self.listing()?.iter().map(|(name, entry)| (name.into(), entry.kind)).collect()),
            _ => Err(ErrorKind::NotADirectory.into()),
        }
    }

    fn listing(&self) -> io::Result<Arc<Listing>> {
        let known = lock(&self.mount.listings).get(&self.key).cloned();
        let listing = known.unwrap_or_else(|| keep(self.ask_for_listing().map(Arc::new)));
        lock(&self.mount.listings).entry(self.key.clone()).or_insert(listing).clone().map_err(|kept| again(&kept))
    }

    fn ask_for_listing(&self) -> io::Result<Listing> {
        // Few web servers have WebDAV, so none is asked to list what the user did not name.
        let is_web = matches!(self.mount.address, Address::Web(_));
        let is_named = lock(&self.mount.typed).iter().any(|(typed, _)| self.path().starts_with(typed));
        let unlisted =
            || io::Error::new(ErrorKind::Unsupported, "its server lists no folders; name the file or its index");
        if is_web && (!is_named || self.is_signed()) {
            return Err(unlisted());
        }
        let (client, location) = self.prepare()?;
        let listed = match wait(client.list_with_delimiter(Some(&location))) {
            Ok(listed) if is_web && listed.objects.is_empty() && listed.common_prefixes.is_empty() => Err(unlisted()),
            Ok(listed) => Ok(listed),
            Err(_) if is_web && !self.is_within_listing() => Err(unlisted()),
            Err(error) => Err(self.record(self.explain(&error))),
        }?;
        let name = |inner: &Location| Some(inner.filename()?.to_owned()).filter(|_| *inner != location);
        let file = |it: &ObjectMeta| Some((name(&it.location)?, Entry { version: version_of(it), ..Entry::default() }));
        let folder = |it: &Location| Some((name(it)?, Entry::of_kind(Kind::Folder)));
        Ok(listed.objects.iter().filter_map(file).chain(listed.common_prefixes.iter().filter_map(folder)).collect())
    }

    fn is_within_listing(&self) -> bool {
        self.as_listed().is_some_and(|entry| entry.is_ok())
    }

    /// A range of the file, if it still has this version.
    pub(super) async fn get(&self, version: &Version, range: Range<u64>) -> io::Result<GetResult> {
        let (client, location) = self.prepare()?;
        // A commit's files cannot change, and its ETags are not those of the servers that hold them.
        let is_pinned = matches!(self.mount.address, Address::Hub(_));
        let strong = version.tag.as_ref().filter(|tag| !is_pinned && !tag.starts_with("W/"));
        let options = GetOptions::new().with_range(Some(range)).with_if_match(strong.map(|tag| format!("\"{tag}\"")));
        match client.get_opts(&location, options).await.map_err(|error| self.explain(&error)) {
            Ok(reply) if is_pinned && reply.meta.size == version.size || version_of(&reply.meta) == *version => {
                Ok(reply)
            }
            Err(error) if error.kind() != ErrorKind::NotFound || is_pinned => Err(error),
            _ => Err(changed()),
        }
        .map_err(|error| self.record(io::Error::other(error.to_string())))
    }

    pub fn write(&self, contents: Vec<u8>) -> io::Result<()> {
        let (client, location) = self.prepare()?;
        wait(client.put(&location, contents.into())).map(drop).map_err(|error| self.explain(&error))
    }
}
