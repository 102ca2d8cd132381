"""A few runs that between them have every pair of features: a greedy, seeded covering array."""

import random
from itertools import combinations, product

CANDIDATES = 20  # runs drawn for each that is kept


def all_pairs(features):
    return [frozenset(pair) for one, other in combinations(features.values(), 2) for pair in product(one, other)]


def pairs_of(run):
    return set(map(frozenset, combinations(run, 2)))


def is_allowed(choices, refused):
    return not any(set(line) <= set(choices) for line in refused)


def completed(choices, features, refused, order):
    """A run that has these choices, with the first that `order` gives of each other kind that leads to one."""
    if not is_allowed(choices, refused):
        return None
    kind = next((kind for kind in features.values() if not kind.keys() & set(choices)), None)
    if kind is None:
        return tuple(choice for kind in features.values() for choice in kind if choice in choices)
    tries = (completed([*choices, choice], features, refused, order) for choice in order(choices, list(kind)))
    return next(filter(None, tries), None)


def covering(features, refused, costly, seed=0):
    """The runs, and the pairs that no run can have."""
    draw, wanted, runs, impossible = random.Random(seed), dict.fromkeys(all_pairs(features)), [], []
    wanted = dict.fromkeys(sorted(wanted, key=costly.isdisjoint))  # which then cover much of the rest

    def most_new_pairs_first(choices, kind):
        draw.shuffle(kind)
        return sorted(kind, key=lambda new: (new in costly, -sum(frozenset((new, old)) in wanted for old in choices)))

    while wanted:
        pair = next(iter(wanted))
        if not completed(sorted(pair), features, refused, most_new_pairs_first):
            impossible.append(pair)
            del wanted[pair]
            continue
        drawn = [completed(sorted(pair), features, refused, most_new_pairs_first) for _ in range(CANDIDATES)]
        runs.append(max(drawn, key=lambda run: len(pairs_of(run) & wanted.keys())))
        for each in pairs_of(runs[-1]):
            wanted.pop(each, None)
    return runs, impossible
