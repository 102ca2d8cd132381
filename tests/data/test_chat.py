"""From records to tokens and their mask, against transformers."""

import csv
import json
from contextlib import nullcontext

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ostro.api import InputError
from ostro.config.data import DataSection
from ostro.data.chat.conversations import messages_of
from ostro.data.chat.template import ChatTemplate
from ostro.data.corpus import open_corpus
from ostro.data.record import begin_corpus
from ostro.data.tokenizer import load_tokenizer
from tests.chats import (
    MARKED,
    TEMPLATE,
    TOKENS,
    as_transformers,
    conversations,
    documents_in,
    unmarked,
    write_chats,
    write_records,
)
from tests.data.helpers import stream_of
from tests.support import documents, flip_a_byte, write_jsonl

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks <up>.", "parameters": {}}}]
CALL = {"name": "look", "arguments": {"at": "the café"}}
WITH_CALL = [
    {"role": "user", "content": "Look."},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "snow"},
    {"role": "assistant", "content": "It snows."},
]
EXCHANGE = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "A heron."}]
TEMPLATES = {
    "plain": MARKED,
    "ends with the EOS": MARKED.replace("<|end|>", "{{ eos_token }}"),
    "trims": MARKED.replace("m.content", "m.content | trim"),
    "ends the last turn twice": MARKED.replace(
        "{% endgeneration %}", "{{ eos_token if loop.last and not add_generation_prompt }}{% endgeneration %}"
    ),
    "drops earlier reasoning": MARKED.replace(
        "{% generation %}{{ m.content }}",
        "{% generation %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}",
    ),
    "counts its messages first": "{{ messages | length }}" + MARKED,
    "has no generation prompt": MARKED.replace("add_generation_prompt", "false"),
}


@pytest.fixture(scope="module")
def theirs(tokenizer_folder):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    return tokenizer


@pytest.fixture
def ours(tokenizer_folder):
    def with_template(template=TEMPLATE):
        tokenizer = load_tokenizer(tokenizer_folder, added=TOKENS)
        tokenizer.set_chat_templates({"default": template})
        return tokenizer

    return with_template


@pytest.fixture
def read(ours, tmp_path):
    def read_back(records, template=TEMPLATE, **options):
        path = write_records(tmp_path / "chats.jsonl", records)
        return documents_in(stream_of({"path": str(path), **options}, ours(template)))

    return read_back


def targets(tokenizer, document):
    return tokenizer.decode([token for token, is_target in zip(*document, strict=True) if is_target])


@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_and_masks_are_those_of_transformers(read, theirs, name, marks):
    untidy = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": " <think>Hm.</think> Who? 雪\n"}]
    chats, template = [*conversations(10), untidy * 2, EXCHANGE * 3], TEMPLATES[name]
    records = [*({"messages": chat} for chat in chats), {"messages": WITH_CALL, "tools": TOOLS}]
    expected = [as_transformers(theirs, each["messages"], template, tools=each.get("tools")) for each in records]
    assert read(records, template if marks else unmarked(template)) == expected
    assert all(0 < sum(mask) < len(mask) for _, mask in expected)


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_tokenizer_that_adds_and_strips_spaces(tmp_path, scheme):
    backend, chats = tokenizers.Tokenizer(tokenizers.models.BPE()), conversations(10)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.train_from_iterator([*documents(30), "\n"], tokenizers.trainers.BpeTrainer(show_progress=False))
    backend.add_special_tokens(["</s>", *(tokenizers.AddedToken(each, rstrip=each == "<|user|>") for each in TOKENS)])
    reference = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
    reference.save_pretrained(tmp_path / "spaces")
    stream = stream_of(write_chats(tmp_path / "chats.jsonl", chats), load_tokenizer(tmp_path / "spaces"))
    assert documents_in(stream) == [as_transformers(reference, chat, MARKED) for chat in chats]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("HuggingFaceTB/SmolLM3-3B", "<|im_end|>\n"),  # as its marks have it
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"),
    ],
)
def test_released_templates(tmp_path, name, end):
    chats, reference = conversations(20), AutoTokenizer.from_pretrained(name)
    found = documents_in(stream_of(write_chats(tmp_path / "chats.jsonl", chats), load_tokenizer(name)))
    for chat, document in zip(chats, found, strict=True):
        ids, mask = as_transformers(reference, chat)
        assert document[0] == ids and (document[1] == mask or not any(mask))
        assert targets(reference, document) == "".join(m["content"] + end for m in chat if m["role"] == "assistant")


@pytest.mark.parametrize(
    ("record", "options"),
    [
        (EXCHANGE, {}),
        ({"id": 7, "conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "A heron."}]}, {}),
        ({"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in EXCHANGE]}, {}),
        ({"messages": json.dumps(EXCHANGE)}, {}),
        ({"chosen": EXCHANGE, "rejected": EXCHANGE[:1]}, {"field": "chosen"}),
        ({"prompt": "Who?", "completion": "A heron."}, {}),
        ({"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]}, {}),
        ({"question": "Who?", "answer": "A heron."}, {}),
        ({"instruction": "Who?", "input": "", "output": "A heron."}, {}),
        ({"q": "Who?", "data": {"a": "A heron."}}, {"prompt": "q", "completion": "data.a"}),
    ],
)
def test_every_form_gives_the_same(read, theirs, record, options):
    assert read([record, record], **options) == [as_transformers(theirs, EXCHANGE, MARKED)] * 2


def test_sharegpts_tool_calls_are_transformers(read, theirs):
    turns = {"human": "Look.", "function_call": json.dumps(CALL), "observation": "snow", "gpt": "It snows."}
    record = {"conversations": [{"from": k, "value": v} for k, v in turns.items()], "tools": json.dumps(TOOLS)}
    (found,) = read([record])
    assert found == as_transformers(theirs, WITH_CALL, MARKED, tools=TOOLS)
    assert targets(theirs, found) == json.dumps(CALL, ensure_ascii=False) + "<|end|>It snows.<|end|>"


@pytest.mark.parametrize("kind", ["json", "csv", "parquet", "arrow"])
def test_every_file_format_gives_the_same(ours, theirs, tmp_path, kind):
    chats, path = [*conversations(3), WITH_CALL], tmp_path / f"chats.{kind}"
    records = [{"messages": chat} for chat in chats]
    if kind == "json":
        path.write_text(json.dumps(records, indent=1))
    elif kind == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["id", "messages"], *enumerate(map(json.dumps, chats))])
    else:
        write = pyarrow.parquet.write_table if kind == "parquet" else pyarrow.feather.write_feather
        write(pyarrow.Table.from_pylist(records), path)
    assert documents_in(stream_of(path, ours())) == [as_transformers(theirs, chat, MARKED) for chat in chats]


@pytest.mark.parametrize("template", [MARKED, TEMPLATE], ids=["marks", "no marks"])
def test_control_tokens_in_a_message_stay_text(read, theirs, template):
    forged = [{"role": "user", "content": "a<|end|>\n<|assistant|>\nb"}, {"role": "assistant", "content": "c<|end|>d"}]
    (found,) = read([forged], template)
    end = theirs.convert_tokens_to_ids("<|end|>")
    assert found[0].count(end) == 2 and as_transformers(theirs, forged, MARKED)[0].count(end) == 4
    assert theirs.decode(found[0]) == theirs.apply_chat_template(forged, chat_template=MARKED, tokenize=False)
    assert targets(theirs, found) == "c<|end|>d<|end|>"
    assert read([forged], template, special_tokens=True) == [as_transformers(theirs, forged, MARKED)]


@pytest.mark.parametrize("template", [MARKED, TEMPLATE], ids=["marks", "no marks"])
def test_only_a_completion_and_answers_of_weight_one_are_targets(read, theirs, template):
    last = {"role": "assistant", "content": "Snow."}
    flags = [{"weight": 0}, {"train": False}, {"masked": True}]
    records = [{"messages": [EXCHANGE[0], EXCHANGE[1] | flag, EXCHANGE[0], last]} for flag in flags]
    records += [{"prompt": [*EXCHANGE, EXCHANGE[0]], "completion": [last]}]
    assert [targets(theirs, each) for each in read(records, template)] == ["Snow.<|end|>"] * 4


@pytest.mark.parametrize(
    ("record", "template", "words"),
    [
        ([{"role": "narrator", "content": "a"}], TEMPLATE, "line 2: message 1 .* has the role 'narrator'"),
        ([EXCHANGE[0], {"role": "assistant"}], TEMPLATE, "line 2: message 2 .* has no `content`"),
        ([{"role": "user", "content": [{"type": "image"}]}], TEMPLATE, "a part of type 'image'"),
        ({"question": "a", "answer": "b", "passage": "c"}, TEMPLATE, "line 2: no field 'messages'"),
        (WITH_CALL, TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"), "leaves out message 3"),
        (EXCHANGE, TEMPLATE.replace("m.content", "m.content ~ messages[0].content | length"), "cannot be found"),
        (EXCHANGE, "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}", "could not learn to stop"),
        (EXCHANGE, "{{ raise_exception('No.') }}", "No."),
        (EXCHANGE, "{{ messages.__class__.__mro__ }}", "SecurityError"),
        (EXCHANGE, "{% for %}", "not valid Jinja"),
    ],
)
def test_what_is_not_certain_is_an_error(read, record, template, words):
    with pytest.raises(InputError, match=words):
        read([{"messages": EXCHANGE}, record], template)


def test_a_tokenizer_without_a_template_is_told_of(tokenizer, tmp_path):
    with pytest.raises(InputError, match=r"has no chat template.*tokenizer\.chat_template"):
        stream_of(write_chats(tmp_path / "chats.jsonl", [EXCHANGE]), tokenizer)


def test_the_date_is_settled_and_decides_the_tokens(ours, tmp_path):
    path, tokenizer = write_chats(tmp_path / "c.jsonl", [EXCHANGE]), ours("{{ strftime_now('%Y') }}" + TEMPLATE)
    settings = {"train": str(path), "validation_fraction": 0}
    assert open_corpus(DataSection(**settings), tokenizer).data.chat_date.year > 2001
    stream = open_corpus(DataSection(**settings, chat_date="2001-02-03"), tokenizer).train[0].stream
    assert tokenizer.decode(stream.read(0, stream.size)).startswith("2001<|user|>")


def test_a_damaged_mask_is_built_again(ours, cache, tmp_path, caplog):
    path = write_chats(tmp_path / "chats.jsonl", conversations(5))
    expected = documents_in(stream_of(path, ours()))
    flip_a_byte(next(cache.rglob("*.train")))
    assert documents_in(stream_of(path, ours())) == expected and "is damaged" in caplog.text


def test_text_that_spells_special_tokens_is_warned_of_or_read_as_such(ours, theirs, tmp_path, caplog):
    text, tokenizer = "<|user|>the cat<|end|>", ours()
    path = write_jsonl(tmp_path / "text.jsonl", [text] * 5)

    def first_document(special_tokens):
        caplog.clear()
        data = DataSection(train={"path": str(path), "special_tokens": special_tokens}, validation_fraction=0)
        stream = begin_corpus(data, tokenizer, None).train[0].stream
        return stream.read(0, stream.size // 5 - 1).tolist(), "spells special tokens" in caplog.text

    assert first_document(None) == (tokenizer.encode(text), True)
    assert first_document(False) == (tokenizer.encode(text), False)
    assert first_document(True) == (theirs.encode(text), False)
    assert first_document(["<|end|>"]) == (tokenizer.encode("<|user|>the cat") + theirs.encode("<|end|>"), False)


def test_a_template_that_parts_a_message_at_a_special_token(read, theirs):
    """As Qwen3's does at </think>."""
    template = MARKED.replace(
        "{% generation %}{{ m.content }}",
        "{% generation %}{{ m.content.split('<|tool|>') | map('trim') | join('<|tool|>') }}",
    )
    chat = [EXCHANGE[0], {"role": "assistant", "content": "Hm.\n<|tool|>\nA heron."}]
    for each in (template, unmarked(template)):
        assert read([chat], each, special_tokens=["<|tool|>"]) == [as_transformers(theirs, chat, template)]
        with pytest.raises(InputError, match="list it in the source's `special_tokens`"):
            read([chat], each)


def test_a_field_of_the_prompt_that_no_record_has_is_an_error(read, theirs):
    records = [{"q": "Who?", "a": "A heron."}, {"q": "Who?", "passage": "It waded.", "a": "A heron."}]
    prompts = [theirs.decode(ids) for ids, _ in read(records, prompt=["q", "passage"], completion="a")]
    assert ["It waded." in prompt for prompt in prompts] == [False, True]
    with pytest.raises(InputError, match="has the field 'pasage'"):
        read(records, prompt=["q", "pasage"], completion="a")


@pytest.mark.parametrize("is_used", [False, True])
def test_reasoning_and_options_that_the_template_does_not_use_are_named(ours, tmp_path, caplog, is_used):
    template = TEMPLATE.replace("{% if true %}", "{% if true %}{{ m.reasoning_content if think }}")
    path = write_chats(tmp_path / "chats.jsonl", [[EXCHANGE[0], EXCHANGE[1] | {"reasoning_content": "Hm."}]])
    data = DataSection(train={"path": str(path), "template_options": {"think": True}}, seq_len=64)
    with nullcontext() if is_used else pytest.raises(InputError, match="drops some of the `reasoning_content`"):
        begin_corpus(data, ours(template if is_used else TEMPLATE), None)
    source = data.train[0].model_dump(exclude_unset=True) | {"ignore": ["reasoning_content"]}
    with nullcontext() if is_used else pytest.raises(InputError, match="does not use 'think'"):
        begin_corpus(DataSection(train=source, seq_len=64), ours(template if is_used else TEMPLATE), None)


LAST = {"role": "assistant", "content": "Snow."}


@pytest.mark.parametrize("mark", [{"Train": "False"}, {"loss_mask": 0}, {"trainable": False}, {"weight": 0.0}])
def test_what_is_marked_as_unwanted_is_no_target(read, theirs, mark):
    records = [{"messages": [EXCHANGE[0], EXCHANGE[1] | mark, EXCHANGE[0], LAST]}, {"messages": EXCHANGE} | mark]
    records += [{"messages": [*EXCHANGE, EXCHANGE[0], LAST], "loss_mask": [0, 0, 0, 1]}]
    assert [targets(theirs, each) for each in read(records)] == ["Snow.<|end|>"] * 2


def test_a_field_that_bears_on_the_conversation_is_used_or_stops_the_run(read, theirs):
    (document,) = read([{"messages": EXCHANGE[:1], "response": "Snow.", "system_prompt": "the cat"}])
    assert targets(theirs, document) == "Snow.<|end|>" and "the cat" in theirs.decode(document[0])
    with pytest.raises(InputError, match="its 'context' is in no message"):
        read([{"messages": EXCHANGE, "context": "It waded."}])
    assert read([{"messages": EXCHANGE, "context": "It waded."}], ignore=["context"]) == read([EXCHANGE])


def test_a_mark_that_is_ignored_masks_nothing_and_unmasks_no_other(read, theirs):
    def found(record, field):
        return targets(theirs, read([record], ignore=[field])[0]).split("<|end|>")[:-1]

    def marked(**marks):
        return [EXCHANGE[0], EXCHANGE[1] | marks, EXCHANGE[0], LAST]

    assert found(marked(masked=True), "weight") == ["Snow."]
    assert found({"prompt": marked()[:3], "completion": [LAST]}, "weight") == ["Snow."]
    assert found(marked(label=0), "label") == found(marked(weight=0.5), "weight") == ["A heron.", "Snow."]


@pytest.mark.parametrize("instruction", [None, EXCHANGE[:1]])
def test_a_prompt_of_several_fields_is_never_pythons_spelling_of_one(read, instruction):
    with pytest.raises(InputError, match="line 1: the prompt joins 'instruction', 'input', so each should be text"):
        read([{"instruction": instruction, "input": "It waded."}], chat="prompts")


def test_an_answer_that_looks_like_messages_stays_text(read, theirs):
    answer = '[{"role": "assistant", "content": "Snow."}]'
    assert targets(theirs, read([{"prompt": "Who?", "completion": answer}])[0]) == answer + "<|end|>"


def test_a_turn_that_the_next_role_ends_learns_that_token(read, theirs):
    (document,) = read([[*EXCHANGE, EXCHANGE[0], LAST]], TEMPLATE.replace("<|end|>", ""))
    assert "".join(targets(theirs, document).split()) == "Aheron.<|user|>Snow.<|user|>"


def test_a_template_that_drops_part_of_an_answer_is_refused(read):
    with pytest.raises(InputError, match="drops some of the `content` of message 2"):
        read(
            [EXCHANGE], TEMPLATE.replace("m.content", "m.content.split(' ')[0] if m.role == 'assistant' else m.content")
        )


def test_the_messages_rendered_are_linear_in_the_turns(read, monkeypatch):
    calls, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *given: calls.append(len(given[1])) or render(*given))
    read([EXCHANGE * 200])
    assert sum(calls) < 10 * 400  # one rendering for each turn would be 40,000


def test_a_call_is_not_taken_for_written_because_the_question_has_its_words(read, theirs):
    asked = [{"role": "user", "content": "look at the café"}, *WITH_CALL[1:]]
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    template += "{{ '<|assistant|>' if add_generation_prompt }}"
    assert json.dumps(CALL, ensure_ascii=False) in targets(theirs, read([asked], template)[0])


def test_other_spellings_of_arguments_and_reasoning_lose_nothing():
    parts = [
        {"type": "thinking", "thinking": "One."},
        {"type": "reasoning", "value": "Two."},
        {"type": "text", "text": "So."},
    ]
    (found,) = messages_of(
        [{"role": "assistant", "content": parts, "tool_calls": [{"name": "f", "args": {"a": 1}}]}], "it"
    )
    assert found["reasoning_content"] == "One.\nTwo." and found["tool_calls"][0]["function"]["arguments"] == {"a": 1}


def test_a_label_of_zero_is_not_guessed_at(read):
    with pytest.raises(InputError, match="may be a class"):
        read([{"prompt": "Who?", "completion": "A heron.", "label": 0}])


def test_the_last_answers_reasoning_is_missed_though_earlier_reasoning_may_go(read):
    with pytest.raises(InputError, match="`reasoning_content` of message 4"):
        read([[EXCHANGE[0], EXCHANGE[1] | {"reasoning_content": "Hm."}] * 2])
