"""One description of a report, as text and as HTML."""

import math
import xml.etree.ElementTree as ET

from minormajor.frontend.reports.rendering.html import as_html
from minormajor.frontend.reports.rendering.page import Curve, Heading, Paragraph, Preformatted, Spans, Table, as_lines
from minormajor.ir.support.errors import Location

ODD = "<script>\"&lt;'\x1b"
SHOWN = ODD.replace("\x1b", "\\x1b")


def test_names_stay_text_everywhere():
    location = Location(ODD, 1, op_name=f"{ODD.replace(';', '')}/add")
    blocks = [
        Heading(ODD, ODD),
        Paragraph(ODD),
        Preformatted([[(ODD, ODD)]]),
        Table([ODD, "where"], [[ODD, location]], bars=[1]),
        Curve([1, 2], ODD, ODD),
        Spans([(ODD, 0, 1, ODD)], [(0, ODD)]),
    ]
    page = ET.fromstring(as_html(blocks))
    assert sum(SHOWN in text for text in page.itertext()) == 11
    assert {x.tag for x in page.iter()} <= set("div span table tr th td svg path line rect text".split())  # noqa: SIM905
    assert not any("\x1b" in text for line in as_lines(blocks) for text, _ in line)


def test_a_long_table_is_cut():
    table = Table(["n"], [[str(n)] for n in range(10_000)])
    assert len(as_lines([table])) == 13
    page = ET.fromstring(as_html([table]))
    assert len(page.findall("table/tr")) == 13 and len(page.findall(".//td")) == 100
    assert "The last 9,900 are only in to_dict()." in page.itertext()


def test_plots_take_any_numbers():
    values = [0, math.nan, math.inf, -math.inf, 5]
    blocks = [Curve(values * 10_000, "", ""), Curve([0, 0], "", ""), Spans([("", x, x, "") for x in values])]
    text = as_html([*blocks, Table(["x"], [["a"]] * 5, bars=values)])
    assert "nan" not in text and "inf" not in text and len(text) < 20_000
