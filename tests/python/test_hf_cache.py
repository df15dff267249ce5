"""Caches pass both ways between Python and fusel-distill."""

import pickle
from pathlib import Path

import pytest
import torch
import transformers as hf
from accelerate import cpu_offload
from conftest import STORED, distill, log, prepare_here
from hf_support import VOCAB, adapted, assert_close, gradients, tiny
from models import chat, read_documents, save_chat_tokenizer, write_lines
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch.utils.data import DataLoader

import fusel.torch
from fusel import _core
from fusel.hf import CacheWriter, TeacherCache, head, patch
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
        own = {name: x[: len(other[name])] if x.dim() else x for name, x in own.items()}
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


def test_only_the_same_teacher_resumes_a_cache(documents):
    tokenizer = hf.AutoTokenizer.from_pretrained("teacher")
    writer = CacheWriter("cache", tiny("qwen3"), tokenizer, shard_rows=1)
    teach(writer, tiny("qwen3"), documents[:2])
    del writer
    nudged, wider = tiny("qwen3"), hf.AutoTokenizer.from_pretrained("teacher")
    nudged.model.layers[0].mlp.up_proj.weight.data[7, 3] += 1e-3
    wider.add_tokens("<new>")
    for other in (
        (tiny("qwen3", seed=1), tokenizer),
        (nudged, tokenizer),
        (tiny("qwen3").bfloat16(), tokenizer),
        (tiny("qwen3", rms_norm_eps=0.1), tokenizer),
        (tiny("qwen3"), wider),
    ):
        with pytest.raises(Error, match="another source"):
            CacheWriter("cache", *other, resume=True)
    # It may come from another folder, and lie elsewhere.
    for same in (
        hf.AutoModelForCausalLM.from_pretrained("teacher"),
        cpu_offload(tiny("qwen3"), "cpu"),
    ):
        assert len(CacheWriter("cache", same, tokenizer, resume=True)) == 1


def rewrite_in_version_1(shard):
    with safe_open(shard, "pt") as file:
        metadata = file.metadata() | {"version": "1", "previous": ""}
    del metadata["fusel_checksum"]
    tensors = load_file(shard)
    rows = torch.cat([first + torch.arange(count) for first, count in tensors.pop("runs")])
    for name, blank in {"ids": -1, "logprobs": -torch.inf, "tail_logprob": 0}.items():
        every = tensors[name].new_full((len(tensors["tokens"]), *tensors[name].shape[1:]), blank)
        tensors[name] = every.index_copy(0, rows, tensors[name])
    shard.write_bytes(save(tensors, metadata))


def test_a_cache_without_a_hash_of_its_teacher_goes_on(documents):
    teacher = hf.AutoModelForCausalLM.from_pretrained("teacher")
    writer = CacheWriter("other", teacher)
    # Version 0.1 wrote this source.
    info = _core.CacheInfo(VOCAB, 1.0, "qwen3 'teacher' through fusel.hf", False)
    writer._writer = _core.CacheWriter("cache", info, 80, {})
    teach(writer, teacher, documents[:5])
    del writer
    for shard in Path("cache").glob("shard-*"):
        rewrite_in_version_1(shard)
    tiny("qwen3", seed=1).save_pretrained("retrained")
    impostor = hf.AutoModelForCausalLM.from_pretrained("retrained")
    impostor.name_or_path = "teacher"
    for other in (impostor, tiny("phi")):
        with pytest.raises(Error, match="another source"):
            CacheWriter("cache", other, resume=True)
    rounded = hf.AutoModelForCausalLM.from_pretrained("teacher").bfloat16()
    assert 0 < len(CacheWriter("cache", rounded, resume=True)) < 5
    with CacheWriter("cache", teacher, resume=True) as writer:
        teach(writer, teacher, documents[len(writer) :])
    assert [x["labels"].tolist() for x in TeacherCache("cache")] == [
        labels.tolist() for _, labels in documents
    ]


def test_a_cache_keeps_to_its_temperature():
    ids, logits = torch.arange(4), torch.randn(4, VOCAB)
    for folder, temperature in (("warm", 2), ("plain", 1)):
        with CacheWriter(folder, tiny("qwen3"), temperature=temperature) as writer:
            with pytest.raises(Error, match=f"cache has temperature {temperature}, but .* 0.5"):
                writer.add(ids, top_k(logits, 3, temperature=0.5))
            writer.add(ids, top_k(logits, 3, temperature=temperature))
    (warm,), (plain,) = TeacherCache("warm"), TeacherCache("plain")
    batch = TeacherCache.collate([warm, warm])
    assert batch["temperature"] == 2
    with pytest.raises(Error, match="one temperature"):
        TeacherCache.collate([warm, plain])
    with pytest.raises(Error, match="TopK has temperature 2, but the loss has 1"):
        patch(tiny("qwen3"), temperature=1)(**batch)


def cache_at(temperature, lengths):
    teacher = tiny("qwen3", seed=1)
    with CacheWriter("cache", teacher, temperature=temperature) as writer, torch.no_grad():
        for length in lengths:
            ids = torch.randint(VOCAB, (length,))
            writer.add(ids, top_k(teacher(ids[None]).logits[0], 5, temperature=temperature))
    return TeacherCache("cache")


def trainer_on(cache, model, device, collate=True, **fields):
    """One step of SGD on all four sequences, in two batches."""
    step = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    step |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": device == "cpu"}
    args = hf.TrainingArguments("out", **step | fields)
    return hf.Trainer(model, args, cache.collate if collate else None, cache, cache)


@pytest.mark.usefixtures("one_gpu")
@pytest.mark.parametrize(
    ("new_model", "options", "fields"),
    [
        (tiny, {}, {}),
        (tiny, {}, {"remove_unused_columns": False}),
        (tiny, {}, {"collate": False}),
        (tiny, {"divergence": "jsd", "hard_weight": 0.5}, {}),
        (lambda *given: adapted(tiny(*given)), {}, {}),
    ],
)
def test_trainer_distils_a_patched_model_from_a_cache(new_model, options, fields, device):
    cache = cache_at(0.7, [9, 4, 6, 7] if fields.get("collate", True) else [6] * 4)
    batch = {name: x.to(device) for name, x in cache.collate(list(cache)).items()}
    stock = new_model("granite", device)
    logits = stock(batch["input_ids"], batch["attention_mask"]).logits
    top = TopK(batch["ids"], batch["logprobs"], "bucket", batch["tail_logprob"])
    rows = {"labels": batch["labels"], "shift": True, "temperature": 0.7}
    loss = fusel.torch.distill(logits, top, **rows, **options).value
    loss.backward()

    model = patch(new_model("granite", device), **options)
    trainer = trainer_on(cache, model, device, **fields)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-4)
    steps = {
        name: stock.get_parameter(name) - model.get_parameter(name) for name in gradients(stock)
    }
    assert_close(steps, gradients(stock), 1e-4)


def test_a_patched_model_learns_from_samples_as_fusel_distill_does():
    for seed, folder in enumerate(("student", "teacher")):
        tiny("qwen3", seed=seed).save_pretrained(folder)
    torch.randint(VOCAB, (40,)).numpy().astype("uint16").tofile("tokens")
    distill("cache --teacher teacher --tokens tokens --seq-len 16 --out cache")
    distill("train --cache cache --student student --batch 3 --steps 1 --out run")
    batch = TeacherCache.collate(list(TeacherCache("cache")))
    assert batch["samples"].shape == (3, 16, 32)
    found = patch(tiny("qwen3", seed=0))(**batch).loss.item()
    assert found == pytest.approx(log("run", "loss")[0], rel=1e-5)


@pytest.mark.usefixtures("one_gpu")
def test_trainer_never_passes_over_a_cache_in_silence():
    cache = cache_at(1, [5] * 4)
    with pytest.raises(Error, match=r"fusel.hf.patch\(\)"):
        trainer_on(cache, tiny("qwen3"), "cpu").train()
    with pytest.raises(Error, match="label_smoothing_factor"):
        trainer_on(cache, patch(tiny("qwen3")), "cpu", label_smoothing_factor=0.1).train()
    ids = cache[0]["input_ids"][None]
    with pytest.raises(Error, match="the batch has no logprobs"):
        patch(tiny("qwen3"), divergence="jsd")(ids, labels=ids)
    with pytest.raises(TypeError, match="divergance"):
        patch(tiny("qwen3"), divergance="jsd")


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
