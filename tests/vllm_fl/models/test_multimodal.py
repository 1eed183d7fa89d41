"""Models that take images or video follow transformers, and speech to text is refused."""

import base64
import io

import pytest
import torch
import transformers
from vllm import EngineArgs

from support import engines, logprob_checks, server, vision
from support.releases import NEWEST

pytestmark = pytest.mark.engine

OPTIONS = logprob_checks.OPTIONS | dict(max_num_batched_tokens=96)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param("qwen2.5-vl", marks=pytest.mark.nightly(also_in_ci=["0.13.0"])),
        pytest.param("qwen3-vl", marks=pytest.mark.nightly(also_in_ci=[NEWEST])),
        pytest.param("gemma3", marks=pytest.mark.nightly(also_in_ci=["0.20.2"])),
    ],
)
def test_images_follow_transformers(tmp_path, shape):
    model, cases = vision.tiny(shape, tmp_path), vision.prompts(shape)
    reference = vision.Reference(model)
    with engines.running(model, **OPTIONS) as llm:
        rounds = [llm.generate(vision.requests(cases), vision.params(8)) for _ in range(2)]
        rounds.append(logprob_checks.with_preemption(llm, vision.requests(cases), vision.params(8)))
        # An image that the engine has encoded before, where a chunk would end within it.
        again = ("x" * 85 + cases[1][0], cases[1][1])
        repeated = logprob_checks.answers(llm.generate(vision.requests([again]), vision.params(8)))
        if shape == "qwen3-vl":
            (watched,) = logprob_checks.answers(
                llm.generate(vision.video_request(), vision.params(8))
            )
            assert logprob_checks.errors([watched], reference.logits_for_video()).max() <= 1e-3
    assert logprob_checks.errors(repeated, reference.logits_for(*again)).max() <= 1e-3
    for requests in rounds:
        for answer, case in zip(logprob_checks.answers(requests), cases, strict=True):
            assert logprob_checks.errors([answer], reference.logits_for(*case)).max() <= 1e-3
    assert rounds[1][-1].num_cached_tokens > 200
    # The last two prompts differ only in an image, so the model has looked at it.
    *_, one, other = logprob_checks.answers(rounds[0])
    assert logprob_checks.errors([one], reference.logits_for(*cases[-1])).max() > 5e-3
    assert one.prompt == other.prompt


@pytest.mark.nightly(also_in_ci=["0.13.0"])
def test_text_alone_needs_no_encoder(tmp_path):
    model, (case, *_) = vision.tiny("gemma3", tmp_path), vision.prompts("gemma3")
    with engines.running(model, **OPTIONS, limit_mm_per_prompt=dict(image=0)) as llm:
        answers = logprob_checks.answers(llm.generate(case[0], vision.params(8)))
    assert logprob_checks.errors(answers, vision.Reference(model).logits_for(*case)).max() <= 1e-3


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param("gemma3", marks=pytest.mark.nightly(also_in_ci=["0.20.2"])),
        pytest.param("qwen2.5-vl", marks=pytest.mark.nightly),
    ],
)
def test_an_image_through_the_chat_api(tmp_path, shape):
    model, picture, file = vision.tiny(shape, tmp_path), vision.image(5), io.BytesIO()
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [dict(type="image_url", image_url=dict(url=url)), dict(type="text", text="What?")]
    request = dict(messages=[dict(role="user", content=content)], max_tokens=1, temperature=0)
    request |= dict(logprobs=True, top_logprobs=5, return_tokens_as_token_ids=True)
    flags = ("--dtype", "float32", "--max-model-len", "512")
    with server.forked(model, *flags) as http:
        response = http.post("/v1/chat/completions", json=request).raise_for_status().json()
    reference, case = vision.Reference(model), (f"{vision.placeholder(shape)}What?", [picture])
    prompt = reference.inputs(*case)["input_ids"][0].tolist()
    expected = reference.logits_for(*case)(prompt)[-1].log_softmax(dim=0).topk(5)
    found = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert [each["token"] for each in found] == [f"token_id:{n}" for n in expected.indices.tolist()]
    assert (torch.tensor([each["logprob"] for each in found]) - expected.values).abs().max() <= 1e-3


def test_speech_to_text_is_refused(tmp_path):
    config = transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"])
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="encoder-decoder models, as for speech to text"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()
