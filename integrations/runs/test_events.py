"""Event files that TensorBoard's and tensorboardX's own code wrote, with TensorBoard's reader as the reference."""

import json
import math
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto
from tensorboardX import SummaryWriter

from jaxlog_tracking import JaxLogError, JaxLogWarning, read_run, read_runs
from jaxlog_tracking.cli import main
from jaxlog_tracking.runs.reader import load_replicas
from tests.runs.made import contents, make_file, make_run


def write(events, folder="logs", name="1.host"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with open(path := Path(folder, f"events.out.tfevents.{name}"), "wb") as file:
        for event in [Event(file_version="brain.Event:2"), *events]:
            RecordWriter(file).write(event.SerializeToString())
    return path


def scalars(tag, values):
    return [Event(step=step, wall_time=9 + step, summary=scalar_pb(tag, x)) for step, x in values.items()]


def jaxlog(line):
    assert main(shlex.split(line)) == 0


@pytest.mark.parametrize("seed", range(3))
def test_restarts_of_tensorboardx_read_as_tensorboard_reads_them(seed):
    rng, start = np.random.default_rng(seed), 0
    for number in range(3):
        with SummaryWriter("logs", purge_step=start or None, filename_suffix=f".{number}") as writer:
            for step in range(start, end := start + int(rng.integers(5, 30))):
                writer.add_scalar("train/loss", rng.normal(), step)
                if rng.random() < 0.3 or not step:
                    writer.add_scalar("eval", math.inf if step % 5 == 1 else rng.normal(), step)
            writer.add_text("note", "hello", step)
            writer.add_histogram("weights", rng.normal(size=9), step)
        start = int(rng.integers(1, end))
    theirs = EventAccumulator("logs", size_guidance={"scalars": 0}).Reload()
    assert contents("logs") == {
        tag: {each.step: each.value for each in theirs.Scalars(tag)} for tag in theirs.Tags()["scalars"]
    }


def test_tensors_of_every_type_are_scalars_and_hparams_are_the_config():
    types = ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]
    tensors = {name: make_tensor_proto(np.array(2.5).astype(name)) for name in types}
    for name in types:
        raw = np.array(2.5).astype(name).tobytes()
        tensors[f"raw {name}"] = TensorProto(dtype=tensors[name].dtype, tensor_content=raw)
    tensors["bfloat16"] = TensorProto(dtype="DT_BFLOAT16", half_val=[0x4020])
    tensors["vector"] = make_tensor_proto(np.ones(2))
    summaries = [
        Summary(value=[Summary.Value(tag=tag, tensor=tensor) for tag, tensor in tensors.items()]),
        hparams_pb({"lr": 0.003, "seed": 1, "algo": "ppo", "clip": True}),
        text_pb("note", "7"),
        histogram_pb("weights", [1.0, 2.0]),
        scalar_pb("loss", math.nan),
    ]
    later = scalars("loss", {4: 0.5})
    later[0].summary.value[0].ClearField("metadata")
    write([*(Event(step=3, wall_time=5, summary=summary) for summary in summaries), *later])
    wanted = {
        f"{form}{name}": {3: np.array(2.5).astype(name).item()} for name in types for form in ("", "raw ")
    }
    assert contents("logs") == wanted | {"bfloat16": {3: 2.5}, "loss": {3: "nan", 4: 0.5}}
    run = read_run("logs")
    assert json.dumps(run.config) == '{"algo": "ppo", "clip": true, "lr": 0.003, "seed": 1}'
    assert (run.name, run.status, run.to_pandas()["wall_time"].tolist()) == ("logs", None, [5, 13])


def test_a_restart_without_a_purge_step_replaces_only_the_keys_that_go_back():
    write(scalars("loss", {1: 1, 2: 2, 3: 3, 4: 4}) + scalars("size", {0: 9}), name="9.host.99")
    write(scalars("eval", {4: 7}), name="9.host.100")
    write(scalars("size", {0: 9}) + scalars("loss", {2: 20, 3: 30}), name="10.another")
    with pytest.warns(
        JaxLogWarning, match=r"tfevents.10.another goes back to step 2 of 'loss'.* of 'loss' are"
    ):
        assert contents("logs") == {"loss": {1: 1, 2: 20, 3: 30}, "size": {0: 9}, "eval": {4: 7}}


def test_within_a_file_a_start_takes_steps_back_and_the_last_value_of_a_step_wins():
    start = Event(step=2, session_log=SessionLog(status=SessionLog.START))
    write([*scalars("x", {1: 1, 2: 2, 5: 5}), start, *scalars("x", {4: 4, 3: 3}), *scalars("x", {3: 30})])
    with pytest.warns(JaxLogWarning, match="several values of 'x'"):
        assert contents("logs") == {"x": {1: 1, 3: 30, 4: 4}}


def test_a_file_torn_at_any_byte_keeps_its_whole_events_and_the_next_file():
    whole = write(scalars("x", {1: 1})).stat().st_size
    data = (file := write(scalars("x", {1: 1, 2: 2}))).read_bytes()
    write(scalars("x", {3: 3}), name="2.host")
    for end in range(whole + 1, len(data)):
        for zeros in (0, 200):
            file.write_bytes(data[:end] + bytes(zeros))
            with pytest.warns(JaxLogWarning, match=f"the last event of {file.name} is cut short"):
                assert contents("logs") == {"x": {1: 1, 3: 3}}
    assert load_replicas("logs", live=True)[0].columns.steps.tolist() == [1, 3]


def test_damage_before_the_last_event_is_an_error_that_names_the_file():
    whole = write(scalars("x", {1: 1})).stat().st_size
    data = (file := write(scalars("x", {1: 1, 2: 2}))).read_bytes()
    for at in range(whole):
        file.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        with pytest.raises(JaxLogError, match=f"{file.name} is damaged"):
            read_run("logs")


def test_other_mistakes_are_named(monkeypatch):
    write([Event(summary=text_pb("note", "hello"))], "texts")
    with pytest.raises(FileNotFoundError, match="texts has TensorBoard events, but no scalars"):
        read_run("texts")
    with open(file := write([], "other"), "ab") as stream:
        RecordWriter(stream).write(b"\xff")
    with pytest.raises(ValueError, match=f"{file.name}: the record at byte 31 is no event"):
        read_run("other")
    write(scalars("x", {1: 1}), "logs/train")
    with pytest.raises(FileNotFoundError, match=r"Did you mean logs.train"):
        read_run("logs")
    with pytest.raises(ValueError, match="holds TensorBoard events, whose steps cannot be replaced by 'x'"):
        read_runs("logs", step="x")
    monkeypatch.setitem(sys.modules, "tensorboardX.proto.event_pb2", None)
    with pytest.raises(ImportError, match=r"jaxlog-tracking\[tensorboard\]"):
        read_runs("logs")
    make_run({1: {"x": 1}}, dir="logs/ours")
    with pytest.warns(JaxLogWarning, match="logs.train holds TensorBoard events. Cannot import"):
        assert len(read_runs("logs")) == 1


def test_events_are_found_beside_our_runs_and_our_mirrors_are_not(capsys):
    make_run({1: {"x": 1}, 2: {"x": 0.5}}, dir="runs/ours", config={"lr": 2})
    make_run({1: {"x": 1}}, {1: {"x": 2}}, dir="runs/seeds")
    for folder in ("runs/old", "runs/old/a/b", "runs/tensorboard", "runs/ours/own_writer"):
        write(scalars("x", {1: 3}), folder)
    write([], "runs/profile", "1.host.profile-empty")
    for run in ("ours", "seeds", "old"):
        jaxlog(f"sync runs/{run} --to tensorboard")
    wanted = ["old", "b", "ours", "seeds-0", "seeds-1", "tensorboard"]
    assert [run.name for run in read_runs("runs")] == wanted
    assert [run.name for run in read_runs("runs/ours", "runs/ours/*r[d]")] == ["ours"]
    assert contents("runs/ours/tensorboard") == contents("runs/ours")
    assert read_run("runs/ours/tensorboard").config == {"lr": 2}


def test_events_at_a_url():
    write(scalars("x", {1: 3}), "store/sweep/a")
    url = Path("store/sweep").absolute().as_uri()
    assert contents(f"{url}/a") == {"x": {1: 3}}
    assert [run.name for run in read_runs(url)] == ["a"]


@pytest.mark.parametrize("source", ["logs", "log.jsonl", "all.csv"])
def test_every_command_takes_every_source(source, capsys):
    losses = {1: 4, 2: 2, 3: math.nan}
    make_run({step: {"loss": x} for step, x in losses.items()}, dir="ours")
    write(scalars("loss", losses))
    make_file(
        "".join(json.dumps({"step": step, "loss": x}) + "\n" for step, x in losses.items()), "log.jsonl"
    )
    rows = [f"{step},{seed},{x}\n" for seed in (0, 1) for step, x in losses.items()]
    make_file("step,seed,loss\n" + "".join(rows), "all.csv")
    count, one = (2, "all.csv/seed=1") if source == "all.csv" else (1, source)

    def printed(line):
        jaxlog(line)
        return capsys.readouterr().out

    shown = json.loads(printed(f"show {source} --json"))
    assert (shown["replicas"], shown["keys"]["loss"]["min"]) == (count, 2)
    assert len(json.loads(printed(f"ls ours {source} --json"))) == 1 + count
    assert printed(f"diagnose {source} --json").count("\n") == count
    printed(f"compare {one} {source if count == 1 else 'all.csv/seed=0'}")
    assert f"Sent {3 * count} rows" in printed(f"sync {source} --to tensorboard")
    assert "up to date" in printed(f"sync {one} --to tensorboard")
    (sent, *_) = Path().glob("**/*.sync/**/tensorboard")
    assert contents(sent) == contents("ours") == contents(one)
    assert {run.name for run in read_runs(".")} == {"ours", "logs"}


@pytest.mark.slow
def test_sources_are_drawn_beside_our_runs():
    make_run({1: {"ours": 1}, 2: {"ours": 2}})
    write(scalars("from_events", {1: 1, 2: 2}))
    make_file('{"frames": 1, "from_json": 1}\n', "log.jsonl")
    make_file("frames,seed,from_csv\n1,0,1\n1,1,2\n")
    for line in ("plot -o out.svg", "report -o out.html"):
        jaxlog(f"{line} run logs log.jsonl file.csv --step frames")
        text = Path(line.split()[-1]).read_text("utf-8")
        assert all(key in text for key in ("ours", "from_events", "from_json", "from_csv"))


@pytest.mark.parametrize(
    "path", [".", "wandb", "wandb/offline-run-1-ab", "wandb/offline-run-1-ab/run-ab.wandb"]
)
def test_a_wandb_folder_gets_advice(path):
    Path("wandb/offline-run-1-ab/files").mkdir(parents=True)
    make_file(b":W&B\xe1\xbe\0", "wandb/offline-run-1-ab/run-ab.wandb")
    for read in (read_run, read_runs):
        with pytest.raises(FileNotFoundError, match=r"`wandb sync wandb.offline-run-1-ab`.*JSON Lines"):
            read(path)
