"""The command and the Python client read a graph file alike, however it was saved."""

import codecs
import json
import re
from pathlib import Path

import pytest

import kernelwire as kw
from kernelwire.builder import files

TEXT = """\
# Größe: a comment comes first.
io_data_type: DATA_TYPE_FLOAT32
compute_data_type: DATA_TYPE_FLOAT32
tensors {uid: 1 name: "größe" dims: [2, 3]}  # And one ends a line.
tensors {uid: 2 name: "y"}
nodes {pointwise {mode: POINTWISE_MODE_RELU inputs: [1] output: 2}}
"""
FIELDS = {
    "io_data_type": "DATA_TYPE_FLOAT32",
    "compute_data_type": "DATA_TYPE_FLOAT32",
    "tensors": [{"uid": 1, "name": "größe", "dims": [2, 3]}, {"uid": 2, "name": "y"}],
    "nodes": [{"pointwise": {"mode": "POINTWISE_MODE_RELU", "inputs": [1], "output": 2}}],
}
JSON = json.dumps(FIELDS, ensure_ascii=False, indent=2) + "\n"
FORMATS = pytest.mark.parametrize("text", [TEXT, JSON], ids=["text", "json"])


class RefusedError(Exception):
    pass


@pytest.fixture(params=["command", "python"])
def read(request, kernelwire):
    """Returns the id, which is a hash of the whole graph, of what a reader makes of some bytes."""

    def read(data):
        Path("graph").write_bytes(data)
        if request.param == "python":
            try:
                Path("graph").write_bytes(kw.Graph.load("graph").proto.SerializeToString())
            except kw.Error as error:
                raise RefusedError(str(error)) from error
        result = kernelwire("validate", "graph", status=None)
        if result.returncode == 0:
            return result.stdout.splitlines()[0]
        assert request.param == "command", f"Python read what the command refuses: {result.stderr}"
        assert result.returncode == 1
        raise RefusedError(result.stderr)

    return read


@pytest.fixture
def expected(kernelwire):
    Path("plain.json").write_text(json.dumps(FIELDS))
    return kernelwire("validate", "plain.json").stdout.splitlines()[0]


@FORMATS
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8], ids=["bare", "bom"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_line_ends_and_a_byte_order_mark_change_nothing(read, expected, text, mark, line_end):
    assert read(mark + text.replace("\n", line_end).encode()) == expected


@FORMATS
def test_white_space_changes_nothing(read, expected, text):
    for variant in (text.rstrip(), f"\n \n{text}\n\n", text.replace("\n", " \t\n")):
        assert read(variant.encode()) == expected


@FORMATS
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_another_encoding_is_named_as_the_cause(read, text, encoding):
    with pytest.raises(RefusedError, match=r"not UTF-8.*save .* as UTF-8"):
        read(text.encode(encoding))


REFUSED = {
    "empty": "",
    "blank": "\ufeff \r\n",
    "only a comment": "# To do.\n",
    "an empty object": "{}",
    "only a name": 'name: "g"',
    "only unknown binary fields": "\x78\x01",
    "cut short": JSON[:-10],
    "a JSON comment": f"// Why.\n{JSON}",
    "a trailing comma": re.sub(r"\n}\n$", ",\n}\n", JSON),
    "a key twice": JSON.replace("{", '{"tensors": [],', 1),
    "two documents": JSON + JSON,
    "a list": f"[{JSON}]",
    "curly quotes": JSON.replace('"y"', "\u201cy\u201d"),
    "curly quotes in text": TEXT.replace('"y"', "\u201cy\u201d"),
    "an end-of-file mark": TEXT + "\x1a",
    "a field twice": TEXT + "io_data_type: DATA_TYPE_FLOAT16\n",
    "an unknown field": TEXT + "colour: 1\n",
    "a plus sign": TEXT.replace("uid: 1", "uid: +1"),
    "a binary number": TEXT.replace("uid: 1", "uid: 0b1"),
    "an Arabic digit": TEXT.replace("uid: 1", "uid: \u0661"),
    "a no-break space": TEXT.replace("uid: 1", "uid:\xa01"),
    "an escape that is not UTF-8": TEXT.replace('"y"', r'"\xff"'),
    "an unknown escape": TEXT.replace('"y"', r'"\q"'),
    "true for an enum": JSON.replace('"POINTWISE_MODE_RELU"', "true"),
    "a fraction for an enum": JSON.replace('"DATA_TYPE_FLOAT32"', "1.5"),
    "both spellings of a field": JSON.replace("{", '{"ioDataType": "DATA_TYPE_FLOAT16",', 1),
    "both spellings, nested": JSON.replace(
        '"uid": 1', '"uid": 1, "dim_names": ["a", ""], "dimNames": ["b", ""]'
    ),
    "a hexadecimal string": JSON.replace('"uid": 1', '"uid": "0x1"'),
    "a hexadecimal string in a list": json.dumps(FIELDS).replace("[2, 3]", '[2, "0x3"]'),
    "an underscore in a number": JSON.replace('"uid": 1', '"uid": "0_1"'),
}


@pytest.mark.parametrize("case", REFUSED)
def test_both_refuse(read, case):
    with pytest.raises(RefusedError, match="graph"):
        read(REFUSED[case].encode())


@pytest.mark.parametrize("name", ["0x1", "+1", "a\xa0b", "# 0b1 '", 'a"+\\'])
def test_a_name_may_hold_what_a_number_may_not(read, name):
    quoted = json.dumps(name, ensure_ascii=False)
    as_text = TEXT.replace('"y"', quoted) + f"# It's {name}\n"
    assert read(as_text.encode()) == read(JSON.replace('"y"', quoted).encode())


def test_a_dict_may_not_spell_a_field_both_ways():
    with pytest.raises(kw.Error, match='"io_data_type" and "ioDataType" are the same field'):
        files.from_dict(FIELDS | {"ioDataType": "DATA_TYPE_FLOAT16"})
