"""Replay of agents' own logs, which record what each call really used.

finding     which files are logs, and whose
survey      a first reading, without histories: every call once, and its cost
stretches   the calls that must be played together, in the order of a random sample
scale       what a log's histories lack, from its recorded usage
playback    one stretch through the real proxy
estimate    from the stretches that were played to all of them
document    the public form of the result
"""
