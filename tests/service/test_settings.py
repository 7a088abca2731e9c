import pytest

from ulpscope.errors import InputError
from ulpscope.service.settings import Settings, read_settings


def test_every_variable_is_read():
    variables = {
        "ULPSCOPE_DEVICE": "cuda:1",
        "ULPSCOPE_RECORDING": "a100.json",
        "ULPSCOPE_MAX_WORK": "1e9",
        "ULPSCOPE_MAX_SECONDS": "30",
        "ULPSCOPE_GPU_MEMORY": "0.25",
    }
    assert read_settings(variables) == Settings("cuda:1", "a100.json", 1e9, 30, 0.25)
    assert read_settings(dict.fromkeys(variables, "")) == Settings()


@pytest.mark.parametrize("text", ["0", "-1", "nan", "25%", "1.5"])
def test_a_bad_number_names_its_variable(text):
    with pytest.raises(InputError, match="ULPSCOPE_GPU_MEMORY must be a number above 0 and at"):
        read_settings({"ULPSCOPE_GPU_MEMORY": text})
