"""The page of `jaxlog report`, `jaxlog serve` and `Runs.show`: one script, with two sources of data.

The script, in `script/`, only draws. It asks a source questions, which `script/types.d.ts` lists.

- `watch` keeps the runs up to date, and `answers` answers the questions with numbers from `analysis`. The longer
  answers are made in `catalog`, `lines`, `media` and `incidents`, and `packets` encodes them all.
- `server` passes a browser's questions to `answers`, and `notebook` starts one for a notebook.
- `report` writes the answers into the page ahead of time. It cannot know how its reader will choose and group the runs,
  so `script/regrouping.js` and `script/matching.js` repeat those rules of `analysis`, and a test holds them equal.
- `document` puts the HTML, the style and the script together.
"""
