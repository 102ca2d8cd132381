"""A tokenizer's folder means what its files say."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from ostro import api
from ostro.api import InputError
from ostro.data.tokenizer import Tokenizer, load_tokenizer
from tests.support import bits, documents

SPECIALS = ["<pad>", "</s>", "<unk>", "<s>"]
WORDS = [
    "the",
    "cat",
    "The",
    "CAT",
    "café",
    "cafe\u0301",
    "2024",
    "is n't",
    ".",
    ",",
    "中文",
    "🙂",
    "\n",
    "\t",
    " ",
    "",
]
MARKUP = ["<s>", "</s>", "<pad>", "<sum>", "<end>", "<|endoftext|>", "[SEP]", "<mask>"]
LETTERS = sorted(set("".join(WORDS[:10] + MARKUP)) - {" "})
MERGES = [("t", "h"), ("th", "e"), ("c", "a"), ("ca", "t"), ("2", "0"), ("20", "2")]
FLAGS = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), False)


def texts(seed=0):
    draw = random.Random(seed)
    return [draw.choice(["", " "]).join(draw.choices(WORDS + MARKUP, k=draw.randint(0, 9))) for _ in range(30)]


def numbered(names):
    return {name: index for index, name in enumerate(dict.fromkeys(names))}


def backend_of(kind):
    """Each is written as an older converter wrote it, so that a class has something to replace."""
    if kind == "bytes":
        merges = [*MERGES, ("Ġ", "the"), ("Ġ", "cat")]
        vocabulary = numbered([*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)])
        made = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    elif kind == "fallback":
        merges = [*MERGES, ("▁", "the"), ("▁", "cat"), ("▁", "▁")]
        vocabulary = numbered([*SPECIALS, *(f"<0x{n:02X}>" for n in range(256)), "▁", *LETTERS, *map("".join, merges)])
        made = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
        made.decoder = decoders.Sequence(steps)
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 3)])
    elif kind.startswith("unigram"):
        first = SPECIALS if kind == "unigram" else ["<pad>", "</s>", "<s>", "<unk>"]
        pieces = [*first, "▁", *LETTERS, "▁the", "▁cat", "20"]
        made = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=first.index("<unk>")))
        made.normalizer = normalizers.NFKC()
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        made.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    else:
        names = [*SPECIALS, "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS), "the", "cat"]
        made = tokenizers.Tokenizer(models.WordPiece(numbered(names), unk_token="[UNK]"))
        made.normalizer, made.decoder = normalizers.BertNormalizer(), decoders.WordPiece(cleanup=False)
        made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.add_special_tokens(SPECIALS)
    return made


def write_tokenizer(folder, kind, settings, **files):
    folder.mkdir(exist_ok=True)
    backend_of(kind).save(str(folder / "tokenizer.json"))
    for name, content in ({"tokenizer_config": settings} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def of_class(name, **settings):
    return {"tokenizer_class": name, "eos_token": "</s>"} | settings


def generic(**settings):
    return of_class("PreTrainedTokenizerFast", **settings)


def declared(**tokens):
    specials = {index: FLAGS | {"content": text, "special": True} for index, text in enumerate(SPECIALS)}
    return specials | {
        900 + n: FLAGS | {"content": f"<{text}>"} | flags for n, (text, flags) in enumerate(tokens.items())
    }


ADDED = declared(end={"special": True, "rstrip": True}, sum={"special": False, "lstrip": True})
KINDS = ("bytes", "fallback", "unigram", "wordpiece")
FORMS = {
    **{f"{kind}-as-written": (kind, generic(), {}) for kind in KINDS},
    **{f"{kind}-declared": (kind, generic(eos_token="<end>", added_tokens_decoder=ADDED), {}) for kind in KINDS},
    **{f"{kind}-cleaned": (kind, generic(clean_up_tokenization_spaces=True), {}) for kind in KINDS},
    "named-only": ("bytes", generic(eos_token="<end>", pad_token="<sum>", additional_special_tokens=["<mask>"]), {}),
    "own-roles": ("bytes", generic(image_token="<end>", extra_special_tokens={"sum_token": "<sum>"}), {}),
    "split": ("bytes", generic(split_special_tokens=True), {}),
    "old-layout": (
        "fallback",
        generic(eos_token={"__type": "AddedToken", "content": "<s>"} | FLAGS),
        {"special_tokens_map": {"eos_token": FLAGS | {"content": "<end>"}}, "added_tokens": {"<sum>": 900}},
    ),
    "stale-map": ("bytes", generic(added_tokens_decoder=ADDED), {"special_tokens_map": {"eos_token": "<pad>"}}),
}


def disagreements(ours, theirs, samples):
    found = [] if ours.backend.get_vocab() == theirs.get_vocab() else ["vocabulary"]
    for text in samples:
        ids = theirs.encode(text)
        pairs = {
            "text": (ours.encode(text), theirs.encode(text, add_special_tokens=False, split_special_tokens=True)),
            "prompt": (ours.prefix + ours.encode_prompt(text) + ours.suffix, ids),
            "decoded": (ours.decode(ids), theirs.decode(ids)),
            "skipping": (ours.decode(ids, True), theirs.decode(ids, skip_special_tokens=True)),
        }
        if ours.spells_special_tokens and ours.special_pattern.search(text):
            own, _ = pairs.pop("text")  # transformers finds them among Unigram's pieces even so
            assert set(own).isdisjoint(
                set(theirs.all_special_ids) - {theirs.unk_token_id, ours.backend.token_to_id("<unk>")}
            )
        found += [(what, text, *pair) for what, pair in pairs.items() if pair[0] != pair[1]]
    return found


def auto(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("form", FORMS)
def test_a_folder_encodes_and_decodes_as_autotokenizer_does_and_so_does_its_saved_copy(tmp_path, form):
    kind, settings, files = FORMS[form]
    folder = write_tokenizer(tmp_path / "in", kind, settings, **files)
    ours, theirs = load_tokenizer(folder), auto(folder)
    assert disagreements(ours, theirs, texts())[:3] == []
    assert ours.eos_id == theirs.eos_token_id
    ours.save(tmp_path / "out")
    again, saved = load_tokenizer(tmp_path / "out"), auto(tmp_path / "out")
    assert again.digest == ours.digest
    assert disagreements(again, saved, texts())[:3] == []
    assert [again.encode_prompt(text) for text in texts()] == [ours.encode_prompt(text) for text in texts()]
    for role in ("eos", "pad", "unk", "mask"):
        assert getattr(saved, f"{role}_token") == getattr(theirs, f"{role}_token")


@pytest.mark.parametrize("form", ["bytes-declared", "unigram-declared"])
def test_the_bare_file_would_not_pass_that_comparison(tmp_path, form):
    kind, settings, files = FORMS[form]
    theirs = auto(write_tokenizer(tmp_path, kind, settings, **files))
    assert any(found[0] == "text" for found in disagreements(Tokenizer(backend_of(kind), "</s>"), theirs, texts()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "EleutherAI/pythia-70m",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
    ],
)
def test_published_tokenizers_are_read_as_transformers_reads_their_files(name):
    from transformers import PreTrainedTokenizerFast

    ours, theirs = load_tokenizer(name), PreTrainedTokenizerFast.from_pretrained(name)
    assert [found for found in disagreements(ours, theirs, texts()) if found[0] in ("text", "prompt")] == []


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("bytes", generic(fix_mistral_regex=True), "fix_mistral_regex"),
        ("bytes", generic(eos_token=7), "not as transformers writes"),
        ("bytes", generic(added_tokens_decoder=["<end>"]), "not as transformers writes"),
        ("bytes", of_class("GPT2Tokenizer", add_prefix_space="false"), "add_prefix_space"),
    ],
)
def test_what_cannot_be_read_as_transformers_does_is_refused(tmp_path, kind, settings, named):
    with pytest.raises(InputError, match=named):
        load_tokenizer(write_tokenizer(tmp_path, kind, settings))


def test_a_model_keeps_the_splitting_and_the_bos_that_it_was_trained_with(tmp_path):
    folder = write_tokenizer(tmp_path, "bytes", of_class("GPT2Tokenizer", bos_token="<s>", add_bos_token=True))
    written = backend_of("bytes")
    written.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), written.pre_tokenizer])
    written.save(str(folder / "tokenizer.json"))
    ours = load_tokenizer(folder)
    assert ours.encode("2024") == written.encode("2024").ids != auto(folder).encode("2024", add_special_tokens=False)
    assert ours.bos == "<s>"
    write_tokenizer(tmp_path, "fallback", of_class("LlamaTokenizer", bos_token="<s>", add_bos_token=False))
    assert load_tokenizer(folder).bos is None


def test_saving_over_another_tokenizer_leaves_none_of_it(tmp_path):
    folder = write_tokenizer(tmp_path, "bytes", generic(), special_tokens_map={"eos_token": "<end>"})
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    Tokenizer(backend_of("unigram"), "</s>").save(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["tokenizer.json", "tokenizer_config.json"]


def test_a_run_keeps_its_tokens_where_a_new_one_would_read_the_folder_otherwise(train, tmp_path, caplog):
    """The settings appear after the run has begun, which is all that they did for a version that ignored them."""
    settings = {"tokenizer": str(write_tokenizer(tmp_path / "first", "bytes", generic()))}
    whole = train("whole", settings)
    for name in ("same", "moved"):
        train(name, settings, stop_at=3)
    spaced = generic(bos_token="<s>", add_bos_token=True)
    for name, folder in (("same", "first"), ("moved", "second")):
        caplog.clear()
        run = train(name, {"tokenizer": str(write_tokenizer(tmp_path / folder, "bytes", spaced))})
        assert bits(run) == bits(whole) and "A new run would read the tokenizer" in caplog.text
    assert bits(train("new", settings)) != bits(whole)
    with pytest.raises(InputError, match="not the one that"):
        train("same", {"tokenizer": str(write_tokenizer(tmp_path / "other", "fallback", generic()))})


def test_a_special_token_that_the_model_has_no_row_for_does_not_stop_training(train, tmp_path):
    from tests.models import save_reference

    rows = backend_of("bytes").get_vocab_size()
    save_reference("llama", tmp_path / "in", vocab_size=rows)
    write_tokenizer(tmp_path / "in", "bytes", generic(pad_token="<end>"))
    sizes = {"model.layers": 3, "model.width": 32, "model.heads": 4, "train.steps": 1}
    run = train(overrides={"model.from": str(tmp_path / "in"), "tokenizer": None} | sizes)
    assert (run.tokenizer.size, run.tokenizer.digest) == (rows, run.metadata.tokenizer)
    with pytest.raises(InputError, match="'<end>'"):
        api.generate(run.path, documents(1)[0] + "<end>")
