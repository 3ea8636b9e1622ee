import contextlib
import http.client
import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import KEY, ROOT, SECRET, audit, write_sparse

STACKS = ROOT / "tests/support/stacks"


@contextlib.contextmanager
def proxy(store, interfere):
    """Gives an environment whose requests pass `interfere`, which returns None, a status, "drop" or "cut"."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            fault = interfere(self)
            if isinstance(fault, int):
                self.send_error(fault)
            elif fault != "drop":
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", store.port)) as upstream:
                    upstream.request(self.command, self.path, headers=dict(self.headers))
                    reply = upstream.getresponse()
                    body = reply.read()
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

        do_GET = do_HEAD = forward

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield store.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


@pytest.fixture(scope="module")
def folder(store, tmp_path_factory):
    """The same files under `root/` on disk and in the bucket."""
    root = tmp_path_factory.mktemp("local") / "root"
    shutil.copytree(ROOT / "checkpoints", root, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(STACKS, root / "stacks", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "core/data/tests/tables", root / "tables")
    shutil.copytree(root / "healthy-run", root / "odd name+é%20/checkpoint-2")
    write_sparse(root / "large.safetensors", 3, 10 << 20)
    store.upload(root, "root")
    return root.parent


def assert_alike(line, folder, env):
    here = audit(*line, env=env, cwd=folder)
    there = audit(*(word.replace("root", "s3://runs/root") for word in line), env=env, cwd=folder)
    assert here.returncode != 2, here.stderr
    assert (there.returncode, there.stdout.replace("s3://runs/", "")) == (here.returncode, here.stdout), there.stderr


@pytest.mark.parametrize(
    "line",
    [
        ["root/half-adamw/", "--config", "root/half-adamw/train.sh", "--data", "root/train.jsonl"],
        ["root/half-adamw", "--latest"],
        ["root/odd name+é%20"],
        ["root/formats/legacy.pth", "root/broken.pth"],
        ["root/stacks/model.gguf", "root/stacks/single/model_state.pdparams"],
        *([f"root/stacks/{name}"] for name in ["zero3", "fsdp", "megatron", "dtensors", "autotp", "hub-shards"]),
        ["inspect", "root/healthy-run", "root/large.safetensors"],
        ["diff", "root/tiny-llama", "root/healthy-run"],
        ["replay", "root/tiny-llama", "--data", "root/train.jsonl", "--engine=native", "--device=cpu"],
    ],
    ids=" ".join,
)
def test_a_bucket_gives_what_a_folder_does(store, folder, line):
    assert_alike(line, folder, store.env)


@pytest.mark.parametrize("name", ["datasets.parquet", "dict", "lz4.feather", "npz"])
def test_tables_of_data_are_read_from_a_bucket(store, folder, name):
    assert_alike(["inspect", "--data", f"root/tables/tokens.{name}"], folder, store.env)


def test_a_listing_of_several_pages_is_read_to_its_end(store):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: store.client.put_object(Bucket="runs", Key=f"paged/{at}.txt", Body=b"x"), range(1100)))
    store.client.put_object(Bucket="runs", Key="paged/", Body=b"")
    store.upload(ROOT / "checkpoints/broken.pth", "paged/z.pth")
    pages = []
    with proxy(store, lambda request: pages.append("continuation-token" in request.path)) as env:
        ran = audit("s3://runs/paged", env=env)
    assert (ran.returncode, "z.pth" in ran.stdout, any(pages)) == (1, True, True), ran.stderr


@pytest.mark.parametrize("fault", [503, "drop", "cut"])
def test_a_passing_fault_changes_nothing_and_a_lasting_one_ends(store, folder, fault):
    turns = itertools.count()
    with proxy(
        store, lambda request: fault if next(turns) % 3 == 1 and "list-type" not in request.path else None
    ) as env:
        assert_alike(["inspect", "root/large.safetensors", "root/healthy-run"], folder, env)
    with proxy(store, lambda request: (503 if fault == 503 else "drop") if "Range" in request.headers else None) as env:
        ran = audit("s3://runs/root/broken.pth", env=env)
    assert (ran.returncode, json.loads(ran.stdout)["findings"], "broken.pth" in ran.stderr) == (2, [], True)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_save_that_changes_under_the_scan_is_exit_2(store, folder, is_deleted):
    store.upload(folder / "root/large.safetensors", "moving/model.safetensors")

    def rewrite(request):
        if int(request.headers.get("Range", "bytes=0-")[6:].split("-")[0]) > 30 << 20:
            change = store.client.delete_object if is_deleted else store.client.put_object
            change(Bucket="runs", Key="moving/model.safetensors")

    with proxy(store, rewrite) as env:
        ran = audit("s3://runs/moving", env=env)
    assert (ran.returncode, "changed while it was being read" in ran.stderr) == (2, True), ran.stderr


def test_wrong_settings_are_named_and_no_credential_is_printed(store, folder):
    for path, change, words in [
        ("s3://runs/root/broken.pth", {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "SignatureDoesNotMatch"),
        ("s3://runs/root", {"AWS_ACCESS_KEY_ID": "wrong-key"}, "InvalidAccessKeyId"),
        ("s3://runs/root", {"AWS_SESSION_TOKEN": "wrong-token"}, "check the credentials"),
        ("s3://runs/root", {"AWS_ACCESS_KEY_ID": "wrong-\nkey"}, "stray character"),
        ("s3://runs/root", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "is no URL"),
        ("s3://runs/root", {"AWS_ACCESS_KEY_ID": "", "AWS_EC2_METADATA_DISABLED": "true"}, "no credentials"),
        ("s3://absent/root", {}, "NoSuchBucket"),
        ("s3://runs/absent", {}, "no such file or folder"),
        (f"s3://{KEY}:{SECRET}@runs/root", {}, "in the environment"),
    ]:
        ran = audit(path, env=store.env | change)
        assert ran.returncode == 2 and words in ran.stderr, ran.stderr
        assert not any(secret in ran.stdout + ran.stderr for secret in [KEY, SECRET, "wrong-"])


def test_a_profile_and_a_signed_url_open_the_store(store, folder, tmp_path):
    (tmp_path / ".aws").mkdir()
    keys = f"\ufeff# mine\r\n[team]\r\naws_access_key_id = {KEY}\r\nAWS_SECRET_ACCESS_KEY={SECRET} \r\n"
    (tmp_path / ".aws/credentials").write_text(keys)
    (tmp_path / ".aws/config").write_text(
        "[profile team]\ns3 =\n  max_concurrent_requests = 20\n[profile sso]\nsso_session=a"
    )
    # Were the profile passed over, the client would ask this server for a role.
    endpoint = store.env["AWS_ENDPOINT_URL"]
    env = {"HOME": str(tmp_path), "AWS_ENDPOINT_URL": endpoint, "AWS_METADATA_ENDPOINT": endpoint}
    ran = audit("s3://runs/root/broken.pth", env=env | {"AWS_PROFILE": "team"})
    assert ran.returncode == 1, ran.stderr
    assert "export-credentials" in audit("s3://runs/root/broken.pth", env=env | {"AWS_PROFILE": "sso"}).stderr

    signed = store.client.generate_presigned_url("get_object", {"Bucket": "runs", "Key": "root/broken.pth"})
    ran = audit(signed, env=env)
    assert (ran.returncode, "X-Amz" in ran.stdout) == (1, False), ran.stderr


def test_googles_client_reads_a_public_bucket(store, folder):
    """Its XML API is S3's, but for signing."""
    store.client.create_bucket(Bucket="open")
    store.client.upload_file(str(folder / "root/broken.pth"), "open", "run/broken.pth")
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": ["arn:aws:s3:::open*"]}
    store.client.put_bucket_policy(Bucket="open", Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
    env = {"GOOGLE_BASE_URL": store.env["AWS_ENDPOINT_URL"], "GOOGLE_SKIP_SIGNATURE": "true"}
    ran = audit("gs://open/run", env=env)
    assert (ran.returncode, "gs://open/run/broken.pth" in ran.stdout) == (1, True), ran.stderr


def test_parts_are_kept_in_a_bucket_and_go_stale_with_its_objects(store, folder):
    store.upload(folder / "root/healthy-run", "shared")
    for part in ["0/2", "1/2"]:
        assert audit("s3://runs/shared", "--part", part, "--parts", "s3://runs/parts", env=store.env).returncode == 0
    join = ["s3://runs/shared", "--parts", "s3://runs/parts"]
    assert audit(*join, env=store.env).stdout == audit("s3://runs/shared", env=store.env).stdout
    store.upload(folder / "root/tiny-llama/model.safetensors", "shared/model.safetensors")
    assert "stale" in audit(*join, env=store.env).stderr
