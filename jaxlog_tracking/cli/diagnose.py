"""`jaxlog diagnose`: what went wrong in a run."""

import json
from argparse import ArgumentParser, Namespace

from jaxlog_tracking.cli.command import Command
from jaxlog_tracking.cli.flags import RUN_HELP
from jaxlog_tracking.health.diagnosis import diagnose
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.runs.reader import load_replicas
from jaxlog_tracking.views.diagnose import diagnosis_json, diagnosis_lines


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON, one line for each replica")


def _run(args: Namespace) -> int:
    for run in (group := load_replicas(args.run, args.step)):
        diagnosis, name = diagnose(run), run.manifest.name
        if args.json:
            print(json.dumps({"name": name, "replica": run.manifest.replica, **diagnosis_json(diagnosis)}))
        elif len(group) > 1:
            print(f"{printable(name)}:", *diagnosis_lines(diagnosis), sep="\n  ")
        else:
            print(*diagnosis_lines(diagnosis), sep="\n")
    return 0


COMMAND = Command(
    name="diagnose",
    summary="Say what went wrong in a run, where and when.",
    examples=["jaxlog diagnose runs/first", "jaxlog diagnose runs/first --json"],
    add_arguments=_add_arguments,
    run=_run,
)
