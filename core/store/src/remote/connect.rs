//! Makes a store's client, with its credentials from the usual places.

use std::io;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::{BackoffConfig, ClientOptions, HeaderMap, HeaderValue, ObjectStore, RetryConfig};
use percent_encoding::percent_decode_str;
use url::Url;

use super::failure::explain;
use super::{Address, aws, azure, variable};

pub type Client = Box<dyn ObjectStore>;

pub fn retries() -> RetryConfig {
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(4), ..BackoffConfig::default() };
    RetryConfig { backoff, max_retries: 10, retry_timeout: Duration::from_secs(40) }
}

/// A slow line may take any time over a request, as long as bytes keep coming. Only an endpoint that the user gave can
/// be plain HTTP.
pub fn options() -> ClientOptions {
    ClientOptions::new().with_timeout_disabled().with_read_timeout(Duration::from_secs(20)).with_allow_http(true)
}

/// The variables with a prefix that a client knows as settings.
pub fn settings<Key: std::str::FromStr>(prefix: &str) -> io::Result<Vec<(Key, String)>> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let known = names.filter(|name| name.starts_with(prefix)).filter_map(|name| {
        let (key, value) = (name.to_ascii_lowercase().parse().ok()?, variable(&name)?);
        Some(check_setting(&name, &value).map(|()| (key, value)))
    });
    known.collect()
}

/// The clients panic at a value that cannot be part of a request.
pub fn check_setting(name: &str, value: &str) -> io::Result<()> {
    let has = |word: &str| name.to_ascii_lowercase().contains(word);
    let is_url = || Url::parse(value).is_ok_and(|url| url.scheme().starts_with("http"));
    let is_plain = value.bytes().all(|byte| byte.is_ascii_graphic());
    match () {
        _ if has("endpoint") && !has("use_") && !(is_plain && is_url()) => {
            Err(io::Error::other(format!("{name} is no URL; write it as https://HOST:PORT")))
        }
        _ if ["access_key", "session_token", "region", "account_name"].into_iter().any(has) && !is_plain => {
            Err(io::Error::other(format!("{name} has a space or a stray character in it; set it again")))
        }
        _ => Ok(()),
    }
}

pub fn client(address: &Address) -> io::Result<Client> {
    let built = match address {
        Address::S3(bucket) => aws::builder(bucket)?.build().map(|it| Box::new(it) as Client),
        Address::Google(bucket) => {
            let plain = GoogleCloudStorageBuilder::new().with_client_options(options()).with_retry(retries());
            let set = settings("GOOGLE_")?.into_iter().fold(plain, |it, (key, value)| it.with_config(key, value));
            set.with_bucket_name(bucket).build().map(|it| Box::new(it) as Client)
        }
        Address::Azure(container) => azure::builder(container)?.build().map(|it| Box::new(it) as Client),
        Address::Web(url) => {
            let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let basic = format!("Basic {}", BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&pair))));
            let mut bare = url.clone();
            _ = (bare.set_username(""), bare.set_password(None));
            return on_the_web(bare.as_str(), (pair != ":").then_some(basic), address);
        }
        Address::Hub(_) => unreachable!("a repository's client is made with its listing"),
    };
    built.map_err(|error| explain(&error, address))
}

/// `authorization` is not sent on to another host when the server redirects.
pub fn on_the_web(url: &str, authorization: Option<String>, address: &Address) -> io::Result<Client> {
    let mut headers = HeaderMap::new();
    if let Some(authorization) = authorization {
        let mut value = HeaderValue::try_from(authorization).map_err(|_| io::Error::other("its token is not text"))?;
        value.set_sensitive(true);
        headers.insert("authorization", value);
    }
    let builder = HttpBuilder::new().with_url(url).with_retry(retries());
    match builder
        .with_client_options(options().with_default_headers(headers).with_allow_http(url.starts_with("http:")))
        .build()
    {
        Ok(client) => Ok(Box::new(client)),
        Err(error) => Err(explain(&error, address)),
    }
}
