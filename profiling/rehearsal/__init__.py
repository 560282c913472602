"""Letting a script really train while its loops are cut short, and forecasting the whole run from that.

What the script does reaches the `rehearsal` in four ways. `instrument` makes the user's own loops, and their
`periodic` conditions, call `hooks`. `taps` stand in the loaders, `steps` notices gradients and optimizers, and
`trainers` tell of the epochs that a library runs.

The rehearsal writes a `record` of nested loops through its `timeline`, while the `sampler` adds stacks. `pacing` says
when a loop has been seen for long enough. Before the main loop is cut, `trials` try changes on its step.

Afterwards `parts` says what each stack was doing, with the `roles` of the user's statements, which it finds in their
`syntax` and by the `weights` that they reach. `forecast` scales the `steady` rounds of the cut loops back up, and
`fits` picks out each training with its data.
"""
