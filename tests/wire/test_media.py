"""The size of an image, read from its header."""

import base64
import struct

import pytest

from proxy.wire.content import image_size, media


def webp(chunk, header):
    return b"RIFF" + struct.pack("<I", 1000) + b"WEBP" + chunk + struct.pack("<I", 988) + header + bytes(980)


WEBP = {
    "lossy": webp(b"VP8 ", b"\0\0\0\x9d\x01\x2a" + struct.pack("<HH", 500, 300)),
    "lossless": webp(b"VP8L", b"\x2f" + struct.pack("<I", 499 | 299 << 14)),
    "extended": webp(b"VP8X", bytes(4) + (499).to_bytes(3, "little") + (299).to_bytes(3, "little")),
}


@pytest.mark.parametrize("kind", WEBP)
def test_a_webp_image_counts_by_its_pixels(kind):
    data = base64.b64encode(WEBP[kind]).decode()
    assert image_size(data) == (500, 300)
    assert media({"type": "image_url", "image_url": {"url": f"data:image/webp;base64,{data}"}}).tokens == 255
    assert media({"type": "image", "source": {"type": "base64", "data": data}}).tokens == 200


@pytest.mark.parametrize(
    "content",
    [
        b"",
        WEBP["lossy"][:20],
        b"GIF89a" + bytes(20),
        b'<svg width="0.1" height="0.1">',
        b'<svg width="%s" height="9">' % (b"9" * 400),
    ],
    ids=["empty", "cut short", "no pixels", "under a pixel", "boundless"],
)
def test_a_header_without_a_usable_size_gives_none(content):
    assert image_size(base64.b64encode(content).decode()) is None


def test_a_path_is_not_opened(tmp_path):
    (image := tmp_path / "image.webp").write_bytes(WEBP["lossy"])
    assert image_size(str(image)) is None
    assert image_size(base64.b64encode(bytes(image)).decode()) is None
