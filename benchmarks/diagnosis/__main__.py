"""Train, log and score the runs of the diagnosis benchmark.

python -m benchmarks.diagnosis                  all three stages
python -m benchmarks.diagnosis log score        after a change to the tracker's live detectors
python -m benchmarks.diagnosis score --misses   after a change to the diagnosis
"""

import argparse
import dataclasses
import fnmatch
import pickle
import time
from pathlib import Path

from benchmarks.diagnosis import scoring
from benchmarks.diagnosis.adversarial import GAN
from benchmarks.diagnosis.cases import SEEDS, cases_of
from benchmarks.diagnosis.control import DQN, PPO
from benchmarks.diagnosis.folders import VIEWS, Habits, write_folder
from benchmarks.diagnosis.supervised import Convnet, Language, Regression, VisionTransformer

FAMILIES = {
    family.name: family
    for family in (Regression(), Language(), Convnet(), PPO(), DQN(), GAN(), VisionTransformer())
}
KEPT_OUT = (
    VisionTransformer.name
)  # No rule or threshold of the diagnosis may be chosen by looking at its runs.
STAGES = "train", "log", "score"


def train(family, pattern, root):
    """Save each case with its label and what it logged. The plain runs are always trained, as the others need them."""
    plain, weights = [], []
    for number, case in enumerate(cases_of(family)):
        if number >= SEEDS and not fnmatch.fnmatch(case.name, pattern):
            continue
        trained, params = family.train(
            case.seed, case.knobs, weights[case.seed] if case.is_pretrained else None
        )
        if number < SEEDS:
            plain.append(trained)
            weights.append(params)
        is_harmful = bool(case.causes) and scoring.did_harm(case, trained, plain)
        path = root / "steps" / f"{case.title}.pickle"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps((dataclasses.replace(case, knobs=None), is_harmful, trained)))


def saved(families, pattern, root):
    for family in families:
        for path in sorted((root / "steps" / family.name).glob(f"{pattern}.pickle")):
            yield family, *pickle.loads(path.read_bytes())


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}; by default all"
    )
    parser.add_argument("--dir", type=Path, default=Path("runs/diagnosis"))
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--views", nargs="+", choices=VIEWS, default=VIEWS)
    parser.add_argument("--cases", default="*", help="a glob on the names of cases")
    parser.add_argument("--misses", action="store_true", help="list the runs that were judged wrongly")
    args = parser.parse_args(argv)
    stages, families = args.stages or STAGES, [FAMILIES[name] for name in args.families]
    if unknown := set(stages) - set(STAGES):
        parser.error(f"There is no stage {unknown.pop()!r}. Choose from {', '.join(STAGES)}.")

    for family in families if "train" in stages else ():
        began = time.process_time()
        train(family, args.cases, args.dir)
        print(f"Trained {family.name} in {time.process_time() - began:.0f} s of CPU.", flush=True)
    if not any(saved(families, args.cases, args.dir)):
        parser.error(f"{args.dir} holds no such training. Run the stage 'train' first.")
    for view in args.views:
        results = []
        for family, case, is_harmful, trained in saved(families, args.cases, args.dir):
            if view == "loss_only" and "slowdown" in case.causes:
                continue
            folder = args.dir / view / case.title
            if "log" in stages:
                write_folder(folder, case, family, trained, view)
            if "score" in stages:
                every = Habits.of(case, family).every
                results.append(scoring.judge(folder, case, is_harmful, view, every, family.steps))
        scoring.print_tables(results, view, KEPT_OUT)
        if args.misses:
            scoring.print_misses(results)


if __name__ == "__main__":
    main()
