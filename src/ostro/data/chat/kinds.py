"""Settles which sources are conversations, and the date that their template is told, for the resolved recipe."""

from collections.abc import Sequence

from ostro.config.data import DataSection, Source
from ostro.data.chat.template import ChatTemplate
from ostro.data.readers.conversations import with_kind
from ostro.data.reporter import Reporter
from ostro.data.sources import SourceFiles
from ostro.data.tokenizer import Tokenizer


def with_kinds(
    data: DataSection,
    files: SourceFiles,
    tokenizer: Tokenizer,
    reporter: Reporter,
    uses: Sequence[str] = ("train", "validation"),
) -> DataSection:
    found = {use: [with_kind(*pair, reporter) for pair in zip(getattr(data, use), getattr(files, use))] for use in uses}
    data = data.model_copy(update=found)
    has_chats = any(source.chat for source in (*data.train, *data.validation))
    if has_chats and data.chat_date is None and (date := ChatTemplate(tokenizer).date):
        reporter.note(f"The chat template tells the date. The run keeps {date}, as data.chat_date.")
        return data.model_copy(update={"chat_date": date})
    return data


def kinds_as_before(data: DataSection, earlier: DataSection) -> DataSection:
    """For a resume, whose training files are compared with the run's, and may have moved."""

    def kept(source: Source, others: list[Source]) -> Source:
        was_chat = source.chat is None and any(other.chat for other in others)
        return source.model_copy(update={"chat": True}) if was_chat else source

    train = [kept(source, earlier.train[index : index + 1]) for index, source in enumerate(data.train)]
    validation = []
    for source in data.validation:
        same = [old for old in earlier.validation if (old.location, old.field) == (source.location, source.field)]
        validation.append(kept(source, same))
    return data.model_copy(
        update={"train": train, "validation": validation, "chat_date": data.chat_date or earlier.chat_date}
    )
