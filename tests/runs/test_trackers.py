import json
import shutil
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ostro import api
from tests.support import bits, events
from tests.train.test_guard import UNSTABLE

BOARD = {"trackers.tensorboard": True}


def board(run):
    return EventAccumulator(str(run.path / "tensorboard"), {"histograms": 0}, purge_orphaned_data=False).Reload()


def test_tensorboard_reads_each_step_once_after_a_resume(train):
    settings = BOARD | {"eval.every": 2, "probes.every": 3, "checkpoint.every": 2}
    run = train(overrides=settings, stop_at=5)
    shutil.rmtree(run.checkpoints.at(5).path)
    shutil.rmtree(run.checkpoints.at(4).path)
    read, results = board(train(overrides=settings)), [line for line in run.evals if "loss" in line]
    assert [(e.step, e.value) for e in read.Scalars("train/loss")] == [
        (n["step"], pytest.approx(n["loss"])) for n in run.metrics
    ]
    for tag, axis in (("validation", "step"), ("validation_by_tokens", "tokens"), ("validation_by_FLOPs", "flops")):
        found = [(event.step, event.value) for event in read.Scalars(f"{tag}/validation/loss")]
        assert found == [(line[axis], pytest.approx(line["loss"])) for line in results] and len(found) == 3
    gates = read.Histograms("activation/blocks.*.mlp.activation")
    assert [(each.step, sum(each.histogram_value.bucket)) for each in gates] == [(3, 2 * 32 * 64), (6, 2 * 32 * 64)]
    assert gates[0].histogram_value.bucket_limit == sorted(gates[0].histogram_value.bucket_limit)
    assert len(read.Tensors("sample")) == 1


def test_tensorboard_forgets_what_a_rollback_gave_up(train):
    run = train(overrides=UNSTABLE | BOARD)
    assert events(run, "rollback")
    assert [event.value for event in board(run).Scalars("train/loss")] == pytest.approx(
        [n["loss"] for n in run.metrics]
    )


def test_a_failing_tracker_never_stops_training(train, tmp_path, caplog):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").write_text("in the way")
    assert bits(train(overrides=BOARD)) == bits(train("plain"))
    assert caplog.text.count("TensorBoard failed") == 1


def wandb_history(path):
    """An offline file is a header and then pieces of records, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, held = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 2**15) < 7:
            at += room
        _, size, kind = struct.unpack_from("<IHB", content, at)
        held, at = held + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            record, held = Record.FromString(held), b""
            if record.HasField("history"):
                yield {
                    ".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item
                }


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    yield wandb
    wandb.teardown()


def test_wandb_leaves_the_callers_run_alone_and_bounds_its_wait(train, tmp_path, wandb, monkeypatch):
    theirs, init, ours = wandb.init(dir=tmp_path, settings=wandb.Settings(silent=True, console="off")), wandb.init, []
    monkeypatch.setattr(wandb, "init", lambda **options: ours.append(init(**options)) or ours[-1])
    run = train(overrides={"trackers.wandb.mode": "offline"}, stop_at=2)
    assert wandb.run is theirs and 0 < ours[0].settings.finish_timeout < 600
    theirs.log({"mine": 1})
    wandb.teardown()
    (mine,), (logged,) = (list(folder.glob("wandb/offline-run-*/*.wandb")) for folder in (tmp_path, run.path))
    assert [row.get("mine") for row in wandb_history(mine)] == [1]
    assert [row["step"] for row in wandb_history(logged)] == [1, 2]


def test_wandb_gets_what_a_kill_lost_and_a_run_of_its_own_after_a_recompute(train, wandb):
    settings = {"trackers.wandb.mode": "offline", "checkpoint.every": 2}
    run = train(overrides=settings, stop_at=2)
    wandb.teardown()
    shutil.rmtree(run.path / "wandb")  # as if nothing had arrived, or the folder had been restored from its mirror
    train(overrides=settings, stop_at=4)
    run.record_event("corruption", 4, decided=False, suspects=[])
    api.train(run.path, nproc=1, recompute_from=2)
    wandb.teardown()
    (identity,) = (event["id"] for event in run.events if event["event"] == "wandb")
    found = {
        file.stem: [row["step"] for row in wandb_history(file) if "train/loss" in row]
        for file in run.path.glob("wandb/offline-run-*/*.wandb")
    }
    assert found == {f"run-{identity}-0": [1, 2, 3, 4], f"run-{identity}-0-1": [1, 2, 3, 4, 5, 6]}


def test_wandb_offline_gets_each_step_once(train, wandb):
    settings = {"trackers.wandb.mode": "offline", "checkpoint.every": 2, "probes.every": 5}
    run = train(overrides=settings, stop_at=3)
    shutil.rmtree(run.checkpoints.at(3).path)
    train(overrides=settings, stop_at=4)
    train(overrides=settings | {"eval.every": 4})  # which owes an evaluation of step 4
    wandb.teardown()
    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    rows = [row for file in files for row in wandb_history(file)]

    def sent(prefix):
        return [row["step"] for row in rows if any(key.startswith(prefix) for key in row)]

    losses = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert losses == [(line["step"], line["loss"]) for line in run.metrics] and len({file.name for file in files}) == 1
    assert (sent("validation/validation/loss"), sent("activation/blocks.0.mlp.activation")) == ([4, 6], [5])
