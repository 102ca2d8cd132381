import json

import pytest

from ostro import api
from ostro.config.fields import is_due
from ostro.config.loader import load_recipe, shipped_recipes
from tests.support import bits, documents, write_jsonl


@pytest.mark.parametrize("name", shipped_recipes())
def test_every_shipped_recipe_can_be_planned_offline_and_fits_its_gpus(name):
    plan = api.plan(name, nproc=64)
    assert plan.memory_per_rank["total"] < plan.gpu_memory
    assert plan.hours_by_cause["compute"] == pytest.approx(plan.flops / 64 / 989e12 / 0.4 / 3600)
    assert plan.hours == sum(plan.hours_by_cause.values())


@pytest.mark.parametrize(
    ("name", "lr", "parameters"), [("gpt2-small", 6e-4, 124_439_808), ("gpt2-medium", 1.5e-4, 354_823_168)]
)
def test_the_gpt2_recipes_are_crfms(name, lr, parameters):
    recipe, plan = load_recipe(name), api.plan(name)
    assert (recipe.optim.lr, plan.parameters, plan.tokens) == (lr, parameters, 400_000 * 512 * 1024)
    assert sum(is_due(recipe.checkpoint.permanent, step) for step in range(0, 400_001, 10)) == 609


def test_a_plan_is_what_the_run_then_does(tiny, train, tmp_path):
    plan, run = api.plan(tiny), train()
    last = bits(run)[-1]
    assert (plan.flops, plan.tokens) == (
        last["flops"],
        last["tokens"],
    ) and plan.flops == plan.flops_per_token * plan.tokens
    assert 6 * plan.non_embedding_parameters * plan.tokens == last["flops_non_embedding"]
    api.export(run.path, tmp_path / "out", verify=False)
    subjects = run.path, run.checkpoints.at(6).path, tmp_path / "out", tmp_path / "out/config.json"
    assert {api.plan(subject).parameters for subject in subjects} == {plan.parameters}


def test_auto_shards_only_as_much_as_memory_asks():
    assert [api.plan(name, nproc=8).shard for name in ("gpt2-large", "gemma-2-2b", "llama-3.1-70b")] == [
        "none",
        "optimizer",
        "full",
    ]


LLAMA_8B = ["train.batch_size=1024", "train.micro_batch_size=1", "data.seq_len=8192"]


def planned(*overrides, nproc=64, **cluster):
    return api.plan("llama-3.1-8b", [*LLAMA_8B, *overrides], nproc=nproc, **cluster)


def test_the_network_of_each_reducer_is_counted():
    exact, ordered, native = (
        planned(f"parallel.reduce={name}", "parallel.shard=none") for name in ("exact", "ordered", "native")
    )
    ring = 2 * 4 * native.parameters * 63 / 64
    assert sum(native.bytes_per_step.values()) == pytest.approx(ring)
    assert native.bytes_per_step["between_nodes"] == pytest.approx(ring / 8)
    assert exact.bytes_per_step["between_nodes"] == pytest.approx(ring / 4)
    assert ordered.bytes_per_step["between_nodes"] == pytest.approx(16 * 4 * native.parameters * 56 / 64 + ring / 16)
    slow = [planned(f"parallel.reduce={name}", bandwidth=100) for name in ("exact", "ordered")]
    assert slow[1].hours > 1.5 * slow[0].hours > 1.5 * planned().hours
    assert planned(nproc=8).bytes_per_step["between_nodes"] == 0 and slow[0].replicas > 1
    assert "parallel.reduce=exact" in slow[1].recommended


def test_the_bubble_and_idle_ranks_are_counted():
    staged = planned("parallel.pipeline=4", "train.batch_ramp=null", nproc=1024)
    causes = staged.hours_by_cause
    assert causes["bubble"] == pytest.approx((causes["compute"] + causes["idle"]) * 3 / staged.accumulation)
    crowded = planned(nproc=2048)
    assert crowded.idle_ranks == 1024 and crowded.hours_by_cause["idle"] == pytest.approx(
        crowded.hours_by_cause["compute"]
    )


def test_a_recommendation_fits_and_needs_no_further_one():
    cramped = api.plan("llama-3.1-70b", ["data.seq_len=8192", "train.batch_size=256", "parallel.shard=none"], nproc=64)
    better = api.plan("llama-3.1-70b", ["data.seq_len=8192", "train.batch_size=256", *cramped.recommended], nproc=64)
    assert cramped.memory_per_rank["total"] > cramped.gpu_memory > better.memory_per_rank["total"]
    assert better.recommended == [] and api.plan("llama-3.1-70b", nproc=2).recommended is None


def test_a_slurm_job_that_cannot_fit_is_refused_unless_forced(tmp_path, corpus):
    recipe = {"model": {"preset": "llama-3.1-8b"}, "data": {"train": corpus}, "run_dir": tmp_path / "run"}
    with pytest.raises(api.InputError, match=r"on each GPU, and a h100 has 80\. .*--force"):
        api.launch_slurm(recipe, nproc=1)
    assert not (tmp_path / "run").exists()
    assert api.launch_slurm(recipe, nproc=1, force=True) and api.launch_slurm(recipe, nproc=8)


def test_the_planned_disk_holds_the_runs_checkpoints(tiny, train):
    settings = {"train.steps": 12, "checkpoint": {"every": 1, "keep": 2, "permanent": 5}, "model.width": 64}
    planned, run = api.plan(tiny, settings).disk["checkpoints"], train("run", settings)
    used = sum(path.stat().st_size for path in run.checkpoints.path.rglob("*.safetensors"))
    one = sum(path.stat().st_size for path in run.checkpoints.at(12).path.glob("*.safetensors"))
    assert planned == pytest.approx(used + one, rel=0.02)  # with room for the one that is being written


def test_compare_finds_the_step_and_the_cause(train, tmp_path):
    base = train("base")
    assert api.compare(base.path, train("short", stop_at=3).path).identical
    other_text = str(write_jsonl(tmp_path / "a.jsonl", documents(9)))
    for change, step, cause in [
        ({"optim.final_lr_fraction": 0.5}, 3, "recipe: optim.final_lr_fraction"),
        ({"data.train": other_text}, 1, "data: the training files differ"),
    ]:
        result = api.compare(base.path, train(str(step), change).path)
        assert (result.identical, result.first_differing_step) == (False, step)
        assert [each[: len(cause)] for each in result.likely_causes] == [cause]


def test_compare_names_versions_devices_and_threads(train):
    base, other = train("base"), train("other", {"runtime.threads": 2, "seed": 1})
    start = next(iter(other.events))
    other.events.path.write_text(
        json.dumps(start | {"ranks": [{"hardware": "Z80"}], "versions": start["versions"] | {"torch": "1"}}) + "\n"
    )
    kinds = [cause.partition(":")[0] for cause in api.compare(base.path, other.path).likely_causes]
    assert kinds == ["recipe", "threads", "versions", "device"]


def test_what_is_offloaded_does_not_count_against_the_gpu():
    held, offloaded = (api.plan("gpt2-xl", {"parallel.offload": on}).memory_per_rank for on in (False, True))
    assert offloaded["offloaded"] == 4 * held["weights"] and held["offloaded"] == 0
    assert offloaded["total"] == offloaded["working"] + offloaded["activations"]
