import pytest

from slotwise.client import Config, ConfigError

CLEAN = "(1, [256, 512], range(0, 8, 4))\n(4, 1, 16)\n"


def load(tmp_path, content, **settings):
    path = tmp_path / "buckets.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    config = Config(profile="gaudi", num_blocks=64, bucket_file=path, **settings)
    return config.prompt_buckets, config.decode_buckets


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# Größen\n".encode("latin-1") + CLEAN.encode(),
        "\n  # (9, 9, 9)\n\t\n" + CLEAN.replace("\n", "  # why\n\n"),
        CLEAN.replace(", ", ",").rstrip(),
        CLEAN.replace(", ", " ,\t"),
        "1, [512, 256,], range(4, -1, -4),\n( 4, 1, 1_6, )",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_buckets(tmp_path, content):
    assert load(tmp_path, content) == (((1, 256, 0), (1, 256, 4), (1, 512, 0), (1, 512, 4)), ((4, 1, 16),))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1; 256; 0", "commas between them"),
        ("My buckets", "needs a #"),
        ("(1, 256, 0", "is not"),
        ("(1, 256, 0), (1, 512, 0)", "is not"),
        ("(1, 2.5e2, 0)", "not a whole number"),
        ("(1, [128,, 256], 0)", "not a whole number"),
        ("(True, 256, 0)", "not a whole number"),
        ("(1, " + "9" * 5000 + ", 0)", "not a whole number"),
        ("(0, 256, 0)", "batch 0 is outside"),
        ("(1, [128, 4294967296], 0)", "query 4294967296 is outside"),
        ("(1, 256, range(8, -8, -4))", "blocks -4 is outside"),
        ("(1, 256, range(0, 9999999999))", "9999999999 values"),
        ("(range(1, 9999), range(2, 9999), range(0, 9999))", "above the limit of 262144 buckets"),
        ("(" * 30_000, "is not"),
        ("[" * 100_000, "above the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_line_is_refused_with_its_number(tmp_path, line, cause):
    with pytest.raises(ConfigError, match=rf"^bucket_file: .*buckets.txt: line 4: .*{cause}"):
        load(tmp_path, f"{CLEAN}\r\n{line}\n")


def test_a_line_is_never_evaluated(tmp_path):
    with pytest.raises(ConfigError, match="line 3"):
        load(tmp_path, f"{CLEAN}(1, 256, open('{tmp_path}/made', 'w').write(''))")
    assert not (tmp_path / "made").exists()


def test_drafts_add_decode_buckets_as_on_the_device(tmp_path):
    assert load(tmp_path, CLEAN, num_spec_tokens=1)[1] == ((4, 1, 16), (8, 1, 16), (8, 1, 32))


def test_a_file_and_listed_buckets_exclude_each_other(tmp_path):
    with pytest.raises(ConfigError, match="together with"):
        load(tmp_path, CLEAN, decode_buckets=[(1, 1, 1)])


@pytest.mark.parametrize(("path", "cause"), [("no/such/file", "No such file"), (".", "directory"), (3, "a path")])
def test_an_unreadable_file_is_refused(path, cause):
    with pytest.raises(ConfigError, match=cause):
        Config(profile="gaudi", num_blocks=64, bucket_file=path)


def test_a_huge_file_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="above the limit of 8388608 bytes"):
        load(tmp_path, CLEAN + "#" * 2**23)


def test_the_flat_layout_takes_no_file(tmp_path):
    with pytest.raises(ConfigError, match="bucket_file: has no meaning"):
        load(tmp_path, CLEAN, layout="flat")
