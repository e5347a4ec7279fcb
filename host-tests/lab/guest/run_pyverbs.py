"""Runs rdma-core's own tests, unmodified, and prints a line for each: RESULT, name, verdict, reason.

Usage: run_pyverbs.py FOLDER --dev DEVICE [PATTERN...], where FOLDER contains the package `tests`.
"""

import pathlib
import signal
import sys
import time
import types
import unittest

OTHER_HARDWARE = ("mlx5", "efa", "cuda")
SECONDS_PER_TEST = 200

folder = pathlib.Path(sys.argv.pop(1), "tests")
sys.path.append(str(folder))
# The package's own __init__ imports the tests of every vendor, which is slow under emulation.
package = sys.modules["tests"] = types.ModuleType("tests")
package.__path__ = [str(folder)]
from args_parser import parser  # noqa: E402

parser.parse_args()


def time_out(*_):
    raise TimeoutError(f"no end after {SECONDS_PER_TEST} s")


def cases(suite):
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]


signal.signal(signal.SIGALRM, time_out)
for file in sorted(folder.glob("test_*.py")):
    if any(word in file.name for word in OTHER_HARDWARE):
        continue
    for case in cases(unittest.defaultTestLoader.loadTestsFromName(f"tests.{file.stem}")):
        name = case.id().removeprefix("tests.")
        if sys.argv[1:] and not any(pattern in name for pattern in sys.argv[1:]):
            continue
        result, started = unittest.TestResult(), time.monotonic()
        signal.alarm(SECONDS_PER_TEST)
        unittest.TestSuite([case]).run(result)
        signal.alarm(0)
        verdict, reason = "passed", ""
        for _, reason in result.skipped:
            verdict = "skipped"
        for _, trace in result.errors + result.failures:
            print(trace)
            verdict, reason = "failed", trace.strip().splitlines()[-1]
        print(f"{name} took {time.monotonic() - started:.1f} s")
        print("RESULT", name, verdict, " ".join(reason.split()), sep="\t", flush=True)
