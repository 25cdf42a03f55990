"""`python -m tests.fuzz --models 20000` runs the random models long. `--show SEED` prints one's script."""

import argparse
import os
import sys
import time
from collections import Counter

from ggnet.backend.gpu import vulkan
from tests.fuzz import scripts, trial, worker


def _print_counts(title, counts):
    print(f"{title}:", *(f"{count:7} {name}" for name, count in counts.most_common()), sep="\n")


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--paths", nargs="+", choices=trial.PATHS, default=trial.CPU)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), metavar="N")
    parser.add_argument("--show", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.show is not None:
        return print(scripts.script(options.show))
    if options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    if "vulkan" in options.paths and (why := vulkan.survey().why_none):
        parser.error(f"{why} Or leave vulkan out of --paths.")

    outcomes, judged, failed, start = Counter(), Counter(), [], time.monotonic()
    seeds = range(options.first, options.first + options.models)
    for seed, verdict in worker.verdicts(seeds, options.paths, jobs=options.jobs):
        outcomes[verdict.outcome] += 1
        if verdict.judged:
            judged[verdict.judged] += 1
        if verdict.outcome == "FAILED":
            failed.append(seed)
            print(f"Seed {seed}: {verdict.detail}", flush=True)
        if outcomes.total() % 250 == 0:
            print(f"{outcomes.total()} models in {time.monotonic() - start:.0f} s, {len(failed)} failed", flush=True)
    _print_counts("Outcomes", outcomes)
    _print_counts("Of the models that ran, Keras judged", judged)
    spent = os.times().children_user + os.times().children_system
    print(f"{spent / max(options.models, 1):.3f} CPU s per model on {', '.join(options.paths)}")
    print("Failing seeds:", *sorted(failed) or ["none"])
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
