"""Results as frozen dataclasses that round-trip through JSON. Nothing here needs TensorFlow."""
