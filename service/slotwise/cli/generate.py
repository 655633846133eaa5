"""`slotwise generate`."""

import json
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from slotwise.cli.options import ConfigFile, Profile, Target, flag, read_settings, reporting
from slotwise.planner.errors import ConfigError, SlotwiseError

# A sidecar may first have to compile its kernels.
_TIMEOUT_S = 120


def generate(
    prompts: Annotated[list[str], typer.Argument(metavar="PROMPT...", help="Texts to continue.")],
    model: Annotated[str, flag("model", "A causal model on the Hugging Face hub, or its folder.")],
    max_tokens: Annotated[int, flag("max-tokens", "The most tokens to add to a prompt.", min=1)] = 32,
    profile: Profile = None,
    config: ConfigFile = None,
    target: Target = None,
    device: Annotated[str, flag("device", "The torch device of the model and its cache.")] = "cpu",
    as_json: Annotated[bool, flag("json", "Print one JSON object for each prompt.")] = False,
) -> None:
    """Continue prompts greedily with a real model, every index of which comes from a plan."""
    settings = read_settings(config, False) | ({"profile": profile} if profile else {})
    with reporting(), ExitStack() as stack:
        if not (find_spec("torch") and find_spec("transformers")):
            raise SlotwiseError("generate needs torch and transformers: install slotwise with its extra, [paged]")
        from slotwise import paged
        from slotwise.analysis.local_sidecar import local_sidecar
        from slotwise.client import connect

        loaded = paged.PagedModel.load(model, device)
        tokenizer = _tokenizer(model)
        prompt_ids = [tokenizer.encode(_text(prompt, number)) for number, prompt in enumerate(prompts, 1)]
        fitted = paged.fit_config(settings, prompt_ids, max_tokens, loaded.max_model_len)
        address = target or stack.enter_context(local_sidecar()).target
        planner = stack.enter_context(connect(address, fitted, fallback=False, timeout_s=_TIMEOUT_S))
        eos = loaded.module.generation_config.eos_token_id
        stop = [eos] if isinstance(eos, int) else eos or []
        outputs = paged.generate(paged.PagedWorker(loaded, planner), prompt_ids, max_tokens, stop)

    for prompt, before, token_ids in zip(prompts, prompt_ids, outputs, strict=True):
        # Decoded alone, a continuation would lose its first space under some tokenizers.
        start, whole = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (before, before + token_ids))
        text = whole[len(start) :]
        print(json.dumps({"prompt": prompt, "text": text, "token_ids": token_ids}) if as_json else prompt + text)


def _tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{model} has no usable tokenizer: {str(error).splitlines()[0]}", "model") from None


def _text(prompt: str, number: int) -> str:
    try:
        return prompt.encode().decode()
    except UnicodeError:
        raise ConfigError("is not UTF-8", f"prompt {number}") from None
