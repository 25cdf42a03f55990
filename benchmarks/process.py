"""One epoch in a fresh process, for start-up time and peak memory: python -m benchmarks.process NAME WORKLOAD ..."""

import os
import re
import sys
from pathlib import Path

from benchmarks.frameworks import CONTENDERS
from benchmarks.workloads import ALL

name, workload, threads, steps, backend = sys.argv[1:]
CONTENDERS[name](ALL[workload], int(threads), backend).epoch(*ALL[workload].data(int(steps)))
# Unlike getrusage, this peak does not include the parent's from before the exec.
print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1], flush=True)
os._exit(0)
