"""What to do about a slow tf.data stage, most promising first. Nothing that the pipeline already has is advised."""

from collections.abc import Iterator, Sequence

from dsource.machine import usable_cores
from dsource.pipeline.kinds import Yields
from dsource.pipeline.lengths import demand_on, is_endless
from dsource.pipeline.randomness import is_random
from dsource.pipeline.tfdata.stage import TfStage
from dsource.profiling.probes.tfdata.costs import Cost
from dsource.profiling.probes.tfdata.loading_calls import advise_on_call, may_cache


def advise(root: TfStage, node: TfStage, cost: Cost, *, called: str) -> tuple[str, ...]:
    """Return up to three ideas for the slow `node`, which the user's call of `called` built."""
    by_cause = {"cpu": _for_cpu, "io": _for_io, "gil": _for_gil, "overhead": _for_overhead}
    ideas = advise_on_call(root, node, cost, called)
    if ideas is None:
        ideas = list(by_cause[cost.cause](root, node, cost))
    return tuple(ideas[:3]) or ("Do this work once, and save the result with ds.save(path).",)


def advise_prefetch(root: TfStage) -> str:
    """Return the fix for a pipeline that is fast enough alone, and still keeps the step waiting."""
    why = "The pipeline alone is fast enough, but not always ahead of the step."
    last = root
    while last.traits.is_transparent and last.kind != "prefetch":
        last = last.inputs[0]
    if last.kind != "prefetch":
        return f"{why} End it with .prefetch(tf.data.AUTOTUNE)."
    size = max(16, 4 * last.arguments.get("buffer_size", 0))
    return f"{why} Make its last prefetch deeper: .prefetch({size})."


def advise_on_cold_store(root: TfStage, store: TfStage, advice: Sequence[str]) -> tuple[str, ...]:
    """Return the advice, with each idea of adding a cache replaced by one about the store that never fills."""
    limiter = demand_on(root, store).limiter
    if is_endless(store):
        idea = f"The {store.kind} holds endless data, so it is never replayed. Move it ahead of the repeat."
    elif limiter:
        idea = (
            f"The {store.kind} is thrown away in every epoch, since `{limiter.called}` stops before it is full. "
            f"If each epoch reads the same elements, move it after the `{limiter.called}`."
        )
    else:
        idea = f"The {store.kind} is not full until late in the training. Cache only what is read: .take(n).cache()."
    return tuple(dict.fromkeys(idea if ".cache(" in other else other for other in advice))


def _for_cpu(root: TfStage, node: TfStage, cost: Cost) -> Iterator[str]:
    is_serial = cost.parallelism == 1 and node.arguments.get("num_parallel_calls", 1) in (0, 1)
    if any(part.kind == "layer" and part.share > 0.2 for part in cost.parts):
        yield "Move these Keras layers into the model, where they run on the accelerator."
    elif node.kind in ("map", "interleave", "batch") and is_serial and usable_cores() > 1:
        yield f"Pass num_parallel_calls=tf.data.AUTOTUNE to this {node.kind}: it runs one call at a time."
    elif node.kind == "filter":
        yield "A filter runs one call at a time. Compute its test in a parallel map, and filter on the result."
    elif is_serial and any(stage.kind == "flat_map" and stage.inner for stage in root.path_to(node)):
        yield "Replace flat_map with interleave(..., num_parallel_calls=tf.data.AUTOTUNE), if the order may change."
    if node.kind == "map" and any(stage.kind == "filter" for stage in root.downstream(node)):
        yield "A later filter drops some of this work. If it does not need the result, move it ahead of this map."
    if may_cache(root, node) and not any(is_random(stage) for stage in node.walk() if stage.kind != "shuffle"):
        order = ", and shuffle after that" if any(node.data_stages("shuffle")) else ""
        yield f"It repeats the same work each epoch. Add .cache() where its result is smallest{order}."
    if any(part.name.startswith("Decode") and part.name != "DecodeRaw" and part.share > 0.4 for part in cost.parts):
        yield "Decode less: store smaller images, or use decode_jpeg(ratio=2, 4 or 8) or decode_and_crop_jpeg."
    if cost.elements >= 4 and node.kind == "map" and cost.own_ms / cost.elements < 0.2:
        yield from _for_overhead(root, node, cost)
    yield "Give the pipeline more cores, or move it to other machines with the tf.data service."


def _for_io(root: TfStage, node: TfStage, cost: Cost) -> Iterator[str]:
    calls = max(32, 4 * cost.overlap)
    interleaves = [stage for stage in root.path_to(node) if stage.inner and stage.kind == "interleave"]
    if node.kind == "map":
        yield _more_calls_in_flight(root, node, cost.overlap, calls)
    elif interleaves:
        given = interleaves[-1].arguments
        calls = max(calls, 2 * min(given.get("cycle_length", 0), given.get("num_parallel_calls", 0)))
        missing = [f"{name}={calls}" for name in ("cycle_length", "num_parallel_calls") if given.get(name, 0) < calls]
        yield f"It waits. Read more inputs at once: pass {', '.join(missing)} to the interleave."
    elif node.kind == "flat_map" or node not in root.walk():
        yield (
            f"It waits. Read several inputs at once: interleave(..., cycle_length={calls}, num_parallel_calls={calls})."
        )
    else:
        yield "It waits. Split the data into shards, and read several at once with a parallel interleave."
    if may_cache(root, node):
        yield "Add .cache() or .cache(file) after it, so that only the first epoch waits."


def _more_calls_in_flight(root: TfStage, node: TfStage, in_flight: int, calls: int) -> str:
    asked = node.arguments.get("num_parallel_calls", 0)
    pool = root.dataset.options().threading.private_threadpool_size or 0
    if asked >= calls and pool >= asked:
        calls = 2 * asked
    steps = []
    if asked < calls:
        steps.append(f"Pass num_parallel_calls={calls}.")
    threads = max(asked, calls) + usable_cores()
    if pool < max(asked, calls) and not node.arguments.get("use_unbounded_threadpool"):
        steps.append(
            "Give the calls threads: `options = tf.data.Options(); options.threading.private_threadpool_size = "
            f"{threads}; ds = ds.with_options(options)`."
        )
    return " ".join([f"It waits, with only {in_flight} call{'s' * (in_flight > 1)} in flight.", *steps])


def _for_gil(root: TfStage, node: TfStage, cost: Cost) -> Iterator[str]:
    yield "Python runs one call at a time, whatever num_parallel_calls says. Rewrite the function with TensorFlow ops."
    if cost.elements >= 2:
        yield "Or call it once per batch, with NumPy operations, or numba's nogil=True, in place of Python loops."
    else:
        yield "Or use NumPy operations, or numba's nogil=True, in place of Python loops."
    if may_cache(root, node):
        yield "If it gives the same result every epoch, add .cache() after it."


def _for_overhead(root: TfStage, node: TfStage, cost: Cost) -> Iterator[str]:
    is_batched_later = any(stage.traits.yields in (Yields.BATCHES, Yields.GROUPS) for stage in root.downstream(node))
    if node.kind == "map" and is_batched_later:
        parse = " (tf.io.parse_example takes batches)" if any("Parse" in part.name for part in cost.parts) else ""
        yield (
            f"It is called {cost.elements:.0f} times a batch for little work. Batch first, then map whole "
            f"batches{parse}."
        )
    elif node.kind == "filter":
        yield (
            "It tests tiny elements one by one. Test whole batches, with a flag for each row in `keep`: "
            ".batch(4096).map(lambda batch: tf.boolean_mask(batch, keep)).unbatch()."
        )
    elif cost.elements >= 4:
        yield (
            "It handles tiny elements one by one. Batch earlier: for arrays, batch indices and map tf.gather over them."
        )
    else:
        yield "Each batch is little work, so the cost is in handing it on. Use larger batches."
