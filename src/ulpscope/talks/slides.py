"""A talk and its slides, read from a TOML file. tour.toml is the built-in one."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, urlsplit

import msgspec

from ulpscope.errors import InputError
from ulpscope.lab.links import FOLLOWED_KEYS, LINK_VERSION, PAGE_KEYS
from ulpscope.lab.parameters import parameters_of
from ulpscope.registry import NAMES
from ulpscope.storage import Positive
from ulpscope.ui import state
from ulpscope.ui.controls import stops_of
from ulpscope.ui.shell import load_view
from ulpscope.ui.view import View

VERSION = 1


class Slide(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+$")]  # it is used in links
    link: str
    title: str = ""  # in place of the page's question
    caption: str = ""
    question: str = ""  # put to the audience before the result is shown
    choices: Annotated[tuple[str, ...], msgspec.Meta(max_length=9)] = ()  # one for each digit key
    notes: str = ""
    # Half of "Follow one number", in place of the finding and the main chart. The whole of it is
    # too much to read across a room.
    follows: Literal["inputs", "sum"] | None = None
    control: str | None = None  # the parameter that stays live in an export, or "" for none

    @property
    def page(self) -> str:
        last = urlsplit(self.link.strip()).path.rstrip("/").rpartition("/")[2]
        return "home" if last in ("", "start") else last.replace("_", "-")

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.link.strip()).query))

    @property
    def followed(self) -> dict[str, str]:
        return {key: text for key, text in self.query.items() if key in FOLLOWED_KEYS}

    def view(self) -> View[Any]:
        return load_view(self.page, self.query)

    def params(self) -> Any:
        values = {key: text for key, text in self.query.items() if key not in PAGE_KEYS}
        return self.view().scenario.params(self.query.get("preset"), **values)


class Talk(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    slides: Annotated[tuple[Slide, ...], msgspec.Meta(min_length=1)]
    title: str = "A talk"
    version: Positive = 1

    @property
    def caution(self) -> str:
        """What to know before passing its export on."""
        if any(slide.follows and slide.page == "your-model" for slide in self.slides):
            return "A followed number shows a few of the model's own weights and activations."
        return ""


@cache
def built_in() -> Talk:
    return msgspec.toml.decode(Path(__file__).with_name("tour.toml").read_bytes(), type=Talk)


def read_talk(file: str | None) -> Talk:
    """The talk in `file`, checked without running anything, or else the built-in tour."""
    if not file:
        return built_in()
    path = Path(file).expanduser()
    try:
        document = msgspec.toml.decode(path.read_text("utf-8-sig"))
        if isinstance(version := document.get("version"), int) and version > VERSION:
            raise InputError(f"it has version {version}, which needs a newer ulpscope")
        if isinstance(written := document.get("slides"), list):
            document["slides"] = _read_slides(written)
        return msgspec.convert(document, Talk)
    except OSError as error:
        raise InputError(f"can't read the talk {path.name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"can't read the talk {path.name}: save it as UTF-8") from None
    except (InputError, msgspec.DecodeError) as error:
        raise InputError(f"in the talk {path.name}, {error}") from None


def _read_slides(written: list[Any]) -> list[Slide]:
    slides: list[Slide] = []
    for number, entry in enumerate(written, 1):
        try:
            fields = msgspec.convert(entry, dict[str, Any])
            if ("use" in fields) == ("link" in fields):
                raise InputError("give it either `use` or `link`")
            start = _used(fields.pop("use")) if "use" in fields else {"name": str(number)}
            if "question" in fields:  # the built-in choices answer another question
                start.pop("choices", None)
            slides.append(msgspec.convert(start | fields, Slide))
            _check(slides[-1], earlier=slides[:-1])
        except (ValueError, InputError, msgspec.ValidationError) as error:
            raise InputError(f"slide {number}: {error}") from None
    return slides


def _used(name: object) -> dict[str, Any]:
    for slide in built_in().slides:
        if slide.name == name:
            return msgspec.structs.asdict(slide)
    names = ", ".join(slide.name for slide in built_in().slides)
    raise InputError(f"`use` must be one of {names}, not {str(name)[:40]!r}")


def _check(slide: Slide, earlier: list[Slide]) -> None:
    if slide.page not in (pages := ("home", *NAMES)):
        raise InputError(f"the page {slide.page[:40]!r} can't be a slide, only {', '.join(pages)}")
    if slide.query.get("v", LINK_VERSION) != LINK_VERSION:
        raise InputError("its link is from another version of ulpscope")
    if obstacle := state.obstacle_to(slide.view().scenario, slide.params()):
        raise InputError(obstacle)
    if slide.name in [each.name for each in earlier]:
        raise InputError(f"an earlier slide is called {slide.name!r} too: give this one a `name`")
    if slide.choices and not slide.question:
        raise InputError("it has `choices`, but no `question`")
    if slide.follows and not slide.view().mechanism:
        raise InputError(f"it has `follows`, but the page {slide.page} follows no number")
    stepped = [name for name, each in parameters_of(type(slide.params())).items() if stops_of(each)]
    if slide.control and slide.control not in stepped:
        raise InputError(f"`control` must be one of {', '.join(stepped)}, not {slide.control!r}")
