"""What a train step on per-example gradients is, on any backend. Nothing here is public.

A `recipe` says how one step clips, averages and adds noise. The `wrapper` is the Keras model around the user's
network, which each backend extends to follow a recipe. `independence` knows which layers and losses mix examples,
and `uneven` carries examples of different shapes to the step without letting it see their padding.
`seen_weights` tells the weights that private steps made from any others.
"""
