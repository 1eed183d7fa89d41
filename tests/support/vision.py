"""Tiny random checkpoints that take images, with their processors."""

import re
import string
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from support import logprob_checks, models

_QWEN_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_GEMMA_TOKENS = dict(
    boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
)
_WORDS = ["<pad>", "<s>", "</s>", *_QWEN_TOKENS, *_GEMMA_TOKENS.values()]
_WORDS += [*string.printable, "\n\n", "\n\n\n", "\n\n\n\n"]
_WORDS += [chr(0x400 + number) for number in range(models.VOCAB - len(_WORDS))]
_IDS = {word: number for number, word in enumerate(_WORDS)}
_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}IMAGE{% endif %}"
    "{% endfor %}{% endfor %}"
)
_TOWER = dict(depth=2, hidden_size=64, intermediate_size=64, num_heads=2, out_hidden_size=64)
_ROPE = dict(rope_type="default", mrope_section=[2, 3, 3])


def placeholder(shape):
    return (
        "<start_of_image>" if shape == "gemma3" else "<|vision_start|><|image_pad|><|vision_end|>"
    )


def _tokenizer(family, special, **named):
    """A token for each character, but for Gemma's runs of line breaks."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(_IDS, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n{1,4}|."), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(list(special))
    ends = dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    # Before version 5 a processor insists on its family's class; from then, that rebuilds the core.
    family = family if transformers.__version__ < "5" else "PreTrained"
    return getattr(transformers, f"{family}TokenizerFast")(tokenizer_object=core, **ends, **named)


def _qwen(family, tower, rope, template):
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": _IDS[word] for name, word in zip(names, _QWEN_TOKENS, strict=True)}
    text = models.BASE | dict(head_dim=16, rope_scaling=rope, rope_theta=10_000)
    whole, family = family, family.removesuffix("Moe")
    text |= (
        models.EXPERTS | dict(moe_intermediate_size=48, norm_topk_prob=True)
        if whole != family
        else {}
    )
    tower = _TOWER | tower | dict(patch_size=16, initializer_range=0.1)
    config = getattr(transformers, f"{whole}Config")(
        text_config=text, vision_config=tower, tie_word_embeddings=False, **ids
    )
    sizes = dict(size=dict(shortest_edge=32**2, longest_edge=192**2), patch_size=16)
    videos = f"{family}VideoProcessor" if family == "Qwen3VL" else "Qwen2VLVideoProcessor"
    processor = getattr(transformers, f"{family}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer=_tokenizer("Qwen2", _QWEN_TOKENS, unk_token="<pad>"),
        video_processor=getattr(transformers, videos)(**sizes),
        chat_template=template,
    )
    return getattr(transformers, f"{whole}ForConditionalGeneration"), config, processor


def _gemma3(template):
    tower = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.Gemma3Config(
        text_config=models.BASE | models.GEMMA,
        vision_config=tower | dict(image_size=56, patch_size=7, vision_use_head=False),
        mm_tokens_per_image=16,
        **{f"{name}_index": _IDS[word] for name, word in _GEMMA_TOKENS.items()},
    )
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=dict(height=56, width=56)),
        _tokenizer("PreTrained", _GEMMA_TOKENS.values(), extra_special_tokens=_GEMMA_TOKENS),
        chat_template=template,
        image_seq_length=16,
    )
    return transformers.Gemma3ForConditionalGeneration, config, processor


def tiny(shape, folder):
    template = _TEMPLATE.replace("IMAGE", placeholder(shape))
    if shape == "gemma3":
        kind, config, processor = _gemma3(template)
    elif shape == "qwen2.5-vl":
        tower = dict(fullatt_block_indexes=[1], window_size=64)
        kind, config, processor = _qwen("Qwen2_5_VL", tower, dict(_ROPE), template)
    else:
        tower = dict(deepstack_visual_indexes=[0], num_position_embeddings=64)
        rope = _ROPE | dict(mrope_section=[4, 2, 2], mrope_interleaved=True)
        kind, config, processor = _qwen("Qwen3VL" + "Moe" * ("moe" in shape), tower, rope, template)
    torch.manual_seed(0)
    model = models.roughen(kind(config).float())
    if shape == "gemma3":
        model.get_input_embeddings().weight.data *= 0.1
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    if shape == "gemma3":  # as published; transformers 5 saves the tower under another name
        file = f"{folder}/model.safetensors"
        tower = re.compile(r"vision_tower\.(vision_model\.)?")
        weights = {
            tower.sub("vision_tower.vision_model.", k): x for k, x in load_file(file).items()
        }
        save_file(weights, file, {"format": "pt"})
    processor.save_pretrained(folder)
    models.edit_config(Path(folder), architectures=[kind.__name__])  # transformers 4 may drop it
    return str(folder)


def image(seed, width=96, height=64):
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)


def prompts(shape):
    """Texts with their images: none, one and two, and long enough for several chunks and blocks."""
    mark, words = placeholder(shape), "what is in this picture, and how many are there? "
    return [
        (words, []),
        (f"{mark}{words}", [image(1)]),
        (f"{words * 3}{mark}and{mark}{words * 2}", [image(2, 160, 96), image(3, 64, 128)]),
        (f"{words * 3}{mark}and{mark}{words * 2}", [image(2, 160, 96), image(4, 64, 128)]),
    ]


def requests(cases):
    return [
        dict(prompt=text) | (dict(multi_modal_data=dict(image=images)) if images else {})
        for text, images in cases
    ]


VIDEO_PROMPT = "<|vision_start|><|video_pad|><|vision_end|>what happens here? "
_TIMING = dict(fps=2.0, duration=2.0, total_num_frames=4, frames_indices=[0, 1, 2, 3])


def _frames():
    return np.stack([np.asarray(image(seed)) for seed in range(4)])


def video_request():
    """For Qwen3-VL."""
    video = _frames(), _TIMING | dict(video_backend="opencv", do_sample_frames=False)
    return dict(prompt=VIDEO_PROMPT, multi_modal_data=dict(video=video))


class Reference(models.Reference):
    def __init__(self, model, dtype=torch.float32):
        super().__init__(model, dtype)
        self.processor = transformers.AutoProcessor.from_pretrained(model)

    def inputs(self, text, images):
        return dict(self.processor(text=text, images=images or None, return_tensors="pt"))

    def logits_for(self, text, images):
        """The function from the prompt's tokens and any that follow them to their logits."""
        return self._logits(self.inputs(text, images))

    def logits_for_video(self):
        options = dict(video_metadata=[_TIMING], do_sample_frames=False, return_tensors="pt")
        return self._logits(dict(self.processor(text=VIDEO_PROMPT, videos=[_frames()], **options)))

    def _logits(self, inputs):
        prompt = inputs.pop("input_ids")[0].tolist()
        del inputs["attention_mask"]

        @torch.no_grad()
        def logits(tokens):
            assert tokens[: len(prompt)] == prompt
            padding = (0, len(tokens) - len(prompt))
            kinds = {
                k: torch.nn.functional.pad(x, padding) for k, x in inputs.items() if "type_ids" in k
            }
            ids = torch.tensor([tokens])
            return self.model(ids, attention_mask=torch.ones_like(ids), **inputs | kinds).logits[0]

        return logits


def params(steps):
    """A model that drew an image's token would leave transformers short of an image."""
    found = logprob_checks.params(steps)
    found.logit_bias = dict.fromkeys(range(3, 10), -100.0)
    return found
