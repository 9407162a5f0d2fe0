"""Downloads, against a server on loopback, and the folder that JAXEV_DATA names."""

import codecs
import functools
import gzip
import hashlib
import http.server
import re
import runpy
import threading
from pathlib import Path

import pooch
import pytest

from jaxev import InputError
from jaxev.cosmology import files

NAME, CONTENTS = "survey/bands.txt", b"1 2\n3 4\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the one file of a new registry, which starts with an empty cache."""
    (tmp_path / "bands.txt").write_bytes(CONTENTS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        address = f"http://127.0.0.1:{running.server_port}/bands.txt"
        (tmp_path / "registry.txt").write_text(f"{NAME} {hashlib.sha256(CONTENTS).hexdigest()} {address}\n")
        monkeypatch.setattr(files, "REGISTRY", tmp_path / "registry.txt")
        monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
        monkeypatch.delenv("JAXEV_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


@pytest.fixture
def folder(server, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXEV_DATA", str(tmp_path / "data"))
    (tmp_path / "data/survey").mkdir(parents=True)
    return tmp_path / "data"


def stop(server):
    server.shutdown()
    server.server_close()


def test_a_file_is_downloaded_once(server):
    assert files.table(NAME).tolist() == [[1, 2], [3, 4]]
    stop(server)
    assert files.contents(NAME) == CONTENTS


def test_a_damaged_copy_in_the_cache_is_replaced(server, tmp_path):
    files.contents(NAME)
    (tmp_path / "cache" / NAME).write_bytes(b"1 2\n")
    assert files.contents(NAME) == CONTENTS


@pytest.mark.parametrize(("fault", "cause"), [("offline", "onnection"), ("gone", "404"), ("altered", "SHA256")])
def test_a_failed_download_names_the_file_and_the_cure(fault, cause, server, tmp_path):
    faults = {
        "offline": lambda: stop(server),
        "gone": (tmp_path / "bands.txt").unlink,
        "altered": lambda: (tmp_path / "bands.txt").write_bytes(b"5 6\n"),
    }
    faults[fault]()
    with pytest.raises(InputError, match=rf"{NAME} from http://127.*JAXEV_DATA.*{cause}"):
        files.contents(NAME)
    assert not (tmp_path / "cache" / NAME).exists()


@pytest.mark.parametrize(("suffix", "stored"), [("", CONTENTS), (".gz", gzip.compress(CONTENTS, mtime=0))])
def test_the_folder_is_used_instead(suffix, stored, folder, tmp_path):
    (folder / (NAME + suffix)).write_bytes(stored)
    assert files.contents(NAME) == CONTENTS
    assert not (tmp_path / "cache" / NAME).exists()


@pytest.mark.parametrize(
    ("suffix", "stored", "cause"),
    [
        (".other", CONTENTS, "is not in"),
        ("", b"1 2\n", "is not the published file"),
        (".gz", gzip.compress(CONTENTS, mtime=0)[:-9], "cannot be read"),
    ],
)
def test_a_bad_folder_names_the_file_and_the_cure(suffix, stored, cause, folder):
    (folder / (NAME + suffix)).write_bytes(stored)
    with pytest.raises(InputError, match=rf"{NAME} .*{cause}.*Save http://127.* or unset JAXEV_DATA"):
        files.contents(NAME)


@pytest.mark.parametrize(("mark", "end"), [(b"", b"\r\n"), (b"", b"\r"), (codecs.BOM_UTF8, b"\r\n")])
def test_text_reads_the_same_with_other_line_ends_or_a_byte_order_mark(mark, end, folder):
    (folder / NAME).write_bytes(mark + CONTENTS.replace(b"\n", end))
    assert files.table(NAME).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(InputError, match="copied as text"):
        files.contents(NAME)


@pytest.mark.parametrize("stored", [CONTENTS.decode().encode("utf-16"), CONTENTS.replace(b" ", b"\t")])
def test_text_that_changed_in_another_way_is_told_how_it_may_have(stored, folder):
    (folder / NAME).write_bytes(stored)
    with pytest.raises(InputError, match="other spacing or in an encoding other than UTF-8"):
        files.table(NAME)


def test_the_published_benchmarks_read_a_spreadsheets_csv_and_refuse_a_short_one(folder):
    read_columns = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks/published.py"))["read_columns"]
    name = "pima/pima_raw_derived.csv"
    (folder / "pima").mkdir()
    (folder / name).write_bytes(codecs.BOM_UTF8 + b'"npreg","type"\r\n5,0\r\n7,1\r\n')
    assert read_columns(name, (2, 2))["npreg"].tolist() == [5, 7]
    with pytest.raises(InputError, match=r"has the shape.*MASS"):
        read_columns(name, (3, 2))


def test_every_address_is_pinned_to_a_commit():
    entry = r"\w+/\S+ [0-9a-f]{64} https://raw\.githubusercontent\.com/[\w-]+/[\w-]+/[0-9a-f]{40}/\S+"
    lines = files.REGISTRY.read_text().splitlines()[1:]
    assert lines
    assert [line for line in lines if not re.fullmatch(entry, line)] == []
