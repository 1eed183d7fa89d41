"""What the platform decides and refuses while vLLM builds its configuration."""

import pytest
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser as Parser

import vllm_fl
from support import engines, models
from vllm_fl.devices.cpu import device as cpu
from vllm_fl.devices.cpu import host
from vllm_fl.support import unsupported
from vllm_fl.support.releases import SUPPORTED

pytestmark = pytest.mark.vllm


def configure(folder, shape="llama", **options):
    model = models.tiny(shape, folder)
    engines.preload(model)
    return EngineArgs(model=model, skip_tokenizer_init=True, **options).create_engine_config()


def test_defaults_need_no_flags(tmp_path):
    config = configure(tmp_path)
    assert config.parallel_config.worker_cls == "vllm_fl.worker.FLWorker"
    assert config.compilation_config.mode == 0
    assert str(config.model_config.dtype) == "torch.float32"  # as the checkpoint is


def test_compilation_is_kept_when_asked_for(tmp_path):
    compilation = configure(tmp_path, compilation_config={"mode": 3}).compilation_config
    assert (compilation.mode, compilation.backend) == (3, "inductor")


def test_no_compiler_pass_asks_for_vllms_kernels(tmp_path):
    asked = {"mode": 3, "custom_ops": ["all"]}
    passes = configure(tmp_path, compilation_config=asked).compilation_config.pass_config
    assert (passes.fuse_norm_quant, passes.fuse_act_quant) == (False, False)


def test_mla_keeps_one_short_row_for_each_token(tmp_path):
    model = configure(tmp_path, "deepseek").model_config
    assert (model.use_mla, model.get_head_size()) == (True, 32 + 8)


def test_mla_can_still_run_on_plain_attention_and_says_so(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    vllm_fl._log.info_once.cache_clear()
    assert not configure(tmp_path, "deepseek").model_config.use_mla
    assert capfd.readouterr().err.count("this model runs on plain attention") == 1


def parse(*flags):
    return EngineArgs.from_cli_args(EngineArgs.add_cli_args(Parser()).parse_args(flags))


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("--kv-cache-dtype=fp8", "a quantized KV cache"),
        ("--cpu-offload-gb=1", "weight offloading"),
        ("--enable-prompt-embeds", "prompt embeddings"),
        ("--enable-eplb", "expert load balancing"),
        pytest.param("--enable-elastic-ep", "elastic", marks=pytest.mark.releases(">=0.20")),
        ("--all2all-backend=deepep_low_latency", "the all2all back end deepep_low_latency"),
        ("--enable-dbo", "dual batch overlap"),
    ],
)
def test_a_feature_that_cannot_run_is_refused_with_the_flag_to_leave_out(tmp_path, given, name):
    configure(tmp_path)
    advice = f"Leave out {given.partition('=')[0]}\\."
    with pytest.raises(ValueError, match=f"vllm-fl cannot run this on cpu yet: {name}.*{advice}"):
        parse(f"--model={tmp_path}", "--skip-tokenizer-init", given).create_engine_config()


@pytest.mark.releases(">=0.35")
def test_every_flag_in_our_advice_is_vllms():
    flags = {feature.flag for feature in unsupported.FEATURES if feature.flag}
    assert flags - set(EngineArgs.add_cli_args(Parser())._option_string_actions) == set()


def test_lora_is_refused_with_compilation_and_runs_as_advised(tmp_path):
    options = dict(enable_lora=True, compilation_config={"mode": 3})
    with pytest.raises(
        ValueError, match=r"LoRA with torch.compile. Leave out --compilation-config"
    ):
        configure(tmp_path, **options)
    assert configure(tmp_path, enable_lora=True).lora_config


def test_a_release_that_is_too_old_is_refused_with_the_range(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_VERSION", "0.11.0")
    with pytest.raises(ValueError, match=f"supports vLLM {SUPPORTED}, and this is vLLM 0.11"):
        configure(tmp_path)


def test_the_plan_is_part_of_the_compile_cache_key(monkeypatch):
    def key():
        vllm_fl.apply_global_patches()
        return envs.compile_factors()["VLLM_FL_COMPILE_KEY"]

    before = key()
    with monkeypatch.context() as patched:
        patched.setenv("PATCHKIT_DISABLE", "models.logits-processor")
        assert key() != before
    assert key() == before


@pytest.mark.parametrize(
    ("context", "requests", "free", "tokens"),
    [
        (1000, 256, 10**9, 16_384),  # comfortable
        (1000, 3, 10**9, 4000),  # no more than the requests can fill
        (100_000, 256, 10**9, 200_000),  # two long contexts
        (1000, 256, 20_000, 10_000),  # half of what is free
        (15_000, 256, 20_000, 15_000),  # more, because one context needs it
        (50_000, 256, 20_000, 18_000),  # but never beyond the utilization
    ],
)
def test_the_default_kv_cache_size(context, requests, free, tokens):
    assert cpu.default_kv_cache_bytes(1, context, requests, free, 0.9) == tokens


def test_recurrent_states_count_in_the_cache_size():
    def size(requests, free):
        return cpu.default_kv_cache_bytes(1, 1000, requests, free, 0.9, state_bytes=10**6)

    assert (size(3, 10**9), size(256, 10**9)) == (4000 + 4 * 10**6, 16_384 + 33 * 10**6)
    assert size(256, 3 * 10**6) == 1000 + 2 * 10**6  # more than half, as one request needs that


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": "1000\n",
            "memory.current": "700\n",
            "memory.stat": "anon 5\ninactive_file 100\n",
            "cpu.max": "50000 100000\n",
        },
        {
            "memory/memory.limit_in_bytes": "1000\n",
            "memory/memory.usage_in_bytes": "700\n",
            "memory/memory.stat": "total_inactive_file 100\n",
            "cpu/cpu.cfs_quota_us": "50000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_container_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.memory(tmp_path), host.cores(tmp_path)) == ((400, 1000), 1)
