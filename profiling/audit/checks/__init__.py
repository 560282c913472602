"""One file per finding code. Importing a file registers its check."""

from dsource.profiling.audit.checks import (  # noqa: F401
    cache_never_fills,
    class_coverage,
    eval_unstable,
    frozen_augmentation,
    frozen_batches,
    frozen_order,
    memory,
    non_finite,
    poor_mixing,
    scale_mismatch,
    spec_mismatch,
    split_leak,
)
