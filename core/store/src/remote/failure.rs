//! What went wrong with a request. The client's own messages quote URLs and replies, which may hold credentials.

use std::error::Error as _;
use std::io::{self, ErrorKind};

use object_store::{Error, RetryError};

use super::Address;

pub fn absent() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "there is no such file or folder")
}

pub fn explain(error: &Error, address: &Address) -> io::Error {
    let causes = || std::iter::successors(error.source(), |it| (*it).source());
    let reply = causes().find_map(|cause| cause.downcast_ref::<RetryError>());
    let Some((status, body)) = reply.and_then(|reply| Some((reply.status()?, reply.body().unwrap_or_default()))) else {
        let cause = causes().last().unwrap_or(error);
        return match error {
            Error::NotSupported { .. } => io::Error::other("its server does not send ranges of bytes; download it"),
            _ => io::Error::other(format!("the store cannot be read: {cause}; {}", advice(address))),
        };
    };
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>")).map(|(code, _)| code);
    let answer = format!("the store answers {status}{}", code.map_or(String::new(), |code| format!(" ({code:.60})")));
    match status.as_u16() {
        404 if matches!(code, Some("NoSuchBucket" | "ContainerNotFound")) => {
            io::Error::new(ErrorKind::NotFound, answer)
        }
        404 => absent(),
        412 | 416 => crate::changed(),
        400 | 401 | 403 => io::Error::new(ErrorKind::PermissionDenied, format!("{answer}; {}", advice(address))),
        _ => io::Error::other(format!("{answer}; try again later")),
    }
}

fn advice(address: &Address) -> &'static str {
    match address {
        Address::S3(_) => {
            "check the credentials (AWS_ACCESS_KEY_ID or AWS_PROFILE), AWS_REGION and AWS_ENDPOINT_URL; a public bucket \
             needs AWS_SKIP_SIGNATURE=true"
        }
        Address::Google(_) => "check the credentials (GOOGLE_APPLICATION_CREDENTIALS)",
        Address::Azure(_) => "check AZURE_STORAGE_ACCOUNT and the credentials (AZURE_STORAGE_KEY)",
        Address::Hub(_) => "check the repository's name, and set HF_TOKEN if it is private or gated",
        Address::Web(_) => "check the URL",
    }
}
