"""A run's tokenizer beside the one that its weights were trained with: new tokens, and the chat template."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ostro.config.data import TokenizerSection
from ostro.config.fields import is_plugin
from ostro.config.recipe import Recipe
from ostro.data.chat.encoding import template_ends
from ostro.data.corpus import Corpus
from ostro.data.tokenizer import (
    CHAT,
    Tokenizer,
    apply_changes,
    backend_of,
    has_tokenizer,
    is_template_file,
    named_templates,
)
from ostro.errors import InputError
from ostro.hub import is_hub_id, pin
from ostro.runs.folder import RunFolder
from ostro.setup.models import Model, open_model
from ostro.setup.resolving import find_tokenizer, same_tokenizer, start_with_tokenizer
from ostro.specs import spec_of

log = logging.getLogger("ostro")
UNTRAINED = 0.01  # of the usual norm of an embedding


def starting_tokenizer(recipe: Recipe, parent: RunFolder | None) -> tuple[Recipe, Tokenizer]:
    """Return a new run's recipe and tokenizer. A fork changes a copy of its parent's, and lists its new tokens too."""
    section = _pinned(recipe.tokenizer, parent)
    if parent is None:
        recipe = recipe.with_values({"tokenizer": section.plain()})
        return recipe, find_tokenizer(recipe)
    _require_same_origin(recipe, parent)
    theirs = parent.recipe.tokenizer
    section = section.model_copy(update={"add_tokens": list(dict.fromkeys(theirs.add_tokens + section.add_tokens))})
    tokenizer = RunFolder(parent.path).tokenizer
    apply_changes(tokenizer, section.without_template() if _is_known(section, theirs) else section)
    template = section.chat_template or theirs.chat_template
    return recipe.with_values({"tokenizer": section.plain() | {"chat_template": template}}), tokenizer


def resumed_tokenizer(recipe: Recipe, run: RunFolder) -> tuple[Recipe, Tokenizer]:
    """Check a resume's tokenizer settings, and return the run's own copy, whatever has become of the original."""
    _require_same_origin(recipe, run)
    section = _pinned(recipe.tokenizer, run)
    theirs = run.recipe.tokenizer
    inherits = recipe.fork and set(section.add_tokens) <= set(theirs.add_tokens)
    if recipe.pins.tokenizer or (recipe.fork and not section.chat_template):  # the recipe names none of its own
        is_same = section.chat_template in (None, theirs.chat_template)
        section = section.model_copy(update={"chat_template": theirs.chat_template})
    elif section.chat_template:
        is_same = _is_known(section, theirs) or named_templates(section) == run.tokenizer.chat_templates
    else:
        is_same = not theirs.chat_template
    if not is_same or not (inherits or section.add_tokens == theirs.add_tokens):
        raise InputError(
            f"tokenizer.{'add_tokens' if is_same else 'chat_template'} is not as it was when {run.path} began. Undo "
            f"that, or choose a new run_dir: with fork.from={run.path} it goes on from here."
        )
    return recipe.with_values({"tokenizer": section.plain() | {"add_tokens": theirs.add_tokens}}), run.tokenizer


def _require_same_origin(recipe: Recipe, earlier: RunFolder) -> None:
    as_it_was = {"add_tokens": earlier.recipe.tokenizer.add_tokens, "chat_template": None}
    if not same_tokenizer(recipe.with_values({"tokenizer": recipe.tokenizer.plain() | as_it_was}), earlier):
        raise InputError(
            f"The recipe's tokenizer is not the one that {earlier.path} was trained with. "
            f"Set tokenizer={earlier.path / 'tokenizer'}, or begin a new run in another run_dir."
        )


def _pinned(section: TokenizerSection, earlier: RunFolder | None) -> TokenizerSection:
    name = section.template_location
    if not name or is_template_file(name):
        return section
    before = earlier.recipe.tokenizer.chat_template if earlier else None
    return section.model_copy(update={"chat_template": pin(name, "chat template", before)})


def _is_known(section: TokenizerSection, theirs: TokenizerSection) -> bool:
    """Tell whether a section names the earlier run's chat template, with no local file that may have been edited."""
    name = section.template_location
    return section.chat_template == theirs.chat_template and (not name or is_hub_id(name) or not Path(name).exists())


def growth(recipe: Recipe, corpus: Corpus, parent: RunFolder | None) -> dict[str, Any]:
    """Return the metadata of a vocabulary that grows: by id, each new token with the pieces that spelled it."""
    section, tokenizer, untrained = recipe.tokenizer, corpus.tokenizer, set[int]()
    start = start_with_tokenizer(recipe)
    if parent:
        rows = parent.recipe.model.vocab_size
        old = parent.tokenizer.backend
    elif start:
        model = open_model(recipe.model.start_from or "", checked=True, implementation=recipe.model.implementation)
        rows, untrained = model.architecture.vocab_size, _untrained(corpus, model)
        old = backend_of(start) if (section.add_tokens or section.path) and has_tokenizer(start) else None
    else:
        return {}
    ours = {text: index for text, index in tokenizer.backend.get_vocab().items() if index < tokenizer.size}
    known = old.get_vocab() if old else ours.keys() - section.add_tokens
    new = {index for text, index in ours.items() if text not in known or index >= rows} | untrained
    if not new and recipe.model.vocab_size == rows:
        return {}
    if not old and (ordinary := len(new - tokenizer.backend.get_added_tokens_decoder().keys())):
        raise InputError(f"The tokenizer has {ordinary:,} tokens that the model has not. Use the model's own.")
    if parent and recipe.model.vocab_size > rows and is_plugin("optimizer", recipe.optim.name):
        raise InputError(f"The state of the optimizer {recipe.optim.name} cannot grow. Use model.from for its weights.")
    log.info(
        "%d token(s) are new or untrained, and the vocabulary has %s rows.", len(new), f"{recipe.model.vocab_size:,}"
    )

    def pieces(index: int) -> list[int]:
        speller = old if old and index not in untrained else tokenizer.text_backend
        spelled = speller.encode(tokenizer.decode([index]), add_special_tokens=False).ids
        return [piece for piece in spelled if piece not in new and piece < rows]

    return {"new_tokens": {str(index): pieces(index) for index in sorted(new)}}


def note_chat_settings(corpus: Corpus) -> None:
    """Record how the training conversations were read, for evaluation and generation, and where exports stop."""
    tokenizer = corpus.tokenizer
    for source in (each for each in corpus.train if each.chat and tokenizer.chat_templates):
        assert source.chat
        ends = source.ends or list(map(tokenizer.backend.id_to_token, template_ends(source.chat)))
        kept = tokenizer.settings.get(CHAT, {})
        tokenizer.settings[CHAT] = kept | {
            "ends": sorted({*kept.get("ends", ()), *ends}),
            "options": kept.get("options", {}) | (source.source.template_options or {}),
            "special": sorted({*kept.get("special", ()), *source.chat.special}),
            "date": source.chat.template.date and str(source.chat.template.date),
        }


def _untrained(corpus: Corpus, start: Model) -> set[int]:
    """Find the special tokens of the conversations whose embeddings are all but zero, as in Llama 3's base models."""
    tokenizer, size = corpus.tokenizer, start.architecture.vocab_size
    used = {
        int(token)
        for each in corpus.train
        if each.chat
        for token in np.unique(each.stream.read(0, min(each.stream.size, 2**22)))
    }
    special = [index for index in used.intersection(tokenizer.backend.get_added_tokens_decoder()) if index < size]
    if not special:
        return set()
    read = partial(start.weights, spec_of(start.architecture).vocabulary_parameters()[0])
    usual = read(range(min(size, 1024))).float().norm(dim=1).median()
    return {index for index in special if read(range(index, index + 1)).float().norm() < UNTRAINED * usual}
