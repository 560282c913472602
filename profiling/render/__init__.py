"""Renderers. They read only reports, and need no TensorFlow."""
