"""One file per finding code. Importing a file registers its check, and reports list the codes in that order."""

# isort: off
from dsource.profiling.audit.checks import (  # noqa: F401
    frozen_augmentation,
    frozen_order,
    frozen_batches,
    split_leak,
    poor_mixing,
    non_finite,
    spec_mismatch,
    eval_unstable,
    scale_mismatch,
    class_coverage,
    cache_never_fills,
    memory,
)
