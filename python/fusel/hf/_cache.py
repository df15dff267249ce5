"""The teacher caches of fusel-distill, through the same reader and writer."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from fusel import _core
from fusel.torch import Error, TopK

IGNORED = -100
#: What fills each field where a sequence is shorter than its batch, or the teacher says nothing.
PADDING = {
    "input_ids": 0,
    "attention_mask": 0,
    "labels": IGNORED,
    "ids": -1,
    "logprobs": -torch.inf,
    "tail_logprob": 0.0,
    "samples": -1,
}
#: Loading or saving a model may change these fields of its config, and they change no logit.
INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


def essential(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(key): essential(x) for key, x in config.items() if key not in INCIDENTAL}


def plain_parts(x: Any) -> Iterator[Tensor]:
    """A sharded or quantized tensor holds its values in others."""
    if hasattr(x, "__tensor_flatten__"):
        for name in x.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(x, name))
    elif isinstance(x, Tensor):
        yield x.detach()


def weights(model: torch.nn.Module) -> Iterator[Tensor]:
    """Buffers are left out, since the config gives them, and dynamic RoPE changes its own."""
    for module in model.modules():
        loaded: Any = nullcontext()
        if any(x.is_meta for x in module.parameters(recurse=False)):
            from accelerate.utils import align_module_device

            loaded = align_module_device(module, "cpu")  # Accelerate has offloaded them.
        with loaded:
            for parameter in module.parameters(recurse=False):
                yield from plain_parts(parameter)


def fingerprint(teacher: Any, tokenizer: Any) -> str:
    """A cache knows its teacher by this hash of all that decides what it says."""
    described = essential(teacher.config.to_dict()), tokenizer and tokenizer.get_vocab()
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    for x in weights(teacher):
        digest.update(x.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def wrote_cache(teacher: Any, folder: str | PathLike[str], temperature: float) -> bool:
    """Whether the teacher repeats the first log-probabilities in a cache, up to bf16's noise."""
    from safetensors.torch import load_file

    shard = load_file(Path(folder, "shard-00000.safetensors"))
    used = (shard["ids"] >= 0) & shard["logprobs"].isfinite()
    if not used.any():
        return True
    rows = used.any(1).nonzero()[:64, 0]
    after = torch.searchsorted(shard["offsets"], rows[0], right=True)
    start, end = shard["offsets"][after - 1], shard["offsets"][after]
    rows = rows[rows < end]
    tokens = shard["tokens"][None, start : rows[-1] + 1].long().to(teacher.device)
    with torch.no_grad():
        logits = teacher(tokens).logits[0, rows - start].float().cpu()
    ids = shard["ids"][rows].long().clamp(0, logits.shape[1] - 1)
    error = (logits / temperature).log_softmax(1).gather(1, ids) - shard["logprobs"][rows]
    return bool(error[used[rows]].abs().mean() * temperature < 0.15)


def one_temperature(given: Tensor | float) -> float:
    """A collator may have kept that of each sequence."""
    found: list[float] = torch.as_tensor(given, dtype=torch.float64).unique().tolist()
    if len(found) != 1:
        raise Error(f"a batch must have one temperature, but its caches have {found}")
    return found[0]


class CacheWriter:
    """Writes a cache that `fusel-distill train --cache` reads. Leaving a `with` block finishes it.

    Args:
        teacher: The `transformers` model. Its vocabulary and its stop tokens go into the cache.
        tokenizer: It goes into the cache too, and from there to the student.
        temperature: The one that `top_k` is given. A TopK of another is refused.
        documents: Whether the sequences stand alone, so that several may be packed into a row.
        resume: Takes up an interrupted cache of the same weights, config and tokenizer. Skip the
            len() sequences that it has already.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        teacher: Any,
        tokenizer: Any = None,
        *,
        temperature: float = 1.0,
        documents: bool = False,
        resume: bool = False,
        shard_rows: int = 1 << 16,
    ) -> None:
        begun = _core.cache_info(folder)
        if begun and not resume:
            raise Error(f"{folder}: it holds a cache; pass resume=True, or choose another folder")
        with tempfile.TemporaryDirectory() as scratch:
            for part in (teacher.config, getattr(teacher, "generation_config", None), tokenizer):
                if part is not None:
                    part.save_pretrained(scratch)
            saved = (path for path in Path(scratch).rglob("*") if path.is_file())
            files = {str(path.relative_to(scratch)): path.read_bytes() for path in saved}
        digest = fingerprint(teacher, tokenizer)
        source = f"{teacher.config.model_type} through fusel.hf, sha256:{digest}"
        # A cache that version 0.1 began has the teacher's name in place of a hash, and keeps it.
        named = f"{teacher.config.model_type} {teacher.name_or_path!r} through fusel.hf"
        if begun and begun.source == named and wrote_cache(teacher, folder, begun.temperature):
            source = named
        vocab_size = teacher.config.get_text_config().vocab_size
        info = _core.CacheInfo(vocab_size, temperature, source, documents)
        self._writer = _core.CacheWriter(folder, info, shard_rows, files)

    def __len__(self) -> int:
        return self._writer.size()

    def add(self, input_ids: Tensor, teacher: TopK, labels: Tensor | None = None) -> None:
        """Adds one sequence [L], without padding. Row t of `teacher` is of token t + 1.

        A token whose label is -100 is not taught.
        """
        if input_ids.dim() != 1 or (labels is not None and labels.shape != input_ids.shape):
            raise Error("CacheWriter.add: input_ids and labels must be one sequence, of shape [L]")
        if teacher.ids.shape[:-1] != input_ids.shape:
            shapes = f"{list(teacher.ids.shape)}, but there are {len(input_ids)} tokens"
            raise Error(f"CacheWriter.add: the teacher's ids have shape {shapes}")
        ids, logprobs = teacher.ids.cpu(), teacher.logprobs.cpu()
        tail = None if teacher.tail_logprob is None else teacher.tail_logprob.cpu()
        if labels is not None:
            untaught = pad(labels.cpu()[1:] == IGNORED, (0, 1), value=True)
            ids = ids.masked_fill(untaught[:, None], PADDING["ids"])
            logprobs = logprobs.masked_fill(untaught[:, None], PADDING["logprobs"])
            tail = None if tail is None else tail.masked_fill(untaught, PADDING["tail_logprob"])
        self._writer.add(input_ids.cpu(), ids, logprobs, tail, teacher.temperature)

    def finish(self) -> None:
        """Until this is called, the cache cannot be read."""
        self._writer.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.finish()
        else:
            del self._writer  # That unlocks the folder, though a traceback may still hold self.


class TeacherCache(Dataset[dict[str, Tensor]]):
    """A cache's sequences. Opening it reads it once, to verify its checksums.

    An item has `input_ids`, `attention_mask` and `labels` [L] as `transformers` takes them, so a
    loss needs shift=True. `ids` and `logprobs` [L, K], `tail_logprob` [L] and `samples` [L, M] if
    the cache has them, and `temperature` [] make a TopK, which a patched model distils from.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._cache = _core.TeacherCache(self.folder)
        info = self._cache.info()
        self.vocab_size, self.temperature = info.vocab_size, info.temperature

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        return type(self), (self.folder,)  # A DataLoader's worker opens the folder anew.

    def __len__(self) -> int:
        return self._cache.size()

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        tokens, ids, logprobs, tail, samples = self._cache.read(range(len(self))[index])
        tokens = tokens.long()
        taught = torch.zeros_like(tokens, dtype=torch.bool)
        taught[1:] = (ids[:-1] >= 0).any(-1)
        labels = tokens.masked_fill(~taught, IGNORED)
        values = tokens, torch.ones_like(tokens), labels, ids.long(), logprobs, tail, samples
        item = {name: x for name, x in zip(PADDING, values, strict=True) if x is not None}
        return item | {"temperature": torch.tensor(self.temperature, dtype=torch.float64)}

    @staticmethod
    def collate(items: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """A DataLoader's collate_fn. It pads on the right, to the longest L and the largest K."""
        if "logprobs" not in items[0]:
            raise Error(
                "TeacherCache.collate: the items have lost their logprobs; Trainer drops them "
                "unless the model has been through fusel.hf.patch()"
            )

        def padded(name: str) -> Tensor:
            rows, value = [item[name] for item in items], PADDING[name]
            if rows[0].dim() == 2:
                k = max(x.shape[1] for x in rows)
                rows = [pad(x, (0, k - x.shape[1]), value=value) for x in rows]
            return pad_sequence(rows, True, value)

        batch = {name: padded(name) for name in PADDING if name in items[0]}
        if "temperature" in items[0]:
            one_temperature(torch.stack([item["temperature"] for item in items]))
            batch["temperature"] = items[0]["temperature"]
        return batch
