import re
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import unfreeze as uf
from unfreeze import pictures

AWKWARD = ['<b x="1">&amp;</b>', 'it\'s "so"', "]]></style>", "a\x1b[2J\x00\n\u202e\ud800\uffff", "猫の名前", "قطة"]
SHOWN = [*AWKWARD[:3], r"a\x1b[2J\x00\n\u202e\ud800\uffff", *AWKWARD[4:]]


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_an_overlay_is_warm_and_cold_in_the_right_places():
    heat = np.zeros((4, 6))
    heat[0, 5], heat[3, 0] = 1, -1
    pixels = np.asarray(pictures.overlay(Image.new("RGB", (300, 200), "grey"), heat)).astype(int)
    warmth = pixels[..., 0] - pixels[..., 2]
    assert pixels.shape == (200, 300, 3)
    assert (warmth[25, 275] > 80, warmth[175, 25] < -40, warmth[25, 25]) == (True, True, 0)


def test_an_image_is_a_path_or_an_array_in_either_layout(tmp_path):
    pixels = np.arange(8 * 6 * 3, dtype=np.uint8).reshape(8, 6, 3)
    pixels[-1] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    forms = [tmp_path / "a.png", pixels, (pixels.transpose(2, 0, 1)[None] - 120.0) / 60]
    first, *others = (pictures.overlay(form, np.eye(2)[None]) for form in forms)
    assert first.size == (168, 224)
    assert others == [first, first]


@pytest.mark.parametrize(
    ("image", "heat", "message"),
    [
        (np.ones((5, 5)), np.ones((2, 5, 5)), "one example"),
        (np.ones((5, 5)), np.full((5, 5), np.nan), "finite"),
        (np.ones((5, 5, 5)), np.ones((5, 5)), "channels"),
        ("missing.png", np.ones((5, 5)), "cannot read"),
    ],
)
def test_an_overlay_refuses_what_it_cannot_draw(image, heat, message):
    with pytest.raises(uf.DataError, match=message):
        pictures.overlay(image, heat)


def test_a_missing_pillow_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(uf.MissingExtraError, match=r"unfreeze\[images\]"):
        pictures.overlay(np.ones((5, 5)), np.ones((5, 5)))


def without_colours(ansi):
    return re.sub(r"\x1b\[[\d;]*m", "", ansi)


@pytest.mark.parametrize(
    "tokens", [["un", "##frozen", "model"], ["un", "frozen", "Ġmodel"], ["▁un", "frozen", "▁model"]]
)
def test_pieces_of_words_are_joined_and_coloured_by_sign(tokens):
    picture = pictures.highlight(tokens, [2, 0, -1])
    assert picture.ansi == "\x1b[38;5;16;48;5;208mun\x1b[0mfrozen \x1b[38;5;16;48;5;153mmodel\x1b[0m"
    parsed = Parsed(picture.html)
    assert "".join(parsed.texts) == "unfrozen model"
    assert [attributes["title"] for tag, attributes in parsed.tags if tag == "bdi"] == ["+2", "+0", "-1"]


def test_tokens_stay_text(tmp_path):
    picture = pictures.highlight(AWKWARD, np.arange(6))
    picture.save(tmp_path / "tokens.html")
    assert picture.html in (tmp_path / "tokens.html").read_text(encoding="utf-8")
    parsed = Parsed(picture.html)
    assert {tag for tag, _ in parsed.tags} == {"p", "bdi"}
    assert "".join(parsed.texts) == without_colours(picture.ansi) == " ".join(SHOWN)
    with pytest.raises(uf.DataError, match="list of 2 tokens"):
        pictures.highlight(AWKWARD, [1, 2])


def curves(markup):
    """Each line of each chart, as its pieces, each a matrix of points."""
    paths = [attributes["d"] for _, attributes in Parsed(markup).tags if attributes.get("class") == "line"]
    return [[np.array(re.findall(r"([\d.]+) ([\d.]+)", piece), float) for piece in d.split("M")[1:]] for d in paths]


def test_curves_pass_through_the_losses_as_the_axis_says():
    history = uf.History([3, 1, np.nan, 2], [2.5, 0.5], [{"loss": 1.0}, {"loss": 1.5}])
    html = pictures.report(history).html
    steps, (training,), (validation,) = curves(html)
    assert [len(piece) for piece in steps] == [2, 1]
    ticks = re.findall(
        r'd="M\d+ ([\d.]+)H\d+"/><text[^>]*>([\d.]+)<', html.split("By epoch")[1] + html.split("By epoch")[2]
    )
    heights, values = np.array(ticks, float)[::-1].T
    np.testing.assert_allclose(np.interp([*training[:, 1], *validation[:, 1]], heights, values), [2.5, 0.5, 1, 1.5])
    assert "1 not finite" in history._repr_html_()


def test_a_long_run_stays_small_and_keeps_its_spike():
    losses = np.ones(200_000)
    losses[123_457] = 9
    html = pictures.report(uf.History(list(losses))).html
    ((each,), _) = curves(html)
    assert len(html) < 60_000
    assert len(set(each[:, 1])) == 2


@pytest.mark.parametrize("losses", [[], [0.0], [np.inf], [5, 5], [-1, 1e300], [1e-320, 1], [1, 1 + 1e-15], [1e30] * 99])
def test_any_losses_make_finite_pictures(losses):
    tags = Parsed(pictures.report(uf.History(losses, losses)).html).tags
    assert not re.search("nan|inf", " ".join(value for _, attributes in tags for value in attributes.values()))


def cells(markup):
    rows = re.findall("<tr>(.*?)</tr>", markup)
    return [["".join(Parsed(cell).texts) for cell in re.findall("<t[dh][ >].*?</t[dh]>", row)] for row in rows]


def test_the_confusion_of_a_metric_has_actual_classes_in_rows():
    metric = uf.metrics.Classification()
    metric.update(np.eye(2)[[0, 1, 1, 1, 1]], np.array([0, 0, 0, 0, 1]))
    rows = cells(pictures.report(uf.History(), metric, labels=["cat", "dog"]).html)
    assert rows[1:4] == [["cat", "dog"], ["actual", "cat", "1", "3"], ["dog", "·", "1"]]
    assert rows[5:] == [["cat", "1.000", "0.250", "0.400", "4"], ["dog", "0.250", "1.000", "0.400", "1"]]
    rows = cells(pictures.report(uf.History(), [[[7, 1], [2, 3]]]).html)
    assert rows[1] == ["0", "0.750", "0.600", "0.667", "5", "3", "2", "1", "7"]


def test_of_many_classes_the_most_confused_are_shown():
    counts = 5 * np.eye(300, dtype=int)
    counts[299, 298] = 7
    rows = cells(pictures.report(uf.History(), counts).html)
    assert rows[1][-3:] == ["298", "299", "all others"]
    assert rows[25][-3:] == ["7", "5", "·"]


@pytest.mark.parametrize(
    "options", [{"confusion": [[1, 2]]}, {"confusion": [[0.5]]}, {"confusion": [[1]], "labels": []}]
)
def test_a_report_refuses_what_is_no_confusion(options):
    with pytest.raises(uf.DataError, match="expected"):
        pictures.report(uf.History(), **options)


def test_a_report_keeps_names_as_text_and_needs_no_other_file(tmp_path):
    def saved(names):
        history = uf.History([1, 2], [1, 2], [dict.fromkeys(names, 0.5)] * 2)
        options = {"labels": names, "title": names[0], "details": dict(zip(names, names, strict=True))}
        pictures.report(history, np.ones((6, 6)), **options).save(tmp_path / "report.html")
        return Parsed((tmp_path / "report.html").read_text(encoding="utf-8"))

    awkward, plain = saved(AWKWARD), saved(list("abcdef"))
    assert [(tag, *attributes) for tag, attributes in awkward.tags] == [(tag, *rest) for tag, rest in plain.tags]
    assert all(awkward.texts.count(name) >= 4 for name in SHOWN)
    assert not any({"src", "href"} & attributes.keys() or tag == "script" for tag, attributes in plain.tags)


def test_the_statistics_of_a_mask_do_not_overflow():
    mask = uf.Graph().constant("mask", np.float32([0, -3e38, -3e38]))
    assert "<dt>mean</dt><dd>-2e+38</dd></div><div><dt>std</dt><dd>1.414e+38</dd>" in mask._repr_html_()
