import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image, ImageColor

import jaxinput
from jaxinput import Loader, recipes
from jaxinput.viewing.pictures import colour

NAME = '</span><script>document.title="ran"</script><img src=x onerror="document.title=1">&amp; é'
FILE = '"><b id="made">a\'b.jpg'


class Marked:
    """Red rectangles on grey, under names that look like markup."""

    class_names = {1: NAME}  # noqa: RUF012

    def __len__(self):
        return 4

    def __getitem__(self, index):
        image = np.full((128, 128, 3), 128, np.uint8)
        image[40:100, 16:64] = 255, 0, 0
        return {"image": image, "boxes": [[40, 16, 100, 64]], "classes": [1]}

    def id_at(self, index):
        return f"{FILE}\udcff\x00"

    def locate(self, index):
        return f"<i>{FILE}"


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def report():
    return jaxinput.show(Loader(Marked(), recipes.RetinaNet(image_size=128), global_batch_size=8), rows=range(1))


@pytest.fixture(scope="module")
def browsed(report, tmp_path_factory):
    """The page as Chromium has parsed it, and as it has drawn it."""
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    folder = tmp_path_factory.mktemp("page")
    report.save(folder / "report.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom window-size=1000,700" + " no-sandbox" * (os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'profile'}"]
    command += [f"--screenshot={folder / 'page.png'}", (folder / "report.html").as_uri()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True)
    return Parsed(result.stdout), Image.open(folder / "page.png")


def assert_the_box_frames_the_rectangle(picture):
    pixels = np.asarray(picture.convert("RGB"), int)
    red = (pixels[..., 0] > 150) & (pixels[..., 1:].max(axis=-1) < 70) & (pixels[..., 2] < 25)
    ink = np.abs(pixels - ImageColor.getrgb(colour(1))).max(axis=-1) < 70
    rows, columns = np.flatnonzero(red.any(axis=1)), np.flatnonzero(red.any(axis=0))
    top, bottom, left, right = rows[0], rows[-1] + 1, columns[0], columns[-1] + 1
    assert (bottom - top) / (right - left) == pytest.approx(60 / 48, abs=0.06)
    for edge in (ink[top - 4 : top], ink[bottom : bottom + 4]):
        assert edge[:, left:right].any(axis=0).mean() > 0.6
    for edge in (ink[:, left - 4 : left], ink[:, right : right + 4]):
        assert edge[top:bottom].any(axis=1).mean() > 0.6


def test_chromium_draws_the_box_around_its_object(browsed):
    assert_the_box_frames_the_rectangle(browsed[1])


def test_the_sheet_draws_the_box_around_its_object(report):
    assert_the_box_frames_the_rectangle(report.sheet(width=300))


def test_names_stay_text_in_chromium(browsed):
    page = browsed[0]
    assert page.texts.count(NAME) == 2  # On the box, and in the table of classes.
    assert {f"row 0 · id {FILE}\ufffd\ufffd", f"<i>{FILE}", "RetinaNet · jaxinput"} <= set(page.texts)
    assert not [tag for tag, attributes in page.elements if tag == "script" or {"id", "onerror"} & attributes.keys()]


def test_the_page_needs_no_other_file_and_a_notebook_gets_its_body(report):
    page = Parsed(report.html())
    links = [attributes[key] for _, attributes in page.elements for key in ("src", "href") if key in attributes]
    assert links and all(link.startswith("data:image/") for link in links)
    assert "url(" not in report.html() and "@import" not in report.html()
    assert report._repr_html_() in report.html() and "<html" not in report._repr_html_()
