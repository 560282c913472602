"""Running the user's code without letting it train or save.

`loading` runs a script, imports a file or calls a function, always through the command's one `guard.Guard`. The guard
suspends that code for good where `stops` sees it start to train. From then on `mirror` takes whatever it writes,
`routes` lists the functions that are sent there, and `children` carries both into the processes that it starts.
`notebooks` runs a saved notebook for `loading`, and `cell_lines` keeps the code of cells on its own lines.
`loops` finds and feeds a loop that has no `fit`: `rewriting` makes the user's code call `hooks`, which hand it `taps`.
Every change to a library goes through `patches`, and is undone when the guard is released.
"""
