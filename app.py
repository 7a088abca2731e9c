"""ulpscope: `streamlit run app.py`."""

from ulpscope.ui.router import route

route()
