"""Top-1 predictions, for a model whose outputs are scores for classes."""

from torch import Tensor, nn

from ulpscope.traces.events import Trace


def gives_scores(name: str, shape: tuple[int, ...], trace: Trace, model: nn.Module) -> bool:
    """Whether the output's last dimension holds a score for each class."""
    if len(shape) not in (2, 3) or shape[-1] < 2:
        return False
    modules = dict(model.named_modules())
    authors = [modules.get(x.module or "") for x in trace.events if "softmax" not in x.name]
    widths = [each.out_features if isinstance(each, nn.Linear) else None for each in authors]
    if name == "logits":  # a loss may follow their Linear, and a conv puts the classes first
        return len(shape) == 2 or [*filter(None, widths)][-1:] == [shape[-1]]
    return widths[-1:] == [shape[-1]]


def count_changed(scores: Tensor, exact: Tensor) -> int:
    return int((_predictions(scores) != _predictions(exact)).sum())


def _predictions(scores: Tensor) -> Tensor:
    """A row with a NaN predicts nothing."""
    return scores.argmax(-1).masked_fill(scores.isnan().any(-1), -1)
