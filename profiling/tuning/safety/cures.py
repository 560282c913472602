"""The mechanical cures for shared state: each a sentence, and the code that it refers to."""

Cure = tuple[str, str]


def own_file(name: str, sharers: str) -> Cure:
    if sharers == "threads":
        return "Open the file in each call instead:", f'with open(path, "rb") as {name}:'
    code = f'if self.opened_by != os.getpid():\n    self.opened_by, self.{name} = os.getpid(), open(self.path, "rb")'
    return "Open it in each worker. Keep its path, start `opened_by` as None, and put this before it is used:", code


def own_buffer(name: str) -> Cure:
    return "Make it anew in each call, as a variable of the function:", f"{name} = ..."


def own_temporary_file(suffix: str) -> Cure:
    return "Give each call a file of its own:", f'with tempfile.NamedTemporaryFile(suffix="{suffix}") as file:'


def generator_for_each_example() -> Cure:
    return "Draw from a generator that each call makes for itself:", "rng = np.random.default_rng([seed, epoch, index])"


def generator_for_each_worker(path: str) -> Cure:
    code = f"{path} = np.random.default_rng(torch.initial_seed())"
    if path in ("random", "np.random", "torch"):
        return "PyTorch seeds it anew for each worker and epoch. Remove the seed that `worker_init_fn` sets.", ""
    return "Have a `worker_init_fn` make it anew, on the data set that `get_worker_info()` gives:", code


def shard_for_each_worker() -> Cure:
    code = (
        "worker = torch.utils.data.get_worker_info()\n"
        "files = files[worker.id :: worker.num_workers] if worker else files"
    )
    return "Have each worker read its own part:", code


def grains_generator() -> Cure:
    return "Draw from the generator that Grain hands to a random map:", ".random_map(lambda example, rng: ...)"
