"""`python -m tests.fuzz --models 10000` runs the random models long. `--show SEED` prints one's script."""

import argparse
import sys
import time
from collections import Counter

from ggnet.backend.gpu import vulkan
from tests.fuzz import scripts, trial, worker


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--paths", nargs="+", choices=trial.PATHS, default=trial.PATHS)
    parser.add_argument("--show", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.show is not None:
        return print(scripts.script(options.show))
    if "vulkan" in options.paths and (why := vulkan.survey().why_none):
        parser.error(f"{why} Or pass --paths tuned portable.")

    counts, failed, start = Counter(), [], time.monotonic()
    for seed, verdict in worker.verdicts(range(options.first, options.first + options.models), options.paths):
        counts[verdict.outcome] += 1
        if verdict.outcome == "FAILED":
            failed.append(seed)
            print(f"Seed {seed}: {verdict.detail}", flush=True)
        if counts.total() % 500 == 0:
            print(f"{counts.total()} models in {time.monotonic() - start:.0f} s", flush=True)
    for outcome, count in counts.most_common():
        print(f"{count:7} {outcome}")
    print(f"{(time.monotonic() - start) / max(options.models, 1):.2f} s per model on {', '.join(options.paths)}")
    print("Failing seeds:", *failed or ["none"])
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
