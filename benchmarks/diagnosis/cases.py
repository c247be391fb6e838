"""The runs of the benchmark: each mistake and each healthy oddity, as settings of the knobs.

A case's label comes from how it was made. Settings are relative to the family's sound ones, and alike in all families.
"""

import random
from dataclasses import dataclass, field

import numpy as np

from benchmarks.diagnosis.knobs import FIRST, HEAD, MIDDLE, default_knobs

SEEDS = 3


@dataclass
class Case:
    """One run, with its label.

    Attributes:
        causes: The true cause, and any other that is as true. A healthy run has none.
        onset: The count of the first step with the mistake.
        is_gradual: Whether the mistake builds up, so that it may show at any time after its onset.
        is_pretrained: Whether it starts from the last weights of the plain run with its seed.
        resumes_at: The count at which the tracker is closed, and the run resumed by another.
        pace: What takes the time in a run whose speed is logged. `folders` has the choices.
    """

    family: str
    name: str
    seed: int
    causes: tuple[str, ...] = ()
    onset: int | None = None
    layer: str | None = None
    is_gradual: bool = False
    is_pretrained: bool = False
    resumes_at: int | None = None
    pace: str | None = None
    knobs: object = field(default=None, repr=False)

    @property
    def title(self):
        return f"{self.family}/{self.name}"


class _Cases(list):
    """The cases of one family so far."""

    def __init__(self, family):
        self.family, self.steps = family, family.steps
        self.progress = np.arange(self.steps) / self.steps
        self.warm_up = np.minimum((1 + np.arange(self.steps)) / (0.05 * self.steps), 1)
        self.cosine = 0.55 + 0.45 * np.cos(np.pi * self.progress)

    def has(self, trait):
        return trait in self.family.traits

    def around(self, name, share):
        """A step near this share of the run, so that onsets fall anywhere in a window."""
        jitter = random.Random(f"{self.family.name}/{name}").uniform(-0.03, 0.03)
        return int(self.steps * (share + jitter)) if share else 0

    def add(self, name, seed=None, **label):
        """Add a case, and return its knobs. The seed also chooses the schedule and the clipping."""
        seed = len(self) % SEEDS if seed is None else seed
        family, knobs = self.family, default_knobs(self.steps)
        if self.has("data set"):
            schedule = (self.warm_up * self.cosine, 1, self.warm_up)[seed]
        else:
            schedule = (1 - self.progress, 1, 1 - self.progress)[seed]
        knobs.learning_rate[:] = family.learning_rate * schedule
        knobs.weight_decay[:], knobs.epsilon[:] = family.weight_decay, family.epsilon
        knobs.clip[:] = min(family.clip, 1) if seed == 0 else family.clip
        self.append(Case(family.name, name, seed, knobs=knobs, **label))
        return knobs

    def mistake(self, causes, name, share=0.0, part=None, resumes=False, **label):
        """Add a mistake that begins near `share` of the run. Returns views of its knobs from that step on."""
        at = self.around(name, share)
        name = f"{name}_at_{at + 1}" if at else name
        layer = None if part is None else self.family.layers[part]
        knobs = self.add(
            name,
            causes=tuple(causes.split()),
            onset=at + 1,
            layer=layer,
            resumes_at=at if resumes else None,
            **label,
        )
        return type(knobs)(*(knob[at:] for knob in knobs))


def cases_of(family):
    """The plain runs come first, since the others are held against them or start from them."""
    cases = _Cases(family)
    for seed in range(SEEDS):
        cases.add(f"plain_{seed}", seed)
    if cases.has("healthy only"):
        _odd_schedules(cases, 0)
        return list(cases)
    for add in _optimizer_mistakes, _model_mistakes, _number_mistakes, _data_mistakes, _loop_mistakes:
        add(cases)
    for left_out, add in enumerate((_odd_schedules, _odd_models, _odd_loops, _odd_data)):
        for seed in range(SEEDS):
            if seed != left_out:
                add(cases, seed)
    return list(cases)


def _optimizer_mistakes(cases):
    mistake, rate = cases.mistake, cases.family.learning_rate
    for factor in 30, 100, 1000:
        mistake("learning_rate_high", f"rate_x{factor}").learning_rate[:] *= factor
    mistake("learning_rate_high", "no_warm_up_rate_x20").learning_rate[:] = 20 * rate * cases.cosine
    for factor, share in (30, 0.3), (100, 0.6):
        mistake("learning_rate_high", f"rate_jumps_x{factor}", share).learning_rate[:] *= factor
    rates = mistake("learning_rate_high", "rate_keeps_rising", 0.3, is_gradual=True).learning_rate
    rates *= np.geomspace(1, 1000, len(rates))

    for factor in 100, 10_000:
        mistake("learning_rate_low", f"rate_over_{factor}").learning_rate[:] /= factor
    for share in 0.08, 0.25:
        knobs = cases.add(
            f"schedule_ends_after_{share:.0%}".rstrip("%"),
            causes=("learning_rate_low",),
            is_gradual=True,
            onset=1,
        )
        knobs.learning_rate[:] *= np.maximum(1 - cases.progress / share, 0)

    if cases.has("adam"):
        for epsilon in 1, 100:
            mistake("epsilon", f"epsilon_{epsilon}").epsilon[:] = epsilon
    # With momentum, SGD's decay goes about 10 times as far for the same product with the learning rate.
    for decay, share in (30, 0), (100, 0), (30, 0.5):
        decay = decay if cases.has("adam") else decay / 50
        mistake("weight_decay", f"decay_{decay:g}", share).weight_decay[:] = decay
    for share in 0, 0.4:
        mistake("wrong_sign", "wrong_sign", share).update_scale[:] = -1
    mistake("wrong_sign", "wrong_sign_in_a_layer", 0.2, MIDDLE).update_scale[:, MIDDLE] = -1

    mistake("frozen", "masked_layer", 0, FIRST).update_scale[:, FIRST] = 0
    mistake("frozen", "masked_layer", 0.06, MIDDLE).update_scale[:, MIDDLE] = 0
    mistake("frozen", "masked_layers", 0.06, FIRST).update_scale[:, [FIRST, MIDDLE]] = 0


def _model_mistakes(cases):
    mistake = cases.mistake
    for scale in 10, 50, 0.001:
        mistake("initialization", f"weights_x{scale}").init_scale[:] = scale
    mistake("initialization", "head_x100", part=HEAD).init_scale[:, HEAD] = 100
    mistake("initialization", "outputs_x100").output_scale[:] = 100

    mistake("no_gradient", "cut_below_head", 0, MIDDLE).cut[:, MIDDLE] = 1
    mistake("no_gradient", "cut_below_head", 0.06, MIDDLE).cut[:, MIDDLE] = 1
    mistake("no_gradient", "detached_layer", 0.06, FIRST).detached[:, FIRST] = 1

    if cases.has("attention"):
        for growth, share in (0.01, 0), (0.02, 0.3), (0.04, 0.6):
            knobs = mistake("attention_logits", f"queries_and_keys_grow_{growth}", share, is_gradual=True)
            knobs.attention_growth[:] = growth


def _number_mistakes(cases):
    mistake = cases.mistake
    mistake("nonfinite", "log_of_negative", 0.5, MIDDLE).takes_log[0, MIDDLE] = 1
    mistake("nonfinite", "root_of_zero", 0.7, FIRST).takes_root[:, FIRST] = 1
    if cases.has("real inputs"):
        mistake("nonfinite data", "nan_in_a_batch", 0.3).input_scale[0] = np.nan

    for part, share in (FIRST, 0.2), (MIDDLE, 0.5):
        gain = mistake("precision", "float16_outputs_overflow", share, part, is_gradual=True).gain
        gain[:, part] = np.geomspace(1, 1e6, len(gain))
        cases[-1].knobs.float16[:] = 1
        cases[-1].knobs.loss_scale[:] = 1024
    knobs = mistake("precision no_gradient", "float16_gradients_underflow")
    knobs.float16[:], knobs.loss_scale[:] = 1, 2.0**-22
    knobs = mistake("precision", "loss_scale_only_grows", is_gradual=True)
    knobs.float16[:], knobs.loss_scale[:] = 1, 2.0 ** (10 + np.floor(25 * cases.progress))
    knobs = mistake("precision learning_rate_low", "small_updates_to_bfloat16_weights")
    knobs.bfloat16_weights[:] = 1
    knobs.learning_rate[:] /= 30


def _data_mistakes(cases):
    mistake = cases.mistake
    for count, share in (1, 0.5), (10, 0.7), (60, 0.4), (60, 0.7):
        mistake("data", f"{count}_bad_batches", share).wrong_targets[:count] = 1
    mistake("data", "half_of_the_targets_wrong", 0.6).wrong_targets[:] = 0.5
    if cases.has("real inputs"):
        for count, share in (1, 0.6), (20, 0.4):
            mistake("data", f"{count}_unscaled_batches", share).input_scale[:count] = 50
    if cases.has("data set"):
        for count, share in (1, 0.6), (2, 0.4), (8, 0.3):
            batch = mistake("repeated_data", f"repeats_{count}_batches", share).batch
            batch[:] = batch[0] + np.arange(len(batch)) % count
        for count in 24, 60, 150:
            mistake("overfitting repeated_data", f"{count}_examples", is_gradual=True).examples[:] = count


def _loop_mistakes(cases):
    mistake = cases.mistake
    mistake("state_reset", "weights_not_restored", 0.6, resumes=True).restores[0] = 1
    knobs = mistake("state_reset", "nothing_restored", 0.4, resumes=True)
    knobs.restores[0] = knobs.resets_optimizer[0] = 1
    mistake("state_reset", "layer_not_restored", 0.7, MIDDLE, resumes=True).restores[0, MIDDLE] = 1
    mistake("state_reset", "optimizer_not_restored", 0.5, resumes=True).resets_optimizer[0] = 1
    mistake("state_reset", "old_weights_loaded", 0.7).restores[0] = 1
    cases[-1].knobs.saves[cases.steps // 20] = 1

    mistake("slowdown", "waits_for_data", 0.5, pace="waits")
    mistake("slowdown", "recompiles", 0.7, pace="recompiles")
    mistake("slowdown", "memory_grows", 0.2, pace="leaks", is_gradual=True)


def _odd_schedules(cases, seed):
    rate, progress = cases.family.learning_rate, cases.progress
    schedules = {
        "warm_restarts": 0.5 + 0.5 * np.cos(np.pi * (progress * (3 + seed) % 1)),
        "step_decay": 0.1 ** np.digitize(progress, (0.5, 0.75)),
        "one_cycle": np.interp(progress, (0, 0.3, 1), (0.04, 2, 0)),
        "decay_at_the_end": np.interp(progress, (0, 0.1, 0.8, 1), (0, 1, 1, 0)),
    }
    for name, schedule in schedules.items():
        cases.add(f"{name}_{seed}", seed).learning_rate[:] = rate * schedule
    for name, factor in ("half", 0.5), ("twice", 2):
        cases.add(f"{name}_the_rate_{seed}", seed).learning_rate[:] *= factor


def _odd_models(cases, seed):
    def add(name, **label):
        return cases.add(f"{name}_{seed}", seed, **label)

    knobs = add("loss_scaling")
    knobs.float16[:], knobs.adapts_loss_scale[:], knobs.loss_scale[:] = 1, 1, 2.0**16
    add("zero_head").init_scale[:, HEAD] = 0
    if cases.has("logits"):
        add("masked_logits").masks_logits[:] = 1
    if cases.has("adam"):
        add("strong_decay").weight_decay[:] = 0.1
    if cases.has("data set"):
        knobs = add("fine_tuning_masked", is_pretrained=True)
        knobs.other_task[:], knobs.update_scale[:, FIRST] = 1, 0
        knobs = add("fine_tuning_the_head", is_pretrained=True)
        knobs.other_task[:], knobs.cut[:, MIDDLE] = 1, 1
        knobs = add("gradual_unfreezing", is_pretrained=True)
        knobs.other_task[:] = 1
        knobs.update_scale[: cases.steps // 4, MIDDLE] = knobs.update_scale[: cases.steps // 2, FIRST] = 0


def _odd_data(cases, seed):
    def add(name, **label):
        return cases.add(f"{name}_{seed}", seed, **label)

    add("heavy_tails").heavy_tails[:] = 0.4 + 0.1 * seed
    if cases.has("data set"):
        add("curriculum").difficulty[:] = np.minimum(0.3 + cases.progress, 1)
        add("curriculum_in_stages").difficulty[:] = np.minimum(0.5 + 0.25 * np.floor(4 * cases.progress), 1)
        add("growing_batches").batch_share[:] = np.minimum(0.25 * 2 ** np.floor(4 * cases.progress), 1)
        add("small_batches").batch_share[:] = 0.25


def _odd_loops(cases, seed):
    def add(name, **label):
        return cases.add(f"{name}_{seed}", seed, **label)

    add("resumed", resumes_at=cases.around(f"resumed_{seed}", 0.5), pace="steady")
    add("pauses_for_checkpoints", pace="pauses")
    add("trained_on", is_pretrained=True).learning_rate[:] *= 0.3
