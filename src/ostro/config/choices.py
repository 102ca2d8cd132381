"""Keys that name a built-in part or a plug-in's: `sine`, or `{name: sine, frequency: 2}` with its options."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo

from ostro.urls import hide

Choice = str | dict[str, Any]
BUILT_IN: dict[str, tuple[str, ...]] = {
    "mlp": (),
    "attention": (),
    "norm": ("layer", "rms", "rms_offset"),
    "block": (),
    "optimizer": ("adamw", "muon"),
    "schedule": ("cosine", "linear", "constant", "wsd", "1-sqrt"),
    "loss": (),
    "callback": (),
    "task": ("perplexity", "wikitext", "wikitext-2", "wikitext-103", "lambada"),
    "reader": ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens"),
    "tracker": (),
    "statistic": ("moments", "histogram", "units", "range", "expert_load", "router_entropy"),
}
WITHOUT_PLUGINS = {"plugins": False}  # a context of validation, in which any other name is a mistake


def name_of(choice: Choice) -> str:
    return choice if isinstance(choice, str) else choice["name"]


def options_of(choice: Choice) -> dict[str, Any]:
    return {} if isinstance(choice, str) else {key: value for key, value in choice.items() if key != "name"}


def is_plugin(kind: str, choice: object) -> bool:
    return isinstance(choice, str | dict) and name_of(choice) not in BUILT_IN[kind]


def check_name(kind: str, choice: Choice, info: ValidationInfo) -> Choice:
    """A plug-in's name and options are checked once its code has been loaded."""
    if isinstance(choice, dict) and not isinstance(choice.get("name"), str):
        raise ValueError("should have a `name` beside its options")
    name = name_of(choice)
    options = options_of(choice)
    if name in BUILT_IN[kind] and options:
        raise ValueError(f"gives options to {name}, which takes none")
    if name not in BUILT_IN[kind] and info.context == WITHOUT_PLUGINS:
        built_in = "".join(f"{each!r}, " for each in BUILT_IN[kind])
        raise ValueError(f"should be {built_in and f'{built_in}or '}a name that a file in `plugins` registers")
    return hide(choice) if options else name


def named(kind: str) -> tuple[Any, ...]:
    """What annotates a key that takes a choice of this kind."""
    examples = Field(examples=list(BUILT_IN[kind]) or None)
    return AfterValidator(lambda choice, info: check_name(kind, choice, info)), examples


MLPChoice = Annotated[Choice, *named("mlp")]
AttentionChoice = Annotated[Choice, *named("attention")]
NormChoice = Annotated[Choice, *named("norm")]
BlockChoice = Annotated[Choice, *named("block")]
OptimizerName = Annotated[str, *named("optimizer")]
ScheduleChoice = Annotated[Choice, *named("schedule")]
LossChoice = Annotated[Choice, *named("loss")]
CallbackChoice = Annotated[Choice, *named("callback")]
ReaderChoice = Annotated[Choice, *named("reader")]
TrackerChoice = Annotated[Choice, *named("tracker")]
