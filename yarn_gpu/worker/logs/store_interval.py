"""How often a worker stores a file that keeps growing."""

_SETTLED_EVERY_S = 5.0
_SETTLED_AFTER_S = 20.0


def store_every_s(min_s: float, age_s: float) -> float:
    """The interval is short early in an attempt, when most failures come and someone may watch.

    Later it is longer, since on HDFS each store costs the worker and the NameNode six calls.
    """
    return max(min_s, _SETTLED_EVERY_S * min(1, age_s / _SETTLED_AFTER_S))
