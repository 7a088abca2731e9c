"""Reading what a page says in AppTest."""

import html
import re


def words(app, style):
    """The page's plain paragraphs of one style: "finding", "plain", "caption"."""
    page = "\n".join(each.proto.body for each in app.get("html"))
    found = re.findall(f'ulp-{style}">(.*?)</p>', page, re.DOTALL)
    return [html.unescape(re.sub("</?span.*?>", "", each)) for each in found]
