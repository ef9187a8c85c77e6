"""Thread-safe memoization that lasts as long as an object."""

from collections.abc import Callable
from functools import wraps
from threading import RLock
from typing import Concatenate


def cache_result[T, Owner, **P](compute: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
    """Cache a function's results on its first argument. Concurrent calls with equal arguments compute only once."""

    @wraps(compute)
    def get_cached_result(owner: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        cache = vars(owner).setdefault("_result_cache", {})
        lock, entry = cache.setdefault((compute, *args, *kwargs.items()), (RLock(), []))
        with lock:
            if not entry:
                entry.append(compute(owner, *args, **kwargs))
        result: T = entry[0]
        return result

    return get_cached_result
