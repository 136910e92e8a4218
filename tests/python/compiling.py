"""What the tests of torch.compile share: a model that is quick to compile, and ways to do so."""

import torch
import totals
from devices import DEVICE
from torch import nn
from torch._dynamo.utils import counters

WIDTH = 128


def forget_graphs():
    torch.compiler.reset()
    counters.clear()


def compiled_so_far():
    return {
        "graphs": counters["stats"]["unique_graphs"],
        "operators": counters["stats"]["calls_captured"],
        "frames": counters["frames"]["total"],
        "breaks": sum(counters["graph_break"].values()),
    }


class Scale(nn.Module):
    """Inductor reads this weight in a kernel of its own, through a raw pointer."""

    def __init__(self, rows, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(rows, width))

    def forward(self, x):
        return x * self.weight


class Block(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.linear, self.scale = nn.Linear(width, width, bias=False), Scale(rows, width)

    def forward(self, x):
        return x + self.scale(self.linear(x))


class Net(nn.Module):
    def __init__(self, depth=6, rows=WIDTH, width=WIDTH, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.shape = rows, width
        self.blocks = nn.ModuleList(block(rows, width) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def inputs(shape=(WIDTH, WIDTH)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def infer(model):
    with torch.no_grad():
        return model(inputs())


def train(model, shape=(WIDTH, WIDTH), optimizer_class=torch.optim.SGD):
    optimizer, record = optimizer_class(model.parameters(), lr=1e-3), []
    for _ in range(3):
        loss = model(inputs(shape)).square().mean()
        loss.backward()
        record.append(totals.bits([loss, [p.grad for p in model.parameters() if p.requires_grad]]))
        optimizer.step()
        optimizer.zero_grad()
    return record


def whole(model, **options):
    return torch.compile(model, **options)


def in_place(model, **options):
    model.compile(**options)
    return model


def its_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


def each_block(model, **options):
    for module in model.modules():
        if isinstance(module, Block) or type(module).__name__.endswith("DecoderLayer"):
            module.compile(**options)
    return model


def each_block_replaced(model, **options):
    for number, block in enumerate(model.blocks):
        model.blocks[number] = torch.compile(block, **options)
    return model
