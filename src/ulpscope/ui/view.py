"""How a scenario looks. The shell lays out a `View`, and hands its hooks a `Page`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ulpscope.lab.scenario import Fix, Result, Scenario
from ulpscope.ui.charts.distribution import distribution_chart
from ulpscope.ui.charts.theme import Chart
from ulpscope.ui.page import Frame, Page

P = TypeVar("P")


@dataclass(frozen=True)
class Figure:
    """A headline number. Both parts are short plain text."""

    label: str
    value: str


@dataclass(frozen=True)
class Section(Generic[P]):
    """A titled part of the page below the fold, drawn once the main chart is up."""

    title: str
    draw: Callable[[Page[P]], object]
    folded: bool = False  # then it is among the folds at the end, and is drawn only when opened


def _distribution(result: Result, _: object) -> Chart:
    return distribution_chart(result.tables)


@dataclass(frozen=True)
class View(Generic[P]):
    scenario: Scenario[P]
    # The main chart. Several go side by side, and stack on a phone. While an experiment runs,
    # this is also called with each `Progress.partial`, which must be a `Result`.
    chart: Callable[[Result, P], Chart | Sequence[Chart]] = _distribution
    # The parameters beside the chart, which may depend on the others. "Apply the fix" is added.
    controls: tuple[str, ...] | Callable[[P], tuple[str, ...]] = ()
    # Draws a finished result in place of `chart`.
    main: Callable[[Page[P]], None] | None = None
    # Draws widgets that set parameters. They come before the run, and so stay if it fails or stops.
    inputs: Callable[[Frame, P], None] | None = None
    # Draws buttons or other widgets under the key controls.
    custom_controls: Callable[[Page[P]], None] | None = None
    # Says what can still be told of parameters that can't be run.
    without_running: Callable[[Frame, P], None] | None = None
    # Straight under the first screen, ahead of "Why it happens": the cause, on this run's values.
    mechanism: Section[P] | None = None
    sections: tuple[Section[P], ...] = ()
    # Parameters that get no control, because a hook sets them or they don't apply just now.
    hidden: tuple[str, ...] | Callable[[P], tuple[str, ...]] = ()
    # In place of the scenario's fix, where that depends on the parameters.
    fix: Callable[[P], Fix | None] | None = None
    # A title for the fold of other controls, if these parameters should find it open.
    opens_controls: Callable[[P], str | None] | None = None
    # Parameters whose change starts another lesson, which opens with the fix off.
    topics: tuple[str, ...] = ()

    def fix_for(self, params: P) -> Fix | None:
        return self.fix(params) if self.fix else self.scenario.fix


def names_for(
    names: tuple[str, ...] | Callable[[P], tuple[str, ...]], params: P
) -> tuple[str, ...]:
    return names(params) if callable(names) else names
