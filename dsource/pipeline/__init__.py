"""A loader as a graph of stages, and all that follows from its shape.

`stage` is the graph, and `kinds` the one table of what each kind of stage does. From those two alone, `lengths` and
`randomness` answer how long an epoch is, whether a cache fills and whether an order is frozen. None of them names a
framework. A frontend (`tfdata`, `python`, `torch`, `grain`) reads one library's loaders as that graph, behind the
interface in `loader`. `sites` and `construction` record which call of the user's made each stage.
"""
