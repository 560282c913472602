"""The only code that knows tf.data's private structure: it reads a Dataset as a tree of stages and rebuilds one."""
