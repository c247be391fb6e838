"""The run folder: its format, and how it is written and read. Nothing here imports JAX.

What a folder holds:

- `format`: the names of the files, and the contents of `run.json`, `metrics.csv` and `media.jsonl`.
- `config`, `origin`: the config and the record of how the run was started, both for `run.json`.
- `incidents`: the steps in which something went wrong, in `incidents.jsonl`.
- `edits`: a change to the name, tags and notes.
- `summary`: each key's last, least, greatest and mean value, cached in a file.

Writing, for a tracker:

- `resume` checks the arguments, and creates, clears or continues the folder that `places` has chosen.
- `rewind` finds where a stored run ends, repairs it, and moves later rows to a backup. `fork` copies another run's.
- `writer` is what the tracker calls. It takes the `lock`, and has a `folder` save the rows of each run.

Reading:

- `reader` has `read_run`. It parses the tracker's own files with `columns`, and other programs' with `sources`.
- `search` finds the runs below a folder, a glob or a URL, and `notebook` shows them as HTML tables.
- `first_release` keeps the classes that the first release's pickles of a `Run` name.

Runs at a URL, which are always written and read through a local copy:

- `upload` sends that copy, `remote` fetches it, and `journal` makes and applies the patches that travel between.
- `live` has the names of those patches, of the writers' claims and of edits.

Words that these modules share:

- The *count* is the number of training steps so far. A *label* is a number that a row shows instead, such as the
  tokens seen. A row's `step` is its label if it has one, and otherwise its count.
- A *row* is the values that are saved together. It becomes one *line* of `metrics.csv`, the *table*, with a *cell* for
  each key.
- The *manifest* is the contents of `run.json`.
- A *backend* is the class for one service, such as W&B. A *mirror* is one backend following one run folder.
"""
