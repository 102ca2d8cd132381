"""What an export holds, and what it leaves alone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ostro import api
from ostro.api import InputError
from ostro.hf import writing
from ostro.runs.checkpoint import Checkpoints, write_manifest
from ostro.runs.journal import Journal
from tests.models import edit_json, load_ours, load_theirs, random_ids, save_reference
from tests.support import LLAMA, documents, write_jsonl

CARRIED = {
    "tokenizer.model": "only ever copied",
    "chat_template.jinja": "{{ bos_token }}{{ messages[0].content }}",
    "additional_chat_templates/tool_use.jinja": "Tools: {{ messages[0].content }}",
    "LICENSE": "Keep this notice with every copy.\n",
}
SIZES = {"model.layers": 3, "model.width": 32, "model.heads": 4, "train.steps": 1, "tokenizer": None}


@pytest.fixture(scope="module")
def base(tokenizer_folder, tmp_path_factory):
    """A published model with all that one may come with."""
    folder = tmp_path_factory.mktemp("published") / "base"
    shutil.copytree(tokenizer_folder, folder)
    save_reference("llama", folder, vocab_size=304, eos_token_id=[0, 5])
    edit_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "pad_token": "<pad>", "unk_token": "<unk>"})
    edit_json(folder / "generation_config.json", {"eos_token_id": [0, 5, 6], "repetition_penalty": 1.1})
    (folder / "additional_chat_templates").mkdir()
    for name, text in (CARRIED | {"README.md": "---\nlicense: apache-2.0\nlanguage: en\n---\n# Base\n"}).items():
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def as_transformers_sees(folder):
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    tokenizer, generation = AutoTokenizer.from_pretrained(folder), GenerationConfig.from_pretrained(folder)
    return {
        "tokens": (tokenizer.special_tokens_map, tokenizer.get_vocab(), tokenizer.encode("the <pad>cat")),
        "templates": tokenizer.chat_template,
        "eos": (AutoConfig.from_pretrained(folder).eos_token_id, generation.eos_token_id),
        "penalty": generation.repetition_penalty,
        "files": {name: (folder / name).read_text() for name in CARRIED if (folder / name).exists()},
        "licence": "license: apache-2.0\n" in (folder / "README.md").read_text(),
    }


def test_an_imported_and_a_continued_model_keep_what_they_came_with(base, train, tmp_path):
    source = shutil.copytree(base, tmp_path / "source")
    run = train("run", SIZES | {"model.from": str(source)})
    shutil.rmtree(source)
    assert run.tokenizer.digest == run.metadata.tokenizer
    again = train("again", SIZES | {"model.from": str(run.path)})
    for name, model in (("imported", base), ("continued", run.path), ("twice", again.path)):
        api.export(model, tmp_path / name, verify=False)
        assert as_transformers_sees(tmp_path / name) == as_transformers_sees(base)


def test_a_model_from_scratch_takes_a_tokenizer_but_not_its_models_licence_or_settings(base, train, tmp_path):
    api.export(train(overrides={"tokenizer": str(base), "train.steps": 1}).path, tmp_path / "out", verify=False)
    seen = as_transformers_sees(tmp_path / "out")
    assert seen["templates"] == as_transformers_sees(base)["templates"]
    assert seen["tokens"][0]["bos_token"] == "<s>"  # which the template writes
    assert (seen["eos"], seen["licence"], "LICENSE" in seen["files"]) == ((0, 0), False, False)


def test_an_export_over_an_earlier_one_equals_a_fresh_one_but_for_the_users_files(base, trained, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(writing, "FILE_BYTES", 50_000)
        api.export(base, tmp_path / "reused", verify=False)
    own = {"notes.txt": b"mine", "NOTICE": b"mine too", "model-best.safetensors": b"kept by hand"}
    for name, content in own.items():
        (tmp_path / "reused" / name).write_bytes(content)
    for name in ("reused", "fresh"):
        api.export(trained.path, tmp_path / name, verify=False)
    assert contents(tmp_path / "reused") == contents(tmp_path / "fresh") | own
    (tmp_path / "fresh/LICENSE").write_text("my own terms")
    with pytest.raises(InputError, match="LICENSE is not the export's"):
        api.export(base, tmp_path / "fresh", verify=False)
    with pytest.raises(InputError, match="export of one model"):
        api.export(trained.path, tmp_path / "fresh", all_checkpoints=True)


def test_a_push_removes_what_an_earlier_one_left(base, trained, tmp_path, monkeypatch):
    """The hub is never written to in a test: the call is recorded, and its patterns go through the client's filter."""
    from unittest.mock import create_autospec

    import huggingface_hub

    monkeypatch.setattr(huggingface_hub, "HfApi", hub := create_autospec(huggingface_hub.HfApi))
    api.export(trained.path, tmp_path, push="me/model", verify=False)
    patterns = hub.return_value.upload_folder.call_args.kwargs["delete_patterns"]
    stale = [*list(CARRIED)[:3], "model-00001-of-00002.safetensors", "special_tokens_map.json"]
    there = [*stale, ".gitattributes", "notes.txt", "model-best.safetensors"]
    assert list(huggingface_hub.utils.filter_repo_objects(there, allow_patterns=patterns)) == stale


def test_a_push_sends_only_the_export_and_replaces_only_an_export(trained, tmp_path, monkeypatch):
    from unittest.mock import create_autospec

    import huggingface_hub

    monkeypatch.setattr(huggingface_hub, "HfApi", kind := create_autospec(huggingface_hub.HfApi))
    hub, folder = kind.return_value, tmp_path / "out"
    api.export(trained.path, folder, verify=False)
    own = sorted(path.name for path in folder.iterdir())
    for name in (".env", "notes.txt"):
        (folder / name).write_text("mine")
    hub.create_repo.return_value.repo_id, hub.list_repo_files.return_value = "me/model", own
    hub.hf_hub_download.return_value = str(folder / "README.md")
    api.export(trained.path, folder, push="model", verify=False)
    sent, names = hub.upload_folder.call_args.kwargs, sorted(path.name for path in folder.iterdir())
    assert list(huggingface_hub.utils.filter_repo_objects(names, allow_patterns=sent["allow_patterns"])) == own != names
    assert sent["repo_id"] == "me/model"
    (tmp_path / "README.md").write_text("# Someone's model")
    hub.hf_hub_download.return_value = str(tmp_path / "README.md")
    with pytest.raises(InputError, match="no export of Ostro's"):
        api.export(trained.path, folder, push="model", verify=False)
    assert hub.upload_folder.call_count == 1


@pytest.mark.parametrize(
    ("preset", "keys"), [("gpt2-small", ["n_positions", "n_ctx"]), ("llama-3.2-1b", ["max_position_embeddings"])]
)
def test_a_model_from_scratch_exports_the_length_that_it_was_trained_at(train, tmp_path, preset, keys):
    run = train(overrides={"model.preset": preset, "train.steps": 1})
    assert api.export(run.path, tmp_path / "out")[0].max_abs_diff < 1e-4
    config, ids = json.loads((tmp_path / "out/config.json").read_text()), random_ids(1, 16)
    assert {config[key] for key in keys} == {16} and run.recipe.model.context >= 1024
    torch.testing.assert_close(load_theirs(tmp_path / "out")(ids).logits, load_ours(run.path)(ids), atol=1e-4, rtol=0)


def test_a_weight_that_fp16_cannot_hold_is_refused(tmp_path):
    save_reference("llama", tmp_path / "in")
    weights = load_file(tmp_path / "in/model.safetensors")
    save_file(weights | {"model.norm.weight": torch.full((32,), 1e5)}, tmp_path / "large")
    (tmp_path / "large").replace(tmp_path / "in/model.safetensors")
    with pytest.raises(InputError, match=r"model\.norm\.weight holds 1e\+05"):
        api.export(tmp_path / "in", tmp_path / "out", dtype="fp16", verify=False)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    api.export(tmp_path / "in", tmp_path / "out", dtype="bf16", verify=False)


def test_a_link_to_an_unrelated_file_is_never_copied(base, train, tmp_path, caplog):
    source, blob = shutil.copytree(base, tmp_path / "source"), tmp_path / "blobs" / ("ab" * 20)
    blob.parent.mkdir()
    blob.write_text("t h")
    (source / "merges.txt").symlink_to(blob)
    api.export(source, tmp_path / "cached", verify=False)
    assert (tmp_path / "cached/merges.txt").read_text() == "t h"
    (source / "merges.txt").unlink()
    (source / "merges.txt").symlink_to(write_jsonl(tmp_path / "diary.jsonl", ["private"]))
    with pytest.raises(InputError, match=r"link to .*diary"):
        api.export(source, tmp_path / "out", verify=False)
    run = train(overrides={"tokenizer": str(source), "train.steps": 1})
    assert not list(run.path.rglob("merges.txt")) and "Leaving out" in caplog.text


def test_a_forks_context_follows_and_its_card_shows_its_lineage_as_plain_text(train, tmp_path):
    parent = train("parent\x1b[31m", LLAMA | {"train.steps": 1})
    other = str(write_jsonl(tmp_path / "other\x1b[2J\n# .jsonl", documents(200, seed=5)))
    longer = {"fork.from": str(parent.path), "data.train": other, "data.seq_len": 48, "train.steps": 3}
    train("fork", longer, stop_at=2)
    assert train("fork", longer).recipe.model.context == 48
    with pytest.raises(InputError, match=r"Set model\.context=48"):
        train("cramped", longer | {"model.context": 40})
    shorter = train("shorter", longer | {"fork.from": str(tmp_path / "fork"), "data.seq_len": 16, "train.steps": 4})
    api.export(shorter.path, tmp_path / "out", verify=False)
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == 48
    card = (tmp_path / "out/README.md").read_text()
    assert all(line.isprintable() for line in card.split("\n")) and str(tmp_path) not in card
    assert "fork 1 from: parent\\x1b[31m at step 1" in card and "fork 2 from: fork at step 3" in card
    assert "files: other\\x1b[2J\\n# .jsonl" in card and "whose files are train.jsonl" in card


def test_learned_positions_cannot_grow_in_a_fork(trained, train):
    with pytest.raises(InputError, match=r"have learned 16 positions.*Lower data\.seq_len"):
        train(overrides={"fork.from": str(trained.path), "data.seq_len": 32})


def with_checkpoints(run, folder, count):
    shutil.copytree(run.path, folder)
    first = Checkpoints(folder / "checkpoints").at(0)
    for step in range(5, 2 + count):
        copy = shutil.copytree(first.path, first.path.with_name(f"step-{step:08}"))
        write_manifest(copy, first.manifest | {"ledger": first.manifest["ledger"] | {"step": step}})
    return folder


def test_all_checkpoints_lists_the_folder_and_reads_the_journals_no_more_often_for_more(
    trained, corpus, tmp_path, monkeypatch
):
    passes = []
    for owner, name in ((Checkpoints, "all"), (Journal, "__iter__")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self, real=real: passes.append(self.path) or real(self))
    counts = []
    for count in (3, 9):
        run = with_checkpoints(trained, tmp_path / f"run-{count}", count)
        passes.clear()
        assert len(api.export(run, tmp_path / f"out-{count}", all_checkpoints=True, verify=False)) == count
        assert len(api.evaluate_checkpoints(run, "perplexity", corpus, limit=1, nproc=1)) == count
        counts.append(len(passes))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("url", ["memory://bucket/out", Path("memory://bucket/out"), "simplecache::memory://out"])
def test_a_url_is_refused_as_any_output(trained, tiny, recipe_file, cache, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for write in (
        lambda: api.train(tiny, {"run_dir": url}),
        lambda: api.sweep(recipe_file, [f"run_dir={url}", "seed=0,1"]),
        lambda: api.verify(trained.path, write_golden=url),
        lambda: api.report(trained.path, out=url),
        lambda: api.launch_slurm(recipe_file, out=url),
        lambda: monkeypatch.setenv("OSTRO_CACHE", str(url)) or api.prepare(tiny),
    ):
        with pytest.raises(InputError, match="a URL"):
            write()
    assert [path.name for path in tmp_path.iterdir()] == [recipe_file.name]


@pytest.mark.parametrize("key", ["tokens", "flops", "steps"])
def test_a_budget_that_cannot_be_counted_is_refused(train, tmp_path, key):
    with pytest.raises(InputError, match=f"train.{key} asks for more than"):
        train(overrides={f"train.{key}": 1e30})
    assert not (tmp_path / "run").exists()
