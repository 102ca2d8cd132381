"""All that decides the bits is pinned or recorded, and a difference is put down to its true cause."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

from ostro import api
from ostro.api import InputError
from ostro.files import file_digest
from ostro.ops import activations
from ostro.runs.checkpoint import write_manifest
from tests.ranks import LaunchOptions, on_ranks, train_as_rank
from tests.support import RunFolder, bits, events, start_ostro


@contextmanager
def setting(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


def cuda_precision(value):
    torch.backends.cuda.matmul.fp32_precision = value


CALLERS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "math attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "default dtype": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "default device": lambda: torch.device("meta"),
    "matmul precision": lambda: setting(torch.set_float32_matmul_precision, "high", "highest"),
    "tf32": lambda: setting(cuda_precision, "tf32", "none"),
    "flushed denormals": lambda: setting(torch.set_flush_denormal, True, False),
    "no oneDNN": lambda: setting(lambda value: setattr(torch.backends.mkldnn, "enabled", value), False, True),
}


def switches():
    return (
        torch.is_autocast_enabled("cpu"),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.backends.cuda.flash_sdp_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.backends.mkldnn.enabled,
        float(torch.tensor(1e-38, dtype=torch.float32, device="cpu") / 4),
    )


def test_the_callers_settings_do_not_reach_a_run_and_are_given_back(train, corpus):
    def results(name):
        run = train(name, {"train.steps": 2})
        scores = api.evaluate(run.path, "perplexity", corpus, limit=2, nproc=1)
        return bits(run), events(run, "start")[0]["arithmetic"], scores, api.generate(run.path, max_tokens=8)

    plain = results("plain")
    for name, caller in CALLERS.items():
        usual = switches()
        with caller():
            own = switches()
            assert results(name) == plain, name
            assert switches() == own != usual, name


def test_changed_arithmetic_is_told_by_a_resume_by_compare_and_by_replay(train, monkeypatch, caplog):
    whole, run = train("whole"), train(stop_at=3)
    gelu = activations.FUNCTIONS["gelu_tanh"]
    monkeypatch.setitem(activations.FUNCTIONS, "gelu_tanh", lambda x: gelu(x.double()).float())
    assert "arithmetic:" not in caplog.text
    train()
    assert "arithmetic: a fixed computation" in caplog.text
    (cause,) = api.compare(whole.path, run.path).likely_causes
    (note,) = api.replay(whole.path, 2, nproc=1).notes
    assert "arithmetic" in cause and "arithmetic: a fixed" in note and "hardware" not in cause + note


def test_a_librarys_environment_variable_shows_in_the_arithmetic(train, recipe_file):
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this CPU has no kernels to turn off")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATEN_CPU_CAPABILITY", "default")
        other = start_ostro("train", recipe_file, "--nproc", 1, "--stop-at", 1)
    here = train("here", stop_at=1)
    assert other.wait() == 0, other.stderr.read()
    there = RunFolder(recipe_file.with_name("run"))
    assert events(here, "start")[0]["arithmetic"] != events(there, "start")[0]["arithmetic"]


def with_an_odd_rank(world, recipe, overrides):
    if world.rank == 2:
        activations.FUNCTIONS["swiglu"] = lambda x: x * x.sigmoid()
    train_as_rank(world, recipe, overrides, LaunchOptions(stop_at=1))


def test_every_ranks_device_is_on_record_and_an_odd_one_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match=r"unlike the rest: rank 2 \("):
        on_ranks(3, with_an_odd_rank, tiny, {"run_dir": str(tmp_path / "run")})
    on_ranks(2, with_an_odd_rank, tiny, {"run_dir": str(tmp_path / "run")})
    (start,) = events(RunFolder(tmp_path / "run"), "start")
    found = [(rank["device"], rank["host"], rank["arithmetic"]) for rank in start["ranks"]]
    assert found == [("cpu", start["host"], start["arithmetic"])] * 2


def test_a_steps_checksum_is_of_its_tokens_alone(train):
    def checksums(run):
        return [line["tokens_checksum"] for line in run.metrics]

    plain = checksums(train("plain"))
    assert checksums(train("other", {"train.micro_batch_size": 5, "optim.lr": 0.1, "parallel.tensor": 2}, 4)) == plain
    assert len({*plain, *checksums(train("seeded", {"seed": 1}))}) == 12


def test_other_tokens_are_blamed_on_the_data(train, monkeypatch):
    from ostro.data import batches

    def with_a_wrong_token(*arguments):
        batch = read(*arguments)
        batch.targets[0, 5] ^= 1
        return batch

    sound, read = train("sound"), batches.read_batch
    monkeypatch.setattr(batches, "read_batch", with_a_wrong_token)
    (cause,) = api.compare(sound.path, train("spoilt").path).likely_causes
    (note,) = api.replay(sound.path, 2, nproc=1).notes
    assert cause.startswith("data: step 1 had other tokens") and "its tokens are not those" in note


def test_hardware_is_not_blamed_for_a_run_that_recorded_too_little(train):
    sound, run = train("sound"), train()
    lines = [{key: line[key] for key in line if key != "tokens_checksum"} for line in run.metrics]
    lines[2]["fingerprint"] = "0" * 16
    run.metrics.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    (cause,) = api.compare(sound.path, run.path).likely_causes
    assert "were not recorded" in cause and "hardware" not in cause


def test_restored_weights_are_held_to_the_fingerprint_that_they_were_saved_with(train):
    checkpoint = train(stop_at=3).checkpoints.at(3)
    path = checkpoint.path / "weights-00000.safetensors"
    tensors = load_file(path)
    tensors["norm.weight"] = np.nextafter(tensors["norm.weight"], 2, dtype=np.float32)
    save_file(tensors, path)
    checkpoint.manifest["files"][path.name]["sha256"] = file_digest(path)  # as if spoilt before it was hashed
    write_manifest(checkpoint.path, checkpoint.manifest)
    with pytest.raises(api.RunError, match="were saved with"):
        train()
