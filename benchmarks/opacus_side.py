"""Opacus' half of opacus_comparison.py, run by an interpreter that has PyTorch and Opacus.

It reads requests such as `["lenet5", "ghost", 30]`, one a line, and answers each with milliseconds per step.
"""

import functools
import itertools
import json
import sys
import time
import warnings

import opacus
import torch
from torch import nn

BATCH_SIZE, EXAMPLES = int(sys.argv[1]), int(sys.argv[2])


def make_network(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    if name == "lenet5":
        first, second = nn.Conv2d(1, 6, 5, bias=False), nn.Conv2d(6, 16, 5, bias=False)
        layers = [first, nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
        widths, shape = [400, 120, 84, 10], (1, 32, 32)
    else:
        layers, widths, shape = [], [int(width) for width in name.split("-")], (784,)
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1]), shape


@functools.cache
def private_training(name: str, mode: str):
    network, shape = make_network(name)
    x, y = torch.rand(EXAMPLES, *shape), torch.randint(10, (EXAMPLES,))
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


def step_ms(name: str, mode: str, steps: int) -> float:
    network, optimizer, criterion, x, y = private_training(name, mode)
    # In Opacus' favour, its batches are ready before the clock starts, and all of one size.
    batches = [(x[rows], y[rows]) for rows in torch.randint(EXAMPLES, (steps, BATCH_SIZE))]
    start = time.perf_counter()
    for features, labels in batches:
        optimizer.zero_grad()
        criterion(network(features), labels).backward()
        optimizer.step()
    return (time.perf_counter() - start) / steps * 1000


warnings.simplefilter("ignore")
print(json.dumps(f"Opacus {opacus.__version__} on PyTorch {torch.__version__}"), flush=True)
for request in sys.stdin:
    print(json.dumps(step_ms(*json.loads(request))), flush=True)
