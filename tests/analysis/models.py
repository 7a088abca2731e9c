"""Small modules for the tests of `diagnose`, `trace` and `diff`."""

from torch import nn


class Apply(nn.Module):
    """Runs `function(self, ...)`, with `parts` as submodules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def layer(function):
    return Apply(lambda _, x: function(x))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x, attention_mask=None):
        parts = self.query, self.key, self.value
        q, k, v = (part(x).unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
        mask = None if attention_mask is None else attention_mask.bool()[:, None, None]
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x, attention_mask):
        x = x + self.attention(self.norm(x), attention_mask)
        return x + self.mlp(x)


class Encoder(nn.Module):
    def __init__(self, width=32, depth=3):
        super().__init__()
        self.embedding = nn.Embedding(50, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, ids, attention_mask=None):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, attention_mask)
        return x


def with_gradient_of(function):
    """A forward hook that keeps the output, and gives it the gradient of `function` of it."""
    return lambda _, __, y: y.detach() + (function(y) - function(y).detach())
