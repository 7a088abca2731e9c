"""Random calls of the operations that training needs, and of the random draws."""

import torch
from torch import nn
from torch.nn import functional

from tests.ops.cases import OF_ONE, Case
from ulpscope.ops.foreach import READERS as ON_LISTS
from ulpscope.torch_internals import NORM_OF_EACH

ACTIVATIONS = {
    **{name: OF_ONE[name] for name in ("tanh", "sigmoid", "silu", "gelu", "gelu tanh", "mish")},
    **{name: OF_ONE[name] for name in ("softplus", "elu", "selu", "leaky_relu", "hardswish")},
    "hardsigmoid": functional.hardsigmoid,
    "relu": torch.relu,
    "relu6": functional.relu6,
    "elu in place": lambda x: functional.elu(x * 1, 0.7, inplace=True),
}
OPTIMIZERS = {
    "SGD": (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}),
    "Nesterov": (torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "maximize": True}),
    "Adam": (torch.optim.Adam, {}),
    "AMSGrad": (torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "betas": (0.4, 0.9)}),
    "AdamW": (torch.optim.AdamW, {"eps": 1e-4}),
}


def _in_turn(draws, options):
    return [*options][draws.seed // 3 % len(options)]


def _joined(tensors):
    return torch.cat([each.detach().flatten().double() for each in tensors])


def _with_gradients(function, count=1):
    """The output, and the first `count` inputs' gradients. The last input comes from above."""

    @torch.enable_grad()
    def run(*inputs):
        *inputs, above = inputs
        wanted = [x.detach().requires_grad_() for x in inputs[:count] if x is not None]
        remaining = iter(wanted)
        output = function(
            *(x if x is None else next(remaining) for x in inputs[:count]), *inputs[count:]
        )
        above = above.flatten()[: output.numel()].view(output.shape)
        return _joined([output, *torch.autograd.grad(output, wanted, above)])

    return run


def _slope(draws):
    name = _in_turn(draws, ACTIVATIONS)
    edges = torch.tensor([0, 3, -3, 6, 20, -100], dtype=draws.dtype)
    x = torch.cat([draws.values(3000 + draws.size(999), scale=14), edges])
    return Case(name, _with_gradients(ACTIVATIONS[name]), [x, draws.values(len(x))])


def _second_slope(draws):
    name = draws.pick("tanh", "sigmoid", "silu", "gelu", "gelu tanh", "softplus", "elu", "softmax")
    function, draws.dtype = ACTIVATIONS.get(name, lambda x: x.softmax(1)), torch.float32

    def slope(x, weights):
        return torch.autograd.grad((function(x) * weights).sum(), x, create_graph=True)[0]

    shape = draws.size(30), 20 + draws.size(99)
    return Case(name, _with_gradients(slope), [draws.values(*shape, scale=9) for _ in range(3)])


def _loss(draws):
    name, reduction = (
        draws.pick("mse", "l1", "cross", "cross"),
        draws.pick("mean", "mean", "sum", "none"),
    )
    rows = max(draws.size(9000), draws.size(99))
    width = 1 + draws.size(max(200_000 // rows, 2))
    x, above = draws.values(rows, width, scale=9), draws.values(rows, width)
    text = f"{name} {reduction} of {rows}x{width}"
    if name != "cross":
        loss = getattr(functional, f"{name}_loss")
        function = _with_gradients(lambda x, y: loss(x, y, reduction=reduction))
        return Case(text, function, [x, draws.values(rows, width), above])
    classes = torch.from_numpy(draws.rng.integers(width, size=rows))
    weight, ignored = draws.pick(None, draws.values(width).abs() + 0.1), draws.pick(-100, 1)
    function = _with_gradients(
        lambda *xs: functional.cross_entropy(*xs, reduction=reduction, ignore_index=ignored)
    )
    return Case(f"{text}, weights {weight is not None}", function, [x, classes, weight, above])


def _softmax_gradient(draws):
    inner = draws.pick(1, 1, 1, draws.size(200))
    shape = draws.size(5), draws.size(1024), inner
    name = draws.pick("softmax", "log_softmax")
    function = _with_gradients(lambda x: getattr(x, name)(1))
    return Case(f"{name} {shape}", function, [draws.values(*shape), draws.values(*shape)])


def _norm_gradient(draws):
    draws.dtype, rows = torch.float32, max(draws.size(2000), draws.size(99))
    width = max(draws.size(100_000 // rows), 2)
    affine = [
        draws.values(width) if has else None for has in draws.pick((1, 1), (1, 1), (1, 0), (0, 0))
    ]
    function = _with_gradients(lambda x, *affine: functional.layer_norm(x, (width,), *affine), 3)
    inputs = [draws.values(rows, width), *affine, draws.values(rows, width)]
    return Case(f"{rows}x{width} {[x is not None for x in affine]}", function, inputs)


def _embedding(draws):
    count, width, lookups = (
        1 + draws.size(300),
        draws.size(20),
        draws.pick(0, 0, 3000) + draws.size(3000),
    )
    ids, padding = torch.from_numpy(draws.rng.integers(count, size=lookups)), draws.pick(None, 1)
    function = _with_gradients(lambda table, ids: functional.embedding(ids, table, padding))
    inputs = [draws.values(count, width), ids, draws.values(lookups, width)]
    return Case(f"{lookups} of {count}x{width}", function, inputs)


def _image(draws):
    x = draws.values(draws.size(3), draws.size(40), 5 + draws.size(20), 5 + draws.size(20))
    return x.contiguous(memory_format=draws.pick(torch.contiguous_format, torch.channels_last))


def _pool_gradient(draws):
    x, name = _image(draws), draws.pick("max_pool2d", "avg_pool2d")
    options = draws.pick(2, 3, 5, (2, 3)), draws.size(3), draws.pick(0, 1)
    is_ceil = draws.pick(False, True)
    function = _with_gradients(lambda x: getattr(functional, name)(x, *options, ceil_mode=is_ceil))
    text = f"{name} {x.shape} {x.stride()} {options}"
    return Case(text, function, [x, draws.values(2 * x.numel())])


def _upsampling(draws):
    x, corners = _image(draws), draws.pick(False, False, True)
    size = draws.pick(
        {"scale_factor": 2}, {"scale_factor": 1.7}, {"size": (draws.size(70), draws.size(70))}
    )
    return Case(
        f"{x.shape} {x.stride()} {size} {corners}",
        lambda x: functional.interpolate(x, mode="bilinear", align_corners=corners, **size),
        [x],
    )


def _ordering(draws):
    x, name = draws.values(draws.size(4), 5 + draws.size(300)), draws.pick("topk", "sort")
    options = (5, 1, draws.pick(True, False)) if name == "topk" else (1, draws.pick(True, False))
    return Case(f"{name} {x.shape}", lambda x: _joined(getattr(x, name)(*options)), [x])


def _optimizer(draws):
    name, foreach = _in_turn(draws, OPTIMIZERS), draws.pick(None, None, False)
    shapes = [(draws.size(40), draws.size(99)), (draws.size(99),)]
    kind, options = OPTIMIZERS[name]

    def steps(*tensors):
        weights = [x.clone() for x in tensors[:2]]
        optimizer = kind(weights, 0.03, foreach=foreach, **options)
        for step in range(3):
            for weight, gradients in zip(weights, tensors[2:], strict=True):
                weight.grad = gradients[step].clone()
            optimizer.step()
        return _joined(weights)

    inputs = [*(draws.values(*x) for x in shapes), *(draws.values(3, *x) for x in shapes)]
    return Case(f"{name} foreach {foreach}", steps, inputs)


def _clipping(draws):
    draws.dtype, foreach, by_norm = (
        torch.float32,
        draws.pick(None, None, False),
        draws.pick(1, 1, 1, 0),
    )
    sizes = [
        max(draws.size(200_000), draws.size(200_000)),
        *(draws.size(3000) for _ in range(draws.size(9))),
    ]

    def clip(*gradients):
        weights = [torch.zeros_like(x) for x in gradients]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.clone()
        clipper = nn.utils.clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_
        norm = clipper(weights, 0.7, foreach=foreach)
        return _joined([*[norm] * by_norm, *(x.grad[:99] for x in weights)])

    return Case(f"{sizes} foreach {foreach} by norm {by_norm}", clip, [*map(draws.values, sizes)])


def _on_lists(draws):
    """Each form of each operation on lists that the emulator has."""
    operation = draws.pick(*sorted(ON_LISTS, key=str))
    sizes, number = (draws.size(3000), 300 + draws.size(99)), float(draws.rng.uniform(-1, 1))

    def run(*tensors):
        lists = iter([x.clone() for x in tensors[at : at + 2]] for at in (0, 2, 4))
        makers = {
            "List[Tensor]": lambda: next(lists),
            "Tensor": lambda: tensors[5][0],
            "number": lambda: 2 if operation is NORM_OF_EACH else number,
            "List[number]": lambda: [number, 3],
        }
        given = {x: makers.get(str(x.type), lambda: None)() for x in operation._schema.arguments}
        args = [value for x, value in given.items() if not x.kwarg_only and value is not None]
        kwargs = {x.name: value for x, value in given.items() if x.kwarg_only}
        return _joined(operation(*args, **kwargs) or args[0])

    return Case(str(operation), run, [draws.values(size) for size in sizes * 3])


def _length(draws):
    draws.dtype, skip = torch.float32, draws.pick(0, 0, 1)
    x, axes = (
        draws.values(draws.size(300), 2 + max(draws.size(3000), draws.size(3000))),
        draws.pick(None, 0, 1),
    )
    return Case(f"{x.shape} over {axes}, skip {skip}", lambda x: x[:, skip:].norm(dim=axes), [x])


def _like(x):
    return {"size": x.shape, "dtype": x.dtype, "device": x.device}


def _multinomial(*options):
    return lambda x: x[:9, :2000].abs().contiguous().add(0.01).multinomial(*options)


# The ways to ask for each kind of draw.
DRAWS = {
    "rand": (lambda x: torch.rand(**_like(x)), torch.rand_like),
    "randn": (lambda x: torch.randn(**_like(x)), torch.randn_like),
    "randint": (
        *(
            lambda x, bounds=bounds: torch.randint(*bounds, x.shape, device=x.device)
            for bounds in ((50_257,), (-7, 2**28 - 8), (-7, 2**28 - 7), (3, 2**40))
        ),
        lambda x: torch.randint_like(x, -3, 90),
        lambda x: torch.empty_like(x, dtype=torch.uint8).random_(200),
    ),
    "uniform_": (
        lambda x: x.clone().uniform_(-0.3, 1.7),
        lambda x: x.clone()[:, ::2].uniform_(2, 3),
    ),
    "normal_": (lambda x: x.clone().normal_(0.1, 0.02), lambda x: torch.normal(3, 2, **_like(x))),
    "exponential_": (lambda x: x.clone().exponential_(0.7),),
    "bernoulli": (
        lambda x: x.clone().bernoulli_(0.3),
        lambda x: x.bernoulli(0.9),
        lambda x: x.abs().clamp(max=1).contiguous().bernoulli(),
    ),
    "dropout": (
        *[lambda x: functional.dropout(x, 0.1)] * 3,
        lambda x: functional.dropout(x.flatten()[2:], 0.5),
        lambda x: functional.dropout(x[:, ::2], 0.3),
        lambda x: functional.dropout(x.clone(), 0.2, inplace=True),
        lambda x: _with_gradients(nn.Dropout(0.3))(x, x),
    ),
    "multinomial": (_multinomial(1), _multinomial(1), _multinomial(3), _multinomial(7, True)),
}


def _draws(draws):
    """Each is followed by another, which shows whether it left the generator in the right place."""
    names = _in_turn(draws, DRAWS), draws.pick(*[*DRAWS][:-1])
    most = draws.pick(40, 300, 300, 300, 1800)
    ways = [draws.pick(*DRAWS[name]) for name in names]
    shape = [2 + max(draws.size(most) for _ in range(4)) for _ in "12"]
    x = draws.pick(draws.values(*shape), draws.values(*shape), draws.values(*shape[::-1]).T)
    seed = int(draws.rng.integers(2**63)) >> draws.pick(0, 40)

    def sequence(x):
        torch.manual_seed(seed)
        return _joined([*(way(x) for way in ways), torch.rand(9, device=x.device)])

    return Case(
        f"{names} {[DRAWS[x].index(way) for x, way in zip(names, ways, strict=True)]} of "
        f"{x.shape} {x.stride()}",
        sequence,
        [x],
    )


def _sampling(draws):
    """Long rows, a single one and very many, some with options that have no weight."""
    options = 2 + max(draws.size(60_000), draws.size(60_000))
    rows = 1 + draws.size(1 + 200_000 // options)
    if draws.seed % 4 == 0:  # one row, of as many options as one block of threads can take
        most = 7680 // draws.dtype.itemsize
        rows, options = 1, draws.pick(most, 1 + draws.size(most - 1), most - draws.size(most - 2))
    elif draws.seed % 29 == 0:
        rows, options = draws.pick(40_000, 66_000), 2 + draws.size(60)
    replacement, seed = draws.pick(True, False), int(draws.rng.integers(2**63))
    count = draws.size(1 + 20_000 // rows if replacement else draws.pick(min(options, 32), options))
    x = draws.pick(draws.values(rows, options), draws.values(options, rows).T).abs().clamp(max=0.9)
    x[:, 0], x[:, 1::3] = 0.5, x[:, 1::3] * draws.pick(0, 1)

    def sequence(x):
        torch.manual_seed(seed)
        return _joined([x.multinomial(count + replacement, replacement), torch.rand_like(x[0])])

    return Case(f"{count} of {x.shape} {x.stride()}, replacement {replacement}", sequence, [x])


FAMILIES = {
    "slope": _slope,
    "second_slope": _second_slope,
    "loss": _loss,
    "softmax_gradient": _softmax_gradient,
    "norm_gradient": _norm_gradient,
    "embedding": _embedding,
    "pool_gradient": _pool_gradient,
    "upsampling": _upsampling,
    "ordering": _ordering,
    "optimizer": _optimizer,
    "clipping": _clipping,
    "on_lists": _on_lists,
    "length": _length,
    "draws": _draws,
    "sampling": _sampling,
}
