"""Showing that a fix leaves the data alone where Python code is involved. What cannot be shown is a `hazard`.

`reach` lists all that some code can get at, and tells what changed between two moments. A `probe` calls the code, to
see what it changes itself, and a `watch` sees what the rehearsed script changes. `writes` and `disk` read the source
for changes that have not happened yet, and `moments` says when they would. That `reading`
takes the script from its `surroundings`. An `inspection` puts all this together, and names `cures` where it can.
`draws` makes random `generators` comparable between two pipelines.
"""
