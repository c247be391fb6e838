"""`jaxlog diagnose`: what went wrong in a run."""

import json
from argparse import ArgumentParser, Namespace

from jaxlog_tracking.cli.command import Command
from jaxlog_tracking.cli.flags import JSON_NUMBERS_HELP, RUN_HELP
from jaxlog_tracking.health.diagnosis import diagnose
from jaxlog_tracking.plain_text import printable
from jaxlog_tracking.runs.reader import load_replicas
from jaxlog_tracking.views.diagnose import diagnosis_json


def _add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--against", metavar="OTHER", help="a healthy run; name the keys that leave it first")
    parser.add_argument("--json", action="store_true", help="print JSON, one line for each replica")


def _run(args: Namespace) -> int:
    healthy = load_replicas(args.against, args.step) if args.against else [None]
    for at, run in enumerate(group := load_replicas(args.run, args.step)):
        against = healthy[at if len(healthy) == len(group) else 0]
        diagnosis, name = diagnose(run, against=against), run.manifest.name
        if args.json:
            print(json.dumps({"name": name, "replica": run.manifest.replica, **diagnosis_json(diagnosis)}))
        elif len(group) > 1:
            print(f"{printable(name)}:", *map(printable, diagnosis.lines()), sep="\n  ")
        else:
            print(diagnosis)
    return 0


COMMAND = Command(
    name="diagnose",
    summary="Say what went wrong in a run, where, when and why.",
    examples=[
        "jaxlog diagnose runs/first",
        "jaxlog diagnose runs/first --against runs/healthy",
        "jaxlog diagnose runs/first --json",
    ],
    add_arguments=_add_arguments,
    run=_run,
    details=(
        "The JSON has the run's name, replica, status and last_step, and:\n"
        "  findings, remarks  lists of cause, kind (the sign), first_step, step, layer, key, text, and\n"
        "                     evidence with the numbers and the consequences\n"
        "  formats            for each log histogram and number format, underflow and overflow\n"
        "  could_log          what would let more causes be told\n"
        f"{JSON_NUMBERS_HELP}"
    ),
)
