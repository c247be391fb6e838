import math
import random

import pytest

from jaxlog_tracking import JaxLogError, JaxLogWarning, read_run
from jaxlog_tracking.runs.sources import foreign_csv
from tests.runs.made import contents, make_file

CLEAN = "step,wall_time,größe,acc\n500,10.5,1234567.25,\n1000,11.5,nan,0.875\n1500,12.5,-1.234,1e-07\n"
VALUES = {"größe": {500: 1234567.25, 1000: "nan", 1500: -1.234}, "acc": {1000: 0.875, 1500: 1e-07}}
HEADER, *LINES = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def joined(*lines):
    return "".join(f"{line}\n" for line in lines)


def each_line(change):
    return joined(*(change(line) for line in CLEAN.splitlines()))


FORMS = {
    "clean": CLEAN,
    **{
        name: CLEAN.encode(name)
        for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
    },
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "excel's unicode text": GERMAN.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "decimal commas": GERMAN,
    "quoted decimal commas": joined(*('"' + line.replace(";", '","') + '"' for line in GERMAN.splitlines())),
    "decimal commas in some columns": CLEAN.replace(",", ";").replace("0.875", "0,875"),
    "thousands commas": CLEAN.replace("1234567", '"1,234,567')
    .replace(".25", '.25"')
    .replace("1000", '"1,000"'),
    "thousands points": GERMAN.replace("1234567", "1.234.567").replace("1500", "1.500"),
    "thousands spaces": GERMAN.replace("1234567", "1\u202f234\u202f567").replace("1500", "1 500"),
    "thousands apostrophes": CLEAN.replace("1234567", "1\u2019234'567"),
    "lakhs": CLEAN.replace(",", "\t").replace("1234567", "12,34,567"),
    "spaces": each_line(lambda line: " " + line.replace(",", " , ") + "\t"),
    "letter case": CLEAN.replace("step,wall_time", "STEP,Wall Time"),
    "title": 'Run 3, "best"; loss by step\nexported 1.5.2026,,,\n\n' + CLEAN,
    "title that names a step": "step,1500\nepoch,3\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "empty rows": joined("", HEADER, ",,,", LINES[0], "", "  ", *LINES[1:], ",,,", ""),
    "comment": joined(HEADER, "# resumed here", *LINES),
    "rows reordered": joined(HEADER, *reversed(LINES)),
    "columns reordered": each_line(lambda line: ",".join(reversed(line.split(",")))),
    "trailing delimiters": each_line(lambda line: line + ",,"),
    "pandas index": joined("," + HEADER, *(f"{index},{line}" for index, line in enumerate(LINES))),
    "files joined": joined(HEADER, LINES[0], HEADER, *LINES[1:]),
    "steps as floats": CLEAN.replace("\n500", "\n500.0").replace("1000", "1.00E+03"),
    "percent": CLEAN.replace("0.875", "87.5%"),
    "minus sign": CLEAN.replace("-1.234", "\N{MINUS SIGN}1.234"),
    "brackets": CLEAN.replace("-1.234", "(1.234)"),
    **{
        nan: CLEAN.replace("nan", nan)
        for nan in ["NaN", "NAN", "-nan", "NA", "#N/A", "#NUM!", "null", "-nan(ind)"]
    },
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("chunk_chars", [100, foreign_csv.CHUNK_CHARS])
def test_an_edited_file_reads_as_the_clean_one(form, chunk_chars, monkeypatch):
    monkeypatch.setattr(foreign_csv, "CHUNK_CHARS", chunk_chars)
    assert contents(make_file(FORMS[form])) == VALUES


def test_spellings_of_infinity():
    file = make_file("step,x\n1,inf\n2,-Infinity\n3,∞\n4,-1.#INF\n")
    assert contents(file) == {"x": {1: math.inf, 2: -math.inf, 3: math.inf, 4: -math.inf}}


def test_lightning(tmp_path):
    text = "epoch,step,train_loss,val_loss\r\n0,49,1.5,\r\n0,99,1.25,\r\n0,99,,1.375\r\n1,149,0.75,\r\n"
    make_file(text, "metrics.csv")
    assert contents(tmp_path) == {
        "epoch": {49: 0, 99: 0, 149: 1},
        "train_loss": {49: 1.5, 99: 1.25, 149: 0.75},
        "val_loss": {99: 1.375},
    }


def test_keras_counts_epochs_and_writes_na_for_what_it_did_not_log():
    file = make_file("epoch,loss,val_loss\r\n0,0.5,NA\r\n1,nan,0.25\r\n", "training.log")
    assert contents(file) == {"loss": {0: 0.5, 1: "nan"}, "val_loss": {1: 0.25}}


def test_a_column_of_text_is_left_out_with_a_warning():
    with pytest.warns(JaxLogWarning, match="line 2: in column 'f1'.*left out"):
        assert contents(make_file('epoch,f1,loss\n0,"""[0.1, 0.2]""",0.5\n')) == {"loss": {0: 0.5}}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("step,x\n1,1.234\n", 1.234),
        ('step,x\n1,"1,234"\n2,0.5\n', 1234),
        ("step;x\n1;1,234\n2;0,5\n", 1.234),
        ("step;x\n1;1.234\n2;0,5\n", 1234),
        ("step;x;y\n1;1,234;0,125\n", 1.234),
        ("step;x\n1;1,234\n2;1,234,567\n", 1234),
        ('step,x\n1,1.234\n2,"1.234,5"\n', 1234),
        ("step;x;y\n1;1,234;0.5\n2;0,5;\n", 1.234),
    ],
)
def test_another_number_settles_the_decimal_mark(text, value, monkeypatch):
    monkeypatch.setattr(foreign_csv, "CHUNK_CHARS", 8)
    assert contents(make_file(text))["x"][1] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'step,x\n1,2\n2,"1,234"\n',
            r"line 3: in column 'x', '1,234' is ambiguous: it may be 1234 or 1\.234",
        ),
        ("step;x\n1;1,234\n", "line 2: .* is ambiguous"),
        ("step;x\n1;1.234\n", "line 2: .* is ambiguous"),
        ("step\tx\n500\t1\n1.000\t2\n", "line 3: .* is ambiguous"),
        ("step;x;y;z\n1;0.5;0,5;1,234\n", "line 2: in column 'z', .* is ambiguous"),
        ("step;x\n1;0,5\n2;0.5\n", "line 3: .* decimal point, but line 2 implies a decimal comma"),
        ("step,x\n1,0,5\n", "line 2: the header on line 1 has 2 cells, and this has 3. Numbers with commas"),
        ("step,x,y\n1,2\n2,3,4,5\n", "line 2: .* has 3 cells, and this has 2"),
        ("step,x\n1,0.5\n\n2,oops\n", "line 4: in column 'x', 'oops' is not a number"),
        ("step,x\n1,oops\n", "line 2: .* is not a number"),
        *(
            (f"step,x\n1,0.5\n2,{x}\n", "line 3: .* not a number")
            for x in ["true", "1_0", "1.2.3", "1 2", "10³", "-"]
        ),
        ("step,x\n1.5,1\n", "line 2: the step '1.5' is not a whole number"),
        ("step,x\n1,1\nnan,1\n", "line 3: the step 'nan'"),
        ("step,x\n1,1\n,1\n", "line 3: the step ''"),
        ("step,x\n1,1\nTotal,1\n", "line 3: the step 'Total'"),
        ("step,x\n1e17,1\n", "line 2: the step '1e17'"),
        ('step,x,note\n1,1,"a\n2,2,b\n', "line 2: a quote is never closed"),
        ("step,x,x\n1,1,2\n", "line 1: two columns are named 'x'"),
        ("step,,x\n1,1,2\n", "line 1: column 2 has numbers but no name"),
        ("loss,acc\n1,2\n", "line 1: found no header with a 'step'.*'loss,acc'"),
        ("", "is empty"),
        (b"PK\x03\x04...", "is a workbook"),
        (b"step,x\n1,\x81\x8d\n\n", "is not text in utf-8 or cp1252"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_line(text, message):
    with pytest.raises(ValueError, match=f"^file.csv,? {message}") as caught:
        read_run(make_file(text))
    assert isinstance(caught.value, JaxLogError)


def test_lines_are_counted_across_chunks():
    text = 'title\nstep,"two\nlines"\n' + "".join(f"{step},0.5\n" for step in range(100_000)) + "7,x\n"
    with pytest.raises(ValueError, match="line 100004: "):
        read_run(make_file(text))


def test_a_header_longer_than_a_chunk():
    keys = [f"model/layers/{index}/attention/entropy" for index in range(10_000)]
    file = make_file(joined(",".join(["step", *keys]), ",".join(map(str, range(10_001)))))
    assert contents(file) == {key: {0: index + 1} for index, key in enumerate(keys)}


@pytest.mark.parametrize("form", ["clean", "crlf", "utf-16", "tabs", "decimal commas"])
def test_a_plain_file_is_not_read_cell_by_cell(form, monkeypatch):
    monkeypatch.delattr(foreign_csv._CellParser, "_parse_with_care")
    assert contents(make_file(FORMS[form])) == VALUES


@pytest.mark.filterwarnings("ignore:.*the steps start again")
def test_the_fast_way_agrees_with_the_careful_one(monkeypatch):
    rng = random.Random(0)
    usual = ["", "", "1", "-2.5", "3e-7", "nan", "inf", "-inf", "12345678901234567890123"]
    odd = [
        " ",
        " 4",
        "5 ",
        "1e999",
        "01",
        "+1",
        ".5",
        "5.",
        "nan1",
        "1nan",
        "-nan",
        "e",
        "-",
        "1,",
        "[1]",
        "null",
    ]

    def outcome(file):
        try:
            return contents(file)
        except ValueError as error:
            return str(error)

    for _ in range(400):
        width, choices = rng.randint(1, 3), usual + rng.sample(odd, 1)
        lines = [",".join([str(rng.randint(0, 4)), *rng.choices(choices, k=width)]) for _ in range(3)]
        file = make_file(joined(",".join(["step", *"abc"[:width]]), "9" + ",0.5" * width, *lines))
        fast = outcome(file)
        with monkeypatch.context() as patch:
            patch.setattr(foreign_csv, "parse_plain", lambda *_: None)
            assert fast == outcome(file), lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_keys_in_any_script_keep_their_spelling(encoding):
    for key in ["größe", "Δw", "損失", "точность", "µs", "val/λ", "t²", "naïve", "€/h", "‖g‖"]:
        assert contents(make_file(f"Step;{key}\n1;2\n".encode(encoding))) == {key: {1: 2}}


def test_a_header_that_is_cut_short_after_a_key_with_a_line_break():
    with pytest.raises(ValueError, match=r"file\.csv, line 1: the header is cut short"):
        read_run(make_file('step,wall_time,"k,\n""1",lat'))
