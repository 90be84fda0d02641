"""A text file is decoded correctly, or rejected with a request for its encoding."""

import json
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import untrain
from untrain.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")

SENTENCES = {
    "cp1252": "Die Lieferung für München kam zu spät und die Größe der Schuhe gefällt mir überhaupt nicht",
    "cp1250": "Przesyłka dotarła za późno i chciałbym zwrócić pieniądze ponieważ książka była uszkodzona",
    "cp1251": "Посылка пришла слишком поздно и я хотел бы вернуть деньги за этот заказ",
    "shift_jis": "注文した商品がまだ届いていないので返金をお願いします",
    "gbk": "我昨天下的订单还没有发货请问什么时候可以收到",
    "euc_kr": "어제 주문한 상품이 아직 도착하지 않아서 환불을 요청합니다",
}
NAMES = {"cp1252": "Muñoz", "cp1250": "Łukasz", "cp1251": "Иван", "shift_jis": "佐藤", "gbk": "王伟", "euc_kr": "환불"}


def write_rows(path, rows, encoding):
    path.write_bytes("\r\n".join(map(",".join, [("text", "label"), *rows])).encode(encoding))
    return path


def run_command(*arguments):
    result = CliRunner().invoke(app, [*arguments, "--json"])
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize("encoding", SENTENCES)
def test_the_encoding_of_sentences_is_detected(tmp_path, encoding):
    rows = [[SENTENCES[encoding], "a"], ["ok", "b"]]
    assert untrain.read_table(write_rows(tmp_path / "data.csv", rows, encoding)).to_numpy().tolist() == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ascii_row_count", [0, 30_000])
def test_unicode_is_detected_from_a_single_character(tmp_path, encoding, ascii_row_count):
    rows = [["plain", "a"]] * ascii_row_count + [["Zoë", "b"]]
    assert untrain.read_table(write_rows(tmp_path / "data.csv", rows, encoding)).to_numpy().tolist() == rows


@pytest.mark.parametrize("text", ["\x1b[31mred\x1b[0m", "page\x0cbreak", "<meta charset=koi8-r> é", "+AGEAYgBj-"])
def test_unusual_utf8_content_is_read(tmp_path, text):
    assert untrain.read_table(write_rows(tmp_path / "data.csv", [[text, "a"]], "utf-8")).text.tolist() == [text]


@pytest.mark.parametrize("encoding", [name for name in NAMES if name != "shift_jis"])
def test_one_name_among_english_rows_requires_the_encoding(tmp_path, encoding):
    rows = [["Where is the order that I placed last week", "a"]] * 200 + [[NAMES[encoding], "b"]]
    path = write_rows(tmp_path / "data.csv", rows, encoding)
    with pytest.raises(untrain.InputError, match=r"Cannot determine .*data\.csv.* --encoding"):
        untrain.read_table(path)
    assert untrain.read_table(path, encoding=encoding).to_numpy().tolist() == rows


@pytest.mark.parametrize("encoding", SENTENCES)
def test_utf8_with_a_line_in_another_encoding_is_rejected(tmp_path, encoding):
    path = write_rows(tmp_path / "data.csv", [[SENTENCES[encoding], "a"]] * 20, "utf-8")
    path.write_bytes(path.read_bytes() + "\ncafé,b\n".encode("cp1252"))
    with pytest.raises(untrain.InputError, match="--encoding"):
        untrain.read_table(path)


@pytest.mark.parametrize(("encoding", "message"), [("utf-8", "Line 2 .* not valid utf-8"), ("hex", "is unknown")])
def test_a_wrong_encoding_is_reported(tmp_path, encoding, message):
    with pytest.raises(untrain.InputError, match=message):
        untrain.read_table(write_rows(tmp_path / "data.csv", [["é", "a"]], "cp1252"), encoding=encoding)


def test_the_option_leaves_unicode_files_alone_and_output_is_utf8(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"a.csv": ("Łukasz", "cp1250"), "b.csv": ("Łukasz", "utf-8"), "c.csv": ("Muñoz", "cp1252")}
    for file, (label, encoding) in files.items():
        write_rows(Path(file), [[f"{file}{index}", label] for index in range(2)], encoding)
    options = ("--encoding", "cp1250", "--encoding", "c.csv=cp1252")
    exit_code, result = run_command("data", "split", *files, *options, "-o", "out")
    assert (exit_code, {name: sum(counts) for name, counts in result["classes"].items()}) == (
        0,
        {"Muñoz": 2, "Łukasz": 4},
    )
    assert "Łukasz" in Path("out/train.csv").read_text("utf-8")
    exit_code, result = run_command("data", "split", *files, "-o", "again")
    assert exit_code == 2
    assert "--encoding" in result["error"]


def test_every_command_that_reads_text_has_the_option():
    commands = dict(get_command(app).commands)
    commands |= commands.pop("data").commands
    commands |= {f"queue {name}": command for name, command in commands.pop("queue").commands.items()}
    without_option = {name for name, command in commands.items() if "encoding" not in {p.name for p in command.params}}
    assert without_option == {"purge", "demo", "influence", "public-key", "queue status"}
