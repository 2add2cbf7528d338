"""A look inside a running engine."""


def worker_of(llm):
    """The worker of an `LLM` that runs in one process."""
    return llm.engine._thread._core._executor
