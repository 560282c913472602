"""Other ways to run some of Keras' layers, which give the same results from ops that the rules cover.

In every pass, `convolution` replaces the convolutions that Keras hands to XLA, and `normalization` shortens frozen
batch normalization. Two serve only the batched pass: `recurrent` brings a cell's weights out of its loop, whose
`loop_gradients` then leave them out, and `fronts` lets text splitting and lookups take the whole batch.
`probing` eases made-up data past layers that expect real data. Each rewrite stands in for one method of a layer while
the network is traced. `layers` applies them, and leaves the user's layers as they were.
"""
