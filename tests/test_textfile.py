import pytest

from proxy.errors import UserError
from proxy.textfile import decode_text

TEXT = "# café 文件 😀\nport = 1\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_reads_the_same_however_it_was_saved(encoding, mark, line_end):
    assert decode_text((mark + TEXT).replace("\n", line_end).encode(encoding), "file") == TEXT


@pytest.mark.parametrize(
    "data", ["a\nb\né".encode("cp1252"), "a\nb\n文件".encode("gbk"), b"\xef\xbb\xbfa\nb\n\xe9!"]
)
def test_another_encoding_is_refused_with_its_line(data):
    with pytest.raises(UserError, match="file, line 3: this is not UTF-8"):
        decode_text(data, "file")
