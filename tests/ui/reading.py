"""Reading what a page says in AppTest."""

import html
import re


def words(app, style):
    """The page's plain paragraphs of one style: "finding", "plain", "caption"."""
    page = "\n".join(each.proto.body for each in app.get("html"))
    found = re.findall(f'ulp-{style}">(.*?)</p>', page, re.DOTALL)
    return [html.unescape(re.sub("</?span.*?>", "", each)) for each in found]


KERNELS = "The kernels that ran, and their plans"


def open_folds(app, *titles):
    """AppTest forgets an open fold after each run, so call this before each."""
    for title in titles:
        app.session_state[f"fold:{title}"] = True
    return app
