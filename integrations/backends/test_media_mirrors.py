"""Videos, sounds and tables in the real W&B client and TensorBoard, live and through `jaxlog sync`."""

import html
import io
import json
import re
from pathlib import Path

import numpy as np
import PIL.Image
from tensorboard.plugin_util import markdown_to_safe_html

from integrations.tensorboard_readers import accumulated
from integrations.wandb_server import connected
from jaxlog_tracking import Audio, Table, Text, Video, WandbBackend
from jaxlog_tracking.cli import main
from tests.runs.outputs import Driver, new_tracker, step
from tests.test_media import film

TEXTS = [
    "<script>alert(1)</script>",
    "**a** | [b](c) &amp;",
    "a\n\n```\n# b\n```\n\n~~~~\nc\n~~~~\n",
    "=1+1",
    "007",
]
MEDIA = {
    "video": Video(film(), fps=10),
    "audio": Audio(np.linspace(-1, 1, 800), 8000),
    "table": Table({"<em>text": TEXTS, "n": [1, 2.5, None, 4, 5]}),
}


def test_wandb_gets_its_own_types_live_and_by_sync(monkeypatch):
    with connected(monkeypatch) as server:
        with new_tracker("wandb") as tracker:
            tracker.write(MEDIA | {"../ü " * 99: Table({"a": ["\udc80", 1]})})
        assert not main(["sync", "run", "--to", "wandb", "--again"])
    assert len(server.runs) == 2
    for run in server.runs.values():
        (row,) = run.history
        assert [row[key]["_type"] for key in MEDIA] == ["video-file", "audio-file", "table-file"]
        video, audio, table = (run.files[row[key]["path"]] for key in MEDIA)
        assert (video, audio) == (MEDIA["video"].mp4, MEDIA["audio"].wav)
        for stored in map(json.loads, (table, run.files["artifact/table.table.json"])):
            assert (stored["columns"], stored["data"]) == (["<em>text", "n"], MEDIA["table"].rows)


def test_a_table_that_wandb_cannot_take_costs_no_number(monkeypatch):
    with connected(monkeypatch) as server, Driver(WandbBackend()) as run:
        server._on_ArtifactType = None
        run.write(1, MEDIA, loss=0.5)
    (row,), (notice,) = server.run.history, run.notices
    assert (row["loss"], row["audio"]["_type"], "got it as text" in notice) == (0.5, "audio-file", True)
    assert "&lt;script&gt;" in server.run.files[row["table"]["path"]].decode()


def test_tensorboard_gets_a_gif_a_sound_and_a_table_whose_text_stays_text():
    with new_tracker("tensorboard") as tracker:
        step(tracker, MEDIA, text=Text(TEXTS[2]), long=Table({"n": range(2500)}))
        step(tracker, MEDIA)
    with new_tracker("tensorboard", resume=True, start_step=1):
        pass
    for _ in ("live", "synced"):
        events = accumulated(Path("run"))
        (video,), (audio,) = events.Images("video"), events.Audio("audio")
        gif = PIL.Image.open(io.BytesIO(video.encoded_image_string))
        gif.seek(5)
        assert np.abs(np.asarray(gif.convert("RGB"), int) - film()[5]).mean() < 4
        assert (audio.encoded_audio_string, audio.sample_rate) == (MEDIA["audio"].wav, 8000)
        table, text, long = (
            markdown_to_safe_html(events.Tensors(key)[-1].tensor_proto.string_val[0])
            for key in ("table", "text", "long")
        )
        assert set(re.findall(r"<(\w+)", table)) == {"table", "thead", "tbody", "tr", "th", "td", "br", "pre"}
        assert (
            list(map(html.unescape, re.findall("<tr><td>(.*?)</td>", table.replace("<br>", "\n"), re.S)))
            == TEXTS
        )
        assert html.unescape(text) == f"<pre>{TEXTS[2]}</pre>"
        assert "500 more rows" in long
        assert not main(["sync", "run", "--to", "tensorboard", "--again"])
