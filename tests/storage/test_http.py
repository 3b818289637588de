"""Input from a web server, whether or not it sends ranges."""

import gzip
import http.server
import io
import threading
from functools import partial

import pytest
from pyarrow import csv
from werkzeug import Request, Response
from werkzeug.utils import send_from_directory

from silvic_ray import InputError, InputNotReadyError, OutputRefusedError, RunError
from tests.commandline import command
from tests.nights import MODEL, make_rows
from tests.s3 import refusal
from tests.storage.servers import serve


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def url(night):
    """Python's own file server, which ignores ranges."""
    handler = partial(Quiet, directory=night.root.path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Signed:
    """Sends ranges, and like a signed URL allows only GET with the right query."""

    def __init__(self, folder):
        self.folder, self.status = folder, None

    def __call__(self, environ, start_response):
        request = Request(environ)
        if request.method != "GET" or request.args.get("sig") != "open-sesame" or self.status:
            return refusal(self.status or 403, "No")(environ, start_response)
        return send_from_directory(self.folder, request.path[1:], environ)(environ, start_response)


@pytest.mark.parametrize("below", ["in", "in/**/*.parquet", "i*"])
def test_a_folder_or_a_glob(night, url, below, capsys):
    night.put("day=1/a b.parquet", make_rows(90_000, 9000))
    (night.root / "model.txt").write(MODEL.read_bytes())
    night.run(input=f"{url}/{below}", model=f"{url}/model.txt")
    night.assert_exact()
    assert command(capsys, "verify", night.output)[0] == 0


def test_a_partition_in_a_link_is_a_column(night, url):
    csv.write_csv(make_rows(5), f"{night.root}/a.csv")
    (night.root / "a.csv").copy_to(night.root / "parts/day=7/a.csv")
    night.run(input=f"{url}/parts", keep="id,day")
    assert [str(day) for day in night.read()["day"].to_pylist()] == ["7"] * 5


def test_a_signed_url_is_read_by_ranges_and_its_signature_is_not_stored(night, impatient):
    for name in list(night.tables):
        night.drop(name)
    night.put("a.parquet", make_rows(90_000))
    with serve(Signed(night.root.path)) as server:
        signed = f"{server.url}/in/a.parquet?sig=open-sesame"
        night.run(input=signed)
        night.assert_exact()
        server.status = 503
        with pytest.raises(RunError, match=r"a\.parquet\?\*\*\*: the store failed 8 times"):
            night.run(input=signed)
    assert b"sesame" not in b"".join((night.output / name).read() for name in night.names())


class Site:
    """Pages and files by their paths. A file may be stored with gzip encoding."""

    def __init__(self, answers):
        self.answers = answers

    def __call__(self, environ, start_response):
        request, response = Request(environ), Response(status=404)
        if isinstance(body := self.answers.get(request.path), str):
            response = Response(body, mimetype="text/html")
        elif body:
            headers = {"Content-Encoding": "gzip"} if body.startswith(b"\x1f\x8b") else {}
            response = Response(body, headers=headers, mimetype="text/csv")
            response.make_conditional(request, accept_ranges=True, complete_length=len(body))
        return response(environ, start_response)


def test_no_linked_file_is_left_out(night):
    csv.write_csv(make_rows(5), text := io.BytesIO())
    links = [
        "packed.csv",
        "b.csv?download=1",
        "c&amp;d.csv",
        "o'b.csv",
        "/in/d=1%20x/",
        "../",
        "?C=N",
    ]
    names = ["b.csv", "c&d.csv", "o'b.csv", "d=1 x/e.csv"]
    answers = {f"/in/{name}": text.getvalue() for name in names} | {
        "/in/": "".join(f'<a href="{link}">x</a>' for link in links),
        "/in/d=1 x/": '<A HREF="/in/d=1%20x/e.csv">e</A>',
        "/in/packed.csv": gzip.compress(text.getvalue()),
    }
    with serve(Site(answers)) as server:
        assert night.run(input=f"{server.url}/in")["rows"] == 25
        answers["/in/b.csv"] = "<html>Please log in\n</html>"
        with pytest.raises(InputError, match=r"/in/b\.csv: "):
            night.run(input=f"{server.url}/in", overwrite=True)


def test_a_copy_needs_a_temporary_folder(night, url, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/absent")
    with pytest.raises(InputError, match="set TMPDIR") as failure:
        night.run(input=f"{url}/in")
    assert not failure.value.retryable


def test_what_cannot_be_done_is_named(night, url):
    with pytest.raises(InputNotReadyError, match="no such input"):
        night.run(input=f"{url}/absent.parquet")
    with pytest.raises(OutputRefusedError, match="is a web server"):
        night.run(output=f"{url}/scores")
    with pytest.raises(InputError, match="hedders"):
        night.run(input=f"{url}/in", storage={"http": {"hedders": {}}})
