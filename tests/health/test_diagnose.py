"""Each rule of `diagnose`, on both sides of its threshold. The runs are made up, so nothing is compiled."""

import itertools
import json
import math
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from jaxlog_tracking import Histogram, Incident, Row
from jaxlog_tracking.cli import main
from jaxlog_tracking.health.diagnosis import diagnose
from jaxlog_tracking.health.roles import parse_keys
from jaxlog_tracking.runs import format as fmt
from jaxlog_tracking.runs.incidents import StepValues, format_incident
from jaxlog_tracking.runs.reader import load
from jaxlog_tracking.views.diagnose import diagnosis_lines
from tests.runs.made import add_incident, make_file, make_run, write_run
from tests.runs.outputs import ROOT, run_python

NAN = math.nan
ROWS, WINDOW, DEPTH = 20, 10, 8
ACT, ACT_GRADS = "act/blocks/{}/rms", "act_grads/blocks/{}/rms"
GRADS, RATIO = "opt/grads/blocks/norm/{}", "opt/updates/blocks/ratio/{}"
_numbers = itertools.count()


def level(value):
    return [value] * ROWS


def change(before, after, row=10):
    """By default, the first row that shows it is that of steps 101 to 110."""
    return [before] * row + [after] * (ROWS - row)


def stack(pattern, usual, odd=None):
    """A key for each layer. `odd` has the curves of those that are not at the usual level."""
    return {pattern.format(i): (odd or {}).get(i, level(usual)) for i in range(DEPTH)}


def folder_with(columns, **options):
    rows = len(next(iter(columns.values()), []))
    return write_run(f"run{next(_numbers)}", columns, range(WINDOW, WINDOW * rows + 1, WINDOW), **options)


def diagnosis_of(run):
    """Of a folder, or of columns."""
    return diagnose(load(folder_with(run) if isinstance(run, dict) else run))


def found(run):
    return [(each.kind, each.layer) for each in diagnosis_of(run).findings]


def only_finding(run):
    [finding] = diagnosis_of(run).findings
    return finding


def add_nan(folder, step, order, bad):
    """An incident in a step that computed the keys in this order."""
    add_incident(folder, "nonfinite", step, {key: [1, NAN if key in bad else 1] for key in order}, bad)
    return folder


@pytest.mark.parametrize(
    ("pattern", "role", "layer", "statistic"),
    [
        ("act/blocks/{}/mlp/rms", "act", "blocks/1", "rms"),
        ("eval/act/blocks_{}/Dense_0/max_abs", "act", "blocks_1", "max_abs"),
        ("act_grads/blocks/{}/rms", "act_grads", "blocks/1", "rms"),
        ("opt/grads/layers/{}/w/norm", "grads", "layers/1", "norm"),
        ("opt/updates/blocks/ratio/{}", "updates", "blocks/1", "ratio"),
        ("params/layers/{}/w/std", "params", "layers/1", "std"),
        ("layers/{}/act", "act", "layers/1", "rms"),
        ("blocks/{}/attention/entropy", "unknown", "blocks/1", "rms"),
        ("Block_{}/hidden/norm", "unknown", "Block_1", "norm"),
    ],
)
def test_a_key_tells_its_role_and_its_layer(pattern, role, layer, statistic):
    keys = [pattern.format(i) for i in range(3)]
    tensor = parse_keys(keys, dict.fromkeys(keys, "rms"))[keys[1]]
    assert (tensor.role, tensor.layer, tensor.statistic) == (role, layer, statistic)


def test_the_arrays_of_a_split_stack_share_their_layer():
    keys = [f"grads/blocks/{array}/norm/{i}" for array in ("mlp/w", "attn/w") for i in range(2)]
    assert [each.layer for each in parse_keys(keys, {}).values()] == ["blocks/0", "blocks/1"] * 2


# NaN and infinity

FORWARD = [ACT.format(i) for i in range(DEPTH)]
BACKWARD = [ACT_GRADS.format(i) for i in reversed(range(DEPTH))]
GRADIENTS = [GRADS.format(i) for i in range(DEPTH)]


def broken(order, bad):
    return add_nan(folder_with({key: change(1, NAN if key in bad else 1) for key in order}), 104, order, bad)


def test_a_nan_in_the_forward_pass_is_of_the_first_bad_output():
    order = [*FORWARD, "loss", *BACKWARD]
    finding = only_finding(broken(order, order[5:]))
    assert (finding.first_step, finding.step, finding.layer) == (104, 104, "blocks/5")
    assert finding.text == (
        "Step 104: NaN or infinity began in the forward pass of 'blocks/5', in 'act/blocks/5/rms'. "
        "It reached 11 more keys in that step. It stayed to the end."
    )


def test_a_nan_in_the_backward_pass_is_of_the_layer_that_got_a_sound_gradient():
    finding = only_finding(broken([*FORWARD, *BACKWARD], BACKWARD[3:]))
    assert (finding.layer, finding.key) == ("blocks/5", "act_grads/blocks/4/rms")
    assert "between 'act_grads/blocks/5/rms' and 'act_grads/blocks/4/rms'" in finding.text


def test_no_layer_is_blamed_if_the_backward_pass_began_with_a_nan():
    assert found(broken([*FORWARD, *BACKWARD], BACKWARD)) == [("nonfinite", None)]


@pytest.mark.parametrize(("bad_layers", "layer"), [(6, "blocks/5"), (DEPTH, None)])
def test_without_probe_the_last_layer_with_bad_gradients_is_blamed(bad_layers, layer):
    assert found(broken(GRADIENTS, GRADIENTS[:bad_layers])) == [("nonfinite", layer)]


@pytest.mark.parametrize("is_scaled", [False, True])
def test_overflows_that_pass_are_no_fault_with_loss_scaling(is_scaled):
    key = "grads/global_norm"
    columns = {key: [1, NAN, 1, NAN, *[1] * 16], "loss_scale" if is_scaled else "lr": level(1024)}
    folder = folder_with(columns)
    for step in (15, 35):
        add_nan(folder, step, [key], [key])
    diagnosis = diagnosis_of(folder)
    [told], silent = (diagnosis.remarks, diagnosis.findings)[:: 1 if is_scaled else -1]
    assert (told.step, silent) == (15, ())
    assert "came and went 2 times" in told.text


def test_an_overflow_that_passed_does_not_hide_the_one_that_stayed():
    folder = folder_with({"loss": [1, NAN, *[1] * 8, *[NAN] * 10]})
    for step in (15, 104):
        add_nan(folder, step, ["loss"], ["loss"])
    findings = diagnosis_of(folder).findings
    assert [(each.step, each.evidence["lasted"]) for each in findings] == [(15, False), (104, True)]


def test_a_nan_that_ended_within_the_last_window_did_not_stay():
    folder = folder_with({"loss": change(1, NAN, row=19)})
    add_series(folder, "nonfinite", 193, {"loss": [1, NAN, 1, 1]}, first=192)
    assert only_finding(folder).evidence["lasted"] is False


def test_rows_alone_give_a_range_of_steps_and_blame_no_layer():
    finding = only_finding(stack(ACT, 1, {6: change(1, NAN), 7: change(1, math.inf)}))
    assert (finding.first_step, finding.step, finding.layer) == (101, 110, None)
    assert finding.evidence["keys"] == FORWARD[6:]


# Spikes


def add_series(folder, kind, step, series, first, keys=None):
    """An incident with steps after its own. `series` has the values from step `first` on."""
    values, keys = np.array(list(series.values()), float).T, tuple(keys or list(series)[-1:])
    around = StepValues(first + np.arange(len(values)), tuple(series), values, np.ones(values.shape, bool))
    incident = Incident(kind, step, None, keys[-1], keys, around)
    fmt.append(Path(folder, fmt.INCIDENTS_FILE), format_incident(incident), create=True)


def add_spike(folder, step, peak, outputs=(), after=1):
    """The loss goes from 1 to `peak`, and then to `after`. `outputs` are those of the layers in that step."""
    series = {ACT.format(i): [*[1] * 10, output, 1, 1] for i, output in enumerate(outputs)}
    series["loss"] = [*[0.9, 1.1] * 5, peak, after, after]
    add_series(folder, "spike", step, series, step - 10, [key for key in series if series[key][10] != 1])
    return folder


def test_a_spike_that_passed_is_a_remark_and_one_that_dwarfs_the_run_is_a_finding():
    diagnosis = diagnosis_of(add_spike(folder_with({"loss": level(1)}), 55, 5))
    assert (diagnosis.findings, [each.cause for each in diagnosis.remarks]) == ((), ["data"])
    assert diagnosis.remarks[0].text.startswith("Step 55: 'loss' spiked from 1 to 5, and was back at step 56")
    finding = only_finding(add_spike(folder_with({"loss": level(1)}), 55, 50))
    assert (finding.cause, finding.step, finding.evidence["usual"]) == ("data", 55, pytest.approx((0.9, 1.1)))


@pytest.mark.parametrize(("output", "layer"), [(1.9, None), (2.1, "blocks/2")])
def test_a_jump_is_of_a_layer_only_if_its_output_doubled(output, layer):
    folder = folder_with({"loss": change(1, 5, row=5)})
    finding = only_finding(add_spike(folder, 55, 5, [1, 1.5, output, output], after=5))
    assert (finding.cause, finding.step, finding.layer) == ("unknown", 55, layer)


def test_many_spikes_are_one_remark_about_the_highest():
    folder = folder_with({"loss": level(1)})
    for step, peak in {20: 3, 50: 9, 80: 4, 110: 2, 140: 2, 170: 2}.items():
        add_spike(folder, step, peak)
    remark = diagnosis_of(folder).remarks[0]
    assert (remark.step, remark.evidence["other_steps"]) == (50, [20, 80, 110, 140, 170])
    assert remark.text.endswith("highest of 6 such spikes; see also step 20, 80, 110 and 2 more.")


# Sizes


@pytest.mark.parametrize(
    ("pattern", "before", "limit"),
    [
        (ACT, 2, 200),
        (ACT, 1e-4, 100),
        ("act/blocks/{}/max_abs", 5, 10_000),
        ("act/blocks/{}/norm", 30, 3000),
        (ACT_GRADS, 1e-4, 0.1),
        (GRADS, 2, 2000),
        ("params/blocks/{}/w/norm", 0.01, 1000),
    ],
)
def test_growth(pattern, before, limit):
    assert found(stack(pattern, before, {5: change(before, 0.9 * limit)})) == []
    finding = only_finding(stack(pattern, before, {5: change(before, 1.1 * limit)}))
    assert (finding.kind, finding.layer, finding.first_step, finding.step) == ("growth", "blocks/5", 92, 110)
    assert [finding.evidence["before"], finding.evidence["after"]] == pytest.approx([before, 1.1 * limit])


def test_growth_is_dated_from_where_it_began_and_not_from_where_it_passed_the_limit():
    finding = only_finding(stack(ACT, 1, {5: [2.0 ** max(0, row - 7) for row in range(ROWS)]}))
    assert (finding.first_step, finding.step) == (72, 90)


def test_the_single_steps_of_an_incident_date_growth_to_the_step():
    folder = folder_with(stack(ACT, 1, {5: change(1, 500)}) | {"loss": level(1)})
    add_series(folder, "spike", 104, {FORWARD[5]: [*[1] * 8, *[500] * 8], "loss": [*[1] * 8, *[2] * 8]}, 96)
    assert [(each.kind, each.first_step, each.step) for each in diagnosis_of(folder).findings] == [
        ("growth", 104, 104)
    ]


@pytest.mark.parametrize(("pattern", "layer"), [(ACT, "blocks/3"), (ACT_GRADS, "blocks/5")])
def test_of_layers_that_grow_together_the_first_to_be_computed_is_blamed(pattern, layer):
    assert found(stack(pattern, 1, {i: change(1, 1e4 * i) for i in (3, 4, 5)})) == [("growth", layer)]


def test_the_layer_that_grew_first_is_blamed():
    columns = stack(ACT, 1, {2: change(1, 1e6, row=15), 6: change(1, 1e3)})
    assert found(columns) == [("growth", "blocks/6")]


def test_the_nan_that_growth_led_to_is_folded_into_it():
    folder = folder_with(stack(ACT, 1, {5: [*[1] * 10, 1e2, 1e4, 1e8, 1e16, *[NAN] * 6]}))
    add_nan(folder, 143, FORWARD[:5] + FORWARD[6:], FORWARD[5:6])
    finding = only_finding(folder)
    assert (finding.kind, finding.layer, finding.evidence["consequences"][0]["step"]) == (
        "growth",
        "blocks/5",
        143,
    )
    assert "Step 143: NaN or infinity began in the forward pass of 'blocks/5'" in finding.text


def test_one_odd_row_is_no_growth_and_nor_is_a_counter():
    columns = stack(ACT, 1, {2: [*[1] * 10, 1e6, *[1] * 9], 3: change(1, 1e6, row=19)})
    assert found(columns | {"tokens": [10.0**row for row in range(ROWS)]}) == []


@pytest.mark.parametrize("pattern", [ACT, ACT_GRADS, GRADS])
def test_vanishing(pattern):
    assert found(stack(pattern, 1, {4: change(1, 1.1e-4)})) == []
    finding = only_finding(stack(pattern, 1, {4: change(1, 0.9e-4)}))
    assert (finding.kind, finding.layer, finding.step) == ("vanishing", "blocks/4", 110)


def test_gradients_that_all_shrink_are_convergence():
    assert found({key: change(1, 1e-9) for key in GRADIENTS}) == []


@pytest.mark.parametrize(
    ("pattern", "factor", "layer", "phrase"),
    [
        (ACT, 1e3, "blocks/4", "the output grows with depth"),
        (ACT, 1e-3, "blocks/4", "the output vanishes with depth"),
        (ACT_GRADS, 1e3, "blocks/3", "the gradient vanishes with depth"),
    ],
)
def test_depth(pattern, factor, layer, phrase):
    def later_half_at(size):
        return stack(pattern, 1, dict.fromkeys(range(4, DEPTH), level(size)))

    assert found(later_half_at(factor**0.98)) == []
    finding = only_finding(later_half_at(factor**1.02))
    assert (finding.kind, finding.layer, phrase in finding.text) == ("depth", layer, True)


@pytest.mark.parametrize(("layers", "count"), [(3, 0), (4, 1)])
def test_depth_takes_four_layers(layers, count):
    assert len(found({ACT.format(i): level(1e4**i) for i in range(layers)})) == count


@pytest.mark.parametrize("pattern", [ACT, ACT_GRADS, GRADS])
def test_a_layer_is_dead_after_twenty_steps_of_zeros(pattern):
    def dead_for(steps):
        columns = stack(pattern, None, {i: [1] * 30 + [int(i != 5)] * steps for i in range(DEPTH)})
        return write_run(f"dead{steps}", columns)

    assert found(dead_for(19)) == []
    finding = only_finding(dead_for(20))
    assert (finding.kind, finding.first_step, finding.step) == ("dead", 31, 31)
    assert finding.layer == "blocks/5"


def test_a_share_of_zeros_tells_of_a_dead_layer_too():
    assert found(stack("act/blocks/{}/zero_fraction", 0.5, {5: change(0.5, 0.99)})) == []
    assert found(stack("act/blocks/{}/zero_fraction", 0.5, {5: change(0.5, 1)})) == [("dead", "blocks/5")]


@pytest.mark.parametrize(("rows", "count"), [(7, 0), (9, 1)])
def test_what_has_paused_before_has_to_stay_away_twice_as_long(rows, count):
    expert = [1, 0, 0, 0, *[1] * (16 - rows), *[0] * rows]
    assert len(found(stack(ACT, 1, {5: expert}))) == count


def test_what_is_not_zero_at_the_end_is_not_dead():
    assert found(stack(ACT, 1, {5: [*[1] * 10, *[0] * 9, 1]})) == []
    assert found({f"{i}/rms": [-1, 1] for i in range(2)}) == []


def test_layers_that_never_had_a_gradient_are_a_remark():
    frozen = diagnosis_of(stack(ACT_GRADS, 1, {0: level(0), 1: level(0)}))
    assert (frozen.findings, [each.kind for each in frozen.remarks]) == ((), ["dead"])
    assert "frozen" in diagnosis_lines(frozen)[0]


def test_no_gradient_is_no_fault_once_the_loss_is_zero():
    columns = {key: change(1, 0) for key in GRADIENTS}
    assert found(columns | {"loss": change(1, 0)}) == []
    assert [kind for kind, _ in found(columns | {"loss": level(1)})] == ["dead"]


@pytest.mark.parametrize(
    ("key", "sound", "faulty", "word"),
    [
        ("opt/updates/head/w/ratio", 0.09, 0.11, "large"),
        ("opt/updates/head/w/ratio", 7e-8, 5e-8, "small"),
        ("opt/updates/global_ratio", 2.1e-5, 1.9e-5, "low"),
        ("renamed/global_ratio", 2.1e-5, 1.9e-5, "low"),
    ],
)
def test_update_ratios(key, sound, faulty, word):
    assert found({key: level(sound)}) == []
    finding = only_finding({key: level(faulty)})
    assert (finding.kind, finding.key, finding.evidence["ratio"]) == (
        "update_ratio",
        key,
        pytest.approx(faulty),
    )
    assert f"too {word}" in finding.text


def test_a_ratio_names_a_layer_only_if_the_others_are_sound():
    columns = stack("updates/blocks/{}/w/ratio", 1e-3, {5: change(1e-3, 0.5, row=5)})
    finding = only_finding(columns)
    assert (finding.layer, finding.step) == ("blocks/5", 60)
    assert found(stack(RATIO, 0.5)) == [("update_ratio", None)]


@pytest.mark.parametrize(
    "columns",
    [
        {"updates/head/bias/ratio": level(0.5)},
        {"ppo/ratio": level(1)},
        {"updates/global_ratio": [1e-9 * row for row in range(ROWS)]},
        {"updates/global_ratio": change(1e-3, 1e-9)},
        {"updates/head/w/ratio": [0.4, 0.13, 0.08]},
    ],
    ids=["bias", "no update", "warm-up", "decay", "began at 0"],
)
def test_ratios_that_are_no_fault(columns):
    assert found(columns) == []


# Number formats


def log_histogram(values):
    magnitudes = np.abs(np.asarray(values, np.float64))
    exponents = np.frexp(magnitudes[magnitudes > 0])[1] - 1
    edges = 2.0 ** np.arange(exponents.min(), exponents.max() + 2)
    return Histogram(edges, np.bincount(exponents - exponents.min()), zeros=(magnitudes == 0).sum())


def with_histograms(histograms):
    """`histograms` has those of each key, for the rows from the first on."""
    folder = folder_with({"loss": [1] * len(next(iter(histograms.values())))})
    for key, own in histograms.items():
        for row, histogram in enumerate(own, 1):
            line, _ = fmt.format_media(Row(WINDOW * row, 0.0, {}), key, histogram)
            fmt.append(folder / fmt.MEDIA_FILE, line, create=True)
    return folder


def gaussian(scale):
    return scale * np.random.default_rng(0).normal(size=10_000)


@pytest.mark.parametrize("name", ["float16", "float8_e4m3fn", "float8_e5m2"])
def test_shares_are_those_that_a_cast_loses(name):
    values = np.float32(2 ** np.random.default_rng(0).uniform(-35, 25, 10_000) * np.sign(gaussian(1)))
    folder = with_histograms({"x": [log_histogram([*values, *[0] * 5000])]})
    shares = diagnosis_of(folder).formats["x"][name]
    dtype = getattr(ml_dtypes, name, np.float16)
    with np.errstate(over="ignore"):
        cast = values.astype(dtype).astype(np.float32)
    assert shares["underflow"] == np.mean(cast == 0) > 0.1
    # The bin that holds the largest number has values of both kinds, and does not count.
    in_last_bin = np.frexp(values)[1] == math.frexp(ml_dtypes.finfo(dtype).max)[1]
    assert shares["overflow"] == np.mean(~np.isfinite(cast) & ~in_last_bin) > 0.1


def gradients_with(odd):
    """Three layers, of which the second has these values from the third row on."""
    sound = log_histogram(gaussian(1e-3))
    histograms = {f"act_grads/blocks/{i}/log_histogram": [sound] * 5 for i in range(3)}
    return with_histograms(
        histograms | {"act_grads/blocks/1/log_histogram": [sound] * 2 + [log_histogram(odd)] * 3}
    )


def test_gradients_that_were_rounded_to_float16_underflow():
    assert found(gradients_with(np.float16(gaussian(1e-6)))) == []
    rounded = np.float16(gaussian(2e-7))
    finding = only_finding(gradients_with(rounded))
    assert (finding.kind, finding.layer, finding.first_step, finding.step) == (
        "underflow",
        "blocks/1",
        12,
        30,
    )
    assert finding.evidence["share"] == np.mean(rounded == 0)
    largest = np.abs(gaussian(1e-3)).max() * finding.evidence["loss_scale"]
    assert 65504 / 4 < largest < 65504


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (gaussian(5e-8), "formats"),
        (gaussian(4e-8), "underflow"),
        ([1, 65000], "formats"),
        ([1, 66000], "overflow"),
    ],
)
def test_what_float16_would_lose_is_only_a_remark(values, kind):
    diagnosis = diagnosis_of(gradients_with(values))
    assert (diagnosis.findings, [each.kind for each in diagnosis.remarks]) == ((), [kind])
    assert len(diagnosis_lines(diagnosis)) == 1


def test_a_linear_histogram_says_nothing_of_formats():
    assert diagnosis_of(with_histograms({"grads/w/histogram": [Histogram([1, 2, 3], [1, 1])]})).formats == {}


# Runs of all kinds


def test_a_healthy_run_gets_one_line_with_what_more_to_log():
    columns = {"loss": [1 / row for row in range(1, ROWS + 1)]}
    [line] = diagnosis_lines(diagnosis_of(columns))
    assert line.startswith("No fault shows in the values logged up to step 200. To see more, log ")
    advice = ["probe", "watch_optimizer", "log_histogram"]
    for more, left in [
        ({}, advice[:2]),
        (stack(ACT, 1), advice[1:2]),
        ({"updates/global_rms": level(1e-3)}, advice[:1]),
        ({"loss_scale": level(1024)}, advice),
    ]:
        [line] = diagnosis_lines(diagnosis_of(columns | more))
        assert [name for name in advice if name in line] == left


def test_a_nan_is_a_reason_to_log_the_fit_to_float16():
    columns = {"loss": [1 / row if row < 10 else np.nan for row in range(1, ROWS + 1)]}
    assert "log_histogram" in diagnosis_lines(diagnosis_of(columns))[-1]


def test_noisy_healthy_runs_give_no_finding():
    rng, patterns = np.random.default_rng(0), {ACT: 1, ACT_GRADS: 1e-4, GRADS: 0.1, RATIO: 1e-3}
    for _ in range(10):
        columns = {
            pattern.format(i): (size * np.exp(rng.normal() + rng.normal(0, 0.2, ROWS).cumsum())).tolist()
            for pattern, size in patterns.items()
            for i in range(DEPTH)
        }
        assert found(columns) == []


def test_a_folder_of_version_1():
    finding = only_finding(shutil.copytree(ROOT / "tests/runs/version_1", "old"))
    assert finding.text == "Steps 51 to 100: NaN or infinity showed in 'loss', and stayed to the end."


def test_a_plain_csv_file():
    diagnosis = diagnosis_of(
        make_file("step,loss,grad_norm\n1,2,1\n2,2,1\n3,2,1\n4,3,2e3\n5,4,1e4\n6,nan,inf\n")
    )
    assert [(each.kind, each.step) for each in diagnosis.findings] == [("growth", 4)]
    assert diagnosis.status is None


def test_an_empty_run():
    assert diagnosis_lines(diagnosis_of({})) == ["The run has no rows, so there is nothing to diagnose."]


@pytest.mark.parametrize(("status", "phrase"), [("running", "was killed"), ("failed", "with an exception")])
def test_a_run_that_did_not_finish_is_not_just_called_healthy(status, phrase):
    [line] = diagnosis_lines(diagnosis_of(folder_with({"loss": level(1)}, status=status)))
    assert phrase in line


@pytest.mark.parametrize("columns", [{}, stack(ACT, 1)], ids=["no rows", "rows"])
def test_a_killed_run_has_its_incident_though_no_row_shows_it(columns):
    folder = add_nan(folder_with(columns, status="running"), 203, FORWARD, FORWARD[5:])
    fmt.append(folder / fmt.INCIDENTS_FILE, b'{"kind": "spi')
    finding = only_finding(folder)
    assert (finding.step, finding.layer, finding.evidence["lasted"]) == (203, "blocks/5", True)


def test_steps_are_counts_and_the_label_is_named():
    folder = write_run("run", {"time/count": [10, 20], "loss": [1, NAN]}, steps=[5000, 6000])
    assert only_finding(folder).text.startswith("Steps 11 to 20 (in the row labelled 6000): ")


@pytest.mark.parametrize("name", ["\x1b[2J\x1b]0;title\x07", "a\nb\u202e", "[red]*{0}%s(", "x" * 5000])
def test_a_key_stays_text(name, capsys):
    keys = [f"act/{name}/{i}/rms" for i in range(3)]
    folder = folder_with(dict(zip(keys, [change(1, 0), change(1, 1e4), change(1, NAN, 15)], strict=True)))
    main(["diagnose", str(add_nan(folder, 155, keys[2:], keys[2:]))])
    lines = capsys.readouterr().out.removesuffix("\n").split("\n")
    assert len(lines) == 3
    assert all(line.isprintable() and len(line) < 700 for line in lines)
    main(["diagnose", str(folder), "--json"])
    printed = capsys.readouterr().out
    assert printed.strip().isprintable()
    assert [each["key"] for each in json.loads(printed)["findings"]] == [keys[0], keys[2]]


def test_the_command_gives_strict_json_for_each_replica(capsys):
    folder = make_run(*[{10: {"loss": 1}}] * 2)
    add_incident(folder / "replica_1", "spike", 5, {"loss": [9]})
    assert main(["diagnose", str(folder), "--json"]) == 0
    lines = capsys.readouterr().out.splitlines()
    healthy, spiked = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert (healthy["replica"], healthy["findings"], healthy["status"]) == (0, [], "finished")
    assert spiked["remarks"] == [
        {
            "cause": "unknown",
            "kind": "spike",
            "step": 5,
            "first_step": 5,
            "layer": None,
            "key": "loss",
            "text": "Step 5: 'loss' spiked to 9, and no harm shows in a loss.",
            "evidence": {
                "value": 9,
                "usual": ["NaN", "NaN"],
                "keys": ["loss"],
                "other_steps": [],
                "back_at": None,
                "plain_by": 5,
            },
        }
    ]


def test_the_command_does_not_import_jax():
    source = """
        from jaxlog_tracking.cli import main
        main(["diagnose", sys.argv[1]])
        assert "jax" not in sys.modules
    """
    assert "run away" in run_python(source, folder_with(stack(ACT, 1, {5: change(1, 1e4)}))).stdout
