"""Suites of whole Hugging Face models, with random weights in bf16."""

from __future__ import annotations

import ast
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rockwise.base.errors import ArgumentError
from rockwise.tuning.suite_files import Column, SuiteFormat, one_of, positive_integer

_JOBS = "forward", "train", "prefill", "decode", "padded", "varying"
_JOBS_ON_IMAGES = _JOBS[:2]


@dataclass(frozen=True)
class ModelProblem:
    name: str
    group: str
    model: str  # A class of `transformers`.
    job: str
    batch: int
    length: int  # Of a sequence, or of an image's side.
    settings: dict[str, Any]  # For its config.

    def model_class(self) -> Any:
        try:
            import transformers
        except ImportError as error:
            raise ArgumentError(f"timing whole models needs the package transformers ({error})") from None
        found: Any = getattr(transformers, self.model, None)
        if transformers.PreTrainedModel not in getattr(found, "__mro__", ())[1:]:
            raise ArgumentError(f"{self.name}: transformers has no model named {self.model}")
        config = found.config_class()
        if unknown := [name for name in self.settings if not hasattr(config, name)]:
            raise ArgumentError(f"{self.name}: the config of {self.model} has no setting '{unknown[0]}'")
        if _takes_images(found) and self.job not in _JOBS_ON_IMAGES:
            raise ArgumentError(f"{self.name}: {self.model} takes images, so its job is {' or '.join(_JOBS_ON_IMAGES)}")
        return found


class ModelJob:
    """A model with its inputs. They are the same in every process."""

    def __init__(self, problem: ModelProblem, torch: Any, device: str) -> None:
        self._problem, self._torch, model_class = problem, torch, problem.model_class()
        torch.manual_seed(0)
        with torch.device(device):
            config = model_class.config_class(**problem.settings)
            self.model = model_class._from_config(config, dtype=torch.bfloat16).eval()
            self._inputs = self._images() if _takes_images(model_class) else self._tokens()

    def step_of(self, forward: Any) -> Callable[[], Any]:
        """It gives the model's first result, or in training the gradient of a weight."""
        torch, job, lengths = self._torch, self._problem.job, random.Random(0)
        inputs = self._after_prefill() if job == "decode" else self._inputs
        weight = next(x for x in self.model.parameters() if x.ndim == 2)

        def train() -> Any:
            self.model.zero_grad()
            forward(**inputs).loss.backward()
            return weight.grad

        @torch.no_grad()
        def infer() -> Any:
            if job != "varying":
                return forward(**inputs)[0]
            length = lengths.randrange(self._shortest, self._problem.length)
            return forward(input_ids=inputs["input_ids"][:, :length].contiguous())[0]

        return train if job == "train" else infer

    @property
    def _shortest(self) -> int:
        return self._problem.length // 4 or 1

    def _tokens(self) -> dict[str, Any]:
        torch, (batch, length) = self._torch, (self._problem.batch, self._problem.length)
        tokens = torch.randint(self.model.config.vocab_size, (batch, length))
        match self._problem.job:
            case "train":
                return {"input_ids": tokens, "labels": tokens, "use_cache": False}
            case "prefill":
                return {"input_ids": tokens, "logits_to_keep": 1, "use_cache": False}
            case "padded":
                lengths = torch.randint(self._shortest, length + 1, (batch, 1))
                return {"input_ids": tokens, "attention_mask": (torch.arange(length) < lengths).long()}
        return {"input_ids": tokens}

    def _images(self) -> dict[str, Any]:
        torch, batch, side = self._torch, self._problem.batch, self._problem.length
        pixels = torch.randn(batch, side, side, 3, dtype=torch.bfloat16).permute(0, 3, 1, 2)
        self.model.to(memory_format=torch.channels_last)
        self._calibrate_batch_norms(pixels)
        if self._problem.job == "train":
            return {"pixel_values": pixels, "labels": torch.randint(self.model.config.num_labels, (batch,))}
        return {"pixel_values": pixels}

    def _calibrate_batch_norms(self, pixels: Any) -> None:
        """With their first statistics the activations would shrink to nothing, and any result would look right."""
        for norm in (x for x in self.model.modules() if isinstance(x, self._torch.nn.BatchNorm2d)):
            norm.training, norm.momentum = True, 1.0
        with self._torch.no_grad():
            self.model(pixel_values=pixels)
        self.model.eval()

    def _after_prefill(self) -> dict[str, Any]:
        from transformers import StaticCache

        tokens = self._inputs["input_ids"]
        cache = StaticCache(config=self.model.config, max_cache_len=max(2 * self._problem.length, 256))
        with self._torch.no_grad():
            self.model(input_ids=tokens, past_key_values=cache, logits_to_keep=1)
        return {"input_ids": tokens[:, -1:].contiguous(), "past_key_values": cache}


def _takes_images(model_class: Any) -> bool:
    return bool(model_class.main_input_name == "pixel_values")


def _settings(text: str) -> dict[str, Any]:
    """
    >>> _settings("n_layer=2 activation_function='relu'"), _settings("default")
    ({'n_layer': 2, 'activation_function': 'relu'}, {})
    """
    try:
        pairs = [] if text.lower() == "default" else [part.split("=") for part in text.split()]
        return {name: ast.literal_eval(value) for name, value in pairs}
    except (ValueError, SyntaxError):
        raise ValueError("is neither 'default' nor settings in Python's spelling, as in n_layer=2 n_head=4") from None


MODEL_SUITE = SuiteFormat(
    name="models",
    columns={
        "model": Column(str),
        "job": Column(one_of(*_JOBS)),
        **dict.fromkeys(("batch", "length"), Column(positive_integer)),
        "settings": Column(_settings, "default"),
    },
    problem=ModelProblem,
)
