"""Rewards: the built-in one, and calling any with care."""

import math
import re
from collections.abc import Callable
from copy import deepcopy
from numbers import Real
from typing import Any

from ostro.errors import InputError
from ostro.plugins.loading import describe_failure
from ostro.plugins.registry import built_in

Reward = Callable[[str, dict[str, Any]], Any]


class BadReward(InputError):
    """A reward gave no number that can be learned from."""


@built_in("reward", "exact")
def exact(completion: str, record: dict[str, Any], field: str = "answer", pattern: str | None = None) -> float:
    """Give 1 if the completion, or the last match of `pattern` in it, is the record's answer or one of a list.

    Of a pattern with a group named `answer`, that group is compared.
    """
    if record.get(field) is None:
        raise InputError(f"The record has no {field!r}. Name the answer's field as train.objective.reward.field.")
    matches = re.finditer(pattern, completion) if pattern else ()
    found = [each.groupdict().get("answer") or each[0] for each in matches][-1:] if pattern else [completion]
    answers = record[field] if isinstance(record[field], list) else [record[field]]
    return float(any(each.strip() == str(answer).strip() for each in found for answer in answers))


def rewarded(reward: Reward, completion: str, record: dict[str, Any]) -> float:
    """Call a reward twice, since a run is a function of its recipe only if its rewards are."""
    found = []
    for _ in range(2):
        try:
            value = reward(completion, deepcopy(record))
        except Exception as error:  # of other people's code
            raise BadReward(f"raised {describe_failure(error)}") from None
        value = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
        if not (isinstance(value, Real) and abs(float(value)) < 1e30):
            raise BadReward(f"returned {value!r:.60}, which is no finite number")
        found.append(float(value))
    if found[0] != found[1]:
        raise BadReward(f"does not repeat: it returned {found[0]} and then {found[1]}")
    return found[0]
