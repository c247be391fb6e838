"""What keys mean: the loss, the learning rate, or a statistic of some layer's output, gradient or weight.

A run folder holds only names and numbers, so this goes by the names that `probe` and `watch_optimizer` give, and by
those that people commonly choose.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from jaxlog_tracking.health.findings import quoted
from jaxlog_tracking.health.layers import find_layers
from jaxlog_tracking.order import Stage, stage_named

Role: TypeAlias = Literal["act", "unknown", "loss", "act_grads", "grads", "updates", "params"]

_ROLES: dict[Stage, Role] = {
    Stage.FORWARD: "act",
    Stage.GRADIENTS_OF_OUTPUTS: "act_grads",
    Stage.GRADIENTS: "grads",
    Stage.UPDATES: "updates",
    Stage.PARAMETERS: "params",
}
# In the order in which a training step computes them.
NOUNS: dict[Role, str] = {
    "act": "output",
    "unknown": "size",
    "loss": "loss",
    "act_grads": "gradient",
    "grads": "gradient",
    "updates": "update",
    "params": "size",
}
GRADIENTS = ("act_grads", "grads")
# The statistics that tell a tensor's size, the best first.
SIZES = ("rms", "norm", "std", "max_abs", "zero_fraction")
_STATISTICS = {*SIZES, "ratio", "mean", "nonfinite_fraction", "histogram", "log_histogram"}
_STATISTICS |= {"max", "min", "sum", "last", "median", "checksum"}
_BIAS = re.compile(r"(?i).*(bias|offset|beta).*|b_?[a-z]?[0-9]*|.*_b")


def _norm_of(name: str, short: str) -> re.Pattern[str]:
    return re.compile(
        rf"(.*[/_])?({name}([/_.](global_|total_|l2_?)?norm|_l2)|(l2|norm)_{name}|{short}_?norm)"
    )


# The keys that describe a whole run, and not one of its layers.
Gauge: TypeAlias = Literal["loss", "eval_loss", "return", "learning_rate", "grads", "updates", "params"]
_GAUGES: dict[Gauge, re.Pattern[str]] = {
    "loss": re.compile(
        r"(?!.*(loss.?(scal|weight|coef|mask)|(grad|update|param)s?_?(/|norm)|^(time|act)/))"
        r"(.*loss|(.*[/_. -])?(loss|nll|xent|cross_?entropy|mse)([/_. -].*)?)"
    ),
    "return": re.compile(r"(.*[/_])?(returns?|rewards?|rew_mean)(_mean)?"),
    "learning_rate": re.compile(r"(.*[/_])?(learning_?rate|lr)"),
    "grads": _norm_of("(?<!act_)grad(ient)?s?", "g"),
    "updates": _norm_of("updates?", "u"),
    "params": _norm_of("(param(eter)?s?|weights|weight(?!/))", "p"),
}
_EVALUATION = re.compile(r"(.*[/_. -])?(eval(uation)?|val(id(ation)?)?|test|dev|held_?out)([/_. -].*)?")
# What a tuple of reducers adds to a key. The first ones tell its level, and the best of those comes first.
_LEVELS = ("", "mean", "median", "p50", "last", "sum", "rms", "p", "max", "max_abs")
_REDUCER = re.compile(
    r"(.+)/(mean|median|last|sum|rms|max|max_abs|p[0-9.]+|min|std|checksum|.*_fraction|.*histogram)"
)
# Losses that may rise in a sound training, because their target moves or an opponent learns.
_MOVING_TARGET = re.compile(
    r"(.*[/_. -])?(value|vf?|critic|actor|policy|pg|td|qf?[0-9]?|[dg]|disc(riminator)?|gen(erator)?|adv(ersarial)?)"
    r"[/_ -]loss.*|.*loss[/_](value|critic|actor|policy|td|q|[dg]|disc(riminator)?|gen(erator)?)(/.*)?"
    r"|.*(episode|q_?val|td_error|env_steps|timesteps|discriminator).*"
)


def gauges_among(keys: Iterable[str]) -> dict[str, Gauge]:
    """The keys that describe a whole run. Of those from a tuple of reducers, only the best is taken.

    >>> gauges_among(["loss/max", "loss/mean", "val_loss", "loss_scale", "opt/grads/global_norm", "grads/w/norm"])
    {'loss/mean': 'loss', 'val_loss': 'eval_loss', 'opt/grads/global_norm': 'grads'}
    """
    best: dict[str, tuple[int, str, Gauge]] = {}
    for key in keys:
        stem, reducer = found.groups() if (found := _REDUCER.fullmatch(key)) else (key, "")
        reducer = reducer if reducer in _LEVELS else reducer.rstrip("0123456789.")
        gauge = next((gauge for gauge, name in _GAUGES.items() if name.fullmatch(stem.lower())), None)
        if gauge and reducer in _LEVELS:
            is_eval = gauge == "loss" and _EVALUATION.fullmatch(stem.lower())
            entry: tuple[int, str, Gauge] = _LEVELS.index(reducer), key, "eval_loss" if is_eval else gauge
            best[stem] = min(entry, best.get(stem, entry))
    return {key: gauge for _, key, gauge in best.values()}


def watched_among(keys: Iterable[str]) -> list[str]:
    """The keys that are searched for incidents by default: losses, and the norms of gradients and updates."""
    return [
        key for key, gauge in gauges_among(keys).items() if gauge in ("loss", "eval_loss", "grads", "updates")
    ]


def has_moving_target(keys: Iterable[str]) -> bool:
    """Whether the keys are those of reinforcement learning or a GAN, where a loss need not fall."""
    names = [key.lower() for key in keys if not any(map(stage_named, key.split("/")))]
    return any(map(_MOVING_TARGET.fullmatch, names)) or "return" in gauges_among(names).values()


@dataclass(frozen=True)
class Tensor:
    """What a key says of the array behind it. `opt/grads/blocks/7/w/norm` has the prefix `opt`.

    Attributes:
        path: The array's place in the model. It is empty for the whole model, as in `global_norm`.
        layer: The path up to the layer's index, or all of it if there is none.
        stack: The path without that index, which the same array of the other layers shares.
    """

    key: str
    prefix: str
    role: Role
    path: str
    statistic: str
    layer: str | None = None
    index: int | None = None
    stack: tuple[str, ...] = ()

    @property
    def subject(self) -> str:
        noun = NOUNS[self.role]
        return f"the {noun} of {quoted(self.layer)}" if self.layer else quoted(self.key)

    @property
    def is_bias(self) -> bool:
        return bool(_BIAS.fullmatch(self.path.rpartition("/")[2]))


def _parse(key: str, reducer: str | None) -> Tensor:
    """All that one key tells. Which index in a path is the layer's takes the other keys to tell."""
    parts = key.split("/")
    is_split = len(parts) > 1 and parts[-2] in _STATISTICS and re.fullmatch("[0-9]{1,9}", parts[-1])
    index = int(parts.pop()) if is_split else None
    named = ((at, _ROLES[stage]) for at, part in enumerate(parts) if (stage := stage_named(part)))
    at, role = next(named, (0, "unknown"))
    if role == "unknown" and key.endswith("loss"):
        return Tensor(key, key, "loss", "", "norm")
    statistic = re.sub("^(global|grad)_", "", parts[-1])
    prefix, path = parts[:at], parts[at + 1 :]
    if role == "unknown":
        # The first part may be the name of a tree that was watched, or of a stack, or that of a layer itself.
        prefix, path = [re.sub("[0-9]+", "", parts[0])], parts
    if statistic in _STATISTICS:
        path = [] if parts[-1].startswith("global_") else path[:-1]
    else:
        statistic = reducer or ""
    if not path and not parts[-1].startswith("global_") and re.search("[0-9]", "".join(prefix)):
        # `record("act", x, "rms", at=self)` names the layer first.
        prefix, path = [], prefix
    return Tensor(key, "/".join(prefix), role, "/".join(path), statistic, index=index)


def parse_keys(keys: Iterable[str], reducers: Mapping[str, str]) -> dict[str, Tensor]:
    """What each key means. `reducers` tells the statistic of those whose names do not.

    >>> tensors = parse_keys([f"opt/grads/blocks/{i}/w/norm" for i in range(2)], {}).values()
    >>> [(each.role, each.layer, each.statistic) for each in tensors]
    [('grads', 'blocks/0', 'norm'), ('grads', 'blocks/1', 'norm')]
    """
    tensors = {key: _parse(key, reducers.get(key)) for key in keys}
    in_stacks: dict[str, tuple[int, str, str]] = {}
    for pattern, paths in find_layers(list(dict.fromkeys(each.path for each in tensors.values()))).items():
        # A key may hold a star of its own.
        cuts = [(pattern[:at], pattern[at + 1 :]) for at, char in enumerate(pattern) if char == "*"]
        for index, path in paths.items():
            in_stacks[path] = index, *next(cut for cut in cuts if str(index).join(cut) == path)
    split = defaultdict(list)
    for key, tensor in tensors.items():
        if tensor.index is not None:
            split[tensor.prefix, tensor.role, tensor.path.partition("/")[0]].append(tensor)
        elif tensor.path in in_stacks:
            index, start, end = in_stacks[tensor.path]
            tensors[key] = replace(tensor, layer=f"{start}{index}", index=index, stack=(start, end))
        elif tensor.path and tensor.role != "unknown":
            tensors[key] = replace(tensor, layer=tensor.path)
    # `split` puts the index last, so the stack's name is what the paths of its arrays have in common.
    for together in split.values():
        levels = map(set, zip(*(tensor.path.split("/") for tensor in together), strict=False))
        common = [names.pop() for names in itertools.takewhile(lambda names: len(names) == 1, levels)]
        for tensor in together:
            layer = "/".join([*common, str(tensor.index)]).lstrip("/")
            tensors[tensor.key] = replace(tensor, layer=layer, stack=(tensor.path,))
    return tensors
