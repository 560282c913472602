"""Timing a pipeline against the step that it feeds. `profiler` holds the order of the work."""
