"""The reference engines, which define the right ids.

An engine turns texts into ids, adds no special token, and may be called from many threads.
"""

import threading
from typing import Any, Protocol

import orjson
import tokenizers

from arrowpack.encode.bundle import Bundle
from arrowpack.errors import RecordError
from arrowpack.store.ragged import Ragged


class Engine(Protocol):
    name: str

    def encode(self, texts: list[str], parse_special: bool) -> Ragged: ...


class TokenizersEngine:
    """The `tokenizers` library, on the configuration that `AutoTokenizer` built."""

    name = f"reference (tokenizers {tokenizers.__version__})"

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._loaded: dict[bool, Any] = {}
        self._lock = threading.Lock()

    def backend(self, parse_special: bool) -> Any:
        """Return a `tokenizers.Tokenizer`. Each mode has its own, since the mode is state."""
        with self._lock:
            if parse_special not in self._loaded:
                spec = self._bundle.files["tokenizer.json"]
                if not parse_special and b'"Unigram"' in spec:
                    spec = _without_control_pieces(spec)
                backend = tokenizers.Tokenizer.from_buffer(spec)
                backend.encode_special_tokens = not parse_special
                self._loaded[parse_special] = backend
            return self._loaded[parse_special]

    def encode(self, texts: list[str], parse_special: bool) -> Ragged:
        encode = self.backend(parse_special).encode_batch_fast
        try:
            # A batch of one runs on the calling thread, so `workers` decides how many cores work.
            return Ragged.of([encode([text], add_special_tokens=False)[0].ids for text in texts])
        except Exception as error:  # the library raises a bare Exception
            raise RecordError(f"the tokenizer cannot encode this text ({error}).") from error


def _without_control_pieces(spec: bytes) -> bytes:
    """Rename a Unigram model's control pieces, which it would otherwise still find in text."""
    parsed = orjson.loads(spec)
    model = parsed["model"]
    if model.get("type") != "Unigram":
        return spec
    for token in parsed["added_tokens"]:
        number = token["id"]
        if token["special"] and number < len(model["vocab"]) and number != model["unk_id"]:
            token["content"] = model["vocab"][number][0] = f"\uffff {number} \uffff"
    return orjson.dumps(parsed)


class TransformersEngine:
    """`AutoTokenizer` itself, for tokenizers that are written in Python."""

    name = "reference (transformers)"

    def __init__(self, bundle: Bundle) -> None:
        self.auto = bundle.auto_tokenizer()
        self._lock = threading.Lock()

    def encode(self, texts: list[str], parse_special: bool) -> Ragged:
        options = {"add_special_tokens": False, "split_special_tokens": not parse_special}
        with self._lock:
            return Ragged.of([self.auto(t, verbose=False, **options)["input_ids"] for t in texts])
