import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from learnkit.data import Boxes, Category, Number
from learnkit.vision import ImageDataLoaders

CLEAN = "id,label\n001,NA\n002,café\n010,NA\n"


@pytest.fixture
def read(save):
    for name in ("001", "002", "010"):
        save(f"data/images/{name}.jpg")

    def read(text, **options):
        Path("data/labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        dls = ImageDataLoaders.from_csv("data", size=4, valid_pct=0, **options)
        y = next(iter(dls.train.ordered()))[1]
        labels = y.tolist() if isinstance(dls.target, Number) else None
        if labels is None:
            labels = [dls.vocab[i] for i in y] if y.ndim == 1 else [dls.target.decode(row)[0] for row in y]
        return dict(zip((Path(file).stem for file in dls.train.dataset.files), labels, strict=True))

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "My labels,\n\n" + CLEAN,
        "Labels, March;\n" + CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "kind,id\nNA,001\ncafé,002\nNA,010\n",
        ",id,note,Label\n0,001,x,NA\n1,002,y,café\n2,010,z,NA\n",
        CLEAN.removeprefix("id,label\n"),
        unicodedata.normalize("NFD", CLEAN),
        '"id", "label"\n"001.jpg", "NA"\nimages\\002.JPG,café\n./images/010, NA \n',
    ],
)
def test_files_as_spreadsheets_save_them(read, text):
    assert read(text) == {"001": "NA", "002": "café", "010": "NA"}


def test_accents_in_file_names_match_in_either_form(read, save):
    save(unicodedata.normalize("NFD", "data/images/été.png"))
    assert list(read("id,label\nété,a\n001,b\n").values()) == ["a", "b"]


def test_columns_by_heading_below_a_wide_title(read):
    text = "Exported,today\nnote,Kind,File\nx,a,001\n,b,002\n"
    assert read(text, fn_col="file", label_col="kind") == {"001": "a", "002": "b"}


def test_several_labels_in_a_cell_or_in_columns(read):
    expected = {"001": ["a", "b"], "002": [], "010": ["b"]}
    assert read("id,tags\n001,a b\n002,\n010,b\n", label_delim=" ") == expected
    assert read("id,tags\n001,a; b\n002,\n010,b\n", label_delim=";") == expected
    assert read("id,a,b\n001,1,TRUE\n002,0,\n010,0,1\n", label_col=["a", "b"]) == expected


def test_numbers(read):
    assert read("id,price\n001,70000.5\n002,-2\n010,1e3\n") == {"001": 70000.5, "002": -2, "010": 1000}
    assert read("id;price\n001;1,5\n002;2\n", decimal=",") == {"001": 1.5, "002": 2}
    assert read("id,x,y\n001,1.5,2\n002,3,4\n", label_col=[1, 2]) == {"001": [1.5, 2], "002": [3, 4]}
    assert read("id,n\n001,1\n002,10\n") == {"001": "1", "002": "10"}
    assert read("id,n\n001,1\n002,10\n", target=Number()) == {"001": 1, "002": 10}
    assert read("id,n\n001,1.1\n002,1.10\n", target=Category()) == {"001": "1.1", "002": "1.10"}


def test_whole_numbers_that_look_like_amounts_need_a_target(read, save):
    text = "id,age\n" + "".join(f"{save(f'data/p{i}.png').name},{20 + 3 * i}\n" for i in range(15))
    with pytest.raises(ValueError, match=r"target=Number\(\)"):
        read(text)
    assert read(text, target=Number())["p2"] == 26


def test_a_column_can_choose_the_validation_rows(read):
    assert read("id,label,set\n001,a,train\n002,b,valid\n010,b,False\n", valid_col="set") == {"001": "a", "010": "b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "003,NA\n", r"'003' \(line 5\)"),
        ("003,a\n001,a\n002,b\n", r"'003' \(line 1\)"),
        (CLEAN.replace("001", "1"), r"'1' \(line 2\).*images/001\.jpg"),
        (CLEAN + "001.jpg,x\n", "line 5 lists images/001.jpg again, after line 2"),
        (CLEAN.replace("café", ""), "line 3 has no label"),
        (CLEAN.replace("café", "a,b"), "line 3 has 3 cells"),
        (CLEAN.replace("café", '"café'), "unclosed quote"),
        (CLEAN.replace("café", "na"), "line 3 has the label 'na', and an earlier one 'NA'"),
        (CLEAN.replace("café", "NA."), "line 3 has the label 'NA.', and an earlier one 'NA'"),
        (CLEAN.replace("café", "\uff2e\uff21"), "line 3 has the label .*, and an earlier one 'NA'"),
        (CLEAN.encode("cp1252"), "encoding="),
        (CLEAN.encode("utf-16"), "encoding="),
        ("id;price\n001;1,5\n002;2,25\n", "line 2: '1,5'.*decimal=','"),
        ("id,price\n001,1.5\n002,n/a\n010,2.5\n", "line 3: 'n/a' is not a plain number"),
        ("id,label\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_what_cannot_be_read_names_its_cause(read, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(text)


def test_a_name_that_fits_two_files_is_refused(read, save):
    save("data/images/001.png")
    with pytest.raises(ValueError, match=r"images/001\.jpg, images/001\.png"):
        read(CLEAN)


@pytest.mark.parametrize("title", ["Birds, spring 2024", "Exported,2024-01-01", "Survey2024,,"])
def test_a_title_that_looks_like_a_header_or_a_row(read, title):
    assert read(f"{title}\n{CLEAN}") == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,blue,green\n001,1,0\n002,0,1\n010,1,0\n", r"any of the columns \['blue', 'green'\]"),
        ("id,split,species\n001,train,a\n002,valid,b\n010,train,a\n", "label_col="),
        ("lost,NA\n001,NA\n002,café\n010,NA\n", r"'lost' \(line 1\)"),
    ],
)
def test_labels_are_not_guessed(read, text, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(text)


def test_class_numbers_that_pandas_wrote_as_floats_are_not_taken_for_amounts(read, save):
    save("data/images/011.jpg")
    text = "id,label\n001,0.0\n002,1.0\n010,0.0\n011,1.0\n"
    with pytest.raises(ValueError, match="written with a decimal point"):
        read(text)
    assert read(text, target=Number())["002"] == 1


def test_numbers_as_a_european_spreadsheet_saves_them(read):
    text = "id;price\n001;825\n002;950\n010;1.200\n"
    with pytest.raises(ValueError, match=r"line 4: the dot in '1\.200' could mark thousands"):
        read(text)
    assert read(text, decimal=",") == {"001": 825, "002": 950, "010": 1200}
    assert read(text, decimal=".")["010"] == read(text.replace(";", ","))["010"] == pytest.approx(1.2)
    assert read("id;price\n001;1.200,5\n002;3\n", decimal=",")["001"] == 1200.5


def test_a_class_that_a_spreadsheet_wrote_with_an_exponent_is_still_that_class(read):
    assert read("id,label\n001,1\n002,0.00E+00\n010,0\n") == {"001": "1", "002": "0", "010": "0"}
    assert read("id,a,b\n001,1,0.00E+00\n002,0,1\n", label_col=["a", "b"]) == {"001": ["a"], "002": ["b"]}


@pytest.mark.parametrize("options", [{}, {"label_delim": " "}])
def test_a_spreadsheets_error_is_a_missing_label(read, options):
    with pytest.raises(ValueError, match="line 3 has no label, but a spreadsheet's #N/A"):
        read(CLEAN.replace("café", "#N/A"), **options)


@pytest.mark.parametrize(("cells", "message"), [(("", "", ""), "takes none"), ("012", "line 4: '2'.*folds")])
def test_a_column_that_chooses_no_rows_or_holds_folds_is_refused(read, cells, message):
    with pytest.raises(ValueError, match=message):
        read("id,label,set\n001,a,{}\n002,b,{}\n010,b,{}\n".format(*cells), valid_col="set")


@pytest.mark.parametrize(
    ("name", "message"),
    [("Cat", "line 3 has the label 'Cat', and an earlier one 'cat'"), ("#N/A", "line 3 has no label")],
)
def test_tags_and_the_classes_of_boxes_are_checked_as_classes_are(read, name, message):
    with pytest.raises(ValueError, match=message):
        read(f"id,tags\n001,cat dog\n002,dog {name}\n", label_delim=" ")
    with pytest.raises(ValueError, match=message):
        read(f"id,a,b,c,d,kind\n001,0,0,3,3,cat\n002,0,0,3,3,{name}\n", label_col=range(1, 6), target=Boxes())


def test_a_box_is_clipped_to_its_photo_or_named():
    Image.new("RGB", (100, 100)).save("a.png")

    def boxes(box):
        dls = ImageDataLoaders.from_lists(".", ["a.png"], [([box], ["cat"])], target=Boxes(), size=100, valid_pct=0)
        return dls.train.dataset[0][1]["boxes"].tolist()

    assert boxes([90, 10, 110, 20]) == [[90, 10, 100, 20]]
    with pytest.raises(Exception, match=r"a\.png is 100 wide.*\[101\.0, 10\.0, 110\.0, 20\.0\] lies wholly outside"):
        boxes([101, 10, 110, 20])
