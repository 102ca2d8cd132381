"""Distillation, DPO and GRPO: against TRL, on any ranks, through a kill, and on data as users have it."""

import inspect
import json
import math
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from datasets import Dataset
from trl.experimental.gkd import GKDTrainer

from ostro import api
from ostro.model import post_training
from tests.chats import TEMPLATE, TOKENS, write_records
from tests.conftest import PLUGIN_HEADER
from tests.models import their_gradients
from tests.ranks import LaunchOptions, on_ranks, open_trainer, train_as_rank, train_on
from tests.support import LLAMA, RunFolder, bits, documents, events

NAMES = ("distill", "dpo", "grpo")
REWARD = """
@extend.reward("letters")
def letters(completion, record):
    return completion.count(record["letter"])
"""
SENTENCES = list(dict.fromkeys(text.partition(".")[0] for text in documents(200)))
PAIRS = [
    {"prompt": text + ".", "chosen": " the cat sees snow", "rejected": " " + text[::-1][: 3 + n % 7]}
    for n, text in enumerate(SENTENCES)
]
PROMPTS = [{"prompt": text, "letter": "aeo"[n % 3]} for n, text in enumerate(SENTENCES)]


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    """A folder with the data, a reward, a model to start from and a wider teacher, both trained a little."""
    folder = tmp_path_factory.mktemp("post")
    for name, records in (("pairs", PAIRS), ("prompts", PROMPTS)):
        write_records(folder / f"{name}.jsonl", records[5:])
        write_records(folder / f"held-{name}.jsonl", records[:5])
    (folder / "reward.py").write_text(PLUGIN_HEADER + REWARD)
    for name, width in (("start", 16), ("teacher", 32)):
        train_on(1, tiny, folder / name, LLAMA | {"model.width": width, "data.seq_len": 32, "optim.lr": 0.02})
    return folder


def settings_of(name, home):
    common = {"model": {"from": str(home / "start")}, "data.seq_len": 32, "train.steps": 4, "checkpoint.every": 2}
    if name == "distill":
        return common | {
            "train.objective": {"name": name, "teacher": str(home / "teacher"), "weight": 0.7, "temperature": 2}
        }
    kind = "pairs" if name == "dpo" else "prompts"
    common |= {"data.train": str(home / f"{kind}.jsonl"), "data.validation": str(home / f"held-{kind}.jsonl")}
    if name == "dpo":
        return common | {"train.objective": {"name": name, "beta": 0.5}}
    objective = {"name": name, "reward": "letters", "samples": 40, "max_tokens": 6, "temperature": 0.8, "beta": 0.3}
    # Two prompts, which are sampled apart, in five micro-batches.
    return common | {
        "train.objective": objective,
        "plugins": [str(home / "reward.py")],
        "train.batch_size": 80,
        "train.micro_batch_size": 16,
    }


@pytest.fixture(scope="module")
def base(tiny):
    return {key: value for key, value in tiny.items() if key != "model"}


def train_all(world, recipe, home, shards, changes=None):
    for name in NAMES:
        for shard in shards:
            settings = settings_of(name, home) | {
                "run_dir": f"{home}/{name}-{shard}-{world.size}",
                "parallel.shard": shard,
            }
            train_as_rank(world, recipe, settings | (changes or {}), LaunchOptions())


@pytest.fixture(scope="module")
def runs(base, home):
    """Each on one rank; and copies that were killed before their last save, and go on on two and on three."""
    for name in NAMES:
        run = train_on(1, base, home / name, settings_of(name, home))
        for copy in ("none-2", "full-3"):
            shutil.rmtree(RunFolder(shutil.copytree(run.path, home / f"{name}-{copy}")).checkpoints.at(4).path)
    on_ranks(2, train_all, base, home, ["none"])
    on_ranks(3, train_all, base, home, ["full"])
    return lambda name: RunFolder(home / name)


def record_of(run):
    return bits(run), list(run.evals), list(run.samples)


@pytest.mark.parametrize("name", NAMES)
def test_one_hash_and_the_same_samples_on_any_ranks_and_through_a_kill(runs, name):
    assert record_of(runs(f"{name}-none-2")) == record_of(runs(name)) == record_of(runs(f"{name}-full-3"))
    assert [(each["step"], each["processes"]) for each in events(runs(f"{name}-full-3"), "start")] == [(0, 1), (2, 3)]
    assert len({line["fingerprint"] for line in runs(name).metrics}) == 4 and bool(list(runs(name).samples)) == (
        name == "grpo"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"train.precision": "bf16"}, {"parallel.reduce": "exact", "probes.every": 1}], ids=str
)
def test_one_hash_from_the_first_step_under_every_sharding(base, home, tmp_path, changes):
    home = shutil.copytree(home, tmp_path / "home", ignore=shutil.ignore_patterns(*(f"{name}*" for name in NAMES)))
    layouts = {1: ["none"], 2: ["full"], 3: ["none", "optimizer"]}
    for ranks, shards in layouts.items():
        on_ranks(ranks, train_all, base, home, shards, changes)
    for name in NAMES:
        first, *others = (record_of(RunFolder(home / f"{name}-{shard}-{n}")) for n in layouts for shard in layouts[n])
        assert others == [first] * 3, name


@pytest.mark.parametrize("name", NAMES)
def test_replay_audit_fork_plan_batch_report_and_export_work(runs, base, home, name, tmp_path):
    run = RunFolder(shutil.copytree(runs(name).path, tmp_path / "moved"))
    replayed = api.replay(run.path, 4, nproc=1)
    assert replayed.reproduced and replayed.documents and api.audit(run.path, nproc=1).passed
    fork = api.train(run.path, {"fork.from": str(run.path), "fork.step": 2, "run_dir": str(tmp_path / "fork")}, nproc=1)
    assert fork.fingerprint == run.metrics.last()["fingerprint"] == api.train(fork.run_dir, nproc=1).fingerprint
    plain = settings_of(name, home) | {"train.objective": None}
    assert api.plan(run.path).flops == run.metrics.last()["flops"] > 1.3 * api.plan(base, plain).flops
    assert api.export(run.path, tmp_path / "export")[0].max_abs_diff < 1e-4
    seen, page = api.batch(run.path, 3), api.report(run.path)
    if name == "grpo":
        rewards = [each["reward"] for group in seen.samples for each in group["samples"]]
        assert len(rewards) == 80 and sum(rewards) / 80 == pytest.approx(run.metrics.at(3)["reward"])
        assert "reward" in replayed.documents[0] and '"rollouts"' in open(page).read()  # noqa: PTH123, SIM115


def third_step(run):
    """Ostro's objective, gradients and batch at step 3."""
    from ostro.plugins.loading import loaded
    from ostro.runtime.world import World
    from ostro.train.restoring import restore

    with loaded(run.plugins), open_trainer(run.recipe, run.batches(), World()) as trainer:
        restore(trainer, run.checkpoints.at(2))
        batch = trainer.next_batch()
        record = trainer.judge(batch, trainer.forward_backward(batch))
        return record.logged, {shard.name: shard.gradient.clone() for shard in trainer.layout.shards}, batch


def in_transformers(run, folder, step=None):
    return transformers.AutoModelForCausalLM.from_pretrained(api.export(run, folder, step=step, verify=False)[0].path)


def by_trl(name, run, batch, home, folder, changed):
    """TRL's loss for the same step, with its model. If `changed`, one setting is a little off."""
    model, reference = in_transformers(run.path, folder / "model", 2), in_transformers(run.path, folder / "start", 0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model", pad_token="<|endoftext|>")
    common = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": [],
    }
    if name == "distill":
        tokens = run.batches().read(batch.windows)
        ids, labels = torch.tensor(tokens.inputs), torch.tensor(tokens.targets)
        logits, theirs = model(ids).logits, in_transformers(home / "teacher", folder / "teacher")(ids).logits.detach()
        kl = GKDTrainer.generalized_jsd_loss(logits, theirs, labels, beta=0.1 * changed, temperature=2.0)
        return 0.3 * F.cross_entropy(logits.mT, labels) + 0.7 * 4 * kl, model
    if name == "dpo":
        numbers = [passage.record for sequence in api.batch(run.path, 3).sequences for passage in sequence.documents]
        pairs = Dataset.from_list([PAIRS[5:][number - 1] for number in numbers])
        settings = trl.DPOConfig(beta=0.5 + 0.05 * changed, **common)
        trainer = trl.DPOTrainer(model, reference, settings, train_dataset=pairs, processing_class=tokenizer)
        return trainer.compute_loss(
            trainer.model.train(), trainer.data_collator(list(trainer.train_dataset))
        ), trainer.model
    records = [PROMPTS[5:][group["record"] - 1] for group in batch.samples for _ in group["samples"]]
    drawn = [each["tokens"] for group in batch.samples for each in group["samples"]]
    settings = trl.GRPOConfig(
        num_generations=40, per_device_train_batch_size=80, temperature=0.8, beta=0.3,
        scale_rewards="none" if changed else "group", **common,
    )  # fmt: skip

    def letters(completions, letter, **_):
        return [float(text.count(own)) for text, own in zip(completions, letter)]

    trainer = trl.GRPOTrainer(model, letters, settings, Dataset.from_list(records), processing_class=tokenizer)
    trainer.ref_model.load_state_dict(reference.state_dict())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()

    def generate(input_ids, **_):  # the same samples, which TRL then rewards and weighs by itself
        rows = [row + [tokenizer.eos_token_id] * (6 - len(row)) for row in drawn]
        return torch.cat([input_ids, torch.tensor(rows)], 1)

    trainer.model.generate = generate
    return trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(records)), trainer.model


@pytest.mark.parametrize("name", NAMES)
def test_the_loss_and_the_gradients_are_trls(runs, home, name, tmp_path):
    from ostro.hf.families import family_of

    run = runs(name)
    logged, ours, batch = third_step(run)
    architecture, gaps = run.recipe.model.architecture, []
    for changed in (False, True):
        loss, model = by_trl(name, run, batch, home, tmp_path, changed)
        loss.backward()
        theirs = their_gradients(model, family_of(architecture), architecture)
        gaps.append(
            max(abs(loss.item() - logged["objective"]), *((ours[key] - theirs[key]).abs().max() for key in ours))
        )
    assert gaps[0] < 1e-5 and gaps[1] > 1e-3


def test_what_is_logged_and_validated(runs):
    first, validation = runs("dpo").metrics.at(1), runs("dpo").evals.at(4)
    assert first["objective"] == pytest.approx(math.log(2)) and first["margin"] == 0
    held = next(line for line in runs("dpo").evals if line["task"] == "validation")
    assert held["accuracy"] == 1 and held["margin"] > 0 and held["loss"] < math.log(2) and validation
    line = runs("grpo").metrics.last()
    assert {"reward", "length", "entropy", "no_signal", "kl"} <= line.keys() and line["sampler_gap"] < 1e-5
    held = next(line for line in runs("grpo").evals if line["task"] == "validation")
    assert held["loss"] == -held["reward"] and held["targets"] == 5


def test_a_copy_of_the_built_in_objectives_is_a_plug_in(runs, base, home, tmp_path):
    code = re.sub(
        r"from ostro\.(model\.\w+|config.architecture) ", "from ostro.extend ", inspect.getsource(post_training)
    )
    code = re.sub(r"from ostro\.(config|errors|plugins).*\n", "", code).replace('built_in("objective", ', "objective(")
    (tmp_path / "copy.py").write_text("from ostro.extend import objective\nChoice, Share = str | dict, float\n" + code)
    for name in NAMES:
        settings = settings_of(name, home)
        settings["plugins"] = [str(tmp_path / "copy.py"), *settings.get("plugins", [])]
        assert bits(train_on(1, base, tmp_path / name, settings, stop_at=1)) == bits(runs(name))[:1]


def ask(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def test_pairs_in_any_of_trls_forms_give_trls_tokens(train, tmp_path):
    chat = [ask("the cat", "sees", "why", answer) for answer in ("snow", "two boats")]
    forms = [
        {"prompt": "the cat sees", "chosen": " snow", "rejected": " two boats"},
        {"chosen": "the cat sees snow", "rejected": "the cat sees two boats"},
        {"prompt": chat[0][:3], "chosen": chat[0][3:], "rejected": chat[1][3:]},
        {"chosen": chat[0], "rejected": chat[1]},
        {"prompt": "the cat", "chosen": chat[0], "rejected": chat[1], "messages": chat[0]},
    ]
    sources = [str(write_records(tmp_path / f"{n}.jsonl", [form])) for n, form in enumerate(forms)]
    settings = {"train.objective": "dpo", "data.train": sources, "data.validation": [], "data.validation_fraction": 0}
    settings |= {"tokenizer.add_tokens": TOKENS, "tokenizer.chat_template": TEMPLATE, "data.seq_len": 48}
    run = train("run", settings, stop_at=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "tokenizer")
    texts = [tokenizer.encode(forms[1][side] + tokenizer.eos_token) for side in ("chosen", "rejected")]
    chats = [tokenizer.apply_chat_template(each, return_dict=False) for each in chat]
    shown = len(tokenizer.apply_chat_template(chat[0][:3], add_generation_prompt=True, return_dict=False))
    for n, stream in enumerate(run.batches().streams):
        rows = texts if n < 2 else chats
        assert stream.read(0, stream.size).tolist() == rows[0] + rows[1]
        first = len(tokenizer.encode("the cat sees")) if n < 2 else shown
        assert stream.mask(0, stream.size).tolist() == [at >= first for row in rows for at in range(len(row))]


def test_a_pair_that_is_marked_as_unwanted_is_left_out_and_ignored_fields_are_dropped(train, tmp_path):
    sides = {side: ask("the cat", answer) for side, answer in (("chosen", "snow"), ("rejected", "two boats"))}
    noted = {side: [turns[0], turns[1] | {"note": "rivers"}] for side, turns in sides.items()}
    files = [[sides], [sides | {"weight": 0}, noted, sides | {"masked": True}], [noted]]
    sources = [{"path": str(write_records(tmp_path / f"{n}.jsonl", rows))} for n, rows in enumerate(files)]
    sources[1]["ignore"] = ["note"]
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m.note }}")
    settings = {"train.objective": "dpo", "data.train": sources, "data.validation": [], "data.validation_fraction": 0}
    settings |= {"tokenizer.add_tokens": TOKENS, "tokenizer.chat_template": template, "data.seq_len": 48}
    clean, marked, control = (
        each.read(0, each.size).tolist() for each in train("run", settings, stop_at=0).batches().streams
    )
    assert clean == marked != control


def test_what_cannot_be_right_is_refused_with_the_key_to_set(train, base, home, tmp_path, corpus):
    other = train(
        "other",
        {"tokenizer": {"train": {"vocab_size": 290}}, "train.steps": 1, "model.vocab_size": 301, "model.context": 32},
    )
    for name, changes, words in [
        ("dpo", {"train.objective": None}, "preference pairs. Set train.objective=dpo"),
        ("dpo", {"data.train": str(corpus)}, "reads `chosen` and `rejected`"),
        ("dpo", {"parallel.pipeline": 2}, "does not work with parallel.pipeline"),
        ("dpo", {"data.seq_len": 4}, "Raise data.seq_len"),
        (
            "distill",
            {"train.objective.teacher": str(other.path)},
            "other/checkpoints/step-00000001 has another vocabulary",
        ),
        ("distill", {"train.objective.weight": 2}, "train.objective.weight"),
        ("grpo", {"train.batch_size": 48}, "no multiple of the 40"),
        ("grpo", {"train.objective.reward": "leters"}, "Did you mean letters"),
    ]:
        with pytest.raises(api.InputError, match=re.escape(words)):
            api.prepare(base, settings_of(name, home) | changes) if "parallel.pipeline" in changes else train_on(
                1, base, tmp_path / "run", settings_of(name, home) | changes
            )
        assert not RunFolder(tmp_path / "run").exists()


def test_a_reward_that_teaches_nothing_is_said(base, home, tmp_path, plugin, caplog):
    settings = settings_of("grpo", home) | {"train.steps": 3}
    train_on(1, base, tmp_path / "varied", settings)
    assert "teaches nothing" not in caplog.text
    train_on(1, base, tmp_path / "constant", settings | plugin(REWARD.replace("return ", "return 0 * ")))
    assert "teaches nothing" in caplog.text


def test_a_teacher_may_move_and_may_not_change(runs, base, home, tmp_path):
    teacher = api.export(home / "teacher", tmp_path / "teacher", verify=False)[0].path
    settings = settings_of("distill", home) | {"train.objective.teacher": teacher}
    train_on(1, base, tmp_path / "run", settings, stop_at=1)
    moved = shutil.move(teacher, tmp_path / "moved")
    api.export(home / "teacher", teacher, step=0, verify=False)
    with pytest.raises(api.InputError, match="not those that the run began with"):
        train_on(1, base, tmp_path / "run", settings)
    assert bits(train_on(1, base, tmp_path / "run", settings | {"train.objective.teacher": str(moved)})) == bits(
        runs("distill")
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("float('nan')", "no finite number"),
        ("random.random()", "does not repeat"),
    ],
)
def test_a_bad_reward_is_reported_with_its_sample_and_nothing_is_lost(runs, base, home, plugin, tmp_path, fault, words):
    prompt = runs("grpo").samples.at(4)["groups"][1]["prompt"]
    code = REWARD.replace("return ", f"return {fault} if record['prompt'] == {prompt!r} else ")
    with pytest.raises(
        api.InputError, match=f"(?s){words}.*in step 4, for .*prompts.jsonl, record .*{prompt}.*the completion"
    ):
        train_on(1, base, tmp_path / "run", settings_of("grpo", home) | plugin(f"import random\n{code}"))
    mended = train_on(1, base, tmp_path / "fork", settings_of("grpo", home) | {"fork.from": str(tmp_path / "run")})
    assert bits(mended) == bits(runs("grpo"))[3:]


def test_a_reward_that_fails_on_the_averaged_weights_leaves_the_runs_own_saved(base, home, plugin, tmp_path):
    settings = settings_of("grpo", home) | {"train.ema_decay": 0.9, "eval.every": 3}
    held = [each["prompt"] for each in PROMPTS[:5]]
    # Validation calls it twice for each of five prompts, and then does so with the average.
    fault = f"1 / 0 if record['prompt'] in {held!r} and next(calls) >= 10 else "
    code = "import itertools\ncalls = itertools.count()\n" + REWARD.replace("return ", f"return {fault}")
    with pytest.raises(api.InputError, match="in validation"):
        train_on(1, base, tmp_path / "run", settings | plugin(code))
    run = RunFolder(tmp_path / "run")
    saved = run.checkpoints.at(3).manifest
    assert run.evals.last()["step"] == 3
    assert saved["fingerprint"] == run.metrics.at(3)["fingerprint"] != saved["ema_fingerprint"]


def test_a_sharded_mixture_samples_as_on_one_rank(base, home, tmp_path):
    settings = settings_of("grpo", home) | {"train.steps": 2, "train.objective.beta": 0}
    settings["model"] = settings["model"] | {"experts": 4, "experts_per_token": 2}
    alone = train_on(1, base, tmp_path / "alone", settings)
    sharded = train_on(3, base, tmp_path / "sharded", settings | {"parallel.shard": "full"})  # one has no prompt
    assert record_of(sharded) == record_of(alone)


def test_the_noise_scale_weighs_parts_by_their_pairs(base, home, tmp_path):
    from ostro.runtime.world import World
    from ostro.train.probing import part_gradients
    from ostro.train.restoring import restore

    uneven = [each | {"chosen": each["rejected"], "rejected": each["chosen"]} for each in PAIRS[5:]]
    settings = settings_of("dpo", home) | {"data.train": str(write_records(tmp_path / "uneven.jsonl", uneven))}
    run = train_on(1, base, tmp_path / "run", settings, stop_at=2)
    with open_trainer(run.recipe, run.batches(), World()) as trainer:
        restore(trainer, run.checkpoints.at(2))
        batch = trainer.batch(3)
        count = batch.micro_batches
        parts = part_gradients(trainer, 3, count)
        last = trainer.gradient_norm()  # of the last micro-batch's sum, over all the step's pairs
    assert len({sum(batch.targets[batch.rows(index)]) for index in range(count)}) > 1
    assert [part.targets for part in parts] == pytest.approx([sum(batch.targets) / count] * count)
    assert parts[-1].norm == pytest.approx(count * last)


def test_the_exact_reward_takes_text_numbers_lists_and_a_pattern():
    from ostro.evals.rewards import exact

    assert [exact(" 12\n", {"answer": answer}) for answer in ("12", 12, ["twelve", 12], "1", 0)] == [1, 1, 1, 0, 0]
    assert exact("3 + 4 = 7.", {"sum": 7}, "sum", r"\d+") == 1 != exact("no idea", {"sum": 7}, "sum", r"\d+")


def test_rows_marked_as_bad_examples_are_never_targets(train, tmp_path):
    rows = [
        {"prompt": "the cat", "completion": "snow" if label else "rivers", "label": label} for label in (True, False)
    ]
    settings = {"data.train": str(write_records(tmp_path / "unpaired.jsonl", rows)), "tokenizer.add_tokens": TOKENS}
    run = train("run", settings | {"tokenizer.chat_template": TEMPLATE, "data.seq_len": 32}, stop_at=1)
    text = json.dumps([passage.text for each in api.batch(run.path, 1).sequences for passage in each.documents])
    assert "snow" in text and "rivers" not in text
