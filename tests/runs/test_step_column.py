"""Which column of a file from elsewhere holds the steps, and whether they start again."""

import random

import pytest

from jaxlog_tracking import JaxLogWarning, read_run
from tests.runs.made import contents, make_file, make_run

# Stable-Baselines3 leaves its iterations empty on the line of an evaluation.
BASELINES = "time/fps,time/iterations,reward,time/total_timesteps\n900,1,0.5,64\n,,0.6,100\n800,2,0.7,128\n"
TUNE = (
    "loss,timestamp,checkpoint_dir_name,done,training_iteration,trial_id,date,pid,node_ip\n"
    "0.5,1700000001,,False,1,5e3f1_00000,2024-01-02_03-04-05,77,10.0.0.1\n"
    "0.25,1700000002,checkpoint_000000,True,2,5e3f1_00000,2024-01-02_03-04-06,77,10.0.0.1\n"
)


def of_steps(*steps):
    return "step,x\n" + "".join(f"{step},{line}\n" for line, step in enumerate(steps))


@pytest.mark.parametrize(
    ("text", "where"),
    [
        (of_steps(0, 1, 0, 1), "line 4: .* at 0 after 1"),
        (of_steps(*range(9), 8, 7, 8, 9), "line 12: .* at 7 after 8"),
        (of_steps(2, 4, 6, 8, 3, 5, 7), "line 6: .* at 3 after 8"),
        (of_steps(10, 20, 30, 40, 35, 45), "line 6: .* at 35 after 40"),
        (of_steps(8, 6, 4, 2, 7, 5, 3), "line 6: .* at 7 after 2"),
        ("step,wall_time,x\n2,0.5,1\n4,1.5,1\n3,9.5,1\n", "line 4: .* at 3 after 4"),
        ("Title\n\nepoch;x\n0;5\n\n1;4\nepoch;x\n# again\n0;3\n", "line 9: .* at 0 after 1"),
        ("step,lr,x\n1,,9\n2,,8\n1,0.1,\n1,,7\n2,,6\n", "line 4: .* at 1 after 2"),
    ],
)
def test_steps_that_start_again_are_reported_once(text, where):
    with pytest.warns(JaxLogWarning, match=where) as caught:
        read_run(make_file(text))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        of_steps(5, 4, 4, 3, 2, 1),
        of_steps(1, 2, 4, 3, 5, 6),
        of_steps(4, 5, 9, 1, 2, 3),
        of_steps(*random.Random(0).sample(range(1000), 30)),
        of_steps(*sorted(range(100), key=str)),
        "step,wall_time,x\n2,2,1\n4,4,1\n6,6,1\n3,3,1\n5,5,1\n",
        "epoch,step,x,val\n0,4,1,\n0,4,,2\n1,9,3,\n1,9,,4\n0,4,1,\n",
        "epoch,step,x,val\n0,0,1,\n0,5,2,\n1,10,3,\n1,15,4,\n1,0,,5\n1,5,,6\n",
    ],
)
def test_lines_that_are_merely_out_of_order_are_not(text):
    steps = list(contents(make_file(text))["x"])
    assert steps == sorted(steps)


def test_a_named_column_holds_the_steps():
    steps, rewards = read_run(make_file(BASELINES), step="time/total_timesteps").series("reward")
    assert (steps.tolist(), rewards.tolist()) == ([64, 100, 128], [0.5, 0.6, 0.7])


def test_columns_of_text_share_one_warning():
    with pytest.warns(JaxLogWarning, match="'done'.*'trial_id', 'date', 'node_ip'") as caught:
        run = read_run(make_file(TUNE), step="Training_Iteration")
    assert len(caught) == 1
    assert run.series("loss")[0].tolist() == [1, 2]


def test_a_column_called_step_is_kept_as_the_count():
    run = read_run(make_file("step,wall_time,tokens\n1,0.5,64\n2,1.5,128\n"), step="tokens")
    assert run.to_pandas().to_dict("list") == {
        "step": [64, 128],
        "wall_time": [0.5, 1.5],
        "time/count": [1, 2],
    }


@pytest.mark.parametrize(
    ("text", "step", "message"),
    [
        (BASELINES, None, r"--step NAME.*Candidates: 'time/total_timesteps'\.$"),
        (
            "Trial\n" + TUNE.replace(",", ";"),
            None,
            r"Candidates: 'training_iteration' and 'timestamp'\.$",
        ),
        ("a,b\n0.5,1\n0.25,1\n", None, "No column counts up"),
        (BASELINES, "total_timesteps", "'total_timesteps' column. Did you mean 'time/total_timesteps'"),
        (BASELINES, "time/iterations", "line 3: the step '' is not a whole number"),
        ("n,n\n1,2\n", "n", "two columns are named 'n'"),
        (BASELINES, " ", "is empty"),
        (BASELINES, 3, "step takes the name of a column"),
    ],
)
def test_a_missing_or_unfit_step_column(text, step, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read_run(make_file(text), step=step)


def test_a_run_folder_keeps_its_steps():
    with pytest.raises(ValueError, match="cannot be replaced by 'epoch'"):
        read_run(make_run({5: {"epoch": 1}}), step="epoch")
