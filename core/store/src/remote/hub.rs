//! A repository of the Hugging Face Hub, at the commit that its revision names when it is first asked for.

use std::io;
use std::path::PathBuf;

use object_store::ObjectStoreExt;
use serde::Deserialize;

use super::connect::{Client, on_the_web};
use super::failure::explain;
use super::{Address, variable, wait};

/// Where Hugging Face's libraries keep their caches and the user's token.
pub fn hub_home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

#[derive(Clone, PartialEq)]
pub struct Repository {
    kind: &'static str,
    id: String,
    revision: String,
}

#[derive(Deserialize)]
struct Commit {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Repository {
    /// Reads `[datasets/]OWNER/NAME[@REVISION]`, and gives that much of the text too.
    pub(super) fn parse(text: &str) -> Result<(String, Self), String> {
        let parts: Vec<_> = text.split('/').collect();
        let kind = ["models", "datasets", "spaces"].into_iter().find(|kind| *kind == parts[0]);
        let first = usize::from(kind.is_some());
        let Some(&[owner, name]) = parts.get(first..first + 2).filter(|both| !both.contains(&"")) else {
            return Err(
                "write hf://OWNER/NAME[@REVISION][/PATH], with datasets/ before the owner for a data set".into()
            );
        };
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        let (kind, id) = (kind.unwrap_or("models"), format!("{owner}/{name}"));
        Ok((parts[..first + 2].join("/"), Self { kind, id, revision: revision.to_owned() }))
    }

    /// A client for the commit, and the name of every file in it.
    pub(super) fn open(&self, address: &Address) -> io::Result<(Client, Vec<String>)> {
        let Self { kind, id, revision } = self;
        let hub = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let hub = hub.trim_end_matches('/');
        let client = |url: String| on_the_web(&url, token().map(|token| format!("Bearer {token}")), address);
        let commit = wait(async {
            let api = client(format!("{hub}/api/{kind}/{id}/revision/{revision}"))?;
            let reply = async { api.get(&Default::default()).await?.bytes().await };
            reply.await.map_err(|error| explain(&error, address))
        })?;
        let Commit { sha, siblings } = serde_json::from_slice(&commit)
            .map_err(|_| io::Error::other("the Hub's reply is no list of files; check HF_ENDPOINT"))?;
        let files = siblings.into_iter().map(|file| file.rfilename).collect();
        let kind = if *kind == "models" { String::new() } else { format!("{kind}/") };
        Ok((client(format!("{hub}/{kind}{id}/resolve/{sha}"))?, files))
    }
}

fn token() -> Option<String> {
    let stored = || variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(hub_home()?.join("token")));
    let token = variable("HF_TOKEN").or_else(|| Some(std::fs::read_to_string(stored()?).ok()?.trim().to_owned()));
    token.filter(|token| !token.is_empty())
}
