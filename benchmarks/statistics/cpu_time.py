"""CPU time measurement for the statistics benchmarks."""

import time
from collections.abc import Callable


def measure_cpu_seconds(function: Callable[[], object], repeats: int) -> float:
    """Return the mean CPU time of ``function``, after one untimed call that may compile or import."""
    function()
    started = time.process_time()
    for _ in range(repeats):
        function()
    return (time.process_time() - started) / repeats
