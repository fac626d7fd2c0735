"""Trains a model that has a fused block in it with DistributedDataParallel:

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py

With fewer GPUs than processes, they share them and talk through gloo. At the end, the weights are compared with those
of one process that trains on the whole batch in PyTorch alone.
"""

import os
from typing import Any

import torch
from torch import distributed
from train_in_pytorch import Model, fused_block, plain_block, train


def dataset() -> tuple[Any, Any]:
    labels = torch.randint(3, (96,))  # which channel is the brightest
    images = torch.randn(96, 3, 16, 16) + 0.5 * torch.eye(3)[labels, :, None, None]
    return images.cuda(), labels.cuda()


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(__doc__)
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    distributed.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # as in cudnn-cy, so that the two can be compared closely
    images, labels = (whole[: len(whole) // size * size] for whole in dataset())

    model, twin = Model(fused_block).cuda(), Model(plain_block).cuda()
    twin.load_state_dict(model.state_dict())
    losses = train(torch.nn.parallel.DistributedDataParallel(model), images[rank::size], labels[rank::size])
    distributed.destroy_process_group()

    train(twin, images, labels)
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
    print(f"rank {rank} of {size}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, weights within {difference:.1e}")
    if not (losses[-1] < losses[0] / 10 and difference < 1e-3):
        raise SystemExit("The model did not learn as its twin did.")


if __name__ == "__main__":
    main()
