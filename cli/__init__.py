"""The `dsource` command. Its flags are the public interface; it exports no Python names.

`main` finds the command, which has a file of its own. `running` surrounds it with one handler for errors. It reads its
`options`, turns its TARGET into a source with `target`, and hands its result to `output`. All of the user's code runs
through `scripts`, under the `guard`, which keeps it from changing files and ends whatever it has left running.
`magic` runs the same commands on a cell, inside a notebook's kernel.
"""

__all__: list[str] = []
