"""Warnings and notes on a new run's data, once it is tokenized."""

import logging
from collections import Counter

from ostro.data.corpus import Corpus, Tokenized
from ostro.data.packing import Packing
from ostro.data.sources import File, stem_of
from ostro.data.tokens import FileSpan, TokenStream
from ostro.errors import InputError
from ostro.progress import note

log = logging.getLogger("ostro")
MAX_TOO_LONG = 0.01  # of the conversations, which may be left out unasked
_SAMPLES = 16  # of each source, in which spelled special tokens are counted
_SAMPLE_TOKENS = 2048
_MIN_SPELLED_SHARE = 1 / 5000  # of the sampled tokens, for a warning


def check_corpus(corpus: Corpus) -> None:
    for source in (*corpus.train, *corpus.validation_sources):
        for remark in source.remarks:
            log.warning("%s, in %s. Another tokenizer.chat_template may suit it better.", remark, source.name)
        if source.chat and source.empty:
            note(f"{source.empty:,} conversation(s) of {source.name} have no wanted answer, and are left out.")
        if source.source.chat is True and not source.ends:
            raise InputError(
                f"No special token ends the targets of {source.name}, so the model could not learn to stop. Put one "
                "within the chat template's `generation` blocks."
            )
        _refuse_twins(source)
        _refuse_unused_options(source)
        _warn_of_spelled_tokens(source, corpus)
    _check_packing(corpus)


def _refuse_twins(source: Tokenized) -> None:
    """Refuse a text that would be read twice: under one name in two formats, as a download and its conversion."""
    alike: dict[object, list[File]] = {}
    for file in source.files:
        alike.setdefault(stem_of(file), []).append(file)
    parts: dict[str, list[FileSpan]] = {}
    for part in source.stream.parts:
        parts.setdefault(part.origin, []).append(part)
    for files in alike.values():
        streams = {file.name: TokenStream(parts[file.name]) for file in files if files[1:] and file.name in parts}
        first: dict[object, str] = {}
        for name, stream in streams.items():
            samples = [int(stream.read(at, 1)[0]) for at in range(0, stream.size, 1 + stream.size // _SAMPLE_TOKENS)]
            if (twin := first.setdefault((stream.size, *samples), name)) != name:
                raise InputError(f"{twin} and {name} hold one text in two formats. Choose one, with a pattern.")


def _refuse_unused_options(source: Tokenized) -> None:
    for name in source.source.template_options or ():
        if source.chat and not source.chat.template.reads(name, {}):
            raise InputError(
                f"The chat template does not use {name!r}. Take it out of the `template_options` of {source.name}."
            )


def _warn_of_spelled_tokens(source: Tokenized, corpus: Corpus) -> None:
    """Warn if a source often spells special tokens as plain text.

    Decoding leaves out the special tokens that were read as such, so any that it gives were text.
    """
    stream = source.stream
    tokenizer = corpus.tokenizer
    if all(file.format == "tokens" for file in source.files):
        return
    stride = max(_SAMPLE_TOKENS, stream.size // _SAMPLES)
    samples = [stream.read(at, min(_SAMPLE_TOKENS, stream.size - at)) for at in range(0, stream.size, stride)]
    texts = (tokenizer.backend.decode(each[each < tokenizer.size].tolist(), True) for each in samples)
    found = Counter(token for text in texts for token in tokenizer.special_pattern.findall(text))
    sampled = sum(map(len, samples))
    if found.total() >= max(3, sampled * _MIN_SPELLED_SHARE) and source.source.special_tokens is None:
        log.warning(
            "%s spells special tokens, such as %s, %d times in a sample of %s tokens. They are trained on as text, "
            "in pieces. Set the source's `special_tokens` to true to read them as such, or to false to keep them so.",
            *(source.name, found.most_common(1)[0][0], found.total(), f"{sampled:,}"),
        )


def _check_packing(corpus: Corpus) -> None:
    data = corpus.data
    for source in corpus.train:
        if packing := source.packing:
            _tell_of_long_documents(source.name, source.stream, packing, source.source.on_error == "stop")
            if not source.source.by_record:
                note(f"{source.name}: packed into {packing.sequences:,} sequences, {packing.fill:.1%} full.")
            if any(part.delimiter is not None and not part.delimiter_ends for part in source.stream.parts):
                log.warning(
                    "llm.c's documents have their delimiter before them, so packed ones never predict it, and the "
                    "model will not learn to stop from %s. Set data.pack=stream.",
                    source.name,
                )
    for name, stream in corpus.validation.items():
        if data.packs(stream.records_are or stream.is_chat):
            packing = Packing(stream, data.seq_len)
            _tell_of_long_documents(f"the validation set {name}", stream, packing, stops=False)


def _tell_of_long_documents(name: str, stream: TokenStream, packing: Packing, stops: bool) -> None:
    if not len(packing.too_long):
        if not packing.sequences:
            raise InputError(f"No document of {name} has two tokens, so none has a target. Set data.pack=stream.")
        return
    part, span = next(stream.stretches(int(packing.too_long[0]), 1))
    record = part.record_at(span.start)
    count = f"{len(packing.too_long):,} of the {packing.documents:,}"
    first = f"{part.origin}, record {record}" if record else part.origin
    details = f"the first is in {first}; data.seq_len={packing.longest - 1} would hold the longest"
    kind = stream.records_are or "conversations"
    if not stream.is_chat:
        note(f"{count} documents of {name} are too long for a sequence, and are cut into pieces ({details}).")
    elif not packing.sequences and stream.records_are:
        raise InputError(f"All the {kind} of {name} are too long ({details}). Raise data.seq_len.")
    elif not packing.sequences:
        raise InputError(
            f"Every conversation of {name} is too long for a sequence ({details}). Raise data.seq_len, or set "
            "data.pack=stream, which cuts them."
        )
    elif stops and len(packing.too_long) > MAX_TOO_LONG * packing.documents:
        raise InputError(
            f"{count} {kind} of {name} are too long for a sequence ({details}). Raise data.seq_len, or leave them "
            "out with the source's `on_error: skip`."
        )
    else:
        log.warning("%s %s of %s are too long for a sequence, and are left out (%s).", count, kind, name, details)
