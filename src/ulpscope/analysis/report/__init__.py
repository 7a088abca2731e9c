"""The one kind of report: it prints, shows itself in a notebook, and saves by its suffix."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from ulpscope import __version__
from ulpscope.analysis.lessons import Lesson, lesson_for
from ulpscope.analysis.report import markup
from ulpscope.analysis.report.blocks import Bullets, Chart, Code, Section, Table
from ulpscope.analysis.verdicts import TITLES, Verdict
from ulpscope.storage import StoredFormat, json_data, to_json, write_whole

__all__ = ["Answer", "Bullets", "Chart", "Code", "Report", "Section", "Table", "facts", "setup"]


class Report(ABC):
    """A subclass is a dataclass of plain data, and says which sections it has."""

    FORMAT: ClassVar[StoredFormat]

    @property
    @abstractmethod
    def lesson_page(self) -> Lesson:
        """The page of the app that teaches what the report found."""

    @abstractmethod
    def answer(self) -> Iterable[str | Code]:
        """What `print` shows: the gravest finding, its place, and the fix or the next step."""

    @abstractmethod
    def sections(self) -> Iterable[Section]:
        """All the evidence."""

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data: a number that is not finite becomes "nan", "inf" or "-inf"."""
        fields: Any = self
        return self.FORMAT.header | dict(json_data(asdict(fields)))

    @classmethod
    def parse(cls, data: bytes) -> Self:
        return cls.FORMAT.parse(data, cls, strict=False)

    def as_markdown(self) -> str:
        return markup.as_markdown(self.sections())

    def as_page(self) -> str:
        """One HTML file, with its charts, that needs no script and no network."""
        return (
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
            '<meta name="color-scheme" content="light dark">\n'
            f"<title>ulpscope {self.FORMAT.noun}</title>\n"
            f"{markup.as_html(self.sections())}</html>\n"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Markdown for .md, a page that opens offline for .html, and otherwise JSON.

        The file names the versions, the device and the flags, and holds no tensors.
        """
        forms = {".md": self.as_markdown, ".html": self.as_page, ".htm": self.as_page}
        form = forms.get(Path(path).suffix.lower(), lambda: to_json(self.to_dict()))
        write_whole(Path(path), form(), "report")

    def __repr__(self) -> str:
        return markup.as_text(self.answer())

    def _repr_html_(self) -> str:
        answer = markup.as_html([Section("", *self.answer())])
        evidence = markup.as_html(self.sections())
        return f"{answer}<details><summary>The evidence</summary>\n{evidence}</details>\n"


@dataclass(frozen=True, repr=False)
class Answer(Report):
    """A report that gives a verdict."""

    verdict: Verdict
    summary: str
    certain: bool = True  # if not, the verdict is the likelier reading
    cause: str | None = None

    @property
    def title(self) -> str:
        if not self.certain:  # the summary then has an opening of its own
            return self.summary.partition(".")[0]
        return "Float64 rounding" if self.cause == "float64-rounding" else TITLES[self.verdict]

    @property
    def headline(self) -> str:
        return f"{self.title}. {self.summary}" if self.certain else self.summary

    @property
    def lesson_page(self) -> Lesson:
        return lesson_for(self.verdict, self.cause, self.summary, is_half=self.has_half_precision)

    @property
    def has_half_precision(self) -> bool:
        return False


def setup(environment: Mapping[str, str]) -> dict[str, str]:
    return {"ulpscope": __version__, **environment}


def facts(label: str, named: Mapping[str, str]) -> str:
    """As in "Flags: cudnn True, deterministic False."."""
    listed = ", ".join(f"{name} {value}" for name, value in named.items())
    return f"{label}: {listed or 'not recorded'}."
