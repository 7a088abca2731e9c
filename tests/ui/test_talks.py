"""A talk's file, its slides on the Tour page, and what an export refuses."""

import html
import json
import os
import re
import sys
from itertools import product
from pathlib import Path
from urllib.parse import parse_qsl

import pytest

from tests.ui.reading import words
from ulpscope.cli import main
from ulpscope.devices.catalog import open_device
from ulpscope.errors import InputError
from ulpscope.registry import NAMES, load_scenario, module_name
from ulpscope.steps import finish

pytest.importorskip("streamlit")

from ulpscope.talks.slides import built_in, read_talk

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/data/talk_v1.toml"


@pytest.fixture
def write_talk(tmp_path, monkeypatch):
    """Writes the talk that the app and the commands then read."""
    monkeypatch.setenv("ULPSCOPE_TALK", str(tmp_path / "talk.toml"))
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(text):
        (tmp_path / "talk.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / "talk.toml")

    return write


@pytest.fixture
def export(write_talk, tmp_path, monkeypatch, make_host):
    """Runs the command, and gives its status and each state's HTML. Vega is left out."""
    monkeypatch.setattr(pytest.importorskip("vl_convert"), "javascript_bundle", lambda _: "")
    monkeypatch.setenv("ULPSCOPE_DEVICE", "h100")
    monkeypatch.setenv("ULPSCOPE_MODELS", str(ROOT / "tests/data/team.py"))

    def run(text):
        write_talk(text)
        host = make_host(device=os.environ["ULPSCOPE_DEVICE"])
        monkeypatch.setattr("ulpscope.service.host._start_host", lambda: host)
        if status := main(["export", str(tmp_path / "talk.html")]):
            return status, {}
        data = re.search(r'id="talk">(.*?)</script>', (tmp_path / "talk.html").read_text("utf-8"))
        return status, json.loads(data[1])["pages"]

    return run


def test_a_talk_of_version_1_still_opens():
    talk = read_talk(str(STORED))
    half, ours, changed, followed = talk.slides
    assert [slide.name for slide in talk.slides] == ["lost-half", "ours", "batch-size", "4"]
    assert (half.params().number, ours.params().batch) == ("1024.5", 8)
    assert (ours.title, ours.choices, ours.control) == ("Our layer", ("No", "Yes"), "size")
    assert (changed.question, changed.choices) == ("A question of our own?", ())
    assert (followed.followed, followed.params().matmul_tf32) == ({"output": "5"}, True)


def test_a_file_from_windows_reads_the_same(write_talk):
    saved = STORED.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig")
    assert read_talk(write_talk(saved)) == read_talk(str(STORED))


def test_the_shipped_talks_pass_the_checks_and_the_fix_slides_have_their_fix():
    tour = read_talk(str(ROOT / "src/ulpscope/talks/tour.toml"))
    assert tour == built_in()
    assert all(slide.notes for slide in tour.slides)
    for slide in (each for each in tour.slides if each.name.startswith("fix-")):
        assert slide.view().scenario.fix.values.items() <= vars(slide.params()).items()
    example = read_talk(str(ROOT / "examples/ten-minutes.toml"))
    assert {s.page for s in example.slides} >= {
        "tf32",
        "batch-size",
        "fuzzed-conv",
        "linear-vs-conv",
    }


def test_the_manual_lists_the_built_in_slides_in_order():
    listed = re.findall(r"^\| \d+ \| `([a-z0-9-]+)`", (ROOT / "docs/talk.md").read_text(), re.M)
    assert listed == [slide.name for slide in built_in().slides]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ('use = "batch_size"', "one of .*batch-size.* not 'batch_size'"),
        ('caption = "Nothing to show"', "`use` or `link`"),
        ('use = "one-ulp"\nlink = "/tf32"', "`use` or `link`"),
        ('use = "tree"', "`name`"),
        ('link = "/tf32"\nname = "a.1"', "name"),
        ('link = "/diagnose"', "'diagnose' can't be a slide"),
        ('link = "/tour?slide=tree"', "'tour' can't be a slide"),
        ('link = "http://[oops/tf32"', "URL"),
        ('link = "/tf32?k=many"', "k must be"),
        ('link = "/tf32?kk=4"', "unknown parameter 'kk'"),
        ('link = "/tf32?preset=none"', "preset must be"),
        ('link = "/tf32?v=2"', "another version"),
        ('link = "/batch_size?batch=256&size=128&layer=conv&in_channels=1024"', "limit|large|must"),
        ('link = "/your_model?model=theirs"', "model must be .* not 'theirs'"),
        ('link = "/tf32"\ncapton = "A typo"', "capton"),
        ('link = "/tf32"\nquestion = "Q"\nchoices = "A, B"', "choices"),
        ('link = "/tf32"\nchoices = ["A", "B"]', "no `question`"),
        ('link = "/tf32"\ncontrol = "seed"', "`control` must be"),
        ('link = "/your_model"\ncontrol = "model"', "`control` must be"),
        ('link = "/mantissa"\nfollows = "sum"', "follows no number"),
        ("link = 3", "link"),
    ],
)
def test_a_mistake_is_named_with_its_slide(write_talk, second, cause):
    with pytest.raises(InputError, match=f"talk.toml, slide 2: .*({cause})"):
        read_talk(write_talk(f'[[slides]]\nuse = "tree"\n[[slides]]\n{second}'))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "slides"),
        ("slides = []", "slides"),
        ('[[slide]]\nuse = "tree"', "`slide`"),
        ('version = 2\n[[slides]]\nnew = "key"', "version 2.*newer"),
        ('title = "Ours"\n[[slides]]\nuse = tree', "line 3"),
        ('title = "é"'.encode("utf-16"), "UTF-8"),
    ],
)
@pytest.mark.parametrize("command", [["app"], ["export", "talk.html"]])
def test_a_bad_file_stops_a_command_in_one_line(write_talk, capsys, command, text, cause):
    assert main([*command, "--talk", write_talk(text)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(f"talk.toml.*{cause}", line)


def test_a_choice_reveals_the_result_and_survives_a_reload(write_talk, open_page):
    write_talk(STORED.read_text("utf-8"))
    app = open_page("tour", slide="ours")
    assert (words(app, "prediction"), words(app, "finding")) == (["Does it change?"], [])
    assert "Ask for hands" not in str([each.proto.body for each in app.get("html")])
    app.button(key="tour-choice-2").click().run()
    for shown in (app, open_page("tour", **app.query_params)):
        assert "batch of 8" in words(shown, "finding")[0]
        assert "“Yes”" in words(shown, "caption")[0]


def test_a_slide_follows_the_output_in_its_link(write_talk, open_page):
    write_talk(STORED.read_text("utf-8"))
    assert open_page("tour", slide="4").query_params["output"] == "5"


def test_a_mistake_made_while_the_app_runs_shows_on_the_page(write_talk, open_page):
    write_talk('[[slides]]\nuse = "nothing"')
    assert "slide 1" in open_page("tour").error[0].value


def test_every_page_can_be_exported_and_every_link_leads_somewhere(export):
    pages = ["", *map(module_name, NAMES)]
    status, states = export("".join(f'[[slides]]\nlink = "/{x}"\ncontrol = ""\n' for x in pages))
    assert status == 0
    assert {f"#slide={number + 1}" for number in range(len(pages))} <= states.keys()
    for state in states.values():
        assert set(re.findall(r'href="(.*?)"', state)) <= states.keys()
        assert state.count('class="ulp-finding"') == 1
        assert 1 <= state.count("data-chart") <= 2
        assert not re.search("Click|Press", state)


def test_each_stop_of_an_exported_slide_has_its_own_runs_finding(export):
    _, states = export('[[slides]]\nlink = "/batch_size?batch=5"\ncontrol = "size"')
    scenario, seen = load_scenario("batch-size"), set()
    for address, state in states.items():
        values = {"batch": 5, **dict(parse_qsl(address[1:])[1:])}
        result = finish(scenario.experiment(scenario.params(**values), open_device("h100")))
        assert result.finding in html.unescape(re.sub("<.*?>", "", state))
        seen.add((values.get("size", "16"), "conv_tf32" in values))
    assert seen == set(product(["4", "8", "16", "24", "32", "64"], [False, True]))


def test_a_failed_export_names_the_slide_and_leaves_the_old_file(export, tmp_path, capsys):
    (tmp_path / "talk.html").write_text("old")
    assert export('[[slides]]\nuse = "tree"\n[[slides]]\nlink = "/your_model?model=broken"')[0] == 2
    assert re.search("slide 2 .*no <b>weights</b>", capsys.readouterr().err)
    assert (tmp_path / "talk.html").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["talk.html", "talk.toml"]


@pytest.mark.parametrize(("more", "is_said"), [('follows = "inputs"', True), ("", False)])
def test_an_export_says_when_it_holds_a_models_own_values(export, capsys, more, is_said):
    assert export(f'[[slides]]\nlink = "/your_model"\ncontrol = ""\n{more}')[0] == 0
    assert ("own weights" in capsys.readouterr().err) == is_said


@pytest.mark.parametrize("name", ["talk.toml", "missing/talk.html"])
def test_an_export_refuses_a_bad_destination_at_once(write_talk, tmp_path, capsys, name):
    write_talk("mine")
    assert main(["export", str(tmp_path / name)]) == 2
    assert ".html file" in capsys.readouterr().err
    assert (tmp_path / "talk.toml").read_text() == "mine"


@pytest.mark.gpu
def test_the_built_in_tour_is_exported_on_the_real_gpu(export, monkeypatch):
    monkeypatch.setenv("ULPSCOPE_DEVICE", "cuda")
    status, states = export((ROOT / "src/ulpscope/talks/tour.toml").read_text("utf-8"))
    assert status == 0
    assert "measured: NVIDIA" in states["#slide=tf32-matmul"]
