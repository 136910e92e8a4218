"""Matches a model's weights with a checkpoint's tensors, by their names alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tidegate.torch._checkpoint import Entry
from tidegate.torch._survey import Weight

# What PEFT, torch.compile and checkpoint_wrapper add to the name of a weight that they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod"
    r"|_checkpoint_wrapped_module)\."
)
# As the first BERT checkpoints spell them.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Match(NamedTuple):
    #: A tied weight has an entry for each of its names that the checkpoint has.
    entries: dict[Weight, list[Entry]]
    #: The start of the model's names that the checkpoint lacks, if it is of a model inside.
    dropped: str
    #: The start of the checkpoint's names that the model lacks, if it is of a model around it.
    added: str


def plain_name(name: str) -> str:
    for old, new in _OLD_NAMES.items():
        if name.endswith(old):
            name = name.removesuffix(old) + new
    return _WRAPPERS.sub("", name)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut it before a component, from ("", name) on."""
    for at in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
        yield name[:at], name[at:]


def _best_prefixes(ours: Iterable[str], theirs: Iterable[str]) -> tuple[str, str]:
    """What to take off the model's names, or put before them, so that most are in the checkpoint.

    A checkpoint is often of the model inside this one, or of one around it.
    """
    ours, theirs = set(ours), set(theirs)
    votes = Counter(
        (head, "") for name in ours for head, rest in _splits(name) if rest in theirs
    ) + Counter(
        ("", head) for name in theirs for head, rest in _splits(name) if head and rest in ours
    )
    ranked = sorted(votes, key=lambda pair: (-votes[pair], pair))
    if len(ranked) > 1 and ranked[0] != ("", "") and votes[ranked[0]] == votes[ranked[1]]:
        first, second = ("".join(pair) for pair in ranked[:2])
        raise ValueError(
            f'the checkpoint and the model match as well at "{first}" as at "{second}". '
            "Save it with the model's own names"
        )
    return ranked[0] if ranked else ("", "")


def _spellings(name: str, dropped: str, added: str) -> Iterator[str]:
    """A head beside the inner model, such as lm_head, loses only the part that they share."""
    for head, rest in reversed(list(_splits(name))):
        if dropped.startswith(head):
            yield added + rest
            if added:
                yield rest
            return


def match_names(weights: Sequence[Weight], entries: Iterable[Entry]) -> Match:
    by_name: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_name[plain_name(entry.name)].append(entry)
    prefixes = _best_prefixes((plain_name(name) for w in weights for name in w.names), by_name)
    found: dict[Weight, list[Entry]] = {}
    for weight in weights:
        for name in weight.names:
            spellings = _spellings(plain_name(name), *prefixes)
            if same := [entry for spelling in spellings for entry in by_name.get(spelling, ())]:
                # A wrapper's own copy and the original have one plain name.
                best = next((entry for entry in same if entry.name == name), same[0])
                found.setdefault(weight, []).append(best)
    return Match(found, *prefixes)
