"""`pleat demo` and `pleat replay`: the real proxy against the simulated provider, offline.

A replay finds the logs (`finding`), reads and prices every call in them (`survey`), plays a sample of their
histories (`sample`, `player`), and adds up the figures (`document`). `run` does those in turn.
"""

from proxy.replay.demo import running_demo
from proxy.replay.offline import offline_proxy, run_cancellably, until_stopped
from proxy.replay.run import Replay, ReplayOptions

__all__ = [
    "Replay",
    "ReplayOptions",
    "offline_proxy",
    "run_cancellably",
    "running_demo",
    "until_stopped",
]
