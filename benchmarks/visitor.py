"""A visitor who speaks Streamlit's WebSocket protocol as a browser does, at far less cost."""

import time
from urllib.parse import urlencode

import requests
from streamlit.proto.Alert_pb2 import Alert
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

# Uploads then need no cookie from a browser.
SERVER_SETTINGS = {"STREAMLIT_SERVER_ENABLE_XSRF_PROTECTION": "false"}


class Visitor:
    def __init__(self, server, page, query):
        self.server, self.elements, self.folds, self.session = server, {}, set(), None
        self.first_chart_at = None
        self.request = BackMsg()
        self.request.rerun_script.page_name = page
        self.request.rerun_script.query_string = urlencode(query)
        address = f"ws://127.0.0.1:{server.port}/_stcore/stream"
        self.link = connect(
            address, max_size=None, proxy=None, open_timeout=120, ping_interval=None
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.close()

    def run(self, seconds=300):
        """Run the page to its end. Raises TimeoutError if that takes longer than `seconds`."""
        deadline = time.monotonic() + seconds
        self.link.send(self.request.SerializeToString())
        while True:
            message = self._receive(deadline - time.monotonic())
            is_rerun = message.script_finished == ForwardMsg.FINISHED_EARLY_FOR_RERUN
            if message.HasField("script_finished") and not is_rerun:
                return

    def widget(self, kind, name):
        """The state to send for the widget that has `name` in its key or its label."""
        drawn = (getattr(each, kind) for each in self.elements.values() if each.HasField(kind))
        found = next(each for each in drawn if each.id.endswith(name) or name in each.label)
        return self.request.rerun_script.widget_states.widgets.add(id=found.id)

    def open_every_fold(self):
        for fold in self.folds:
            self.request.rerun_script.widget_states.widgets.add(id=fold, bool_value=True)

    def upload(self, key, data):
        asking = BackMsg()
        asking.file_urls_request.request_id = asking.file_urls_request.session_id = self.session
        asking.file_urls_request.file_names.append("data")
        self.link.send(asking.SerializeToString())
        while not (message := self._receive(60)).HasField("file_urls_response"):
            pass
        (urls,) = message.file_urls_response.file_urls
        with requests.Session() as http:
            http.trust_env = False
            http.put(self.server.url + urls.upload_url, files={"data": data}).raise_for_status()
        state = self.widget("file_uploader", key).file_uploader_state_value
        state.uploaded_file_info.add(
            file_id=urls.file_id, name="data", size=len(data), file_urls=urls
        )

    @property
    def findings(self):
        return [each.html.body for each in self._in_order() if "ulp-finding" in each.html.body]

    @property
    def chart_data(self):
        return [x.data.data for each in self._in_order() for x in each.vega_lite_chart.datasets]

    @property
    def errors(self):
        return [
            each.exception.message or each.alert.body
            for each in self._in_order()
            if each.HasField("exception") or each.alert.format in (Alert.ERROR, Alert.WARNING)
        ]

    def _in_order(self):
        return [element for _, element in sorted(self.elements.items())]

    def _receive(self, seconds):
        message = ForwardMsg.FromString(self.link.recv(max(seconds, 0)))
        path = tuple(message.metadata.delta_path)
        if message.HasField("new_session"):
            self.session = message.new_session.initialize.session_id
        elif message.HasField("page_info_changed"):
            self.request.rerun_script.query_string = message.page_info_changed.query_string
        elif message.delta.HasField("new_element"):
            self.elements[path] = message.delta.new_element
            if message.delta.new_element.HasField("vega_lite_chart"):
                self.first_chart_at = self.first_chart_at or time.monotonic()
        elif message.delta.HasField("add_block"):
            self.elements.pop(path, None)  # such as a chart of the result so far
            if fold := message.delta.add_block.expandable.id:
                self.folds.add(fold)
        return message
