"""The benchmark suite. ``step.py`` runs it; docs/benchmarks.md gives the method."""
