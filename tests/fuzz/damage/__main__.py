"""`python -m tests.fuzz.damage --files 100000` opens that many damaged files. `--show SEED` explains one."""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.fuzz import worker
from tests.fuzz.damage import judging, originals


def run(seeds, folder, jobs):
    counts, failed, start = {reader: Counter() for reader in originals.READERS}, [], time.monotonic()
    for done, (seed, verdict) in enumerate(worker.verdicts(seeds, folder, judge=judging.judge, jobs=jobs), 1):
        reader, name, _ = originals.chosen(seed, folder)
        counts[reader][verdict.outcome] += 1
        if verdict.outcome == "FAILED":
            failed.append(seed)
            print(f"Seed {seed} ({name}): {verdict.detail}", flush=True)
        if done % 1000 == 0:
            print(f"{done} files in {time.monotonic() - start:.0f} s, {len(failed)} failed", flush=True)
    for title, cells in [("", judging.OUTCOMES), *((x, map(counts[x].__getitem__, judging.OUTCOMES)) for x in counts)]:
        print(f"{title:12}", *(f"{cell:>14}" for cell in cells))
    print("Failing seeds:", *sorted(failed) or ["none"], flush=True)
    return bool(failed)


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.damage", description=__doc__)
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), metavar="N")
    parser.add_argument("--show", type=int, metavar="SEED", help="say what is damaged, keep the file, and judge it")
    parser.add_argument("--originals", type=Path, metavar="FOLDER", help="keep the undamaged files here for next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := options.originals or Path(scratch, "originals")).exists():
            originals.write(folder)
        if lacking := originals.lacking(folder):
            print(f"Left out until `make tensorflow llama-cpp`: {', '.join(lacking)}", flush=True)
        if options.show is None:
            return run(range(options.first, options.first + options.files), folder, options.jobs)
        case = judging.damaged(options.show, folder, Path(tempfile.mkdtemp(prefix="damaged")))
        print(case.path, *case.dice.story, sep="\n  ", flush=True)
        ((_, verdict),) = worker.verdicts([options.show], folder, judge=judging.judge)
        print(verdict.outcome, verdict.detail, sep="\n")
        return verdict.outcome == "FAILED"


if __name__ == "__main__":
    sys.exit(main())
