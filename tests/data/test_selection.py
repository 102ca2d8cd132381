import json
import shutil

import pytest

from ostro import api
from ostro.api import InputError
from ostro.config.data import DataSection
from ostro.data.corpus import open_corpus
from tests.data.helpers import noting, read_source
from tests.support import bits, documents, write_jsonl


@pytest.fixture
def folder(tmp_path):
    """Makes a folder of files whose one document is their own name."""

    def holding(*names):
        for name in names:
            (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"text": name}) if "json" in name else name)
        return tmp_path / "set"

    return holding


def test_a_saved_data_set_is_the_files_that_its_state_lists(tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": list("abcd")}).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"].upper()})
    (left,) = (tmp_path / "saved").glob("cache-*.arrow")
    for path in (tmp_path / "saved", tmp_path / "saved/*.arrow"):
        texts, said = read_source(path)
        assert texts == list(datasets.load_from_disk(tmp_path / "saved")["text"]) and left.name in said
    (tmp_path / "saved/data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match=r"lists data-00001-of-00002\.arrow, which is not there"):
        read_source(tmp_path / "saved")


def test_a_saved_dataset_dict_gives_the_split_that_suits_the_use(tmp_path):
    import datasets

    names = ("train", "validation", "test", "unlabelled")
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in names}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "all")
    for use in names[:3]:
        texts, said = read_source(tmp_path / "all", use)
        assert texts == [use] and all(f"{other} ({other}/" in said for other in names if other != use)
    assert read_source(tmp_path / "all", split="unlabelled")[0] == ["unlabelled"]
    assert read_source(tmp_path / "all/test")[0] == ["test"]
    assert len(read_source(tmp_path / "all", split="all")[0]) == 4


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "valid.jsonl", "test.jsonl"],
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/test-00000-of-00001.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/unsupervised-00000-of-00001.jsonl"],
        ["train/a.jsonl", "train/b.jsonl", "dev/a.jsonl", "eval/a.jsonl"],
        ["c4-train.00000.jsonl", "c4-validation.00000.jsonl"],
        ["latest.jsonl", "interval.jsonl", "device.jsonl"],
    ],
)
def test_splits_are_those_that_datasets_finds(folder, names):
    from datasets.data_files import DataFilesDict, get_data_patterns

    path = folder(*names)
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(path)), str(path))
    for split, files in theirs.items():
        wanted = sorted(file.removeprefix(f"{path}/") for file in files)
        for location in (path, path / "**/*.jsonl"):
            texts, said = read_source(location, split) if split != "unsupervised" else read_source(path, split=split)
            assert texts == wanted and all(name in said for name in names if name not in wanted)


def test_only_names_below_the_path_tell_a_split(folder):
    path = folder("test/eval-set-train.jsonl", "test/eval-set-test.jsonl", "more/test-1.jsonl", "more/test-2.jsonl")
    assert read_source(path / "test")[0] == ["test/eval-set-train.jsonl"]
    assert read_source(path / "test", "validation")[0] == ["test/eval-set-test.jsonl"]
    assert len(read_source(path / "more")[0]) == len(read_source(path / "more/test-*")[0]) == 2


@pytest.mark.parametrize(
    ("pattern", "training", "held"),
    [
        ("*.tokens", ["wiki.train.tokens"], ["wiki.test.tokens", "wiki.valid.tokens"]),
        ("*", ["train.en"], ["test.en"]),
        ("", ["test-corpus/train.txt"], ["test-corpus/test.txt"]),
        ("", ["train_test_split/train/a.txt"], ["train_test_split/test/a.txt"]),
        ("", ["other/train.txt", "train-data/train.txt"], ["other/test.txt", "train-data/test.txt"]),
        ("", ["train/a.txt", "train/the-test-pilot.txt"], ["val/a.txt"]),
        ("", ["wikiTrain.txt"], ["wikiTest.txt"]),
        ("", ["trainset.txt"], ["devset.txt", "testset.txt"]),
        ("", ["train.txt"], ["held-out.txt", "heldout.txt", "holdout/a.txt"]),
        ("", ["hold-outs-of-1945.txt", "withheld-out.txt"], []),
    ],
)
def test_held_out_files_are_known_however_they_are_spelled(folder, pattern, training, held):
    texts, said = read_source(folder(*training, *held) / pattern)
    assert texts == training and all(name in said for name in held)


def test_a_run_and_its_export_within_the_data_folder_are_no_data(folder, train):
    path = folder()
    path.mkdir()
    write_jsonl(path / "text.jsonl", documents(50))
    data = {"data.train": str(path)}
    api.export(train("set/runs/a", data, stop_at=2).path, path / "export", verify=False)
    texts, said = read_source(path)
    assert texts == documents(50) and "run folder(s) of Ostro's: runs/a." in said
    assert bits(train("set/runs/a", data)) == bits(train("outside", {"data.train": str(path / "text.jsonl")}))


def test_files_with_no_text_are_named(folder, tokenizer):
    path = folder("a.jsonl")
    (path / "b.parquet").touch()
    (path / "c.csv").write_text("id,text\n")
    with noting() as notes:
        open_corpus(DataSection(train=str(path)), tokenizer)
    assert f"2 file(s) of set hold no text: {path}/b.parquet, {path}/c.csv." in notes.getvalue()


def test_a_file_in_two_sources_is_named(folder, tokenizer):
    path = folder("a.txt", "b.txt")
    with noting() as notes:
        open_corpus(DataSection(train=[str(path), str(path / "b.txt")]), tokenizer)
    assert f"read in each: {path}/b.txt." in notes.getvalue()


def test_a_held_out_file_beside_a_corpus_is_left_out(folder):
    texts, said = read_source(folder("books.jsonl", "web.jsonl", "val.jsonl"))
    assert texts == ["books.jsonl", "web.jsonl"] and "val.jsonl" in said


@pytest.mark.parametrize(
    ("names", "use"),
    [
        (["train.jsonl", "test.jsonl", "full.jsonl"], "train"),
        (["validation.jsonl", "test.jsonl"], "train"),
        (["train.jsonl", "heldout.jsonl"], "validation"),
    ],
)
def test_splits_that_are_not_plain_are_asked_about(folder, names, use):
    with pytest.raises(InputError, match="`split`") as caught:
        read_source(folder(*names), use)
    assert all(name in str(caught.value) for name in names)
    assert read_source(folder(), use, split="all")[0] == sorted(names)


def test_a_data_set_card_names_the_splits_and_configurations(folder):
    path = folder("a/one.jsonl", "a/two.jsonl", "b/three.jsonl")
    files = [{"split": "train", "path": "a/one*"}, {"split": "test", "path": ["a/two.jsonl"]}]
    configs = [{"config_name": "a", "data_files": files}, {"config_name": "absent", "data_files": "c/*"}]
    (path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert (read_source(path)[0], read_source(path, "test")[0]) == (["a/one.jsonl"], ["a/two.jsonl"])
    configs.append({"config_name": "b", "data_dir": "b"})
    (path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    with pytest.raises(InputError, match="the configurations a, b"):
        read_source(path)


def test_one_folder_serves_training_validation_and_evaluation(folder, tiny, trained):
    path = folder("train.jsonl", "validation.jsonl")
    write_jsonl(path / "test.jsonl", ["the cat sees snow."])
    prepared = api.prepare(tiny, {"data.train": str(path), "data.validation": str(path)})
    alone = api.prepare(tiny, {"data.train": f"{path}/train.jsonl", "data.validation": f"{path}/validation.jsonl"})
    assert (prepared.tokens, *prepared.validation.values()) == (alone.tokens, *alone.validation.values())
    losses = [api.evaluate(trained.path, "perplexity", each, nproc=1)["loss"] for each in (path, path / "test.jsonl")]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl", "*/part.jsonl"])
def test_each_file_is_read_once_however_it_is_linked(folder, pattern):
    path = folder("v1/part.jsonl")
    (path / "latest").symlink_to("v1")
    (path / "v1/loop").symlink_to(".")
    (path / "v1/alias.jsonl").symlink_to("part.jsonl")
    texts, said = read_source(path / pattern)
    assert texts == ["v1/part.jsonl"] and "latest/" in said


def test_folders_that_link_to_each_other_are_walked_once(folder):
    path = folder("a/1.txt", "b/2.txt")
    for link, target in {"a/b": "../b", "b/a": "../a", "a/up": "..", "b/up": ".."}.items():
        (path / link).symlink_to(target)
    assert read_source(path)[0] == ["a/1.txt", "b/2.txt"]


@pytest.mark.parametrize("name", ["LICENSE.txt", "README.txt", "SHA256SUMS.txt", "metadata.json", "dataset_infos.json"])
def test_what_describes_the_data_is_left_out_and_named(folder, name):
    path = folder("a.txt", "license_plates.jsonl", "_temporary/0/a.txt", name)
    texts, said = read_source(path)
    assert texts == ["a.txt", "license_plates.jsonl"] and name in said
    assert read_source(path / name)[0] == read_source(path / f"{name[:6]}*")[0] == [name]


def test_a_pattern_of_source_code_means_what_it_matches(folder):
    assert len(read_source(folder("train.py", "test_model.py", "model.py") / "*.py")[0]) == 3


@pytest.mark.parametrize(("name", "what"), [("shard.00000.mds", "MDS"), ("_delta_log/0.json", "Delta Lake")])
def test_a_layout_that_is_not_read_is_named(folder, name, what):
    with pytest.raises(InputError, match=what):
        read_source(folder("index.json", "part.jsonl", name))


def test_copies_within_a_source_are_named(folder):
    path = folder("a.jsonl", "a.txt", "b.txt")
    shutil.copy(path / "b.txt", path / "c.txt")
    said = read_source(path)[1]
    assert f"a.jsonl and {path}/a.txt" in said and f"b.txt and {path}/c.txt" in said


def test_a_copy_of_the_validation_file_is_not_trained_on(folder, tmp_path, tokenizer):
    path = folder("0.jsonl", "1.jsonl")
    data = DataSection(train=str(path), validation=str(shutil.copy(path / "1.jsonl", tmp_path / "held.jsonl")))
    with noting() as notes:
        assert [file.path.name for file in open_corpus(data, tokenizer).train[0].files] == ["0.jsonl"]
    assert "1.jsonl is validation data" in notes.getvalue()


def test_the_field_is_said_and_is_not_guessed_anew_for_each_file(tmp_path, tokenizer):
    write_jsonl(tmp_path / "a.jsonl", ["one"], "story")
    data = DataSection(train=str(tmp_path))
    with noting() as notes:
        open_corpus(data, tokenizer)
    assert "read the field 'story' of a.jsonl" in notes.getvalue()
    (tmp_path / "b.csv").write_text("id,mood\n1,calm\n")
    with pytest.raises(InputError, match=r"'mood' in .*b\.csv, 'story' in .*a\.jsonl"):
        open_corpus(data, tokenizer)
    (tmp_path / "a.jsonl").unlink()
    (tmp_path / "a.txt").write_text("one")
    with pytest.raises(InputError, match=r"'mood' in .*b\.csv, plain text in .*a\.txt"):
        open_corpus(data, tokenizer)
