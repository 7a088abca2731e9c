"""Functions to measure on a CPU and run on a GPU. A case is rebuilt from its number and a seed."""

import itertools
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    precision: str
    make: object  # gives a function and its inputs, in float32 on the CPU

    def build(self, seed):
        torch.manual_seed(seed)
        function, *inputs = self.make()
        dtype = DTYPES[self.precision]
        return function, [
            x.to(dtype) if isinstance(x, nn.Module) or x.is_floating_point() else x for x in inputs
        ]


def vision(name, size=160):
    import torchvision

    model = getattr(torchvision.models, name)(weights=None)
    if name == "vit_b_16":
        nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts at zero
    # Real statistics keep the activations of an untrained network in range.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        with torch.no_grad():
            model(torch.randn(4, 3, size, size))
    return model.eval(), torch.randn(2, 3, size, size)


def text(name):
    import transformers as hf

    small = {"vocab_size": 8192}
    model = {
        "MiniLM": lambda: hf.BertModel(
            hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536, **small)
        ),
        "BERT": lambda: hf.BertModel(hf.BertConfig(**small)),
        "distilgpt2": lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(n_layer=6, use_cache=False, **small)
        ),
        "SmolLM2": lambda: hf.LlamaForCausalLM(
            hf.LlamaConfig(
                hidden_size=576,
                intermediate_size=1536,
                num_hidden_layers=30,
                num_attention_heads=9,
                num_key_value_heads=3,
                use_cache=False,
                **small,
            )
        ),
        "T5": lambda: hf.T5EncoderModel(hf.T5Config(**small)),
    }[name]()
    return model.eval(), torch.randint(8192, (2, 40))


def recurrent(kind):
    return kind(128, 256, 2, batch_first=True), torch.randn(8, 40, 128)


def forward(model, x):
    with torch.no_grad():
        output = model(x)
    return output if isinstance(output, torch.Tensor) else output[0]


def top_five(model, x):
    return forward(model, x).topk(5).indices


def gradients(model, x):
    output = model(x)
    output = (output if isinstance(output, torch.Tensor) else output[0]).float().flatten(0, -2)
    functional.cross_entropy(output, torch.arange(len(output), device=x.device) % 7).backward()
    named = [(name, x.grad) for name, x in model.named_parameters() if x.grad is not None]
    return dict(named[:: len(named) // 24 + 1])


def training(network, optimizer, autocast=None):
    def train(model, xs, ys):
        step, losses = optimizer(model.parameters()), []
        for x, y in zip(xs, ys, strict=True):
            step.zero_grad()
            with torch.autocast(x.device.type, autocast, enabled=bool(autocast)):
                loss = functional.cross_entropy(model(x), y)
            loss.backward()
            step.step()
            losses.append(loss.item())
        return losses

    model, shape = network()
    xs = torch.randn(50, 32, *shape)
    return train, model, xs, xs.flatten(2)[..., :10].argmax(-1)


def mlp():
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    ), (64,)


def cnn():
    layers = (
        nn.Conv2d(3, 32, 3),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10)), (3, 12, 12)


def transformer():
    block = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(block, 2), nn.Flatten(), nn.Linear(256, 10)), (8, 32)


def rollout(step, count):
    return lambda x, *fixed: torch.stack([x := step(x, *fixed) for _ in range(count)])


def ill_conditioned(power):
    basis = torch.linalg.qr(torch.randn(48, 48)).Q
    return basis * torch.logspace(0, -power, 48) @ basis.T


def lorenz(v):
    x, y, z = v.unbind(-1)
    return v + 0.02 * torch.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)


def scattered(values, places):
    return values.new_zeros(50).index_add_(0, places, values)


randn = torch.randn
# These work in any of the four precisions.
AMPLIFYING = {
    "textbook variance": lambda: (
        lambda x: (x * x).mean(-1) - x.mean(-1) ** 2,
        randn(64, 2048) + 3,
    ),
    "logsumexp of cumsum": lambda: (lambda x: x.cumsum(-1).logsumexp(-1), randn(64, 1000)),
    "logistic map": lambda: (
        rollout(lambda x: 3.9 * x.addcmul(x, x, value=-1), 60),
        torch.rand(64),
    ),
    "chaotic network": lambda: (
        rollout(lambda x, w: (x @ w).tanh(), 80),
        randn(8, 128),
        randn(128, 128) / 4,
    ),
    "Lorenz system": lambda: (rollout(lorenz, 300), randn(16, 3) + 5),
    "sharp attention": lambda: (
        functional.scaled_dot_product_attention,
        *(4 * randn(3, 2, 4, 128, 64)),
    ),
    "norm of an offset": lambda: (
        lambda x, w: functional.layer_norm(x @ w + 20, (96,)),
        randn(64, 256),
        randn(256, 96) / 16,
    ),
    "difference of products": lambda: (
        lambda x, w: x @ w - x @ (w * 1.05),
        randn(64, 512),
        randn(512, 64),
    ),
    "positive sums": lambda: (torch.matmul, torch.rand(32, 8192), torch.rand(8192, 32)),
    "sine of a product": lambda: (lambda x, w: (x @ w).sin(), randn(64, 64), randn(64, 64)),
    "gelu and softplus": lambda: (
        lambda x: functional.gelu(x) / functional.softplus(x),
        torch.linspace(-6, 6, 4000) + randn(1) / 99,
    ),
    "upsampling": lambda: (
        lambda x: functional.interpolate(x, (301, 517), mode="bilinear"),
        randn(1, 2, 97, 211),
    ),
}
# These need float32's range or kernels.
AMPLIFYING_IN_FLOAT32 = {
    "variance of a large offset": lambda: (
        lambda x: (x * x).mean(-1) - x.mean(-1) ** 2,
        randn(32, 4096) + 300,
    ),
    "solve": lambda: (torch.linalg.solve, ill_conditioned(5), randn(48, 3)),
    "inverse": lambda: (torch.linalg.inv, ill_conditioned(4)),
    "Cholesky": lambda: (
        lambda a: torch.linalg.cholesky(a + 1e-3 * torch.eye(48).to(a)),
        ill_conditioned(4),
    ),
    "eigenvalues": lambda: (torch.linalg.eigvalsh, ill_conditioned(6)),
    "matrix exponential": lambda: (torch.linalg.matrix_exp, randn(24, 24)),
    "FFT of an offset": lambda: (lambda x: torch.fft.rfft(x).abs(), randn(8, 1000) + 100),
    "distances": lambda: (lambda x: torch.cdist(x, x), randn(100, 64) + 2),
    "atomic adds": lambda: (scattered, randn(200_000) + 1, torch.randint(50, (200_000,))),
    "running total": lambda: (lambda x: x.cumsum(0), torch.rand(20_000, 8)),
    "finite difference": lambda: (lambda x: ((x + 1e-3).exp() - x.exp()) / 1e-3, randn(4000)),
    "rotary angles": lambda: (
        lambda p: (p[:, None] * 1e4 ** -(torch.arange(64).to(p) / 64)).cos(),
        torch.arange(4096.0) + torch.randint(999, ()),
    ),
}
NETWORKS = {
    **{
        name: lambda name=name: vision(name)
        for name in (
            "resnet18",
            "resnet50",
            "mobilenet_v2",
            "efficientnet_b0",
            "convnext_tiny",
            "densenet121",
        )
    },
    "vit_b_16": lambda: vision("vit_b_16", 224),
    **{
        name: lambda name=name: text(name)
        for name in ("MiniLM", "BERT", "distilgpt2", "SmolLM2", "T5")
    },
    "LSTM": lambda: recurrent(nn.LSTM),
    "GRU": lambda: recurrent(nn.GRU),
}
WITH_GRADIENTS = (
    "resnet18",
    "mobilenet_v2",
    "convnext_tiny",
    "MiniLM",
    "distilgpt2",
    "T5",
    "LSTM",
    "GRU",
)
OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.03, momentum=0.9),
    "AdamW": lambda weights: torch.optim.AdamW(weights, 1e-3),
}


def cases():
    """About three hundred, in a fixed order."""
    found = []
    for precision in DTYPES:
        for name, make in NETWORKS.items():
            found.append(Case("Networks", name, precision, lambda make=make: (forward, *make())))
        for name in ("resnet18", "MiniLM", "distilgpt2"):
            found.append(
                Case("Top five", name, precision, lambda name=name: (top_five, *NETWORKS[name]()))
            )
        for name in WITH_GRADIENTS:
            found.append(
                Case("Gradients", name, precision, lambda name=name: (gradients, *NETWORKS[name]()))
            )
        functions = AMPLIFYING | (
            AMPLIFYING_IN_FLOAT32 if DTYPES[precision] == torch.float32 else {}
        )
        repeats = 2 if precision != "tf32" else 1
        found += [
            Case("Amplifying functions", name, precision, make) for name, make in functions.items()
        ] * repeats
        # Half-precision training keeps its weights in float32, under autocast.
        autocast = None if DTYPES[precision] == torch.float32 else DTYPES[precision]
        for network, name in itertools.product((mlp, cnn, transformer), OPTIMIZERS):

            def make(network=network, name=name, autocast=autocast):
                return training(network, OPTIMIZERS[name], autocast)

            label = f"{network.__name__}, {name}" + f", autocast to {precision}" * bool(autocast)
            found += [
                Case("Training, 50 steps", label, "fp32" if autocast else precision, make)
            ] * (4 if precision in ("fp32", "tf32") else 3)
    return found
