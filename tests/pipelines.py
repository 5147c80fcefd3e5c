"""Tiny diffusion pipelines of the real classes, with random weights."""

import json

import diffusers
import torch
import transformers

SMALL = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}


def tiny_vae(blocks=2, **options):
    types = {
        "down_block_types": ["DownEncoderBlock2D"] * blocks,
        "up_block_types": ["UpDecoderBlock2D"] * blocks,
    }
    return diffusers.AutoencoderKL(
        **SMALL | {"block_out_channels": (8,) * blocks}, **types, **options
    )


def tiny_pipeline(kind, folder):
    torch.manual_seed(0)
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1, set_alpha_to_one=False)
    if kind == "dit":
        options = {
            "attention_head_dim": 8,
            "num_attention_heads": 2,
            "num_layers": 1,
            "out_channels": 8,
        }
        transformer = diffusers.DiTTransformer2DModel(
            sample_size=8, num_embeds_ada_norm=12, **options
        )
        return diffusers.DiTPipeline(
            transformer, tiny_vae(scaling_factor=0.5, shift_factor=0.1), scheduler
        )
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    if kind == "unet":
        unet = diffusers.UNet2DModel(sample_size=16, num_class_embeds=13, **SMALL, **blocks)
        return diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler(prediction_type="v_prediction"))
    letters = [c + end for c in "abcdefghijklmnopqrstuvwxyz.-" for end in ("", "</w>")]
    vocabulary = {
        token: n for n, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])
    }
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=40)
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=64, bos_token_id=0, eos_token_id=1, **sizes)
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, cross_attention_dim=8, attention_head_dim=2, **SMALL, **blocks
    )
    return diffusers.StableDiffusionPipeline(
        tiny_vae(), text, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )
