"""`slotwise generate`. It runs in this process, which has already paid for importing torch."""

import json

import pytest
from typer.testing import CliRunner

from slotwise.cli import app
from tests.paged.reference import MODEL, PROMPTS, expected, needs_transformers

pytestmark = needs_transformers


def generate(*arguments):
    return CliRunner().invoke(app, ["generate", "--model", MODEL, "--max-tokens", "2", *arguments])


def test_it_starts_a_sidecar_and_prints_each_prompt_continued():
    result = generate(PROMPTS[2])
    assert (result.exit_code, result.stdout) == (0, f"{PROMPTS[2]} seven,\n")


def test_it_takes_a_target_and_a_profile(sidecar):
    padding = "slotwise_padding_tokens_total", "query_length"
    before = sidecar.scrape()[padding]
    result = generate("--target", sidecar.target, "--profile", "gaudi", "--json", PROMPTS[0])
    assert json.loads(result.stdout)["token_ids"] == expected()[0][:2]
    assert sidecar.scrape()[padding] > before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Rain", ""], "prompt 2: has 0 tokens"),
        (["--max-tokens", "100000", "Rain"], "prompt 1: its 1 tokens and 100000 new ones are above"),
        (["--profile", "tpu", "Rain"], "profile: "),
        (["--device", "abacus", "Rain"], "device: abacus cannot be used"),
    ],
)
def test_bad_input_exits_with_2_and_names_its_cause(arguments, message):
    result = generate("--target", "embedded", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"slotwise: {message}" in result.stderr


def test_a_folder_without_a_model_is_named(tmp_path):
    result = generate("--model", str(tmp_path), "Rain")
    assert result.exit_code == 2
    assert f"slotwise: model: {tmp_path} cannot be loaded" in result.stderr
