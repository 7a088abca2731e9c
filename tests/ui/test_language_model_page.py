import pytest

from tests.tiny_language_model import save_tiny_model
from tests.ui.reading import words
from ulpscope.scenarios.language_model import weights
from ulpscope.steps import finish

VARIABLE = "ULPSCOPE_LANGUAGE_MODEL"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def texts(app):
    return next(each.proto.body for each in app.get("html") if "<dl class" in each.proto.body)


def press(app, label):
    return next(each for each in app.button if each.label == label).click().run()


def test_the_fix_turns_two_marked_texts_into_one(open_page):
    app = open_page("language-model")
    assert texts(app).count("<mark>") == 2
    app.toggle(key="fix:language-model").set_value(True).run()
    assert "<mark>" not in texts(app)
    assert words(app, "finding")[0].startswith("With the fix, the text is the same")


@pytest.fixture
def cache(folder, tmp_path, monkeypatch):
    """An empty cache. A download copies the tiny model into it, once the file "go" exists."""
    hub = pytest.importorskip("huggingface_hub")
    target = tmp_path / "model"
    download = (
        f"import os, shutil, time\nwhile not os.path.exists({str(tmp_path / 'go')!r}): "
        f"time.sleep(0.01)\nshutil.copytree({folder!r}, {str(target)!r})"
    )
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(hub, "snapshot_download", lambda name, local_files_only, **_: target)
    monkeypatch.setattr(weights, "_DOWNLOAD", download)
    monkeypatch.setattr(weights, "_DOWNLOADS", {})
    return tmp_path


def test_a_stopped_download_ends_and_can_start_again(cache):
    source = weights.DEFAULT_LANGUAGE_MODEL
    steps = weights.fetch(source)
    next(steps)
    process = weights._DOWNLOADS[source]
    weights.stop_download(source)
    assert process.poll() is not None
    (cache / "go").touch()
    assert finish(steps) == str(cache / "model")


def test_a_prompt_that_is_refused_stays_in_its_box(open_page, folder, monkeypatch):
    monkeypatch.setenv(VARIABLE, folder)
    app = open_page("language-model", device="cpu")
    app.text_input[0].set_value("a" * 65)
    press(app, "Run it live")
    assert "65 tokens" in app.error[0].value
    assert app.text_input[0].value == "a" * 65


def test_only_the_button_downloads_and_a_prompt_stays_text(open_page, cache):
    (cache / "go").touch()
    app = open_page("language-model", live="true", device="cpu")
    assert "not been downloaded" in app.error[0].value
    assert weights._DOWNLOADS == {}

    app.text_input[0].set_value("<b>**Hi** :red[x]")
    press(app, "Download the model (272 MB) and run")
    assert list(weights._DOWNLOADS) == [weights.DEFAULT_LANGUAGE_MODEL]
    assert "<i>&lt;b&gt;**Hi** :red[x]</i>" in texts(app)
    assert "live run" in app.info[0].value
    assert not app.exception
    assert not app.error


def test_the_operator_can_turn_live_runs_off(open_page, monkeypatch):
    monkeypatch.setenv(VARIABLE, "off")
    app = open_page("language-model", live="true", prompt="Mine")
    assert "turned off here" in app.error[0].value
    assert not app.text_input
