"""Caches pass both ways between Python and fusel-distill."""

import pickle
from pathlib import Path

import pytest
import torch
import transformers as hf
from conftest import STORED, distill, log, prepare_here
from hf_support import VOCAB, tiny
from models import chat, read_documents, save_chat_tokenizer, write_lines
from torch.utils.data import DataLoader

import fusel.torch
from fusel.hf import CacheWriter, TeacherCache, head
from fusel.torch import Error, TopK, top_k


@pytest.fixture
def documents():
    tiny("qwen3").save_pretrained("teacher")
    tiny("qwen3", seed=1).save_pretrained("student")
    save_chat_tokenizer("teacher")
    turns = [chat(f"Line {i}", "page of the café " * (1 + i % 3)) for i in range(6)]
    write_lines("data.jsonl", [{"messages": messages} for messages in turns])
    prepare_here("--model teacher --data data.jsonl --out docs")
    return [(ids, ids.where(counted, -100)) for ids, counted in read_documents("docs")]


def teach(writer, teacher, documents, k=5):
    for ids, labels in documents:
        hidden = teacher.model(ids[None].to(teacher.device)).last_hidden_state[0]
        writer.add(ids, top_k(head(teacher, hidden), k), labels)


def test_both_writers_make_the_same_cache(documents):
    distill("cache --teacher teacher --tokens docs --top-k 5 --seq-len 128 --out theirs")
    with CacheWriter("ours", tiny("qwen3"), documents=True, shard_rows=60) as writer:
        teach(writer, tiny("qwen3"), documents)

    def in_order(cache):
        return sorted(cache, key=lambda item: item["input_ids"].tolist())

    ours, theirs = in_order(TeacherCache("ours")), in_order(TeacherCache("theirs"))
    assert len(ours) == 6
    for own, other in zip(ours, theirs, strict=True):
        # fusel-distill ends a document at its last counted token.
        own = {name: x[: len(other[name])] for name, x in own.items()}
        torch.testing.assert_close(own, other)


def test_a_family_that_fusel_cannot_run_teaches_it(documents, device):
    teacher, tokenizer = tiny("cohere", device), hf.AutoTokenizer.from_pretrained("teacher")
    with CacheWriter("cache", teacher, tokenizer, documents=True) as writer:
        teach(writer, teacher, documents[:3], k=5)
        teach(writer, teacher, documents[3:], k=3)
    distill("train --cache cache --student student --steps 1 --batch 1 --seq-len 512 --out out")
    assert hf.AutoTokenizer.from_pretrained("out").chat_template == tokenizer.chat_template

    cache = TeacherCache("cache")
    (batch,) = DataLoader(cache, 6, collate_fn=cache.collate)
    logits = tiny("qwen3", seed=1)(batch["input_ids"], batch["attention_mask"]).logits
    top = TopK(batch["ids"], batch["logprobs"], tail_logprob=batch["tail_logprob"])
    loss = fusel.torch.distill(logits, top, labels=batch["labels"], shift=True)
    assert loss.count == sum((labels >= 0).sum() for _, labels in documents)
    assert log("out", "soft") == pytest.approx([loss.value.item()], rel=1e-4)


def test_an_interrupted_cache_is_refused_until_it_is_resumed(documents):
    teacher = tiny("qwen3")
    with pytest.raises(KeyboardInterrupt), CacheWriter("cache", teacher, shard_rows=1) as writer:
        teach(writer, teacher, documents[:3])
        raise KeyboardInterrupt
    with pytest.raises(Error, match="shard-00002.* is missing"):
        TeacherCache("cache")
    with pytest.raises(Error, match="pass resume=True"):
        CacheWriter("cache", teacher)
    with pytest.raises(Error, match="another source"):
        CacheWriter("cache", tiny("phi"), resume=True)
    with CacheWriter("cache", teacher, resume=True) as writer:
        assert len(writer) == 2
        teach(writer, teacher, documents[2:])
    assert [x["labels"].tolist() for x in TeacherCache("cache")] == [
        labels.tolist() for _, labels in documents
    ]


@pytest.mark.parametrize(
    ("ids", "logprob", "cause"),
    [
        (torch.zeros(1, 4).long(), -1.0, "one sequence"),
        (torch.zeros(5).long(), -1.0, "there are 5 tokens"),
        (torch.full((4,), VOCAB), -1.0, "token 320 is outside"),
        (torch.zeros(4).long(), 3.0, "log-probability 3 is outside"),
    ],
)
def test_a_bad_sequence_is_refused(ids, logprob, cause):
    writer = CacheWriter("cache", tiny("qwen3"))
    with pytest.raises(Error, match=cause):
        writer.add(ids, TopK(torch.ones(4, 1).long(), torch.full((4, 1), logprob)))
    assert len(writer) == 0


def test_workers_read_long_sequences_after_this_process_has():
    """Copying these takes several threads, which a forked worker does not have."""
    tops = [top_k(torch.randn(2000, VOCAB), k) for k in (40, 30)]
    with CacheWriter(Path("cache"), tiny("qwen3"), shard_rows=1) as writer:
        for top in tops:
            writer.add(torch.arange(2000) % VOCAB, TopK(top.ids, top.logprobs))
    cache = TeacherCache("cache")
    assert torch.equal(pickle.loads(pickle.dumps(cache))[-1]["ids"], tops[1].ids)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    (batch,) = DataLoader(cache, 2, collate_fn=cache.collate, **options)
    assert torch.equal(batch["logprobs"][0], tops[0].logprobs)
    assert (batch["ids"][1, :, 30:] == -1).all()


def test_a_cache_of_the_first_release_is_a_data_set():
    cache = TeacherCache(STORED / "runs-v1/cache")
    assert len(list(cache)) == len(cache) > 1
    assert cache[0]["logprobs"].exp().sum(-1).max() <= 1
