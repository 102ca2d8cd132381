"""What is told of a new run's data once it is tokenized."""

import logging

from ostro.config.data import DataSection
from ostro.data.corpus import Corpus
from ostro.data.packing import Packing
from ostro.data.reporter import Reporter
from ostro.data.tokens import TokenStream
from ostro.errors import InputError

log = logging.getLogger("ostro")


def check_packing(corpus: Corpus, data: DataSection, reporter: Reporter) -> None:
    for source in corpus.train:
        if packing := source.packing:
            _tell_of_long_documents(source.name, source.stream, packing, reporter)
            reporter.note(f"{source.name}: packed into {packing.sequences:,} sequences, {packing.fill:.1%} full.")
    for name, stream in corpus.validation.items():
        if data.packs(stream.is_chat):
            _tell_of_long_documents(f"the validation set {name}", stream, Packing(stream, data.seq_len), reporter)


def _tell_of_long_documents(name: str, stream: TokenStream, packing: Packing, reporter: Reporter) -> None:
    if not len(packing.too_long):
        if not packing.sequences:
            raise InputError(f"No document of {name} has two tokens, so none has a target. Set data.pack=stream.")
        return
    part, span = next(stream.stretches(int(packing.too_long[0]), 1))
    record = part.record_at(span.start)
    count = f"{len(packing.too_long):,} of the {packing.documents:,}"
    facts = f"the first is in {part.origin}{f', record {record}' if record else ''}"
    facts += f"; data.seq_len={packing.longest - 1} would hold the longest"
    if not stream.is_chat:
        reporter.note(f"{count} documents of {name} are too long for a sequence, and are cut into pieces ({facts}).")
    elif packing.sequences:
        log.warning("%s conversations of %s are too long for a sequence, and are left out (%s).", count, name, facts)
    else:
        raise InputError(
            f"Every conversation of {name} is too long for a sequence ({facts}). Raise data.seq_len, or set "
            "data.pack=stream, which cuts them."
        )
