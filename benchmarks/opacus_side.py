"""Opacus' half of opacus_comparison.py, run by an interpreter that has PyTorch and Opacus.

It reads requests such as `["lenet5", "ghost", 30]`, one a line, and answers each with milliseconds per step.
"""

import functools
import itertools
import json
import math
import sys
import time
import warnings

import opacus.layers
import torch
from torch import nn

BATCH_SIZE, EXAMPLES = int(sys.argv[1]), int(sys.argv[2])
DEVICE = torch.device(sys.argv[3])
CLOCK = time.perf_counter
if "--one-thread" in sys.argv:
    CLOCK = time.process_time
    torch.set_num_threads(1)
VOCABULARY, LENGTH, WIDTH = 1000, 32, 64


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(2 * WIDTH, 10)
        self.lstm = opacus.layers.DPLSTM(WIDTH, 2 * WIDTH, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0][:, -1])


class Block(nn.Module):
    """Made of linear layers and PyTorch's fused attention, so that ghost clipping covers its products."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.widened = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH))
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.inputs(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.output(attended))
        return self.second_norm(x + self.widened(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions(torch.arange(LENGTH, device=DEVICE).repeat(len(tokens), 1))
        return self.head(self.blocks(x).mean(1))


def make_network(name: str) -> tuple[nn.Module, torch.Tensor]:
    """Return the network and its inputs."""
    if name in ("lstm", "transformer"):
        network = {"lstm": Recurrent, "transformer": Transformer}[name]()
        return network, torch.randint(VOCABULARY, (EXAMPLES, LENGTH))
    if name == "lenet5":
        first, second = nn.Conv2d(1, 6, 5, bias=False), nn.Conv2d(6, 16, 5, bias=False)
        layers = [first, nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
        widths, shape = [400, 120, 84, 10], (1, 32, 32)
    else:
        layers, widths, shape = [], [int(width) for width in name.split("-")], (784,)
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1]), torch.rand(EXAMPLES, *shape)


@functools.cache
def private_training(name: str, mode: str):
    network, x = make_network(name)
    network, y = network.to(DEVICE), torch.randint(10, (EXAMPLES,))
    criterion = nn.CrossEntropyLoss()
    network, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), lr=0.05),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=BATCH_SIZE),
        noise_multiplier=1.1,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    return network, optimizer, rest[0] if mode == "ghost" else criterion, x, y


def step_ms(name: str, mode: str, steps: int, is_secure: bool = False) -> float:
    network, optimizer, criterion, x, y = private_training(name, mode)
    optimizer.secure_mode = is_secure
    # In Opacus' favour, its batches are ready before the clock starts, and all of one size.
    batches = [(x[rows].to(DEVICE), y[rows].to(DEVICE)) for rows in torch.randint(EXAMPLES, (steps, BATCH_SIZE))]
    start = CLOCK()
    for features, labels in batches:
        optimizer.zero_grad()
        criterion(network(features), labels).backward()
        optimizer.step()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize(DEVICE)
    return (CLOCK() - start) / steps * 1000


warnings.simplefilter("ignore")
print(json.dumps(f"Opacus {opacus.__version__} on PyTorch {torch.__version__}"), flush=True)
for request in sys.stdin:
    try:
        milliseconds = step_ms(*json.loads(request))
    except (NotImplementedError, RuntimeError, ValueError) as error:
        print(f"{request.strip()}: {str(error).splitlines()[0]}", file=sys.stderr)
        milliseconds = math.inf
    print(json.dumps(milliseconds), flush=True)
