"""A backend that keeps each row's numbers as a line of `rows.jsonl` in the run folder."""

import json

from jaxlog_tracking import Backend, Row, RunInfo


class JsonlBackend(Backend):
    def start(self, run: RunInfo) -> None:
        self.path = run.dir / "rows.jsonl"
        resumed = run.resume_step is not None and self.path.exists()
        lines = self.path.read_text().splitlines(keepends=True) if resumed else []
        # Rows after resume_step will come again.
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= run.resume_step]
        self.path.write_text("".join(kept))

    def write(self, row: Row) -> None:
        numbers = {key: value for key, value in row.values.items() if isinstance(value, int | float)}
        with self.path.open("a") as file:
            file.write(json.dumps({"step": row.step, "values": numbers}) + "\n")
