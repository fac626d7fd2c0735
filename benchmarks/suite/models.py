"""Random networks: timm's by name, a diffusion U-Net, a Llama-style decoder and an image translator."""

from typing import Any

import timm
import torch
from torch import nn
from torch.nn import functional

Module: Any = nn.Module


class Res(Module):  # type: ignore[misc]
    def __init__(self, a: int, b: int) -> None:
        super().__init__()
        layers = [(nn.GroupNorm(32, n), nn.SiLU(), nn.Conv2d(n, b, 3, padding=1)) for n in (a, b)]
        self.body = nn.Sequential(*layers[0], *layers[1])
        self.skip = nn.Conv2d(a, b, 1) if a != b else nn.Identity()

    def forward(self, x: Any) -> Any:
        return self.body(x) + self.skip(x)


class UNet(Module):  # type: ignore[misc]
    def __init__(self, c: int = 128) -> None:
        super().__init__()
        self.stem, self.a, self.b, self.c = nn.Conv2d(3, c, 3, padding=1), Res(c, c), Res(c, 2 * c), Res(2 * c, 2 * c)
        self.d, self.e, self.head = Res(4 * c, 2 * c), Res(3 * c, c), nn.Conv2d(c, 3, 3, padding=1)

    def forward(self, x: Any) -> Any:
        a = self.a(self.stem(x))
        b = self.b(functional.avg_pool2d(a, 2))
        c = self.c(functional.avg_pool2d(b, 2))
        d = self.d(torch.cat([functional.interpolate(c, scale_factor=2.0), b], 1))
        return self.head(self.e(torch.cat([functional.interpolate(d, scale_factor=2.0), a], 1)))


class Decoder(Module):  # type: ignore[misc]
    def __init__(self, d: int = 2048, hidden: int = 5632) -> None:
        super().__init__()
        self.n1, self.n2 = nn.RMSNorm(d, 1e-5), nn.RMSNorm(d, 1e-5)
        self.q, self.k, self.v, self.o = (nn.Linear(d, n, bias=False) for n in (d, d // 4, d // 4, d))
        self.gate, self.up, self.down = (nn.Linear(*n, bias=False) for n in ((d, hidden), (d, hidden), (hidden, d)))
        angles = torch.outer(torch.arange(1024.0), 1e4 ** -torch.linspace(0, 1, 64)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Any) -> Any:
        h = self.n1(x)
        q, k, v = (f(h).view(*h.shape[:2], -1, 128).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (t * self.cos + torch.cat([-t[..., 64:], t[..., :64]], -1) * self.sin for t in (q, k))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        h = self.n2(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


def translator() -> Any:
    """Reflection padding, instance norm and transposed convolutions, as in style transfer."""

    def unit(a: int, b: int, size: int = 3, stride: int = 1) -> list[Any]:
        return [nn.ReflectionPad2d(size // 2), nn.Conv2d(a, b, size, stride), nn.InstanceNorm2d(b), nn.LeakyReLU(0.2)]

    layers = [*unit(3, 64, 7), *unit(64, 128, 3, 2), *unit(128, 256, 3, 2), *unit(256, 256), *unit(256, 256)]
    for n in (256, 128):
        layers += [nn.ConvTranspose2d(n, n // 2, 4, 2, 1), nn.InstanceNorm2d(n // 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.ReflectionPad2d(3), nn.Conv2d(64, 3, 7), nn.Tanh())


def build(name: str) -> tuple[Any, tuple[int, ...]]:
    """The model, and the shape of its input."""
    if name == "unet":
        return UNet(), (16, 3, 64, 64)
    if name == "llama":
        return nn.Sequential(*(Decoder() for _ in range(4))), (4, 1024, 2048)
    if name == "translator":
        return translator(), (8, 3, 256, 256)
    return timm.create_model(name), (32, 3, 224, 224)


def enliven(model: Any, x: Any) -> None:
    """Fresh networks have layers of zeros and no statistics, which would hide a wrong result or overflow half."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "bias" not in name and parameter.abs().max() < 1e-4:
                parameter.normal_(0, 0.1 if parameter.ndim == 1 else 0.02)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(x)
