//! URLs, against a small web server. `tests/clusters` has a real object store.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::harness::{Ran, Scratch};
use crate::support::{dict, weight};

/// Sees each request in lower case, and may give the whole reply.
type Interfere = fn(&str, usize) -> Option<String>;

struct Server {
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

fn status(code: u16) -> Option<String> {
    Some(format!("HTTP/1.1 {code} No\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"))
}

fn answer(mut stream: TcpStream, root: &Path, requests: &Mutex<Vec<String>>, interfere: Interfere) {
    let lines: Vec<_> = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let Some(target) = lines.first().and_then(|line| line.split([' ', '?']).nth(1)) else { return };
    let request = lines.join("\n").to_lowercase();
    let earlier = requests.lock().map(|mut all| (all.len(), all.push(request.clone())).0).unwrap();
    let file = std::fs::read(root.join(&target[1..])).ok().filter(|_| !request.starts_with("propfind"));
    let reply = interfere(&request, earlier).or_else(|| file.is_none().then(|| status(404))?).map(String::into_bytes);
    let reply = reply.unwrap_or_else(|| {
        let file = file.unwrap();
        let range = request.lines().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let (first, end) =
            range.map_or((0, file.len()), |(a, b)| (a.parse().unwrap(), b.parse::<usize>().unwrap() + 1));
        let (code, last) = (if range.is_some() { 206 } else { 200 }, end.max(1) - 1);
        let head = format!(
            "HTTP/1.1 {code} OK\r\ncontent-length: {}\r\ncontent-range: bytes {first}-{last}/{}\r\n",
            end - first,
            file.len()
        );
        let body = if request.starts_with("head") { &[][..] } else { &file[first..end] };
        [head.as_bytes(), b"etag: \"one\"\r\nconnection: close\r\n\r\n", body].concat()
    });
    _ = stream.write_all(&reply);
}

fn serve(root: PathBuf, interfere: Interfere) -> Server {
    let (listener, requests) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::default()));
    let server = Server { url: format!("http://{}", listener.local_addr().unwrap()), requests: requests.clone() };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|it| answer(it, &root, &requests, interfere)));
    server
}

fn site(interfere: Interfere) -> (Scratch, Server) {
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "site/m").copy("half-adamw", "site/run");
    let server = serve(scratch.path("site"), interfere);
    (scratch, server)
}

#[test]
fn a_url_gives_what_its_path_does() {
    let (scratch, Server { url, .. }) = site(|_, _| None);
    std::fs::copy(crate::harness::sample("train.jsonl"), scratch.path("site/train.jsonl")).unwrap();
    scratch.pth("site/big.pth", &dict([("a.weight", weight(&[3_000_000])), ("b.weight", weight(&[70_000]))]));
    for line in [
        "site/m/model.safetensors --config site/run/train.sh --data site/train.jsonl",
        "inspect site/big.pth",
        "diff site/big.pth site/m/model.safetensors",
        "replay site/m/model.safetensors --data site/train.jsonl --engine native --device cpu",
    ] {
        let (here, there) = (scratch.json(line), scratch.json(&line.replace("site", &url)));
        assert_eq!((there.code, there.stdout.replace(&url, "site")), (here.code, here.stdout), "{}", there.stderr);
    }
    scratch.run(&format!("{url}/m/")).fails("lists no folders");
    scratch.run(&format!("{url}/absent.pth")).fails("no such file");
    scratch.run("ftp://host/a.pth").fails("ftp:// is not read");
}

#[test]
fn a_url_in_a_file_is_not_followed() {
    let (scratch, Server { url, requests }) = site(|_, _| None);
    scratch.write("train.yaml", format!("model_name_or_path: {url}/m\nlearning_rate: 1e-5"));
    scratch.run("--config train.yaml").fails("a URL in a file is not followed");
    assert_eq!(requests.lock().unwrap().len(), 0);

    // Not even to a server that the command line has named.
    scratch.safetensors("site/a/adapter_model.safetensors", &[("fc.lora_A.weight", weight(&[2, 2]))]);
    scratch.write("site/a/adapter_config.json", json!({"base_model_name_or_path": format!("{url}/m")}).to_string());
    scratch.json(&format!("{url}/a/adapter_model.safetensors")).says("\"base\": null");
    assert!(requests.lock().unwrap().iter().all(|request| !request.contains(" /m/")));
}

#[test]
fn credentials_reach_the_server_and_no_report() {
    let (scratch, Server { url, requests }) = site(|request, _| {
        let is_allowed = request.contains("?signature=hunter2") || request.contains("basic bwu6ahvudgvymg==");
        if is_allowed { None } else { status(403) }
    });
    let with_user =
        |password: &str| format!("{}/m/model.safetensors", url.replace("://", &format!("://me:{password}@")));
    scratch.json(&with_user("hunter2")).finds(&[]).spares("hunter").says("config.json");
    requests.lock().unwrap().clear();
    scratch.json(&format!("{url}/m/model.safetensors?signature=hunter2")).finds(&[]).spares("hunter");
    assert!(requests.lock().unwrap().iter().all(|request| request.starts_with("get /m/model.safetensors?")));
    for line in [with_user("hunter3"), format!("{url}/m/model.safetensors?signature=hunter3")] {
        let ran = scratch.json(&line);
        ran.spares("hunter").fails("403 Forbidden");
        assert!(!ran.stderr.contains("hunter"));
    }
}

#[test]
fn a_hiccup_is_retried_and_a_new_version_or_a_failed_look_is_not_a_pass() {
    let ran = |interfere| {
        let (scratch, Server { url, .. }) = site(interfere);
        scratch.json(&format!("{url}/m/model.safetensors"))
    };
    ran(|_, earlier| [None, status(503), Some(String::new()), None][earlier % 4].clone()).finds(&[]);
    ran(|request, _| status(412).filter(|_| !request.contains("bytes=0-") && request.contains("if-match: \"one\"")))
        .fails("changed");
    ran(|request, _| status(418).filter(|_| request.contains("config.json")))
        .fails("config.json: the store answers 418");
    ran(|request, _| request.contains("range:").then(|| "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n".into()))
        .fails("ranges");
}

#[test]
fn a_hub_repository_is_read_at_one_commit() {
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "hub/me/m/resolve/c0ffee/final");
    let files = ["config.json", "model.safetensors"].map(|name| json!({"rfilename": format!("final/{name}")}));
    scratch.write("hub/api/models/me/m/revision/v2", json!({"sha": "c0ffee", "siblings": files}).to_string());
    let server = serve(scratch.path("hub"), |request, _| status(401).filter(|_| !request.contains("bearer secret")));
    let run = |line: &str| Ran::of(scratch.command(&format!("{line} --format json")).env("HF_ENDPOINT", &server.url));
    run("hf://me/m@v2").fails("set HF_TOKEN");
    scratch.write("home/.cache/huggingface/token", "secret\n");
    run("hf://me/m@v2").finds(&[]).says("hf://me/m@v2/final/config.json").spares("secret");
    run("hf://me/m@v2/other").fails("no such file");
    run("hf://m").fails("OWNER/NAME");
}
