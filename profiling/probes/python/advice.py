"""What to do about a slow line of Python, whichever library runs it."""

import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from dsource.machine import usable_cores
from dsource.pipeline.python.stage import PythonStage
from dsource.profiling.reports.profile import Cause

_BY_LIBRARY = {
    "pandas": "pandas is slow for single rows. Convert once, `values = frame[columns].to_numpy()`, and index that.",
    "jax": "Each JAX operation on an example is dispatched alone. Keep the data in NumPy: `np.asarray(array)`, once.",
    "tensorflow": "Each eager TensorFlow operation is dispatched alone. Keep the data in NumPy, or use whole batches.",
}
_BY_CALL = {
    r"resample": "Resample the files once and save them, so that each epoch only reads them.",
    r"read_csv|read_json|read_parquet|loadtxt": "Parse the files once, save them with np.save, and read those instead.",
    r"[tT]okenize": "Tokenize the texts once, before training, and keep the ids.",
}
_DECODING = re.compile(r"PIL\.|imread|load_img|decode_(image|jpeg)|read_image")
SAVE_SMALLER = "Save the images once at about the size that is used: large ones are decoded in full, and then shrunk."


@dataclass(frozen=True)
class Slowness:
    """The choke point."""

    stage: PythonStage
    cause: Cause
    source: str  # the text of the user's line that does the work; empty if a library does it all
    library_function: str  # such as `pandas._LocationIndexer.__getitem__`; empty if there is none


def wanted_workers(cause: Cause, present: int) -> int:
    """Return how many workers to advise. It is `present` if more would not help."""
    if cause == "io":
        return max(8, 4 * present)
    return max(present, usable_cores())


def more_iterators(cause: Cause, count: int, running: Collection[str | None]) -> str:
    """Return how to spread a plain iterator's work over `count` workers, with a loader that the user has.

    `running` are the libraries that were seen making its batches. Failing those, the imported ones decide.
    """
    processes = ", use_multiprocessing=True" * (cause == "gil")
    ways = {
        "grain": "Iterate a Grain data set that ends with "
        f"`.to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(num_workers={count}))`.",
        "keras": f"For fit, make it a keras.utils.PyDataset(workers={count}{processes}).",
        "torch": f"Read a Dataset with __getitem__ in a PyTorch DataLoader(num_workers={count}).",
    }
    chosen = [way for library, way in ways.items() if sys.modules.get(library)]
    if "grain" in running:
        chosen = [ways["grain"]]
    pool = "ThreadPool" if cause == "io" else "Pool"
    plain = f"Make several at once, with multiprocessing.pool.{pool}({count}).imap(make_batch, indices)."
    return " ".join(["One iterator makes one batch at a time.", *(chosen or [plain])])


def decodes_images(slow: Slowness) -> bool:
    return bool(_DECODING.search(f"{slow.source} {slow.library_function}"))


def known_cure(slow: Slowness) -> list[str]:
    """Return the fix that removes the work altogether, if the line is of a kind that has one."""
    for pattern, cure in _BY_CALL.items():
        if re.search(pattern, f"{slow.source} {slow.library_function}"):
            return [cure]
    library = slow.library_function.partition(".")[0]
    if slow.source and slow.cause != "io" and library in _BY_LIBRARY:
        return [_BY_LIBRARY[library]]
    return []


def less_work(slow: Slowness) -> list[str]:
    """Return general ways to make the line cheaper."""
    ideas = []
    if slow.cause == "io":
        ideas.append("It waits. Copy the data to a local disk or into memory once, or fetch a whole batch at a time.")
    elif decodes_images(slow):
        ideas.append(SAVE_SMALLER)
    elif slow.cause == "overhead":
        ideas.append("The examples are tiny, so the cost is in handling each. Index arrays with a whole batch at once.")
    elif slow.cause == "gil" and slow.source and not slow.library_function:
        ideas.append("If this line runs in a Python loop, replace that with NumPy operations on the whole batch.")
    if re.search(r"random|rng|augment|\brand", f"{slow.source} {slow.stage.name}", re.IGNORECASE):
        return [*ideas, "Do this random work on smaller examples, or on whole batches on the accelerator."]
    return [*ideas, "If the work gives the same result every epoch, do it once and save the result."]


def how_to_pad(where: str, lengths: Sequence[int]) -> str:
    """Return how to pad to the next of `lengths`, or with none to the batch's longest example."""
    if not lengths:
        return f"In {where}, pad each batch only to its own longest example: `length = max(map(len, examples))`."
    return (
        f"In {where}, pad each batch to one of a few lengths, so that the step compiles once for each: "
        f"`length = min(n for n in {list(lengths)} if n >= longest)`."
    )
