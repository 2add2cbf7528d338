"""Measures every figure that the manual quotes, and writes the manual's tables from them: `python -m benchmarks`.

Each module of `parts/` measures one subject and renders its table. To add one, list its `PART` in `parts/__init__.py`,
and put a pair of markers for each of its tables in docs/benchmarks.md.
"""
