"""Environment: the device, versions, flags and variables, and whether TF32 is really in effect."""

import streamlit as st

from ulpscope.devices.catalog import open_device
from ulpscope.fixes import TF32_OFF
from ulpscope.lab import Device, InputError, Source, weakest
from ulpscope.recordings.recording import RECORDING, parse_recording
from ulpscope.scenarios.environment.survey import FLAG_NAMES, VARIABLES, Probe, Survey, survey
from ulpscope.service.host import RECORDED, shared_host
from ulpscope.text import counted, listed, number
from ulpscope.ui import plain, toolbar
from ulpscope.ui.page import Frame
from ulpscope.ui.parts import fold
from ulpscope.ui.shell import title_row

_UPLOAD = "recording-file"


def show(frame: Frame) -> None:
    source = title_row("Is TF32 really in effect here?")
    plain.paragraph(
        "TF32 is a faster GPU mode that rounds float32 inputs from about 7 digits to 3. "
        "PyTorch's allow_tf32 flags permit it but don't force it, so this page tests for it."
    )
    found = frame.compute(None, lambda: survey(frame.device), "Probing the device")
    if found is not None:
        labels = [each.when_allowed.provenance for each in found.probes]
        with source:
            plain.badge(weakest(*labels, *(p.when_forbidden.provenance for p in found.probes)))
        plain.paragraph(finding(found.probes, frame.device), "finding")
        _probes(found, frame.device)
    if not frame.presenting:
        _recording_upload()
        if found is not None and (folded := fold("Versions, flags and variables")):
            with folded:
                _tables(found, frame.device)
        if folded := fold("This server's limits"):
            with folded:
                _server()


def finding(probes: tuple[Probe, ...], device: Device) -> str:
    who = f"the emulated {device.name}" if device.is_emulated else f"the {device.name}"
    is_guess = any(probe.when_allowed.provenance.source is Source.ESTIMATED for probe in probes)
    using = [f"the {probe.operation.lower()}" for probe in probes if probe.by_default]
    if using:
        answer = "Probably" if is_guess else "Yes"
        if device.is_emulated:
            answer = f"No real GPU was tested here. On the chosen one, {answer.lower()}"
        return (
            f"{answer}. With the flags as they are, {who} used TF32 in {listed(using)} tested "
            "below."
        )
    if any(probe.when_allowed.value for probe in probes):
        rounds = "probably rounds" if is_guess else "rounds"
        return f"Not with the flags as they are, but {who} {rounds} to TF32 once they allow it."
    if device.has_tf32:
        return (
            f"No. Even when the flags allow it, {who} used TF32 in neither test. "
            "Look for an overriding variable in the fold below."
        )
    return f"No: {who} has no TF32, so the flags that allow it change nothing."


def _probes(found: Survey, device: Device) -> None:
    def word(is_tf32: bool) -> str:
        return "TF32" if is_tf32 else "float32"

    plain.table(
        (
            (
                probe.operation,
                word(probe.by_default),
                word(probe.when_allowed.value),
                word(probe.when_forbidden.value),
            )
            for probe in found.probes
        ),
        ("Test", "Flags as they are", "TF32 allowed", "TF32 forbidden"),
    )
    method = (
        "Each test sends through a number that TF32 can't hold, and sees whether it survives. "
        "Other shapes may get another answer."
    )
    if device.is_emulated:
        method += " To check a real GPU, run this app on it."
    st.caption(plain.escape(" ".join((method, *device.limitations))))
    if any(probe.by_default for probe in found.probes):
        st.markdown("**To turn it off,** at some cost in speed:")
        st.code(TF32_OFF)


def _tables(found: Survey, device: Device) -> None:
    for column, (title, rows) in zip(
        st.columns(3, gap="large"),
        {
            "Emulated device" if device.is_emulated else "Device": found.device.items(),
            "Libraries here": found.libraries.items(),
            "PyTorch's flags": [
                (FLAG_NAMES[name], "yes" if is_on else "no") for name, is_on in found.flags.items()
            ],
        }.items(),
        strict=True,
    ):
        with column:
            st.header(title, anchor=False)
            plain.table(rows)
    st.caption("Each experiment sets the flags that its page shows, and puts these back after.")
    st.header("Variables that can change the numbers", anchor=False)
    plain.table(
        (
            (name, "not set" if value is None else repr(value), VARIABLES[name])
            for name, value in found.variables.items()
        ),
        ("Variable", "Here", "Effect"),
    )


def _server() -> None:
    host = shared_host()
    settings, cache = host.settings, host.worker.cache
    plain.table(
        (
            ("Default device", settings.device),
            ("Size limit", f"{number(settings.max_work)} multiply-adds a run"),
            ("Time limit", f"{settings.max_seconds:g} s a run"),
            ("Limit on GPU memory", f"{settings.gpu_memory:.0%}"),
            ("At work", counted(host.worker.watched, "run")),
            ("Cache", f"{counted(len(cache), 'result')}, within {cache.currsize / 2**20:.1f} MiB"),
        )
    )


def _recording_upload() -> None:
    st.header("Emulate your own GPU", anchor=False)
    st.markdown(
        "Run `ulpscope record` on a machine that has the GPU, and load its file here. "
        "Only you see it, until you reload this tab."
    )
    st.file_uploader(
        "A recording",
        type="json",
        key=_upload_key(),
        max_upload_size=max(1, RECORDING.max_bytes // 10**6),
        on_change=_load_recording,
    )
    if own := toolbar.own_recording():
        label = plain.escape(f"Forget the recording of the {own.name}")
        st.button(label, on_click=toolbar.forget_recording)
    if problem := st.session_state.pop("recording-problem", None):
        plain.error(problem)


def _upload_key() -> str:
    """A new key is the only way to empty a box."""
    return f"{_UPLOAD}-{st.session_state.get(_UPLOAD, 0)}"


def _load_recording() -> None:
    """The box only hands a file over, so a wrong one can't take a loaded recording's place."""
    if (file := st.session_state[_upload_key()]) is None:
        return
    st.session_state[_UPLOAD] = st.session_state.get(_UPLOAD, 0) + 1
    try:
        toolbar.use_recording(open_device(RECORDED, parse_recording(file.getvalue())))
    except InputError as error:
        own = toolbar.own_recording()
        kept = f" The recording of the {own.name} is still loaded." if own else ""
        st.session_state["recording-problem"] = f"{str(error).rstrip('.')}.{kept}"
