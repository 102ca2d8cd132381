"""What only a GPU can show. `make gpu` runs these, and without a GPU they are skipped."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from ostro import api
from ostro.hf.families import family_of
from ostro.model.weights import initial_weights
from ostro.ops.check import examine
from ostro.ops.plan import BACKENDS, runnable
from ostro.ops.update import Compiled, Fused
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World, on_device
from ostro.setup.tuning import local_hardware
from tests.combinations.test_pairs import plainest
from tests.combinations.trial import Trial
from tests.models import load_theirs, their_gradients
from tests.ops.test_kernels import planned
from tests.ranks import open_trainer
from tests.support import RunFolder, bits, start_ostro
from tests.train.test_step import updated_whole_and_in_shards

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

# Several tiles of keys, and real head sizes, so that the kernels are those of real runs.
CUDA = {"runtime.device": "cuda", "model.width": 256, "model.heads": 4, "data.seq_len": 384, "model.context": 384}
CUDA |= {"train.batch_size": 6, "train.steps": 4}
FAMILIES = {
    "gpt2": {},
    "llama": {"model.preset": "llama-2-7b", "model.kv_heads": 2},
    "gemma": {"model.preset": "gemma-2-2b", "model.window": 150, "model.attention_cap": 2, "model.logit_cap": 3},
}
BUSY = {
    "gpt2": {"model.dropout": 0.1},
    "llama": FAMILIES["llama"] | {"optim.name": "muon", "data.mask_documents": True},
    "gemma": FAMILIES["gemma"] | {"train.z_loss": 1e-4},
    "experts": FAMILIES["llama"] | {"model.experts": 8, "model.expert_width": 128, "parallel.reduce": "exact"},
    "fp8": FAMILIES["llama"] | {"train.precision": "fp8", "parallel.reduce": "exact"},
}


def started(trainer):
    trainer.begin(initial_weights(trainer.recipe.model.architecture, 0))
    return trainer


def relative_gap(ours, theirs):
    pairs = [(ours[name].cpu().double(), theirs[name].cpu().double()) for name in theirs]
    return (sum((a - b).square().sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs)).sqrt()


def first_gradients(run):
    with open_trainer(run.recipe, run.batches(), World()) as trainer:
        loss = started(trainer).step().loss
        return loss, {shard.name: shard.gradient.clone() for shard in trainer.layout.shards}


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-5), ("bf16", 2e-2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_compiled_step_has_transformers_loss_and_gradients(train, tmp_path, family, precision, bound):
    run = train(overrides=CUDA | FAMILIES[family] | {"train.precision": precision, "model.init_std": 0.05}, stop_at=0)
    assert run.recipe.runtime.compile
    api.export(run.path, tmp_path / "export", verify=False)
    reference, batches, architecture = load_theirs(tmp_path / "export"), run.batches(), run.recipe.model.architecture
    loss, gradients = first_gradients(run)

    def gaps(step):
        reference.zero_grad()
        inputs, targets, _ = on_device(batches.read(batches.sequences(step)), torch.device("cpu"))
        expected = F.cross_entropy(reference(inputs).logits.mT, targets)
        expected.backward()
        theirs = their_gradients(reference, family_of(architecture), architecture)
        return abs(loss / expected.item() - 1), relative_gap(gradients, theirs)

    assert max(gaps(1)) < bound < max(gaps(2))


def test_flex_attention_masks_documents_as_the_dense_mask_does(train):
    settings = CUDA | FAMILIES["gemma"] | {"train.precision": "fp32", "data.mask_documents": True}
    changes = {"flex": {}, "dense": {"runtime.device": "cpu"}, "unmasked": {"data.mask_documents": False}}
    flex, dense, unmasked = (first_gradients(train(k, settings | v, stop_at=0))[1] for k, v in changes.items())
    assert relative_gap(flex, dense) < 1e-5 < relative_gap(unmasked, dense)


@pytest.mark.parametrize("family", BUSY)
def test_a_run_repeats_in_a_process_that_compiles_anew_and_across_a_resume(train, tmp_path, monkeypatch, family):
    settings = CUDA | BUSY[family]
    stopped = train("stopped", settings | {"probes.every": 1, "eval.every": 1}, stop_at=2)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    other = start_ostro("train", stopped.path, "parallel.activation_checkpointing=all", "--nproc", 1)
    monkeypatch.undo()
    whole = train("whole", settings)
    assert other.wait() == 0, other.stderr.read()
    assert whole.recipe.train.precision == settings.get("train.precision", "bf16")
    assert bits(RunFolder(stopped.path)) == bits(whole) != bits(train("seeded", settings | {"seed": 1}))
    assert api.replay(whole.path, 3, nproc=1).reproduced


LAYOUTS = [("gpt2", "shard", "none"), ("llama", "shard", "full"), ("gemma", "shard", "optimizer")]
LAYOUTS += [("experts", "shard", "full"), ("experts", "expert", 2), ("fp8", "shard", "full")]
LAYOUTS += [("experts", "replicas", 2)]


@pytest.mark.parametrize(("family", "key", "value"), LAYOUTS)
def test_two_ranks_give_the_bits_of_one(train, family, key, value):
    settings = CUDA | BUSY[family]
    alone, together = train("alone", settings), train("together", settings | {f"parallel.{key}": value}, ranks=2)
    assert bits(together) == bits(alone) and list(together.evals) == list(alone.evals)


@pytest.mark.parametrize(
    "choices", [("grpo", "zero"), ("dpo", "fsdp"), ("distill", "carry", "shared steps")], ids=", ".join
)
def test_an_objective_keeps_the_promise(tiny, tmp_path, choices):
    on_gpu = {"runtime.device": "cuda", "runtime.compile": False}
    Trial(tiny, plainest(["bf16", *choices]), tmp_path, on_gpu).check()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("key", ["parallel.tensor", "parallel.pipeline", "parallel.context"])
def test_a_divided_model_follows_one_process(train, key):
    settings = CUDA | FAMILIES["gemma"] | {"train.precision": "fp32", "optim.lr": 1e-4}
    alone, divided = train("alone", settings), train("divided", settings | {key: 2}, ranks=2)
    for key in ("loss", "grad_norm"):
        assert [m[key] for m in divided.metrics] == pytest.approx([m[key] for m in alone.metrics], rel=1e-5)


def test_evaluation_and_generation_agree_with_the_cpus(trained, corpus, monkeypatch):
    def results():
        return api.evaluate(trained.path, "perplexity", corpus, limit=20, nproc=1)["loss"], api.generate(trained.path)

    loss, text = results()
    assert api.load(trained.path).device.type == "cuda"
    monkeypatch.setattr("ostro.runtime.machine.gpus", lambda: 0)
    assert results() == (pytest.approx(loss, rel=1e-5), text)


def test_grouped_heads_in_fp32_form_no_matrix_of_scores(train):
    run = train(overrides=CUDA | FAMILIES["llama"] | {"model.context": 8192}, stop_at=0)
    model, ids = api.load(run.path).model, torch.zeros(1, 8192, dtype=torch.long, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        model(ids)
    assert torch.cuda.max_memory_allocated() - before < 4 * 8192**2 * model.config.heads


@pytest.mark.parametrize("changes", [{"train.precision": "fp16"}, {"parallel.offload": True}], ids=str)
def test_fp16_and_offload_follow_the_cpu(train, changes):
    settings = CUDA | {"runtime.compile": False, "optim.lr": 1e-4}
    ours, plain = train("gpu", settings | changes), train("cpu", settings | {"runtime.device": "cpu"})
    assert [line["loss"] for line in ours.metrics] == pytest.approx([line["loss"] for line in plain.metrics], abs=0.01)


def test_a_step_waits_for_the_gpu_only_for_the_guard_and_the_fingerprint(train):
    run = train(overrides=CUDA | BUSY["llama"], stop_at=0)
    with open_trainer(run.recipe, run.batches(), World()) as trainer:
        started(trainer).step()
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.step()
        torch.cuda.set_sync_debug_mode("default")
    waits = [f"{each.filename}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)]
    assert len(waits) == 2, waits


FULL_SIZE = {
    "gpt2": ("gpt2-small", {"model.dropout": 0}),
    "fp8": ("llama-1b", {"train.precision": "fp8"}),
    "window": ("llama-1b", {"model.window": 1024, "model.attention_cap": 50, "model.head_size": 128}),
    "experts": ("olmoe-1b-7b", {"data.mask_documents": True}),
}


@pytest.mark.parametrize("operation", BACKENDS)
@pytest.mark.parametrize("shapes", FULL_SIZE)
def test_every_back_end_that_runs_here_passes_its_check_at_full_size(shapes, operation):
    recipe, device = planned(FULL_SIZE[shapes][0], None, FULL_SIZE[shapes][1]), torch.device("cuda", 0)
    torch.compiler.reset()
    with repeatable(device, 1):
        names = set(runnable(operation, recipe, local_hardware(recipe))) - {"reference"}
        names -= {"sdpa"} if recipe.model.attention_cap else set()  # which would keep all the scores
        assert {name: examine(operation, name, recipe, device).fault for name in names} == dict.fromkeys(names)


def test_fp8_on_tensor_cores_follows_its_emulation(train):
    changes = {
        "fp8": {},
        "emulated": {"runtime.device": "cpu", "runtime.compile": False},
        "bf16": {"train.precision": "bf16"},
    }
    runs = (train(name, CUDA | BUSY["fp8"] | each) for name, each in changes.items())
    fp8, emulated, wide = ([line["loss"] for line in run.metrics] for run in runs)
    assert fp8 == pytest.approx(emulated, rel=0.01) and fp8 != pytest.approx(wide, rel=0.01)


@pytest.mark.parametrize("kernel", [Fused, Compiled])
def test_the_update_does_not_depend_on_where_shards_begin(kernel):
    assert torch.equal(*updated_whole_and_in_shards("cuda", kernel))


@pytest.mark.parametrize("kernel", [Fused, Compiled])
def test_orthogonalising_in_bf16_is_close_to_fp32(kernel):
    matrix = torch.randn(256, 768, generator=torch.Generator().manual_seed(0))
    ours, exact = (
        kernel.orthogonalise(matrix.cuda()[None], torch.bfloat16)[0],
        Fused.orthogonalise(matrix[None], torch.float32)[0],
    )
    assert (
        relative_gap({0: ours}, {0: exact})
        < 0.05
        < relative_gap({0: matrix / matrix.norm() * exact.norm()}, {0: exact})
    )
