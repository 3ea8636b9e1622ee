import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import AUDIT, ROOT, TOOLS, audit, free_port, running, wait_until, write_sparse

RUN = ROOT / "checkpoints/half-adamw"


def find_process(*words):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            arguments = (process / "cmdline").read_text().split("\0")
            if arguments[0].endswith(words[0]) and all(word in arguments for word in words[1:]):
                return int(process.name)
    return None


@pytest.fixture
def large(tmp_path):
    """Slow enough to scan that a worker can be caught at it."""
    path = tmp_path / "model.safetensors"
    write_sparse(path, 16, 1 << 28)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def ray():
    """Gives the environment of a head, and its second node's process."""
    # Its sockets' paths must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, contextlib.ExitStack() as nodes:
        # Without this file Ray asks the clouds' metadata addresses where it runs, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        port = free_port()
        env = {"HOME": home, "PATH": f"{TOOLS}:{os.defpath}", "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": home}
        start = [TOOLS / "ray", "start", "--block", "--node-ip-address=127.0.0.1", "--num-cpus=1"]
        start += ["--disable-usage-stats", "--object-store-memory=300000000"]
        env |= {"RAY_AUTH_TOKEN": os.urandom(32).hex()}
        nodes.enter_context(running([*start, "--head", f"--port={port}", "--include-dashboard=false"], env))
        env |= {"RAY_ADDRESS": f"127.0.0.1:{port}"}

        def has(count):
            script = f"import ray; ray.init(); assert len(ray.nodes()) == {count}"
            return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True).returncode == 0

        wait_until(lambda: has(1))
        second = nodes.enter_context(running([*start, f"--address=127.0.0.1:{port}"], env))
        wait_until(lambda: has(2))
        yield env, second


def test_ray_gives_the_report_of_one_machine_from_disk_or_a_bucket(ray, store):
    env, _ = ray
    assert audit(RUN, "--cluster=ray", "--workers=5", env=env).stdout == audit(RUN, env=env).stdout
    # Only this process has the credentials.
    store.upload(RUN, "ray")
    ran = audit("s3://runs/ray", "--cluster=ray", env=store.env | env)
    assert (ran.returncode, ran.stdout) == (1, audit("s3://runs/ray", env=store.env).stdout), ran.stderr


def test_ray_survives_the_loss_of_a_node(ray, large):
    env, second = ray
    with ThreadPoolExecutor() as pool:
        ran = pool.submit(audit, large, "--cluster=ray", env=env)
        wait_until(lambda: all(find_process("audit", f"--part={part}/2") for part in (0, 1)))
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.getsid(int(pid)) == second.pid:
                    os.kill(int(pid), signal.SIGKILL)
    assert (ran.result().stderr, ran.result().stdout) == ("", audit(large, env=env).stdout)


def test_a_python_without_ray_is_named(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    ran = audit(RUN, "--cluster=ray", "--python", tmp_path / "bin/python", env={})
    assert (ran.returncode, "has no ray" in ran.stderr) == (2, True)


@pytest.fixture(scope="module")
def slurm():
    """Gives the environment of a cluster of two nodes, and the second one's daemon."""
    if os.geteuid() != 0 or not shutil.which("slurmd", path="/usr/sbin"):
        pytest.skip("Slurm's daemons need to be installed, and to run as root")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, contextlib.ExitStack() as daemons:
        os.chmod(home, 0o755)
        Path(home, "key").write_bytes(os.urandom(64))
        nodes = [f"NodeName=n{at} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()}" for at in (0, 1)]
        settings = f"""ClusterName=test SlurmctldHost={os.uname().nodename.split(".")[0]}(127.0.0.1)
            SlurmctldPort={free_port()} SlurmUser=root AuthInfo=socket={home}/munge StateSaveLocation={home}/state
            SlurmctldPidFile={home}/control.pid SlurmdPidFile={home}/%n.pid SlurmdSpoolDir={home}/%n
            SlurmctldLogFile={home}/control.log SlurmdLogFile={home}/%n.log ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none MpiDefault=none MessageTimeout=2 SlurmdParameters=config_overrides""".split()
        Path(home, "slurm.conf").write_text("\n".join([*settings, *nodes, "PartitionName=all Nodes=ALL Default=YES\n"]))
        env = {"HOME": home, "PATH": f"/usr/sbin:{os.defpath}", "SLURM_CONF": f"{home}/slurm.conf"}
        files = [f"--{kind}-file={home}/{kind}" for kind in ("key", "pid", "log", "seed")]
        daemons.enter_context(running(["munged", "--foreground", "--force", f"--socket={home}/munge", *files], env))
        wait_until(Path(home, "munge").exists)
        daemons.enter_context(running(["slurmctld", "-D"], env))
        started = [daemons.enter_context(running(["slurmd", "-D", "-N", name], env)) for name in ("n0", "n1")]
        states = ["sinfo", "--noheader", "--Node", "--format=%T"]
        wait_until(lambda: subprocess.run(states, env=env, capture_output=True).stdout.split() == [b"idle"] * 2)
        yield env, started[1]


def in_a_job(*arguments, env):
    command = ["salloc", "--quiet", "--nodes=2", "--no-kill", AUDIT, *arguments, "--cluster=slurm", "--format=json"]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def test_slurm_gives_the_report_of_one_machine_inside_a_job_and_outside(slurm):
    env, _ = slurm
    for ran in [in_a_job(RUN, env=env), audit(RUN, "--cluster=slurm", "--workers=3", env=env)]:
        assert (ran.returncode, ran.stdout) == (1, audit(RUN, env=env).stdout), ran.stderr


@pytest.mark.parametrize("lost", ["worker", "node"])
def test_slurm_survives_a_loss(slurm, large, lost):
    env, second = slurm
    with ThreadPoolExecutor() as pool:
        ran = pool.submit(in_a_job, large, env=env)
        worker = wait_until(lambda: find_process("audit", "--part=1/2"))
        os.kill(worker, signal.SIGSTOP if lost == "node" else signal.SIGKILL)
        if lost == "node":
            subprocess.run(["scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=lost"], env=env, check=True)
            second.kill()
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)
    assert ran.result().stdout == audit(large, env=env).stdout, ran.result().stderr
