"""Each cause on a made-up run, and the healthy runs that look most like it. `benchmarks/diagnosis` has real ones."""

import numpy as np
import pytest

from jaxlog_tracking import JaxLogError, JaxLogTracker, read_run
from jaxlog_tracking.cli import main
from jaxlog_tracking.health.diagnosis import diagnose
from tests.runs.made import make_file, write_run

STEPS = np.arange(1, 401)
LAYERS = "attn/query", "attn/key", "attn/value", "up", "down"


def sound():
    """The single steps of a healthy run with Adam."""
    rng = np.random.default_rng(0)

    def noisy(level):
        return level * rng.normal(1, 0.01, len(STEPS))

    loss = 2 + 3 * np.exp(-STEPS / 40)
    keys = {
        "loss": noisy(loss),
        "eval/loss": noisy(loss),
        "lr": np.full(len(STEPS), 1e-3),
        "updates/count": 1.0 * STEPS,
    }
    levels = {"global_norm": 0.05, "global_ratio": 3e-3, "global_rms": 3e-4, "cosine_to_grads": -0.3}
    keys |= {
        f"updates/{name}": noisy(level) for name, level in (levels | {"adam_epsilon_share": 1e-3}).items()
    }
    keys |= {"grads/global_norm": noisy(1), "params/global_norm": 16 + STEPS / 200}
    for at, layer in enumerate(LAYERS):
        keys |= {f"grads/{layer}/norm": noisy(0.05 * 2**at), f"updates/{layer}/norm": noisy(0.02)}
        keys |= {f"params/{layer}/norm": 3 + 2 * at + STEPS / 400, f"act/{layer}/rms": noisy(1)}
    return keys


def changed(factors, first=201, last=400):
    """The sound run, with the keys that start with each name multiplied in these steps."""
    keys = sound()
    for start, factor in factors.items():
        for key in (key for key in keys if key.startswith(start)):
            keys[key][first - 1 : last] *= factor
    return keys


def logged(keys, steps=slice(None), dir="run", **options):
    with JaxLogTracker(dir=dir, every=10, on_nonfinite="ignore", **options) as tracker:
        for values in np.transpose(list(keys.values()))[steps].tolist():
            tracker.log(dict(zip(keys, values, strict=True)))
    return dir


def ramp(end, steps=200):
    return np.geomspace(1, end, steps)


SIZES = "updates/global_norm", "updates/global_r"
MISTAKES = {
    "learning_rate_high": changed({"lr": 50, SIZES: 50, "loss": np.r_[1, [2] * 199]}),
    "learning_rate_low": changed({"lr": 0, SIZES: 0}),
    "epsilon": changed({"updates/adam": 990, SIZES: 0.01}, first=1),
    "weight_decay": changed({"params/": np.maximum(ramp(1e-9), 0.05), "loss": ramp(2)}),
    "wrong_sign": changed({"updates/cos": -1, "loss": ramp(50)}),
    "initialization": changed({"act/": 100, "loss": 1 + 50 * np.exp(-STEPS / 30)}, first=1),
    "attention_logits": changed({("params/attn/q", "params/attn/k"): ramp(100)}),
    "frozen": changed({"updates/up/": 0}),
    "no_gradient": changed({("grads/up/", "updates/up/"): 0}),
    "data": changed({"loss": 2}, last=260),
    "repeated_data": changed({"loss": ramp(1e-3)}),
    "overfitting": changed({"loss": ramp(0.7), "eval/": ramp(1.5)}),
    "state_reset": changed({"loss": 2, "params/up": 0.5}),
    "precision": changed(
        {"act/up": np.r_[ramp(6e4, 100), [np.inf] * 100], "loss": np.r_[[1] * 100, [np.nan] * 100]}
    ),
    "nonfinite": changed({"loss": np.nan}),
    "unknown": changed({"loss": ramp(2)}),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_each_cause_is_named_once_and_not_before_it_began(cause):
    [finding] = diagnose(logged(MISTAKES[cause])).findings
    assert finding.cause == cause, finding.text
    assert finding.step >= 201 or cause in ("epsilon", "initialization")
    assert finding.first_step <= (301 if cause in ("precision", "overfitting", "unknown") else 221)


def noisy(values, deviation=0.02):
    return values * np.random.default_rng(1).normal(1, deviation, len(STEPS))


def least_squares():
    """Real gradient descent on a linear model that starts at 0."""
    rng = np.random.default_rng(0)
    inputs, truth, weights, rows = rng.normal(size=(256, 8)), rng.normal(size=8), np.zeros(8), []
    for _ in STEPS:
        errors = inputs @ (weights - truth) + 0.01 * rng.normal(size=256)
        update = -0.02 * errors @ inputs / 256
        weights = weights + update
        rows.append((np.mean(errors**2), np.linalg.norm(update), np.linalg.norm(weights)))
    loss, updates, sizes = np.transpose(rows)
    norms = {"updates/global_norm": updates, "params/global_norm": sizes}
    return {"loss": loss, "updates/global_ratio": updates / sizes, **norms}


LEARNS = {"value_loss": noisy(5), "episode_return": noisy(20 + STEPS / 2), "act/hidden/rms": noisy(1)}
ODDITIES = {
    "plain": sound(),
    "warm restart": changed({"lr": ramp(0.01), SIZES: ramp(0.01)}, first=1, last=200),
    "step decay": changed({"lr": 0.01, SIZES: 0.01, ("loss", "eval/"): 0.9}),
    "frozen from the start": changed({"updates/up/": 0}, first=1),
    "sudden insight": changed({("loss", "eval/"): ramp(1e-3)}),
    "one hard batch": changed({"loss": 2}, last=201),
    "masked logits": changed({"act/down": np.inf}, first=1),
    "rising value loss": {"value_loss": ramp(300, 400), "episode_return": 1.0 * STEPS},
    "evaluation loss in other units": {
        "loss": noisy(ramp(0.01, 400)),
        "eval/loss": noisy(100 * ramp(0.01, 400)),
    },
    "large targets": sound() | {"act/down/rms": noisy(150)},
    "small model from zero": least_squares(),
    "large returns": LEARNS | {"act/q_head/rms": noisy(np.minimum(ramp(1e9, 400) / 10, 500))},
    "actions masked with -1e8": LEARNS | {"act/logits/rms": noisy(5e7)},
    "return that is won and lost": {
        "loss": noisy(1),
        "episode_return": np.repeat([20.0, 60, 300, 100, 400, 150, 300, 90], 50),
        "updates/global_ratio": noisy(3e-4),
    },
    "reinforcement learning with a loss alone": {
        "loss": noisy(np.repeat([15, 16, 14, 14, 15, 10, 22, 22], 50))
    },
}


@pytest.mark.parametrize("name", ODDITIES)
def test_a_healthy_oddity_gives_no_finding(name):
    assert diagnose(logged(ODDITIES[name])).findings == ()


@pytest.mark.parametrize("cause", ["learning_rate_high", "wrong_sign", "data", "state_reset"])
def test_a_loss_alone_tells_when_and_does_not_guess_why(cause):
    [finding] = diagnose(logged({"loss": MISTAKES[cause]["loss"]})).findings
    assert (finding.cause, "watch_optimizer" in finding.text) == ("unknown", True)
    assert 180 < finding.first_step <= finding.step <= 240


@pytest.mark.parametrize(("after", "is_finding"), [(22, False), (220, True)])
def test_a_loss_that_had_not_been_falling_has_to_rise_far(after, is_finding):
    diagnosis = diagnose(logged({"loss": noisy(np.repeat([15, 16, 14, 14, 15, 10, after, after], 50))}))
    told = diagnosis.findings if is_finding else diagnosis.remarks
    assert (bool(diagnosis.findings), 301 in [each.step for each in told]) == (is_finding, True)


@pytest.mark.parametrize(
    "factors",
    [
        {"lr": 0.1, SIZES: 0.1, "loss": np.maximum(ramp(1e-9), 0.03)},
        {"loss": ramp(0.02), "eval/": np.maximum(ramp(1e-3), 0.6)},
    ],
    ids=["the rate steps down", "the evaluation loss falls to its floor"],
)
def test_a_deep_fall_with_another_explanation_is_no_repeated_data(factors):
    assert "repeated_data" not in [each.cause for each in diagnose(logged(changed(factors))).findings]


def test_values_that_diverge_are_no_wrong_sign():
    keys = changed({"loss": np.r_[ramp(1e12, 100), 1e12 * ramp(1e3, 100)], "params/": ramp(3)})
    keys = {key: keys[key] for key in ("loss", "params/global_norm", "updates/global_ratio")}
    assert diagnose(logged(keys | {"episode_return": noisy(10)})).findings[0].cause == "unknown"


def test_updates_that_only_follow_the_gradients_are_no_higher_rate():
    keys = changed({"loss": 3, ("grads/", "updates/"): 20}, last=260)
    keys = {key: keys[key] for key in ("loss", "grads/global_norm", "updates/global_norm")}
    assert [each.cause for each in diagnose(logged(keys)).findings] == ["data"]


def test_the_overshoot_when_learning_starts_is_no_bad_batch():
    losses = np.r_[[0] * 40, 1, 1e7, noisy(5)[42:]]
    assert [each.cause for each in diagnose(logged({"loss": losses})).findings] == ["unknown"]


def test_small_ratios_beside_large_outputs_name_the_initial_weights_too():
    keys = {"td_loss": noisy(5), "updates/global_ratio": noisy(1e-5), "act/head/rms": noisy(100)}
    keys |= {"updates/adam_step_size": noisy(1e-3)}
    [finding] = diagnose(logged(keys)).findings
    assert finding.evidence["other_causes"] == ["learning_rate_low", "initialization"]


def test_weights_that_stand_still_are_found_also_if_the_rate_decays():
    keys = sound() | {"params/up/norm": np.full(400, 9.0), "updates/up/norm": 2e-3 * ramp(0.1, 400) ** 1.2}
    assert [each.cause for each in diagnose(logged(keys)).findings] == ["precision"]


def test_without_the_health_keys_tiny_updates_name_both_causes():
    keys = {key: x for key, x in sound().items() if key.startswith(("grads/", "params/"))}
    keys |= {key.replace("grads", "updates"): 1e-5 * x for key, x in keys.items() if key.startswith("grads/")}
    finding = diagnose(logged(keys)).findings[0]
    assert (finding.cause, finding.evidence["other_causes"]) == ("unknown", ["learning_rate_low", "epsilon"])


@pytest.mark.parametrize(("factors", "causes"), [({"loss": 2}, 1), ({"updates/count": 0.1}, 1), ({}, 0)])
def test_a_bad_restore_is_dated_to_the_resume(factors, causes):
    logged(keys := changed(factors), slice(200))
    findings = diagnose(logged(keys, slice(200, None), resume=True)).findings
    assert [(each.cause, each.first_step, each.step) for each in findings] == [
        ("state_reset", 201, 201)
    ] * causes


def test_a_higher_rate_after_a_resume_is_no_bad_restore():
    keys = {key: x for key, x in MISTAKES["learning_rate_high"].items() if key != "lr"}
    logged(keys, slice(200))
    [finding] = diagnose(logged(keys, slice(200, None), resume=True)).findings
    assert finding.cause == "learning_rate_high"


def test_a_bad_batch_is_named_by_its_context():
    with JaxLogTracker(dir="run") as tracker:
        for step, loss in enumerate(changed({"loss": 30}, last=201)["loss"].tolist(), 1):
            tracker.set_context({"shard": step // 100})
            tracker.log({"loss": loss})
    assert "{'shard': 2}" in diagnose("run").findings[0].text


def test_steps_that_wait_for_data_are_a_slowdown():
    columns = {"time/steps_per_sec": [10] * 10 + [5] * 10, "time/data": [0.01] * 10 + [0.11] * 10}
    [finding] = diagnose(write_run("run", columns, range(10, 201, 10))).findings
    assert (finding.cause, finding.step, "'time/data'" in finding.text) == ("slowdown", 110, True)


@pytest.mark.parametrize(("early", "causes"), [([10, 10, 10], ["slowdown"]), ([10, 10, 0.5], [])])
def test_long_waits_in_a_few_rows_are_a_slowdown_if_they_are_new(early, causes):
    run = write_run("run", {"time/steps_per_sec": early * 20 + [10, 10, 0.5] * 20}, range(10, 1201, 10))
    assert [each.cause for each in diagnose(run).findings] == causes


def test_other_weights_are_found_though_the_next_batch_was_easy():
    keys = changed({"loss": np.r_[2, [1] * 199], "params/up": 0.5})
    assert [(each.cause, each.step) for each in diagnose(logged(keys)).findings] == [("state_reset", 201)]


def test_large_steps_of_sgd_from_huge_first_outputs_are_no_high_rate():
    fading = 1 + 500 * np.exp(-STEPS / 5)
    ratio = np.where(STEPS <= 10, 0.04, np.where(STEPS <= 20, 0.06, 1e-3))
    keys = {"loss": noisy(fading), "act/head/rms": fading, "grads/global_norm": fading}
    keys |= {"updates/global_ratio": ratio, "params/global_norm": noisy(80)}
    assert [each.cause for each in diagnose(logged(keys)).findings] == ["initialization"]


def test_a_csv_file_and_a_run_of_writes_are_judged_by_their_own_steps():
    losses = changed({"loss": 30}, last=201)["loss"].tolist()
    file = make_file("step,loss\n" + "".join(f"{step},{x}\n" for step, x in enumerate(losses, 1)))
    with JaxLogTracker(dir="run") as tracker:
        for step, x in enumerate(losses, 1):
            tracker.write({"loss": x}, step=step)
    for run in (file, read_run("run")):
        assert [(each.cause, each.step) for each in diagnose(run).findings] == [("data", 201)]


def test_against_a_healthy_run_the_first_key_to_leave_it_is_named(capsys):
    logged(sound(), dir="healthy")
    logged(changed({"lr": 0.1, "loss": ramp(1.2, 400)}, first=1))
    assert diagnose("healthy", against="healthy").remarks == ()
    [finding] = diagnose("run", against="healthy").findings
    assert (finding.cause, finding.evidence["keys"]) == ("learning_rate_low", ["lr", "loss"])
    main(["diagnose", "run", "--against", "healthy"])
    assert capsys.readouterr().out == f"{diagnose('run', against='healthy')}\n"
    with pytest.raises(JaxLogError, match="no key in common"):
        diagnose("run", against=make_file("step,other\n1,2\n"))
