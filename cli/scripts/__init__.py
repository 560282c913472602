"""Running the user's code: up to its first step, or through a rehearsal.

`loading` runs a script, imports a file or calls a function, always under the command's guard. `running` can suspend
that code for good. `stops` does so where it starts to train, and `rehearsing` lets it train and keeps its output in a
`log`. `rewriting` compiles its files, and `children` follows it into the processes that it starts.
`notebooks` runs a saved notebook for `loading`, and `cell_lines` keeps the code of cells on its own lines. `kernel`
puts back what a cell under `%%dsource` has trained.
"""
