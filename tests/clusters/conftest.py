"""Real servers on loopback. Every process gets static credentials and an endpoint, so none asks a metadata address."""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import boto3
import botocore.config
import pytest

ROOT = Path(__file__).parents[2]
AUDIT = os.environ.get("AUDIT_BINARY", ROOT / "target/release/audit")
TOOLS = Path(sys.executable).parent
KEY, SECRET = "audit-test-key", "audit-test-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(is_ready, seconds=120):
    end = time.monotonic() + seconds
    while not (found := is_ready()):
        assert time.monotonic() < end, "it never became ready"
        time.sleep(0.05)
    return found


@contextlib.contextmanager
def running(command, env):
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def audit(*arguments, env, cwd=None):
    command = [AUDIT, *map(str, arguments), "--format=json"]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=300)


def write_sparse(path, tensors, elements):
    """bfloat16 buffers of zeros, which take no disk."""
    size = 2 * elements
    entry = {"dtype": "BF16", "shape": [elements // 1024, 1024]}
    header = {f"layers.{at}.mask": entry | {"data_offsets": [at * size, (at + 1) * size]} for at in range(tensors)}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + tensors * size)


class Store:
    def __init__(self, port, home):
        self.port = port
        self.env = {"HOME": str(home), "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_REGION": "us-east-1"}
        self.env |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        config = botocore.config.Config(signature_version="s3v4", request_checksum_calculation="when_required")
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        self.client = boto3.client("s3", endpoint_url=self.env["AWS_ENDPOINT_URL"], config=config, **keys)

    def has_bucket(self):
        with contextlib.suppress(Exception):
            return self.client.create_bucket(Bucket="runs")

    def upload(self, path, key):
        for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
            with open(file, "rb") as body:
                self.client.put_object(Bucket="runs", Key=str(Path(key, file.relative_to(path))), Body=body)


@contextlib.contextmanager
def minio(folder):
    store = Store(free_port(), folder)
    env = {"HOME": str(folder), "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with running([TOOLS / "minio", "server", "--quiet", "--address", f"127.0.0.1:{store.port}", folder / "data"], env):
        wait_until(store.has_bucket)
        yield store


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as store:
        yield store
