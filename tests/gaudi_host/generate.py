"""A program: a real model on vllm-gaudi's own engine. It runs one scenario, or judges the answers of others.

The engine forces bfloat16, in which a token can depend on who shares its batch. So the stock engine runs each request
alone, and is made to follow its answer. A token that it would not have chosen is a near tie if its logit is within
NEAR_TIE of the best. Any other token is wrong.
"""

import argparse
import json
import os
import random
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from tests.gaudi_host.engine import gaudi_engine, worker_of
from tests.gaudi_host.seam_cases import CONTIGUOUS, GROUPED

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR_TIE = 0.25  # Two steps of bfloat16, at logits from 16 to 32.
BLOCK, NUM_TOKENS = 16, 14
LIMITS = {"block_size": BLOCK, "max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 96}
WINDOWS = {"hf_overrides": {"layer_types": ["sliding_attention", "full_attention"] * 15, "sliding_window": 32}}
CROWDED = {"num_gpu_blocks_override": 7, "max_model_len": 96, "max_num_batched_tokens": 48}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}}
NOTES = [
    "The secret word is banana. Remember it well, because you will be asked for it later on. Nothing else matters.",
    "My dog is called Rex and he lives in Oslo with me and my two sisters. We walk in the park every single morning.",
    "The train to Lyon leaves at nine from platform four, and the train to Milan leaves at ten from platform seven.",
    "Shopping list: apples, bread, butter, cheese, eggs, flour, garlic, honey, lemons, milk, onions, pepper and rice.",
]
ENDINGS = [" {start}", " Again: {start}", " In other words,", " One, two, three,", " {note} {start}", " The end. The"]
OPENINGS = [
    "The capital of France is",
    "Once upon a time",
    "Monday, Tuesday,",
    "A, B, C,",
    "Water boils at",
    "def main(",
]
CHOICES = "a banana, and it is yellow", "a dog, and it is called Rex", "a train, and it goes to Lyon"


class Scenario(NamedTuple):
    options: dict
    variables: dict = {}  # noqa: RUF012
    is_structured: bool = False
    breaks_plugin: bool = False


SCENARIOS = {
    "synchronous": Scenario(CROWDED, GROUPED, is_structured=True),
    "async": Scenario(CROWDED | {"async_scheduling": True}, GROUPED, is_structured=True),
    "contiguous": Scenario({"async_scheduling": True}, CONTIGUOUS | {"VLLM_DEFRAG_THRESHOLD": "2"}),
    "drafts": Scenario(NGRAM),
    "merged": Scenario({}, {"VLLM_MERGED_PREFILL": "true", "SLOTWISE_PREFILL_MEMORY_BUDGET": "1GiB"}),
    "shared_context": Scenario({}, GROUPED | {"SLOTWISE_PREFILL_MEMORY_BUDGET": "1GiB"}),
    # Without the device's fused attention, the stock runner fails on a windowed prefill that has context.
    "windowed": Scenario(WINDOWS | {"enable_prefix_caching": False, "max_num_batched_tokens": 512}),
    "broken_plugin": Scenario({}, breaks_plugin=True),
    "uncovered": Scenario({}),
}


class Engine:
    def __init__(self, folder, **options):
        defaults = {"num_gpu_blocks_override": 128, "async_scheduling": False}
        self.llm = gaudi_engine(folder, MODEL, **LIMITS | defaults | options)
        self.encode, self.runner = self.llm.get_tokenizer().encode, worker_of(self.llm).model_runner

    def params(self, num_tokens=NUM_TOKENS, is_structured=False):
        from vllm.sampling_params import SamplingParams, StructuredOutputsParams

        more = {"structured_outputs": StructuredOutputsParams(choice=[*CHOICES])} if is_structured else {}
        return SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=not is_structured, **more)


def run(engine, scenario, at_half_time):
    """Requests arrive in threes that share a prefix. One more repeats a running request, whose decode fills its hit."""
    rng, core, asked, answers = random.Random(0), engine.llm.llm_engine, {}, {}
    texts = [note + end.format(note=note, start=" ".join(note.split()[:4])) for note in NOTES for end in ENDINGS]
    texts += OPENINGS
    waiting = [(engine.encode(text), scenario.is_structured and at % 8 == 2) for at, text in enumerate(texts)]
    waiting, num_repeats = [waiting[at : at + 3] for at in range(0, len(waiting), 3)], 0
    rng.shuffle(waiting)

    def add(prompt, is_structured):
        asked[str(len(asked))] = prompt, is_structured
        core.add_request(str(len(asked) - 1), {"prompt_token_ids": prompt}, engine.params(NUM_TOKENS, is_structured))

    while waiting or core.has_unfinished_requests():
        if waiting and len(asked) - len(answers) <= 3:  # Seats stay free, so that a repeat starts at once.
            for request in waiting.pop():
                add(*request)
            if len(waiting) == 3:
                at_half_time()
        for output in core.step():
            (prompt, is_structured), tokens = asked[output.request_id], [*output.outputs[0].token_ids]
            if output.finished:
                answers[output.request_id] = tokens
            elif (len(prompt) + len(tokens)) % BLOCK == 0 and not is_structured and num_repeats < 6:
                num_repeats += 1
                add(prompt + tokens + engine.encode(" and"), False)
    return [[*asked[req_id], answers[req_id]] for req_id in asked]


def count_features(runner, seen):
    """What the launched passes show of the features that the scenario is there for."""
    prepare, warmed, started = runner._prepare_inputs, {*runner.seen_configs}, set()

    def counting(output, *arguments):
        inputs = prepare(output, *arguments)
        (prefills, _), (decode, _), batch = *inputs, runner.input_batch
        seen["planned steps" if hasattr(inputs, "plan") else "own steps"] += 1
        arriving = {new.req_id for new in output.scheduled_new_reqs}  # A scheduler may resume a request as a new one.
        seen["resumed"] += len(output.scheduled_cached_reqs.resumed_req_ids) + len(arriving & started)
        started.update(arriving)
        seen["prefix hits"] += sum(new.num_computed_tokens > 0 for new in output.scheduled_new_reqs)
        seen["structured"] += output.has_structured_output_requests
        seen["drafts"] += bool(decode.spec_decode_metadata)
        seen["window lists"] += bool(decode.num_decodes) and decode.attn_metadata.window_block_list is not None
        for ids, metadata in zip(prefills.request_ids, prefills.attn_metadata, strict=True):
            shape = "prompt", *metadata.slot_mapping.shape, metadata.num_blocks()
            seen["cold groups with context"] += shape[1] > 1 and shape[3] > 0 and shape not in warmed
            seen["grouped" if metadata.block_list is None else "grouped with context"] += len(ids) > 1
            ends = metadata.context_lens_tensor + metadata.seq_lens_tensor
            seen["chunks"] += sum(int(end) < runner.requests[i].num_tokens for i, end in zip(ids, ends, strict=False))
            seen["decodes as prefills"] += sum(not runner._is_prompt(batch.req_id_to_index[i], output) for i in ids)
        return inputs

    runner._prepare_inputs = counting


def break_plugin():
    """Every few steps, a refusal, an error in planning, or one in making the inputs."""
    from slotwise.client import Planner, StepError
    from slotwise.vllm.gaudi.passes import Passes

    rng = random.Random(0)

    def failing(method, *errors):
        def call(*arguments):
            if rng.random() < 0.3:
                raise rng.choice(errors)
            return method(*arguments)

        return call

    Planner.plan = failing(Planner.plan, StepError("planted"), KeyError("planted"))
    Passes.build = failing(Passes.build, IndexError("planted"))


def generate(name, folder, kill):
    scenario, seen = SCENARIOS[name], Counter()
    os.environ.update(scenario.variables)
    engine = Engine(folder, **scenario.options)
    if name == "shared_context":  # An eager engine skips its warm-up. One shape stands in for it.
        torch.inference_mode()(engine.runner._prepare_dummy_scenario)((1, BLOCK, 0), None)
        worker_of(engine.llm).compile_or_warm_up_model()
    if scenario.breaks_plugin:
        break_plugin()
    if name == "uncovered":
        from slotwise.vllm.gaudi import driver

        driver.uncovered_features = lambda _: ["this test"]
    engine.llm.generate("Hello", engine.params(1), use_tqdm=False)  # The plugin attaches at the first step.
    count_features(engine.runner, seen)
    answers = run(engine, scenario, lambda: kill and os.kill(kill, 9))
    places = engine.runner.defragmenter.fwd_mapping_table if engine.runner.use_contiguous_pa else []
    seen["moved blocks"] = sum(block != place for block, place in enumerate(places))
    engine.llm.generate("Hello", engine.params(1), use_tqdm=False)
    engine.llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.shutdown()  # It sends its last counts.
    return {"answers": answers, "seen": +seen}


def judge(folder, files, options):
    engine = Engine(folder, enable_prefix_caching=False, **options | {"max_num_batched_tokens": 256})

    sample, to_follow, gaps = engine.runner._run_sampling, [], []

    def following(has_changed, logits, *more):
        token, logits = to_follow.pop(0), logits.clone()
        gaps.append(0 if int(logits[0].argmax()) == token else max(float(logits[0].max() - logits[0, token]), 1e-6))
        logits[0, token] = logits[0].max() + 1
        return sample(has_changed, logits, *more)

    @cache
    def verdict(prompt, is_structured, answer):
        to_follow[:], gaps[:] = answer, []
        engine.llm.generate({"prompt_token_ids": [*prompt]}, engine.params(len(answer), is_structured), use_tqdm=False)
        assert len(gaps) == len(answer)
        return "equal" if not any(gaps) else "near tie" if all(gap <= NEAR_TIE for gap in gaps) else "wrong"

    engine.runner._run_sampling = following
    answers = {path.stem: json.loads(path.read_text())["answers"] for path in files}
    return {
        name: Counter(verdict((*prompt,), is_structured, (*answer,)) for prompt, is_structured, answer in each)
        for name, each in answers.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=[*SCENARIOS, "judge", "judge_windowed"])
    parser.add_argument("files", nargs="*", type=Path, help="the results of the scenarios to judge")
    parser.add_argument("--kill", type=int, help="the process id of a sidecar to kill at half time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.scenario in SCENARIOS:
            result = generate(options.scenario, folder, options.kill)
        else:
            result = judge(folder, options.files, WINDOWS if options.scenario == "judge_windowed" else {})
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
