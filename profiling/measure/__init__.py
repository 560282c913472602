"""Timing a pipeline against the step that it feeds. It knows data only as a Probe, and a step only as a Consumer.

`profiler` holds the order of the work. `feed` reads the batches, `rounds` times them with and without the step, and
`timing` decides for how long. `analysis` turns those samples into a verdict, and `assemble` into a Profile.
"""
