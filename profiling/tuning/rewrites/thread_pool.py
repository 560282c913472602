"""Calls that wait each hold a thread of the pipeline's pool, which has only one for each core."""

import tensorflow as tf

from dsource.machine import usable_cores
from dsource.profiling.reports.tuning import Edit
from dsource.profiling.tuning.edits import add_after, edit_at
from dsource.profiling.tuning.plan import Step


def with_threads(plan: Step, threads: int, *, beside: Step) -> tuple[Step, list[Edit]]:
    size = threads + usable_cores()
    if not threads or (plan.dataset.options().threading.private_threadpool_size or 0) >= size:
        return plan, []
    options = tf.data.Options()
    options.threading.private_threadpool_size = size
    code = f"options = tf.data.Options(); options.threading.private_threadpool_size = {size}"
    edits = [edit_at(beside, "Before this line, add:", code), add_after(plan, ".with_options(options)")]
    return plan.then(lambda dataset: dataset.with_options(options)), edits
