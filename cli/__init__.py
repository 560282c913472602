"""The `dsource` command. Its flags are the public interface; it exports no Python names.

`main` finds the command, which has a file of its own. `running` surrounds it with one handler for errors. It reads its
`options`, turns its TARGET into a source with `target`, and hands its result to `output`. All of the user's code runs
through `scripts`, which keeps it from training and saving, and `exits` ends the process whatever that code has left.
`magic` runs the same commands on a cell, inside a notebook's kernel.
"""

__all__: list[str] = []
