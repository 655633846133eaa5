"""A real `vllm serve`, driven through one sidecar and observed by another."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from slotwise.analysis.local_sidecar import LocalSidecar, local_sidecar
from tests.benchmarks.peer.host import HAS_V1_RUNNER
from tests.commands import eventually, total
from tests.paged.reference import MAX_TOKENS, MODEL, expected, prompt_ids

# Taken now, since the benchmarks' peer later turns off plugins and downloads in this process.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("SLOTWISE_", "VLLM_"))} | {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # These only save time.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
# So tight that the reference prompts are chunked and preempted. A full step is above every capture size.
ENGINE_FLAGS = {
    "--max-model-len": 128,
    "--max-num-seqs": 8,
    "--max-num-batched-tokens": 32,
    "--block-size": 8,
    "--num-gpu-blocks-override": 17,
}


@dataclass
class Engine:
    v2: bool
    folder: Path  # This engine's own.
    url: str
    log: Path
    driven: LocalSidecar  # It plans every step, and verifies it.
    observed: LocalSidecar  # It records to the folder `record`.
    http: httpx.Client
    _stack: ExitStack

    def post(self, prompt, **fields):
        """One completion's response. It is greedy and of MAX_TOKENS, unless `fields` say otherwise."""
        defaults = {"max_tokens": MAX_TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return self.http.post("/v1/completions", json={"prompt": prompt} | defaults | fields)

    def complete(self, prompts, **fields):
        """Sends a call for each prompt, all at once, and returns each one's new token ids."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            responses = list(pool.map(lambda prompt: self.post(prompt, **fields), prompts))
        assert [response.text for response in responses if response.status_code != 200] == [], self.log.read_text()
        return [response.json()["choices"][0]["token_ids"] for response in responses]

    def metric(self, name):
        """One of vLLM's own, such as `vllm:prompt_tokens_total`, summed over its labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        values = [sample.value for family in families for sample in family.samples if sample.name == name]
        assert values, f"vLLM has no {name}"
        return sum(values)

    def survive_a_kill(self, name, logged):
        """Kills the sidecar `name` in mid-generation and checks the tokens. Its successor's totals start from 0."""
        # Were this process held up until the engine had finished, the kill would prove nothing: then it is done again.
        eventually(lambda: self._was_killed_in_time(name, logged), timeout_s=300)

    def _was_killed_in_time(self, name, logged):
        max_tokens, generated, sidecar = 24, "vllm:generation_tokens_total", getattr(self, name)
        body = {"prompt": prompt_ids()[:3], "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        outputs, num_logged = [[], [], []], self.log.read_text().count(logged)
        at_kill, at_start = None, self.metric(generated)
        with self.http.stream("POST", "/v1/completions", json=body | {"stream": True, "return_token_ids": True}) as sse:
            for line in sse.iter_lines():
                if line.startswith("data: {"):
                    (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                    outputs[choice["index"]] += choice["token_ids"]
                    if at_kill is None:
                        sidecar.process.kill()
                        sidecar.process.wait()
                        at_kill = self.metric(generated)
        sidecar = self._stack.enter_context(local_sidecar("--verify", "--grpc", sidecar.target))
        setattr(self, name, sidecar)
        # A client that drives looks for its sidecar only while steps come.
        eventually(lambda: self.complete(prompt_ids()[:1], max_tokens=1) and total(sidecar, "steps"), 120, 0.5)
        assert outputs == expected(max_tokens, 3)
        assert self.log.read_text().count(logged) > num_logged
        return at_kill - at_start < 2 * max_tokens


@contextmanager
def _serving(command, variables, log):
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def start_engine(folder, vllm_cache, *arguments, v2=True):
    log = folder / "vllm.log"
    with ExitStack() as stack:
        driven = stack.enter_context(local_sidecar("--verify"))
        observed = stack.enter_context(local_sidecar("--record", str(folder / "record")))
        # vLLM binds with SO_REUSEADDR, so the port can stay reserved here, bound but not listening.
        reserved = stack.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        host, port = reserved.getsockname()
        flags = [f"{flag}={value}" for flag, value in (ENGINE_FLAGS | {"--host": host, "--port": port}).items()]
        variables = ENVIRONMENT | {"SLOTWISE_DRIVE": driven.target, "SLOTWISE_OBSERVE": observed.target}
        variables["VLLM_CACHE_ROOT"] = str(vllm_cache)
        if HAS_V1_RUNNER:
            variables["VLLM_USE_V2_MODEL_RUNNER"] = str(int(v2))
        command = [Path(sys.executable).with_name("vllm"), "serve", MODEL, *flags, *arguments]
        process = stack.enter_context(_serving(command, variables, log))
        url = f"http://{host}:{port}"
        http = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=300))

        def is_up():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return http.get("/health").is_success

        eventually(is_up, timeout_s=600, interval_s=0.25)
        yield Engine(v2, folder, url, log, driven, observed, http, stack)
