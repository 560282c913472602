"""What each command found, as frozen records that round-trip through JSON. Nothing here needs TensorFlow.

`render` shows the records. The classes that users get, in `dsource.profiling.results`, join the two.
"""
