"""Timing a pipeline against the step that it feeds. It knows data only as a Probe, and a step only as a Consumer.

`profiler` holds the order of the work. `feed` reads the batches, `rounds` times them with and without the step, and
`timing` decides for how long. `analysis` turns those samples into a verdict, and `assemble` into a Profile.

`waste` turns times into shares of an epoch. Its evidence comes from `compiling`, which projects the cost of new shapes,
and from `savings`, which times the step without what `padding` and `front_layers` find. `progress` shows the wait.
"""
