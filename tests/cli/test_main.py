import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jaxlog_tracking.cli.arguments import parse
from tests.runs.made import make_file, make_run


@pytest.mark.parametrize("command", ["", "show", "diagnose", "ls", "plot", "report", "compare", "sync"])
def test_help_has_examples_that_parse(command, jaxlog, capsys):
    with pytest.raises(SystemExit, match="0"):
        jaxlog(f"{command} --help")
    examples = capsys.readouterr().out.split("examples:\n")[1].splitlines()
    assert len(examples) >= 2
    for example in examples:
        assert parse(shlex.split(example)[1:]).command.name.startswith(command)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("draw run", "invalid choice"),
        ("show nowhere", "no run at nowhere"),
        ("show 'two\nlines\x1b[2J'", r"two lines\x1b[2J"),
        ("show run los", "No key matches 'los'. Did you mean 'loss'?"),
        ("show broken.csv", "broken.csv, line 2"),
        ("show damaged", "run.json is not valid JSON"),
        ("ls nowhere", "no run at nowhere"),
        ("ls damaged", "run.json is not valid JSON"),
        ("ls run --keys los", "Did you mean 'loss'?"),
        (
            "ls run --sort los",
            "Cannot sort by 'los', which is no key and no config field. Did you mean 'loss'?",
        ),
        ("ls run --where lr", "takes FIELD=VALUE"),
        ("ls run --where lr=1", "No run has the config field 'lr'. Did you mean 'opt.lr'?"),
        ("ls run --where opt.lr=2", "No run has opt.lr=2"),
        ("plot run -o a.png --group-by seed", "No run has the config field 'seed'"),
        ("plot run -o a.png --x los", "No run has the key 'los' for the x axis. Did you mean 'loss'?"),
        ("plot run -o a.png --center median --band sem", "Use --band ci"),
        ("report run -o a.pdf", "End its name in .html"),
        ("plot run", "required: -o"),
        ("plot run -o a.gif", ".png, .svg or .pdf"),
        ("plot run -o broken.csv/a.png", "Cannot write"),
        ("plot run -o a.png --smooth 1", "--smooth takes"),
        ("plot empty.csv -o a.png", "no values"),
        ("compare run nowhere", "no run at nowhere"),
        ("compare run broken.csv", "line 2"),
        ("compare run run --rtol much", "invalid float value"),
        ("compare run run --atol nan", "atol takes"),
        ("sync run --to wanb", "Did you mean 'wandb'?"),
        ("sync run --to csv", "not a mirror"),
        ("sync nowhere --to console", "no run at nowhere"),
    ],
)
def test_bad_input_gives_one_line_and_exit_code_2(line, cause, jaxlog):
    make_run({1: {"loss": 0.5}}, config={"opt": {"lr": 1}})
    (make_run({}, dir="damaged") / "run.json").write_text("{")
    make_file("step,loss\n1,2,3\n", "broken.csv")
    make_file("step,loss\n", "empty.csv")
    printed = jaxlog(line, code=2)
    (message,) = printed.err.splitlines()
    assert message.startswith("jaxlog: error: ")
    assert cause in message
    assert not printed.out


def test_compare_exits_with_0_or_1(jaxlog):
    make_run({1: {"loss": 0.5, "acc": 0.1}})
    make_file("step,loss,acc\n1,0.501,0.2\n")
    out = jaxlog("compare run file.csv", code=1).out
    assert "loss: first at step 1" in out
    assert "acc: first at step 1" in out
    assert "match in 1 key" in jaxlog("compare run file.csv --rtol 0.01 --ignore 'a*'").out
    assert "match in 2 keys" in jaxlog("compare run file.csv --atol 0.11").out
    assert "nothing to compare" in jaxlog("compare run run --ignore loss --ignore acc", code=1).out


def test_diagnose_speaks_of_each_replica(jaxlog):
    make_run(*({1: {"loss": 1}, 2: {"loss": end}} for end in (0.5, float("nan"))))
    healthy, broken = (jaxlog(f"diagnose run/replica_{i}").out.splitlines() for i in range(2))
    assert (len(healthy), "NaN" in broken[0]) == (1, True)
    assert [line.strip() for line in jaxlog("diagnose run").out.splitlines()] == [
        "run-0:",
        *healthy,
        "run-1:",
        *broken,
    ]
    reports = map(json.loads, jaxlog("diagnose run --json").out.splitlines())
    assert [(own["replica"], [each["step"] for each in own["findings"]]) for own in reports] == [
        (0, []),
        (1, [2]),
    ]


def test_a_warning_is_one_line(jaxlog):
    make_file("step,loss\n1,0.5")
    (message,) = jaxlog("show file.csv").err.splitlines()
    assert message.startswith("jaxlog: warning: file.csv, line 2")


def test_the_installed_command_works_in_an_ascii_terminal(monkeypatch):
    make_run({1: {"größe": 1}, 2: {"größe": 2}})
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [Path(sys.executable).with_name("jaxlog"), "show", "run", "--curves"]
    out = subprocess.run(command, capture_output=True, check=True).stdout.decode("ascii")
    assert r"gr\xf6\xdfe" in out
    assert "_@" in out
    assert r"\u" not in out


def test_a_closed_pipe_is_no_error():
    make_run({1: {"loss": 1}})
    command = [sys.executable, "-m", "jaxlog_tracking.cli", "show", "run", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
