"""Two ranks with uneven masks get the gradient of one process with the whole batch."""

import os

import torch
import torch.distributed as dist
from definition import draw, error
from torch.nn.parallel import DistributedDataParallel

from fusel.torch import Head, TopK, distill

# The rows that count on each rank, step by step.
COUNTED = [(7, 2), (0, 5), (3, 0)]


class Student(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(37, 16, dtype=torch.float64)
        self.output = torch.nn.Linear(16, 37, dtype=torch.float64)

    def forward(self, tokens, teacher, labels, divisor):
        head = Head(self.embed(tokens), self.output.weight, self.output.bias)
        return distill(head, teacher, labels=labels, hard_weight=0.5, divisor=divisor)


def train(rank, static=False):
    """With a rank, on that row of each batch; with None, on both."""
    torch.manual_seed(0)
    student = Student()
    model = student if rank is None else DistributedDataParallel(student, static_graph=static)
    own = slice(None) if rank is None else rank
    grads = []
    for counted in COUNTED:
        tokens, labels = torch.randint(37, (2, 2, 7))
        labels[torch.arange(7) >= torch.tensor(counted)[:, None]] = -100
        top = draw("bucket", "cpu", rows=(2, 7))
        teacher, labels, divisor = TopK(top.ids[own], top.logprobs[own]), labels[own], None
        if rank is not None:
            count = (labels != -100).sum()
            dist.all_reduce(count)
            divisor = count.clamp(min=1) / dist.get_world_size()
        model.zero_grad()
        model(tokens[own], teacher, labels, divisor).value.backward()
        grads.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    return torch.stack(grads)


def join(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    torch.save(torch.stack([train(rank), train(rank, static=True)]), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path):
    torch.multiprocessing.spawn(join, (tmp_path,), nprocs=2)
    for rank in range(2):
        assert error(torch.load(tmp_path / f"{rank}.pt"), train(None)) < 1e-12
