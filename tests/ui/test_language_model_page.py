import pytest

from tests.tiny_language_model import save_tiny_model
from tests.ui.reading import words
from ulpscope.scenarios.language_model import weights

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


def test_only_the_button_downloads_and_a_prompt_stays_text(open_page, folder, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    downloads = []

    def snapshot_download(name, local_files_only=False, **_):
        if local_files_only and not downloads:
            raise FileNotFoundError(name)
        downloads.extend([name] * (not local_files_only))
        return folder

    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    app = open_page("language-model", live="true", device="cpu")
    assert "not been downloaded" in app.warning[0].value
    assert downloads == []

    app.text_input[0].set_value("<b>**Hi** :red[x]")
    press(app, "Download the model (272 MB) and run")
    assert downloads == [weights.DEFAULT_LANGUAGE_MODEL]
    assert "<i>&lt;b&gt;**Hi** :red[x]</i>" in texts(app)
    assert "live run" in app.info[0].value
    assert not app.exception
    assert not app.error


def test_the_operator_can_turn_live_runs_off(open_page, monkeypatch):
    monkeypatch.setenv(VARIABLE, "off")
    app = open_page("language-model", live="true", prompt="Mine")
    assert "turned off here" in app.warning[0].value
    assert "Once upon a time" in texts(app)
    assert not app.text_input
