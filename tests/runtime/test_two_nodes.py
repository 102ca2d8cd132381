"""The sbatch script on a real Slurm of two nodes, which are network namespaces."""

import json
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pytest

from ostro import api
from tests.runtime.test_slurm import await_end
from tests.slurm import BRIDGE, cluster, ip, power_off, slurm
from tests.support import RunFolder, bits, events, free_port, wait_until

STORE = "10.78.0.253"
SLOW = """
import os, pathlib, time

@extend.callback("slow")
class Slow(extend.Callback):
    def on_step(self, step):
        time.sleep(2 * os.path.exists(os.environ.get("SLOW_WHILE", "")))
"""


@pytest.mark.slow
def test_a_job_outlasts_an_absent_store_its_time_limit_and_a_lost_node(recipe_file, corpus, plugin, train, monkeypatch):
    pytest.importorskip("moto")
    run, flag, port = RunFolder(recipe_file.with_name("run")), recipe_file.with_name("slow"), free_port()
    settings = {"endpoint_url": f"http://{STORE}:{port}", "key": "dummy", "secret": "dummy"}
    overrides = plugin(SLOW) | {"callbacks": ["slow"], "train.steps": 120, "checkpoint.every": 5}
    remote = {"data.train": "s3://bucket/text.jsonl", "checkpoint.mirror": "s3://bucket/run"}
    monkeypatch.setenv("FSSPEC_S3", json.dumps(settings))
    monkeypatch.setenv("SLOW_WHILE", str(flag))
    monkeypatch.setenv("no_proxy", STORE)
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    flag.touch()
    with cluster(nodes=2) as boot:
        ip("address", "add", f"{STORE}/32", "dev", BRIDGE)
        command = [sys.executable, "-m", "moto.server", "-H", STORE, "-p", str(port)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: f":{port}" in subprocess.check_output(["ss", "-ltn"], text=True))
                fsspec.filesystem("s3").mkdir("bucket")
                fsspec.filesystem("s3").put(str(Path(corpus)), "bucket/text.jsonl")
                script = api.launch_slurm(recipe_file, overrides | remote, nodes=2, nproc=1, time="2").script
                ip("address", "delete", f"{STORE}/32", "dev", BRIDGE)
                job = api.SlurmJob(script, slurm("sbatch", "--parsable", script))
                time.sleep(60)
                assert not run.has_begun()
                ip("address", "add", f"{STORE}/32", "dev", BRIDGE)

                wait_until(lambda: time.sleep(1) or any(e["outcome"] == "stopped" for e in events(run, "requeue")), 300)
                step = run.last_step()
                wait_until(lambda: time.sleep(1) or run.last_step() > step + 6, 200)
                power_off(2)
                wait_until(lambda: time.sleep(1) or "down" in slurm("sinfo", "--noheader", "--format=%T"), 120)
                flag.unlink()
                boot(2)
                assert await_end(job, run, 300) == "COMPLETED"
                assert fsspec.filesystem("s3").exists("bucket/run/checkpoints/step-00000120/manifest.json")
            finally:
                server.kill()
    starts = events(run, "start")
    assert len(starts) >= 3 and {each["processes"] for each in starts} == {2}
    assert events(run, "stop")[0]["reason"] == "time limit"
    assert bits(run) == bits(train("whole", overrides))
