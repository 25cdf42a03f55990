"""The models that `load` gives."""

from collections.abc import Sequence
from typing import Any

from ggnet import losses
from ggnet.base import checks, docstrings
from ggnet.graph import functions as f
from ggnet.graph.matrices import padded_batch
from ggnet.graph.tensor import Tensor
from ggnet.models.functional import Functional
from ggnet.networks.preprocessor import preprocessor_of
from ggnet.pretrained import generation
from ggnet.pretrained.tokens import IGNORED, Tokens, tokens_of

_LOSSES: dict[str, Any] = {
    **dict.fromkeys(("language", "steps", "classes"), lambda: losses.SparseCategoricalCrossentropy(from_logits=True)),
    "tags": lambda: losses.BinaryCrossentropy(from_logits=True),
    "numbers": losses.MeanSquaredError,
}


class Pretrained(Functional):
    """A functional model that brings its loss, the names of its classes and, for text, its tokenizer.

    `pretrained.load` makes one. It takes images as (n, height, width, 3) from 0 to 255, or a list of texts, of pairs of
    texts or of token ids.

    Args:
        inputs: As for `Model`.
        outputs: As for `Model`.
        task: What the head predicts, which sets the default loss: "language", "steps" (a class for each token),
            "classes", "tags" (several labels at once), "numbers" or None.
        **kwargs: As for `Model`.
    """

    def __init__(self, inputs: Any = None, outputs: Any = None, *, task: str | None = None, **kwargs: Any) -> None:
        super().__init__(inputs, outputs, **kwargs)
        self._task = checks.checked(type(self).__name__, "task", task, checks.one_of(None, *_LOSSES))

    def _other_arguments(self) -> dict[str, Any]:
        return {"arguments": {"task": self._task}}

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As for any model. The loss defaults to that of its head."""
        loss = _LOSSES[self._task]() if loss is None and self._task else loss
        is_padded = self._task in ("language", "steps") and type(loss) is losses.SparseCategoricalCrossentropy
        if is_padded and loss.ignore_class is None:
            loss = type(loss).from_config(loss.get_config() | {"ignore_class": IGNORED})
        super().compile(optimizer, loss, *args, **kwargs)

    @property
    def labels(self) -> list[str]:
        """The name of each of its logits, if they have names."""
        return list(getattr(preprocessor_of(self), "labels", ()))

    @property
    def tokenizer(self) -> Any:
        """Its `tokenizers.Tokenizer`, or None."""
        tokens = preprocessor_of(self)
        return tokens.tokenizer() if isinstance(tokens, Tokens) and tokens.definition else None


@docstrings.borrowing(Pretrained)
class LanguageModel(Pretrained):
    """A pretrained model that gives the logits of each next token. `fit` and `evaluate` need no targets.

    A row of its data is a text or token ids, which it learns whole; a list of chat messages, of which it learns the
    assistant's replies; or a dict of a "prompt" and a "completion", of which it learns the latter.

    Args:
        **kwargs: As for `Model`.
    """

    makes_targets = True

    def call(self, inputs: Any, mask: Any = None) -> Any:
        def real() -> Tensor | None:
            """The id of the padding may also end a turn. It is padding where no other follows."""
            places, tokens = f.arange(inputs.shape[1]), preprocessor_of(self)
            pad = getattr(tokens, "pad", None)
            return None if pad is None else f.less_equal(places, f.max(places * f.not_equal(inputs, pad), 1, True))

        with padded_batch(real):
            return super().call(inputs, mask)

    def generate(
        self,
        prompt: Any,
        max_tokens: int = 128,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | int | Sequence[str | int] = (),
    ) -> Any:
        """Continues a prompt, token by token.

        It ends before one of the model's own stop tokens, or at the context length. The checkpoint's settings for
        sampling are not used. The first call compiles.

        Args:
            prompt: A text, a list of chat messages such as `{"role": "user", "content": "Hi"}`, or token ids. Or a list
                of such prompts.
            max_tokens: The most new tokens.
            temperature: Divides the logits before each draw. 0 takes the likeliest token.
            top_p: Draws only among the fewest of the likeliest tokens that have this probability together.
            seed: Fixes the draws.
            stop: More texts or ids to end before, one or a list.

        Returns:
            The new text without the prompt, the reply to messages, or an array of the new ids. A list gives a list.
        """
        sampler = generation.Sampler(max_tokens, temperature, top_p, seed, stop)
        # Taken out while it runs, so that another thread makes its own.
        reader = vars(self).pop("_reader", None)
        reader = reader if reader and reader.is_current() else generation.Reader(self)
        try:
            return generation.generate(reader, tokens_of(self), prompt, sampler)
        finally:
            vars(self)["_reader"] = reader

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_reader"}
