"""The work that the C++ core hands to its threads."""

from collections import namedtuple

Job = namedtuple("Job", "items bytes threads seconds")
"""`bytes` are what it reads, or as many as take as long as its arithmetic."""


def record_jobs(ops, body):
    """The jobs that `body` causes, and how often a thread looked at another's share."""
    jobs, looks = ops._core.record_jobs(body)
    return [Job(*fields) for fields in jobs], looks
