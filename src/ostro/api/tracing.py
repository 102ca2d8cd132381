"""`trace`: the steps that trained on a text."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from ostro.analysis.tracing import RunSegment, Search, Trace, TracedText
from ostro.config.data import Source
from ostro.data.batches import TrainingBatches
from ostro.data.listing import some_of
from ostro.data.locate import locate
from ostro.data.readers import Reader
from ostro.data.streams import flaw
from ostro.errors import InputError, OstroError
from ostro.plugins import loading
from ostro.progress import LogReporter
from ostro.runs.folder import RunFolder
from ostro.runs.lineage import lineage_of
from ostro.setup.trusting import plugins_for

PathLike = str | os.PathLike[str]


def trace(
    run: PathLike,
    text: str | Sequence[str] | None = None,
    *,
    file: PathLike | None = None,
    field: str | None = None,
    limit: int = 10_000,
    trust_code: bool = False,
) -> Trace:
    """Every step that trained on a text, in a run and in those that it was forked from.

    Give a `text` or several, or a `file` of them, such as a benchmark, with the `field` that holds them. Of each text
    the earliest `limit` matches are listed, and all are counted.
    """
    if limit < 1:
        raise InputError(f"The limit is the number of matches to list for each text, at least 1 and not {limit}.")
    folder = RunFolder.existing(os.fspath(run))
    items = _items(text, file, field)
    segments, gaps = _segments(folder, trust_code)
    search = Search([item.text for item in items], limit)
    search.run(segments)
    items = [
        replace(
            item,
            documents=len(found.documents),
            matches=found.count,
            first_step=found.first_step,
            first_whole_step=found.first_whole_step,
        )
        for item, found in zip(items, search.findings)
    ]
    distinct = {document for found in search.findings for document in found.documents}
    documents = sorted(distinct, key=lambda document: (document.file, document.record or 0))
    by_file = groupby((document for document in documents if document.record), lambda document: document.file)
    return Trace(
        run=str(folder.path),
        matches=[match for found in search.findings for match in found.earliest()],
        items=items,
        documents=documents,
        exclude=[{"file": name, "record": [document.record for document in each]} for name, each in by_file],
        last_step=segments[-1].last_step,
        complete=not gaps,
        notes=[*gaps, *_notes(folder, search)],
    )


def _items(text: str | Sequence[str] | None, file: PathLike | None, field: str | None) -> list[TracedText]:
    if (text is None) == (file is None):
        raise InputError("Give either --text, or a --file of texts.")
    if file is not None:
        return _items_in(Source(path=os.fspath(file), field=field, split_by="line"))
    if field:
        raise InputError("--field names the field of a --file that holds the texts. With --text, leave it out.")
    texts = [text] if isinstance(text, str) else list(text or ())
    if not texts or not all(isinstance(each, str) and each.strip() for each in texts):
        raise InputError("The text to trace is blank.")
    if problem := next(filter(None, (flaw(each, raw=False) for each in texts)), None):
        raise InputError(f"The text to trace is not valid Unicode at character {problem[0] + 1}. Give it as UTF-8.")
    return list(map(TracedText, texts))


def _items_in(source: Source) -> list[TracedText]:
    files = locate(source, LogReporter(), "test")
    if source.field and all(file.format == "text" for file in files):
        raise InputError(f"{source.location} is read as plain text, with a text on each line. It has no --field.")
    items = [
        TracedText(text, file.name, record)
        for file in files
        for record, parts in Reader(file, source)
        if (text := "".join(parts).strip())
    ]
    if not items:
        raise InputError(f"There is no text in {source.location}.")
    return items


def _segments(run: RunFolder, trust_code: bool) -> tuple[list[RunSegment], list[str]]:
    """The oldest first, and what could not be searched."""
    last = max([run.last_step(), *(checkpoint.step for checkpoint in run.checkpoints.all())])
    own = RunSegment(str(run.path), _batches(run, trust_code), last, run.metrics.at)
    lineage = lineage_of(run)
    segments = []
    gaps = []
    if lost := lineage.lost:
        gaps.append(
            f"Steps 1 to {lost['step']:,} were not searched: {lost['run']} has been moved, removed or replaced."
        )
    for each in lineage.ancestors:
        if (first := each.run.timeline.origin.step + 1) <= each.step:
            try:
                batches = _batches(each.run, trust_code)
                segments.append(RunSegment(str(each.run.path), batches, each.step, each.metrics_at))
            except OstroError as error:
                gaps.append(f"Steps {first:,} to {each.step:,}, of {each.run.path}, were not searched. {error}")
    return [*segments, own], gaps


class _OnlyProgress(LogReporter):
    def note(self, text: str) -> None:
        """How the files are read was told when each run began."""


def _batches(run: RunFolder, trust_code: bool) -> TrainingBatches:
    with loading.loaded(plugins_for(run, trust_code, ["reader"])):
        return run.batches(_OnlyProgress())


def _notes(run: RunFolder, search: Search) -> Iterator[str]:
    if start := run.recipe.model.start_from:
        yield f"The weights began as those of {start}. What they were trained on before that was not searched."
    if common := sum(1 for each in search.findings if each.count > search.limit):
        yield f"Of {common:,} text(s), only {search.limit:,} matches are listed. For more, raise --limit."
    if without_table := {each.file for found in search.findings for each in found.documents if not each.record}:
        yield (
            f"There is no table of documents in {some_of(sorted(without_table))}, so `exclude` leaves out the matches "
            "there. Only `record: all` can exclude them."
        )
    if search.with_unknown:
        yield (
            f"{len(search.with_unknown):,} text(s) have characters that the tokenizer does not know, which match any "
            "others that it does not know."
        )
    for name, step in search.unrecorded.items():
        yield f"{name} has lost the metrics of step {step:,}. Steps without them are taken not to have been skipped."
