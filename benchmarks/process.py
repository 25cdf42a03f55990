"""One epoch in a fresh process, for start-up time and peak memory: python -m benchmarks.process NAME WORKLOAD ..."""

import os
import sys

from benchmarks.frameworks import CONTENDERS
from benchmarks.report import peak_kilobytes
from benchmarks.workloads import ALL

name, workload, threads, steps, backend = sys.argv[1:]
CONTENDERS[name](ALL[workload], int(threads), backend).epoch(*ALL[workload].data(int(steps)))
print(peak_kilobytes(), flush=True)
os._exit(0)
