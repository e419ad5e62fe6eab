import pytest

from jaxinput.errors import ConfigError
from jaxinput.sources.orientation import check_setting, orient
from tests.sources.records import picture

STORED, TURNED = (20, 40), (40, 20)


@pytest.mark.parametrize(
    ("tag", "exif", "loose", "annotated", "expected"),
    [
        (6, "auto", True, None, (6, TURNED)),
        (6, "auto", False, None, (1, STORED)),
        (6, "auto", True, STORED, (1, STORED)),
        (6, "auto", False, TURNED, (6, TURNED)),
        (3, "auto", True, STORED, (3, STORED)),
        (3, "auto", False, STORED, (1, STORED)),
        (None, "auto", False, TURNED, (1, STORED)),
        (6, "ignore", True, TURNED, (1, STORED)),
        (6, "apply", False, STORED, (6, TURNED)),
        (3, "apply", False, None, (3, STORED)),
    ],
)
def test_the_rule(tag, exif, loose, annotated, expected):
    assert orient(picture(*STORED, orientation=tag), exif=exif, loose=loose, annotated=annotated) == expected


def test_the_size_of_a_square_image_tells_nothing():
    square = picture(8, 8, orientation=6)
    assert [orient(square, exif="auto", loose=loose, annotated=(8, 8))[0] for loose in (True, False)] == [
        6,
        1,
    ]


def test_an_unknown_setting():
    with pytest.raises(ConfigError, match="'auto', 'apply' or 'ignore', not True"):
        check_setting(True)
