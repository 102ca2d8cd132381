import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ostro.runtime import machine

LIMITS = {
    "a container": ("0::/\n", {"memory.max": 2**28}, 2**28),
    "a job's step": (
        "0::/slurm/job/step\n",
        {"slurm/job/memory.max": 2**27, "slurm/job/step/memory.max": "max"},
        2**27,
    ),
    "version 1": ("5:cpu:/a\n4:memory:/docker/a\n", {"memory/memory.limit_in_bytes": 2**26}, 2**26),
    "no limit": ("0::/user\n", {"user/memory.max": "max"}, None),
}


@pytest.mark.parametrize("case", LIMITS)
def test_memory_is_within_the_cgroups_limit(case, tmp_path, monkeypatch):
    own, files, expected = LIMITS[case]
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    physical = machine.memory("cpu")
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}".strip() + "\n")
    assert machine.memory("cpu") == (expected or physical) and physical > 2**28


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the batch policy")
def test_only_more_ranks_than_cores_get_the_batch_policy():
    def policy_for(ranks):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        machine.schedule_for(ranks)
        return os.sched_getscheduler(0)

    with ThreadPoolExecutor(1) as pool:  # a policy is a thread's own
        policies = list(pool.map(policy_for, [machine.cores(), machine.cores() + 1]))
    assert policies == [os.SCHED_OTHER, os.SCHED_BATCH]
