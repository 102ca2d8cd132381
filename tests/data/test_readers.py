import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tarfile
import tracemalloc
import zipfile

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest

from ostro.api import InputError
from ostro.config.data import Source
from ostro.data.formats import zstd
from ostro.data.readers import Reader
from ostro.data.sources import locate


def texts_of(path, **options):
    source = Source(path=str(path), **options)
    return ["".join(parts) for file in locate(source) for _, parts in Reader(file, source)]


@pytest.fixture
def read(tmp_path):
    def from_content(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return texts_of(tmp_path / name, **options)

    return from_content


def as_table(texts, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    return file.getvalue().encode()


def as_columns(texts, open_writer):
    table, sink = pyarrow.table({"n": range(len(texts)), "text": texts}), io.BytesIO()
    with open_writer(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


WRITERS = {
    "a.jsonl": lambda texts: "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts).encode(),
    "lines.json": lambda texts: "\n".join(json.dumps({"url": "u", "text": t}) for t in texts).encode(),
    "array.json": lambda texts: json.dumps([{"text": t} for t in texts], indent=1).encode(),
    "strings.json": lambda texts: json.dumps(texts).encode(),
    "a.csv": lambda texts: as_table(texts, ","),
    "semicolons.CSV": lambda texts: as_table(texts, ";"),
    "a.tsv": lambda texts: as_table(texts, "\t"),
    "a.parquet": lambda texts: as_columns(texts, pyarrow.parquet.ParquetWriter),
    "file.arrow": lambda texts: as_columns(texts, pyarrow.ipc.new_file),
    "stream.arrow": lambda texts: as_columns(texts, pyarrow.ipc.new_stream),
}
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_documents(read, name, monkeypatch):
    monkeypatch.setattr("ostro.data.readers.text.PART", 64)  # so that values straddle reads
    for seed in range(5):
        draw = random.Random(seed)
        signs = ["a", " ", "\n", '"', ",", ";", "\t", "é", "\u2028", "\x85", "🙂", "\\", "]", "{", "text"]
        texts = ["x" + "".join(draw.choices(signs, k=draw.randrange(80))) for _ in range(draw.randint(1, 30))]
        assert read(name, WRITERS[name](texts)) == texts


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_whole_or_refused(read, suffix):
    texts = [str(random.Random(n).random()) for n in range(2000)]
    packed = COMPRESSORS[suffix](WRITERS["a.jsonl"](texts))
    assert read(f"a.jsonl{suffix}", packed + packed) == texts + texts
    with pytest.raises(InputError, match=rf"cut\.jsonl{suffix}, line \d+.*cut off"):
        read(f"cut.jsonl{suffix}", packed[: len(packed) // 2])


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", '\ufeff{"text": "café"}\r\n\r\n{"TEXT": "two"}', {}),
        ("mes données.JSONL", '{"Text": "café"}\n{"Text": "two"}\n'.encode("utf-16"), {}),
        ("a.jsonl", '{"id": "1", "body": "café"}\n{"body": ""}\n{"body": "two"}', {}),
        ("a.jsonl", '{\n "text": "café"\n}\n{\n "text": "two"\n}\n', {}),
        ("a [1].jsonl", '{"a": "x", "b": "café"}\n{"a": "x", "b": "two"}', {"field": "B"}),
        ("part-0", '{ "text": "café" }\n{ "text": "two" }', {}),
        ("part-0", '\ufeff\n{"text": "café"}\r\n{"text": "two"}', {}),
        ("part-0", '{"text": "café"}\n{"text": "two"}'.encode("utf-16"), {}),
        ("part-0", '[\n {"text": "café"},\n {"text": "two"}\n]', {}),
        ("part-0", '[ {"text": "café"}, {"text": "two"} ]', {}),
        ("a.csv", "My export, March\r\n\r\nid; Text \r\n1;café\r\n;\r\n2;two\r\n", {}),
        ("a.csv", "text\ncafé\ntwo\n".encode("cp1252"), {"encoding": "cp1252"}),
        ("a.csv", 'id, text\n1, "café"\nid, text\n2, two\n', {}),
        ("a.csv", "id ,story ,\n1,café,\n2,two,\n", {}),
        ("a.csv", "id,story\n1,café\n2,two\n", {}),
        ("a.txt", "café\r\n\r\ntwo\r\n".encode("utf-16"), {"split_by": "line"}),
        ("a.txt", "\n\ncafé\n \n\ntwo", {"split_by": "paragraph"}),
    ],
)
def test_ordinary_files_read_like_clean_ones(read, name, content, options):
    assert read(name, content, **options) == ["café", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: not JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"other": "b"}', "line 3: no field 'text' among 'other'"),
        ("a.jsonl", '{"text": null}', "line 1: the field 'text' is null"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: half of a surrogate"),
        (
            "a.jsonl",
            '{"title": "a", "body": "b"}',
            "line 1: no field is plainly the text. The fields are 'title', 'body'",
        ),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not JSON, or cut off"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.json", '[{"text": "a"}]\n{"text": "b"}\n', "has records after its array"),
        ("a.jsonl", '{"title": "a"}\n{"title": "b", "text": "c"}', "line 2: the fields are 'title', 'text'"),
        ("a.json", '{"version": "1", "data": [{"text": "a"}]}', "line 1: no field is plainly the text"),
        ("a.json", '[{"text": "a"},\n{"text": "\\ud83d"}]', "item 2: half of a surrogate"),
        ("a.json", '[{"text": "a"},\n{"text": "b"},\n]', "line 3: not JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "caf\xe9"}]', "line 2: the byte 0xe9"),
        ("a.jsonl", '{"data": {"text": "a"}, "kind": "b"}', "The fields are 'data.text', 'kind'"),
        ("a.jsonl", '{"id": 1, "category": "sport"}', "no field is plainly the text"),
        ("a.csv", "id,score\n1,0.5\n", "The fields are 'id', 'score'"),
        ("a.csv", "id,measured\n1,1.5e-3\n2,NaN\n3,2024-01-02T03:04:05Z\n", "The fields are 'id', 'measured'"),
        ("part-0", '// exported\n{"text": "a"}', "has JSON from its second line on"),
        ("a.txt", '{"text": "a"}\n{"text": "b"}', "begins like JSON Lines"),
        ("a.txt.gz", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("a.bin", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("shard.00000.mds", "\0", "MosaicML Streaming"),
        ("a.csv", "text,label\nHello, world,\n", "line 2: 3 cells"),
        ("a.txt", b"fine\ncaf\xe9", "line 2: the byte 0xe9"),
        ("a.txt", "no mark".encode("utf-16-le"), "line 1: a NUL byte"),
        ("a.csv", "id,text\n1,one, two\n", "line 2: 3 cells"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', "line 3: a quote"),
        ("a.csv", "first row\nsecond row\n", "line 1: no field is plainly the text"),
        ("a.parquet", "not parquet", "is damaged"),
    ],
)
def test_what_is_broken_gets_the_file_the_line_and_the_cause(read, name, content, message):
    with pytest.raises(InputError) as caught:
        read(name, content)
    assert name in str(caught.value) and message in str(caught.value), caught.value


def test_a_record_beyond_the_limit_is_refused_but_a_text_file_has_none(read, monkeypatch):
    monkeypatch.setattr("ostro.data.readers.records.MAX_RECORD", 100)
    with pytest.raises(InputError, match="line 1: a record may have 100"):
        read("a.jsonl", json.dumps({"text": "a" * 200}))
    assert read("a.txt", "a" * 200) == ["a" * 200]


def test_a_folder_is_read_in_order_of_path_without_what_is_no_data(tmp_path):
    for name, content in {"b/1.txt": "3", "a.txt": "1", "ab.jsonl": '"2"', "empty.csv": "", ".x.txt": "-"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    (tmp_path / "README.md").write_text("about")
    assert texts_of(tmp_path) == ["1", "2", "3"]
    assert texts_of(tmp_path / "**/*.txt") == ["1", "3"]


def test_a_cell_that_spells_text_is_not_the_header(read):
    assert read("a.csv", "id,type,content\n1,html,one\n2,text,two\n") == ["one", "two"]


def test_quotes_that_are_just_text(read):
    content = 'id\ttext\n1\t"Come here\n2\tshe said"\n'
    with pytest.raises(InputError, match=r"line 2.*`quoted`"):
        read("a.tsv", content)
    assert read("a.tsv", content, quoted=False) == ['"Come here', 'she said"']


def test_a_glob_takes_data_of_any_name_but_not_what_lies_beside_it(tmp_path):
    (tmp_path / "part-0.gz").write_bytes(gzip.compress(b'{"text": "one"}\n'))
    assert texts_of(tmp_path / "*") == ["one"]
    (tmp_path / "part-0.gz").rename(tmp_path / "a.jsonl.gz")
    (tmp_path / "SHA256SUMS").write_text("0123")
    assert texts_of(tmp_path / "*") == ["one"]


def test_text_that_begins_with_a_brace_is_text(read):
    assert read("notes", "{ a set }\nand more") == ["{ a set }\nand more"]


def test_zstd_with_the_longest_window(read):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    packed = packer.compress(b'{"text": "one"}\n') + packer.flush()
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.decompress(packed)
    assert read("a.jsonl.zst", packed) == ["one"]


def write_rows(path, rows):
    table = pyarrow.Table.from_pylist(rows)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    elif path.suffix == ".arrow":
        with pyarrow.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
def test_a_nested_field(tmp_path, name):
    rows = [{"text": "outer", "data": {"n": 1, "text": text}} for text in ("one", "two")]
    path = write_rows(tmp_path / name, [*rows, {"text": "outer", "data": None}])
    assert texts_of(path, field="data.text", on_error="skip") == ["one", "two"]
    with pytest.raises(InputError, match=r"'data\.n', 'data\.text'"):
        texts_of(path, field="data.body")
    with pytest.raises(InputError, match=r"holds 'data\.n', 'data\.text'"):
        texts_of(path, field="data")
    assert texts_of(write_rows(path, [{"data.text": "dotted"}]), field="data.text") == ["dotted"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
@pytest.mark.parametrize("documents", [["one", "two"], [1, 2], {"body": "one"}])
def test_a_label_beside_a_list_or_an_object_is_not_the_text(tmp_path, name, documents):
    with pytest.raises(InputError, match=r"The fields are 'turns.*', 'mood'"):
        texts_of(write_rows(tmp_path / name, [{"turns": documents, "mood": "calm"}]))
    assert texts_of(write_rows(tmp_path / name, [{"turns": 2, "story": "one"}])) == ["one"]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "zip", "tar", "tar.gz"])
def test_an_archive_is_named_as_what_it_is(tmp_path, name):
    (inner := tmp_path / "inner.txt").write_text("one")
    (folder := tmp_path / "data").mkdir()
    if "zip" in name:
        with zipfile.ZipFile(folder / name, "w") as archive:
            archive.write(inner)
    else:
        with tarfile.open(folder / name, "w:gz" if name.endswith("gz") else "w") as archive:
            archive.add(inner)
    for path in [folder / name, folder] if name.startswith("a.") else [folder / name]:
        with pytest.raises(InputError, match=f"{name} is a (zip|tar) archive. Unpack it"):
            texts_of(path, on_error="skip")


def test_a_json_array_is_read_in_bounded_memory(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 2000}] * 400, indent=1))
    source = Source(path=str(tmp_path / "a.json"))
    (file,) = locate(source)
    tracemalloc.start()
    count = sum(1 for _ in Reader(file, source))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400 and peak < file.size / 8
