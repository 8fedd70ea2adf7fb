import pytest

from yarn_gpu.runtime.requirements import recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_an_included_file_counts_in_every_encoding_that_pip_reads(tmp_path, encoding):
    (file := tmp_path / "requirements.txt").write_text("-r more.txt\n", encoding=encoding)
    (tmp_path / "more.txt").write_text("one==1\n")
    before = recipe(file)
    (tmp_path / "more.txt").write_text("one==2\n")
    assert recipe(file) != before
