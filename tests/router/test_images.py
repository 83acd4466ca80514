"""Loading a chat's images. Every server here is one that the test starts on loopback."""

import asyncio
import base64
import contextlib
import struct
import zlib

import numpy as np
import pytest
from aiohttp import web
from PIL import ExifTags, Image
from tiny_transformers import IMAGE_TOKEN, drawing, file_of, save_tiny_llava

from shoal_proto.errors import ContextLengthError, InvalidRequestError
from shoal_proto.launch import Launch
from shoal_proto.model import describe_model
from shoal_proto.pictures import FORMATS, open_picture
from shoal_proto.settings import Settings
from shoal_router.images import Images, fetch, loading

PICTURE = drawing("ellipse", "red", (48, 32))
FILE = file_of(PICTURE)
IMAGE_TOKENS = 25


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    save_tiny_llava(folder := tmp_path_factory.mktemp("llava"))

    def make(**settings):
        places = {"private_folder": "", "model_folder": str(folder), "threads_per_shard": 1, "memory_budget_bytes": 0}
        return Images(Launch(settings=Settings(model_id="", **settings), **places), describe_model(folder))

    return make


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def claiming_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + FILE[24:29]
    return FILE[:12] + header + struct.pack(">I", zlib.crc32(header)) + FILE[33:]


@pytest.mark.parametrize("format", FORMATS)
def test_formats(format):
    assert np.abs(np.asarray(open_picture(file_of(PICTURE, format)), int) - PICTURE).mean() < 12


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    lying = PICTURE.crop((0, 0, 30, 20)).transpose(Image.Transpose.ROTATE_90)
    assert open_picture(file_of(lying, exif=exif)).tobytes() == PICTURE.crop((0, 0, 30, 20)).tobytes()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(mode):
    picture = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    picture.putpixel((1, 0), (0, 0, 0, 255))
    assert np.asarray(open_picture(file_of(picture.convert(mode)))).tolist() == [[[255] * 3, [0] * 3]]


def test_sixteen_bits_are_scaled():
    assert open_picture(file_of(Image.fromarray(np.array([[0x8000]], np.uint16)))).getpixel((0, 0)) == (128,) * 3


def test_base64_as_programs_write_it(images):
    text = base64.b64encode(FILE + b"\xff\xfb")
    forms = [text, base64.encodebytes(FILE + b"\xff\xfb"), base64.urlsafe_b64encode(FILE + b"\xff\xfb").rstrip(b"=")]
    urls = [f"DATA:image/jpg;charset=utf-8;base64,{form.decode()}" for form in (*forms, text.replace(b"/", b"%2F"))]
    assert {image.file for image in asyncio.run(images().load(urls))} == {FILE + b"\xff\xfb"}


def test_digests_tell_pictures_and_salts_apart(images):
    load, other = images().load, data_url(file_of(drawing("ellipse", "blue", (48, 32))))
    asked = [([data_url(FILE)] * 2, None), ([other], None), ([data_url(FILE)], "tenant")]
    digests = [image.digest for urls, salt in asked for image in asyncio.run(load(urls, salt))]
    assert digests[0] == digests[1] and len(set(digests)) == 3


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        (data_url(b"<svg/>"), "none of the formats"),
        (data_url(FILE[:-60]), "damaged"),
        (data_url(claiming_size(9000, 9000)), "pixels"),
        (data_url(claiming_size(60000, 60000)), "pixels"),
        (data_url(claiming_size(1, 300)), "times as long"),
        ("picture.png", "must have a URL that starts with data:"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_images_are_named(images, url, complaint):
    with pytest.raises(InvalidRequestError, match=f"Image 2 in `messages` .*{complaint}"):
        asyncio.run(images().load([data_url(FILE), url]))


def test_local_files_are_never_read(images, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(FILE)
    for url in (str(path), path.as_uri()):
        with pytest.raises(InvalidRequestError, match="must have a URL"):
            asyncio.run(images(fetch_images=True).load([url]))


def test_limits_of_a_request(images, monkeypatch):
    with pytest.raises(InvalidRequestError, match="may have 128 images"):
        asyncio.run(images().load([data_url(FILE)] * 129))
    with pytest.raises(ContextLengthError, match="first 3 images have 75"):
        asyncio.run(images(max_input_tokens=60).load([data_url(FILE)] * 10))
    monkeypatch.setattr(loading, "MAX_BYTES", 2 * len(FILE))
    with pytest.raises(InvalidRequestError, match=r"Image 3 .* takes the request's images past"):
        asyncio.run(images().load([data_url(FILE)] * 3))


def test_placeholders_must_match_the_images(images):
    images = images()
    loaded = asyncio.run(images.load([data_url(FILE)]))
    run = [IMAGE_TOKEN] * IMAGE_TOKENS
    assert [(image.start, image.end) for image in images.place([7, *run, 8], loaded)] == [(1, 26)]
    for text in ("none", "<image><image>"):
        with pytest.raises(InvalidRequestError, match="once for each image"):
            images.expand(text, loaded)
    for tokens in ([*run, IMAGE_TOKEN], [IMAGE_TOKEN, 7, *run[1:]]):
        with pytest.raises(InvalidRequestError, match="once for each image"):
            images.place(tokens, loaded)


@contextlib.asynccontextmanager
async def site():
    """Its address, and the paths that it has been asked for."""
    asked, closing = [], asyncio.Event()

    async def answer(request):
        asked.append(request.path)
        match request.path:
            case "/picture":
                return web.Response(body=FILE)
            case "/away":
                raise web.HTTPFound(request.query.get("to", "/away"))
            case "/stalls":
                await closing.wait()
            case "/endless":
                await (stream := web.StreamResponse()).prepare(request)
                with contextlib.suppress(ConnectionError):
                    for _ in range(1000):
                        await stream.write(bytes(1 << 16))
                return stream
        return web.Response(status=404)

    await (runner := web.ServerRunner(web.Server(answer))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", asked
    finally:
        closing.set()
        await runner.cleanup()


def anywhere(address):
    return True


def test_fetching_is_opt_in_and_never_internal(images):
    async def scenario():
        async with site() as (url, asked):
            with pytest.raises(InvalidRequestError, match="--fetch-images"):
                await images().load([f"{url}/picture"])
            for host in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"):
                with pytest.raises(InvalidRequestError, match="public http or https address"):
                    await images(fetch_images=True).load([f"{url.replace('127.0.0.1', host)}/picture"])
            assert not asked

    asyncio.run(scenario())


def test_every_redirect_is_checked(tmp_path):
    async def scenario():
        async with site() as (outer, _), site() as (inner, asked):
            assert await fetch.fetch(f"{outer}/away?to={inner}/picture", 1 << 20, anywhere) == FILE
            asked.clear()
            verdicts = iter([True, False])
            with pytest.raises(InvalidRequestError, match="public http or https address"):
                await fetch.fetch(f"{outer}/away?to={inner}/picture", 1 << 20, lambda address: next(verdicts))
            assert not asked
            with pytest.raises(InvalidRequestError, match="public http or https address"):
                await fetch.fetch(f"{outer}/away?to={path.as_uri()}", 1 << 20, anywhere)

    (path := tmp_path / "picture.png").write_bytes(FILE)
    asyncio.run(scenario())


def test_a_fetch_is_bounded(monkeypatch):
    async def scenario():
        async with site() as (url, _):
            assert 100_000 < len(await fetch.fetch(f"{url}/endless", 100_000, anywhere)) < 2 << 20
            for path, complaint in (("away", "more than 5 times"), ("gone", "answered 404")):
                with pytest.raises(InvalidRequestError, match=complaint):
                    await fetch.fetch(f"{url}/{path}", 100, anywhere)
            monkeypatch.setattr(fetch, "TIMEOUT_S", 0.05)
            with pytest.raises(InvalidRequestError, match=r"within 0\.05 s"):
                await fetch.fetch(f"{url}/stalls", 100, anywhere)

    asyncio.run(scenario())


def test_which_addresses_are_public():
    """Only sorts them: none is contacted."""
    internal = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.9 169.254.1.1 172.16.0.1 192.168.1.1 224.0.0.1 ::1 :: fe80::1"
    hidden = "fd00::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: ::10.0.0.1"
    assert not any(map(fetch.is_public, f"{internal} {hidden}".split()))
    assert all(map(fetch.is_public, ["93.184.0.1", "2a00::1", "64:ff9b::93.184.0.1"]))
