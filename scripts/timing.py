"""Timing for the benchmarks: calls in this process, and scripts in a fresh one."""

import json
import subprocess
import sys
import time
from pathlib import Path


def best_of(call, repeats=3):
    """Return the least time of `repeats` calls, and the last answer."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - start)
    return min(times), answer


def fresh(function, *arguments):
    """Return what `function` returns, and the peak memory in MB, from a process of its own."""
    script = (
        f"import json, sys, pages, {function.__module__} as module; "
        f"answer = module.{function.__name__}(*json.loads(sys.argv[1])); "
        "print(json.dumps([answer, pages.peak_megabytes()]))"
    )
    command = [sys.executable, "-c", script, json.dumps(arguments, default=str)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent).splitlines()[-1])


def seconds(value):
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"
