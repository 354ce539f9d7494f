"""Whole models with random weights, under `framework.accelerate()` against without it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import framework
from benchmarks import timing
from benchmarks.arrays import Setting, to_host
from benchmarks.tables import Row
from benchmarks.timing import Contender, Race

TARGET = 0.98
Forward = Callable[[], Any]


def _inference(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Forward:
    model.eval()
    return torch.inference_mode()(lambda: model(*args, **kwargs))


def whisper_encoder(batch: int, length: int) -> Forward:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(max_source_positions=length, attn_implementation="sdpa")  # whisper-tiny
    forward = _inference(WhisperEncoder(config), torch.randn(batch, 80, 2 * length))
    return lambda: forward()[0]


def vit(batch: int, length: int) -> Forward:
    from transformers import ViTConfig, ViTModel

    side = 16 * round((length - 1) ** 0.5)
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}  # ViT-S/16
    model = ViTModel(ViTConfig(image_size=side, attn_implementation="sdpa", **sizes))
    forward = _inference(model, torch.randn(batch, 3, side, side))
    return lambda: forward()[0]


def unet(batch: int, length: int) -> Forward:
    """Stable Diffusion's first two levels, at half their width."""
    from diffusers import UNet2DConditionModel

    side = round(length**0.5)
    model = UNet2DConditionModel(
        block_out_channels=(160, 320),
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        layers_per_block=1,
        cross_attention_dim=768,
        attention_head_dim=4,  # the number of heads
    )
    forward = _inference(model, torch.randn(batch, 4, side, side), 10, torch.randn(batch, 77, 768))
    return lambda: forward()[0]


def transformer_encoder(batch: int, length: int) -> Forward:
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return _inference(torch.nn.TransformerEncoder(layer, 6), torch.randn(batch, length, 512))


def paddle_encoder(batch: int, length: int) -> Forward:
    threads = framework.get_num_threads()  # before Paddle's import sets OMP_NUM_THREADS to 1
    import paddle

    paddle.framework.core.set_num_threads(threads)
    paddle.seed(0)
    model = paddle.nn.TransformerEncoder(paddle.nn.TransformerEncoderLayer(512, 8, 2048), 6)
    model.eval()
    source = paddle.randn([batch, length, 512])
    return paddle.no_grad()(lambda: model(source))


@dataclass(frozen=True)
class Switched(Setting):
    build: Callable[[int, int], Forward]  # from the batch and the length
    batch: int
    length: int

    def __str__(self) -> str:
        return f"{self.batch} x {self.length} tokens"

    def race(self) -> Race:
        torch.manual_seed(0)
        forward = self.build(self.batch, self.length)

        def switched(function: Callable[[], Any]) -> Any:
            with framework.accelerate():
                return function()

        def read(out: Any) -> list[Any]:
            return [to_host(out)]

        # Turning the switch on and off is no part of a call's time.
        ours = Contender(
            lambda: switched(forward), read, lambda: switched(lambda: timing.turn(forward))
        )
        return self.race_of(ours, {"switch off": Contender(forward, read)})


def rows() -> Iterator[Row]:
    for name, build, short, long in (
        ("Whisper's encoder", whisper_encoder, (1, 16), (1, 1500)),
        ("ViT", vit, (1, 17), (1, 1025)),
        ("diffusion UNet", unet, (1, 64), (1, 1024)),
        ("nn.TransformerEncoder", transformer_encoder, (1, 8), (1, 1024)),
        ("Paddle's nn.TransformerEncoder", paddle_encoder, (1, 8), (1, 1024)),
    ):
        yield Row(f"{name}, short", Switched(build, *short), TARGET)
        yield Row(f"{name}, long", Switched(build, *long), TARGET)
