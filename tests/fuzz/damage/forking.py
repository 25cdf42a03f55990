"""Runs the child process of ggnet's HDF5 reader as a fork of a small process that has imported h5py already.

The child's code and limits are the real ones. A new interpreter for each file would cost far more than the reading.
"""

import functools
import os
import pickle
import subprocess
import sys
import tempfile


def _serve():
    import h5py  # noqa: F401

    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    compiled = functools.cache(lambda path: compile(open(path).read(), path, "exec"))  # noqa: SIM115
    while requests.peek(1):
        arguments, data = pickle.load(requests)
        code = compiled(arguments[0])
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            os.pwrite(given.fileno(), data, 0)
            if not (child := os.fork()):
                try:
                    for number, file in enumerate((given, output, errors)):
                        os.dup2(file.fileno(), number)
                    sys.argv = arguments
                    exec(code, {"__name__": "__main__"})
                finally:
                    os._exit(1)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            pickle.dump((status, *(x.seek(0) or x.read() for x in (output, errors))), replies)
        replies.flush()


@functools.cache
def _server():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "HDF5_PLUGIN_PRELOAD": "::"}
    return subprocess.Popen(
        [sys.executable, "-P", __file__], -1, None, subprocess.PIPE, subprocess.PIPE, env=environment
    )


@functools.lru_cache(32)
def _answer(arguments, data):
    pickle.dump((list(arguments), data), _server().stdin)
    _server().stdin.flush()
    return pickle.load(_server().stdout)


TimeoutExpired = subprocess.TimeoutExpired


def run(command, input, **_):
    """With it, this module stands in for `subprocess`."""
    return subprocess.CompletedProcess(command, *_answer(tuple(command[2:]), input))


if __name__ == "__main__":
    _serve()
