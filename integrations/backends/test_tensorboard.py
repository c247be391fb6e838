import io
import json
import math
import random
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from integrations.tensorboard_readers import accumulated, scalars, serving
from jaxlog_tracking import Histogram, Image, JaxLogTracker, TensorBoardBackend, Text, read_run
from jaxlog_tracking.backends.delivery import sync
from jaxlog_tracking.rows import COUNT_KEY
from tests.runs.outputs import Driver, wait_until


def folder_scalars(folder):
    run = read_run(folder)
    return {key: list(zip(*(part.tolist() for part in run.series(key)), strict=True)) for key in run.keys}


def test_tags_are_kept_and_media_are_native():
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    media = {
        "picture": Image(pixels),
        "note": Text("<b>*ü*</b>"),
        "spread": Histogram(range(5), [0, 2, 3, 0]),
    }
    with JaxLogTracker("tensorboard", dir="run") as tracker:
        tracker.write({"a b": 1.0, "a_b": 2.0, "a[0]": 3.0, **media})
    assert scalars(tracker.dir) == {"a b": [(0, 1)], "a_b": [(0, 2)], "a[0]": [(0, 3)]}
    events = accumulated(tracker.dir)
    (picture,), (note,), (spread,) = (
        events.Images("picture"),
        events.Tensors("note"),
        events.Histograms("spread"),
    )
    np.testing.assert_array_equal(PIL.Image.open(io.BytesIO(picture.encoded_image_string)), pixels)
    assert note.tensor_proto.string_val == ["<pre>&lt;b&gt;*ü*&lt;/b&gt;</pre>".encode()]
    found = spread.histogram_value
    assert (found.min, found.max, found.num, found.bucket_limit, found.bucket) == (1, 3, 5, [2, 3], [2, 3])


@pytest.mark.parametrize("seed", range(8))
def test_events_agree_with_the_folder_after_rewinds_rewrites_and_lost_events(seed):
    rng, count = random.Random(seed), 0
    for _ in range(4):
        count = rng.randint(0, count)
        with Driver(TensorBoardBackend(), resume=True, start_step=count, config={"seed": seed}) as run:
            for _ in range(rng.randrange(12)):
                count += rng.randrange(3)
                late = {COUNT_KEY: count} if rng.random() < 0.2 else {}
                run.write(
                    rng.randint(0, count) if late else count, {rng.choice("abc"): rng.randrange(99), **late}
                )
        assert (scalars(run.dir), run.notices) == (folder_scalars(run.dir), [])
        # A kill loses the end of the last file.
        last = max((run.dir / "tensorboard").iterdir())
        last.write_bytes(last.read_bytes()[: -rng.randrange(1, 300)])


def test_sync_can_be_repeated_after_an_interruption():
    with Driver() as run:
        for step in range(5):
            run.write(step, x=step)
    untouched = Path("run/run.json").read_bytes()
    for _ in range(2):
        sync("run", TensorBoardBackend())
        assert scalars(run.dir) == folder_scalars(run.dir)
        Path("run/run.json").write_bytes(untouched)


def test_each_replica_is_a_run():
    with JaxLogTracker("tensorboard", dir="run", replicas=2, every=1) as tracker:
        tracker.log({"x": np.array([5.0, 6.0])})
    assert [scalars(tracker.dir / f"replica_{i}") for i in (0, 1)] == [{"x": [(1, 5)]}, {"x": [(1, 6)]}]


def test_a_config_value_of_another_type_hides_no_run_in_the_hparams_tab():
    for name, warmup in {"a": 100, "b": None, "c": "auto", "d": 2.5, "e": False, "f": math.inf}.items():
        with Driver(TensorBoardBackend(), dir=f"runs/{name}", config={"warmup": warmup, "seed": 0}):
            pass
    with Driver(TensorBoardBackend(), dir="runs/g", replicas=2, config=[{"warmup": [1]}, {"warmup": 7}]):
        pass
    with serving("runs", fast=False) as get:
        query = {"allowedStatuses": ["STATUS_SUCCESS"], "sliceSize": 99}
        wait_until(lambda: get("hparams/session_groups", request=json.dumps(query))["totalSize"] == 8)
        # The page filters each column by the domain that the server gives it.
        columns = get("hparams/experiment", request="{}")["hparamInfos"]
        query["colParams"] = [
            {"hparam": column["name"]}
            | {key.replace("domain", "filter"): column[key] for key in column if key.startswith("domain")}
            for column in columns
        ]
        groups = get("hparams/session_groups", request=json.dumps(query))["sessionGroups"]
    assert [group["hparams"].get("warmup") for group in groups] == [100, None, None, 2.5, None, None, None, 7]
    assert groups[2]["hparams"] == {"warmup (string)": "auto", "seed": 0}


@pytest.mark.parametrize("fast", [False, True], ids=["python", "fast"])
def test_servers_show_a_rewound_run_with_its_media_and_hparams(fast):
    config = {"optimizer": {"lr": 0.5}, "name": "mlp", "sizes": [1, 2]}
    with Driver(TensorBoardBackend(), config=config) as run:
        for step in range(1, 7):
            run.write(step, loss=step, **({"abandoned": 1} if step > 2 else {}))
    with Driver(TensorBoardBackend(), resume=True, start_step=2) as run:
        run.write(
            3, loss=30, picture=Image(np.eye(2)), note=Text("*a*<b>"), spread=Histogram([0, 1, 2], [4, 5])
        )
        run.write(4, loss=40, empty=Histogram.from_values([]))
        run.write(1, loss=10)
        run.tracker.update_config({"size": 9})
    with serving("run", fast=fast) as get:
        here = {"run": "tensorboard"}
        wait_until(lambda: "empty" in get("histograms/tags").get("tensorboard", ()))
        assert list(get("scalars/tags")["tensorboard"]) == ["loss"]
        points = get("scalars/scalars", tag="loss", **here)
        assert [point[1:] for point in points] == [[1, 10], [2, 2], [3, 30], [4, 40]]
        assert get("histograms/histograms", tag="spread", **here)[0][1:] == [3, [[0, 1, 4], [1, 2, 5]]]
        assert [image["step"] for image in get("images/images", tag="picture", **here)] == [3]
        assert "<pre>*a*&lt;b&gt;</pre>" in get("text/text", tag="note", **here)[0]["text"]
        request = json.dumps({"allowedStatuses": ["STATUS_SUCCESS", "STATUS_UNKNOWN"], "sliceSize": 9})
        (group,) = get("hparams/session_groups", request=request)["sessionGroups"]
        assert group["hparams"] == {"optimizer.lr": 0.5, "name": "mlp", "sizes": "[1, 2]", "size": 9}
        assert [(metric["name"]["tag"], metric["value"]) for metric in group["metricValues"]] == [
            ("loss", 40)
        ]
