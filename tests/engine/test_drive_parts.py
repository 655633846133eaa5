"""What would cost an engine's start for each case, tried on vLLM's real objects in this process."""

from importlib.util import find_spec

import pytest

from slotwise.client import Config, ConfigError

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM: see tests/engine/install.sh")


@pytest.fixture
def vllm_config():
    from tests.benchmarks.peer.host import vllm_config

    settings = Config(num_blocks=64, max_model_len=128).to_dict()
    return vllm_config(settings | {"prefix_caching": True, "async_scheduling": False, "async_scheduling_depth": None})


@pytest.fixture
def platform(vllm_config):
    from slotwise.vllm.drive.host import DrivePlatform

    DrivePlatform.check_and_update_config(vllm_config)
    return DrivePlatform


def test_options_that_the_worker_lacks_are_all_named(platform, vllm_config):
    from vllm.config import LoRAConfig

    vllm_config.lora_config = LoRAConfig()
    vllm_config.cache_config.cache_dtype = "fp8"
    vllm_config.parallel_config.data_parallel_size = 2
    with pytest.raises(ConfigError, match=r"does not support more than one rank, --enable-lora, --kv-cache-dtype$"):
        platform.check_and_update_config(vllm_config)


def test_newer_options_are_refused_where_the_release_has_them(platform, vllm_config):
    from vllm.config import AuxOutputConfig

    vllm_config.model_config.return_sampling_mask = True
    vllm_config.aux_output_config = AuxOutputConfig(enable_return_routed_experts=True)
    with pytest.raises(ConfigError, match=r"does not support --return-sampling-mask, --aux-output-config$"):
        platform.check_and_update_config(vllm_config)


def test_an_option_that_only_some_releases_have_may_be_absent(platform, vllm_config, monkeypatch):
    monkeypatch.delattr(vllm_config, "aux_output_config")
    monkeypatch.delattr(type(vllm_config), "aux_output_config", raising=False)
    vllm_config.parallel_config.worker_cls = "auto"
    platform.check_and_update_config(vllm_config)
    assert vllm_config.parallel_config.worker_cls.endswith(".DriveWorker")


def test_a_config_that_cannot_be_read_is_refused_with_the_supported_releases(platform, vllm_config, monkeypatch):
    monkeypatch.setattr(vllm_config, "offload_config", object())
    with pytest.raises(ConfigError, match=r"supports vLLM 0\.26 to .* cannot read vLLM 0\..*'uva'"):
        platform.check_and_update_config(vllm_config)


def test_a_token_that_only_the_tokenizer_has_is_refused(platform, vllm_config):
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams

    size = vllm_config.model_config.get_vocab_size()
    platform.validate_request({"prompt_token_ids": [size - 1]}, SamplingParams())
    with pytest.raises(VLLMValidationError, match=f"has no token {size}"):
        platform.validate_request({"prompt_token_ids": [1, size]}, SamplingParams())


@pytest.mark.usefixtures("vllm_config")
@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.3}, {"temperature": 2, "top_k": 5, "top_p": 0.6}],
    ids=str,
)
def test_samples_follow_the_distribution_of_vllms_own_filters(settings):
    import torch
    from vllm.sampling_params import SamplingParams
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    from slotwise.vllm.drive.sampling import sample

    params, logits = SamplingParams(seed=0, **settings), torch.tensor([0.2, 2.0, -1.0, 1.4, 0.9, 0.0, 0.5, -0.4])
    scaled = logits / params.temperature
    scaled[scaled.exp() < params.min_p * scaled.exp().max()] = -torch.inf
    top_k, top_p = torch.tensor([params.top_k or len(logits)]), torch.tensor([params.top_p])
    expected = apply_top_k_top_p_pytorch(scaled[None], top_k, top_p)[0].softmax(0)

    drawn = torch.tensor([sample(params, position, logits) for position in range(1000)]).bincount(minlength=8) / 1000
    assert drawn.tolist() == pytest.approx(expected.tolist(), abs=0.05)
    assert not drawn[expected == 0].any()


@pytest.mark.usefixtures("vllm_config")
def test_rounding_does_not_change_a_seeded_sample():
    import torch
    from vllm.sampling_params import SamplingParams

    from slotwise.vllm.drive.sampling import sample

    logits, noise = torch.randn(2, 50000, generator=torch.Generator().manual_seed(0))
    params = SamplingParams(seed=0, top_p=0.9)
    for position in range(10):
        assert sample(params, position, logits) == sample(params, position, logits + 1e-4 * noise)
