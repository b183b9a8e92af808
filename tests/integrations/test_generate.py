"""`track_generate` on real models, held against the simulated GPU's true energy."""

import copy
import pickle
import threading

import pytest
import torch
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from prometheus_client import CollectorRegistry
from pytest import approx
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationMixin,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    StoppingCriteriaList,
    TextIteratorStreamer,
    pipeline,
)

import rig
from energy_tracking import autolog, current_call, flush, snapshot, track_energy
from energy_tracking.asgi import EnergyMiddleware
from energy_tracking.integrations.generation import hooks
from energy_tracking.prometheus import EnergyCollector
from energy_tracking.report.run import run_report
from energy_tracking.transformers import EnergyCallback, track_generate
from generating import DECODE_W, EOS, PASS_S, PREFILL_W, PROMPT_TOKEN_S, Truth, prompts, tiny_gpt2, tiny_t5, written
from programs import run_in_threads
from sharers import NEIGHBOUR
from support import energy_warnings, skip_unless_downloadable

TEN = {"max_new_tokens": 10, "min_new_tokens": 10}


@pytest.fixture(autouse=True)
def no_model_is_left_tracked():
    yield
    hooks._by_model.clear()
    hooks.track_all(None)


@pytest.fixture
def model(cuda):
    return track_generate(tiny_gpt2(), trackers=[])


@pytest.fixture
def truth(model, board):
    return Truth(model, board)


class Digits:
    """All that a streamer needs of a tokenizer."""

    def decode(self, ids, **_):
        return "".join(f"{each} " for each in ids)


def counts(record):
    return record["tokens"]["prompt_tokens"], record["tokens"]["output_tokens"]


def assert_true(record, truth, prompt_tokens, output_tokens):
    tokens, (prompt_j, output_j) = record["tokens"], truth.joules()
    assert counts(record) == (prompt_tokens, output_tokens)
    for kind, true_mj in (("prompt", 1000 * prompt_j / prompt_tokens), ("output", 1000 * output_j / output_tokens)):
        print(f"{kind}: {tokens[f'{kind}_mj_per_token'] / true_mj - 1:+.2%}")
        assert tokens[f"{kind}_mj_per_token"] == approx(true_mj, rel=0.03)
        assert tokens[f"{kind}_mj_per_token"] == approx(true_mj, abs=tokens[f"{kind}_margin_mj"])
    assert tokens["energy_j"] == approx(record["tasks"]["generate"]["energy_j"], rel=0.001)


MODES = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "several samples": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
}


@pytest.mark.parametrize("make", [tiny_gpt2, tiny_t5])
@pytest.mark.parametrize("mode", MODES)
def test_counts_are_exact_outputs_unchanged_and_figures_true(make, mode, cuda, board, recwarn):
    model, plain = track_generate(make(), trackers=[]), make()
    truth, prompt_tokens, output_tokens, sequences = Truth(model, board), 0, 0, 0
    settings = MODES[mode] | {"max_new_tokens": 20, "min_new_tokens": 8}
    for call in range(12):
        batch = prompts(20 + 3 * call, 9, 31)
        torch.manual_seed(call)
        output = truth.generate(model.generate, **batch, **settings)
        if call < 2:
            torch.manual_seed(call)
            assert torch.equal(output, plain.generate(**batch, **settings))
        prompt_tokens, sequences = prompt_tokens + 60 + 3 * call, sequences + len(output)
        output_tokens += written(output[:, 1 if make is tiny_t5 else batch["input_ids"].shape[1] :])
    record = flush()
    assert_true(record, truth, prompt_tokens, output_tokens)
    means = [record["tokens"][f"mean_{name}"] for name in ("batch_size", "prompt_length", "output_length")]
    assert means == approx([sequences / 12, prompt_tokens / 36, output_tokens / sequences])
    places = {name: (each["parent"], each["invocations"]) for name, each in record["tasks"].items()}
    assert places == {"generate": (None, 12), "prefill": ("generate", 12), "decode": ("generate", 12)}
    assert (record["task"], record["quality"], energy_warnings(recwarn)) == ("generate", "ok", [])


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_a_pretrained_model_in_every_mode(name, cuda, board):
    skip_unless_downloadable(name)
    is_t5 = "t5" in name
    model = (AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM).from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right" if is_t5 else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    truth, eos = Truth(track_generate(model, trackers=[]), board), tokenizer.eos_token_id
    texts = ["translate English to German: Thank you.", "summarize: " + "The cat sat on the mat all day long. " * 4]
    batch, one = tokenizer(texts, padding=True, return_tensors="pt"), tokenizer(texts[1], return_tensors="pt")
    torch.manual_seed(0)
    counted = []

    def call(inputs, **settings):
        output = truth.generate(model.generate, **inputs, **settings, max_new_tokens=12)
        start = 1 if is_t5 else inputs["input_ids"].shape[1]
        counted.append((int(inputs["attention_mask"].sum()), written(output[:, start:], eos)))

    def stream():
        streamer = TextIteratorStreamer(tokenizer, timeout=60)
        (thread := threading.Thread(target=call, args=[one], kwargs={"streamer": streamer})).start()
        assert "".join(streamer)
        thread.join()

    def pipe():
        generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
        [reply] = truth.generate(generator, texts[1], max_new_tokens=12, return_tensors=True)
        width = one["input_ids"].shape[1]
        counted.append((width, len(reply["generated_token_ids"]) - width))

    steps = [lambda each=each: call(batch, **each) for each in MODES.values()] + [stream] + [pipe] * (not is_t5)
    for step in steps:
        step()
        rig.sleep(1.07)
        assert counts(snapshot()) == tuple(map(sum, zip(*counted, strict=True)))
    assert_true(flush(), truth, *map(sum, zip(*counted, strict=True)))


@pytest.mark.parametrize("eos", [EOS, None])
def test_a_sequence_that_the_users_own_criterion_ends_is_counted_no_further(model, eos):
    def stops(ids, scores, **_):
        return torch.tensor([3, 7]) == ids.shape[1] - 5

    own = StoppingCriteriaList([stops])
    model.generate(**prompts(5, 5), **TEN, stopping_criteria=own, eos_token_id=eos, pad_token_id=EOS)
    assert (counts(flush()), own) == ((10, 10), [stops])


def test_beams_that_the_users_own_criterion_ends_are_counted_without_their_padding(model):
    def stops_the_first_prompt(ids, scores, **_):
        return (torch.arange(len(ids)) < len(ids) // 2) & (ids.shape[1] >= 8)

    settings = {"num_beams": 2, "pad_token_id": 11, "suppress_tokens": [11]}
    model.generate(**prompts(5, 5), **TEN, **settings, stopping_criteria=[stops_the_first_prompt])
    assert counts(flush()) == (10, 13)


def test_with_no_text_prompt_only_output_tokens_have_a_figure(model, truth):
    truth.generate(model.generate, **TEN)
    tokens = flush()["tokens"]
    assert (tokens["prompt_tokens"], tokens["prompt_mj_per_token"], tokens["output_tokens"]) == (None, None, 10)
    assert tokens["output_mj_per_token"] == approx(100 * truth.joules()[1], abs=tokens["output_margin_mj"])


def test_a_prompt_is_counted_however_it_is_given(model):
    batch = prompts(9, 4)
    embeddings = model.get_input_embeddings()(batch["input_ids"])
    model.generate(batch["input_ids"], **TEN)  # its padding is known by its token
    model.generate(inputs_embeds=embeddings, attention_mask=batch["attention_mask"], **TEN)
    model.generate(**batch, **TEN, prefill_chunk_size=4, return_dict_in_generate=True)
    model.generate(**batch, **TEN, use_cache=False)
    assert counts(flush()) == (4 * 13, 4 * 20)


def test_what_a_cache_holds_is_counted_apart(model):
    first = model.generate(**prompts(9), **TEN, return_dict_in_generate=True)
    cache = {name: first[name] for name in first if name != "sequences"}  # whose name depends on the version
    model.generate(torch.cat([first.sequences, prompts(5)["input_ids"]], 1), **cache, **TEN, pad_token_id=EOS)
    tokens = flush()["tokens"]
    assert (tokens["prompt_tokens"], tokens["cached_prompt_tokens"], tokens["mean_prompt_length"]) == (15, 18, 16.5)


def test_a_way_of_decoding_of_the_users_own_has_counts_and_no_split(model):
    model.generate(**prompts(4, 4), custom_generate=lambda model, ids, **_: torch.cat([ids, ids], 1))
    record = flush()
    assert (counts(record), record["tokens"]["output_mj_per_token"], list(record["tasks"])) == (
        (8, 8),
        None,
        ["generate"],
    )


@pytest.mark.parametrize("way", ["assistant_model", "prompt_lookup_num_tokens"])
def test_an_assisted_call_has_exact_counts_and_no_split(model, truth, way):
    helper = track_generate(tiny_gpt2(seed=1), trackers=[]) if way == "assistant_model" else 3
    output = model.generate(**prompts(30), max_new_tokens=25, **{way: helper})
    model.generate(**prompts(12), **TEN)
    record = flush()
    tokens, generate = record["tokens"], record["tasks"]["generate"]
    assert (counts(record), generate["invocations"]) == ((42, written(output[:, 30:]) + 10), 2)
    assert (tokens["prompt_mj_per_token"], tokens["output_mj_per_token"]) == (None, None)
    assert tokens["with_prefill_mj_per_token"] == approx(1000 * generate["energy_j"] / tokens["output_tokens"])
    assert "per output token, prefill included" in str(record)
    assert "assistant model" in str(record)


def test_no_token_waits_for_the_gpu(model, board, monkeypatch):
    def reads(generate, tokens):
        with torch.profiler.profile() as profile:
            generate(**prompts(5, 3), min_new_tokens=tokens, max_new_tokens=tokens)
        return sum(each.name == "aten::item" for each in profile.events())

    plain = tiny_gpt2()
    assert reads(model.generate, 30) - reads(plain.generate, 30) == reads(model.generate, 3) - reads(plain.generate, 3)
    model.register_forward_pre_hook(lambda *_: board.launch(100, 0.01) and None)
    started_s = rig.now()
    model.generate(**prompts(5), **TEN)
    assert rig.now() - started_s < 0.01 < 0.09 < board.free_at() - started_s


def test_a_call_that_raises_keeps_its_energy_and_the_tokens_that_it_wrote(model, truth):
    def fails(ids, scores):
        return scores if ids.shape[1] < 24 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        model.generate(**prompts(20), **TEN, logits_processor=[fails])
    with pytest.raises(ValueError, match="no_such_option"):
        model.generate(**prompts(20), no_such_option=1)
    model.generate(**prompts(20), **TEN)
    record = flush()
    assert (counts(record), record["tasks"]["generate"]["invocations"]) == ((40, 14), 3)
    assert record["tokens"]["output_mj_per_token"]


def test_a_tracked_model_can_be_copied_and_others_are_left_alone(model):
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), tiny_gpt2()):
        other.generate(**prompts(5), **TEN)
    track_generate(torch.nn.Sequential(model), trackers=[])  # again, and through a wrapper
    model.generate(**prompts(7), **TEN)
    assert counts(flush()) == (7, 10)


def test_what_cannot_be_tracked_is_refused_and_nothing_is_tracked_when_disabled(model, monkeypatch):
    with pytest.raises(TypeError, match="A Linear has no `generate`"):
        track_generate(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="counts the tokens itself"):
        track_generate(model, samples=4)
    monkeypatch.setenv("ENERGY_TRACKING_DISABLED", "1")
    assert model.generate(**prompts(5), **TEN).shape == (1, 15)
    assert "tokens" not in flush()


def test_with_no_sensor_there_are_counts_and_no_energy(recwarn):
    model = track_generate(tiny_gpt2(), trackers=[])
    model.generate(**prompts(5), **TEN)
    record = flush()
    assert (counts(record), record["tokens"]["energy_j"], record["tokens"]["output_margin_mj"]) == ((5, 10), None, None)


def test_every_view_shows_the_same_figures(cuda, board, store):
    truth, registry = Truth(model := track_generate(tiny_gpt2()), board), CollectorRegistry()
    registry.register(EnergyCollector())
    for length in range(30, 40):
        truth.generate(model.generate, **prompts(length, 20), **TEN)
    record = flush()
    tokens, metrics, page = record["tokens"], store.only_run().data.metrics, run_report("run", record, None, {})
    samples = [sample for family in registry.collect() for sample in family.samples if "kind" in sample.labels]
    scraped = {(each.name, each.labels["kind"]): each.value for each in samples}
    for kind in ("prompt", "output"):
        each_mj, count = tokens[f"{kind}_mj_per_token"], tokens[f"{kind}_tokens"]
        assert (metrics[f"energy/{kind}_mj_per_token"], metrics[f"energy/{kind}_tokens"]) == (
            approx(each_mj, rel=1e-4),
            count,
        )
        assert scraped["energy_tokens_total", kind] == count
        assert 1000 * scraped["energy_token_joules_total", kind] / count == approx(each_mj, rel=1e-3)
        assert snapshot()["tokens"][f"{kind}_mj_per_token"] == approx(each_mj, rel=1e-3)
        assert f"mJ per {kind} token" in str(record)
        assert f"each {kind} token" in page
    line = "545 prompt tokens and 200 output tokens. Mean batch size 2.0, prompt length 27.2, output length 10.0."
    assert line in str(record)
    assert line in page
    assert (store.record()["tokens"], metrics["energy_prefill/invocations"]) == (tokens, 10)


def test_a_function_of_the_same_name_stays_apart_and_gives_it_its_run(cuda, store):
    model = track_generate(tiny_gpt2())

    @track_energy(name="generate", trackers=[])
    def generate():
        return model.generate(**prompts(5), **TEN)

    generate()
    record = flush()
    assert (counts(record), store.runs()) == ((5, 10), [])
    assert {name: each["invocations"] for name, each in record["tasks"].items()} == dict.fromkeys(
        ["generate", "transformers.generate", "prefill", "decode"], 1
    )


def test_a_users_own_tasks_of_those_names_make_no_block(board):
    with track_energy(name="generate", samples=3, trackers=[]), track_energy(name="decode", samples=3, trackers=[]):
        board.run(100, 0.5)
    assert "tokens" not in flush()


def test_a_flush_in_the_midst_of_a_call_loses_and_repeats_nothing(model, truth):
    def flushes(ids, scores, **_):
        if ids.shape[1] == 45:
            (thread := threading.Thread(target=flush)).start()
            thread.join()
        return torch.zeros(len(ids), dtype=torch.bool)

    for length in (30, 40, 50, 43):
        truth.generate(model.generate, **prompts(length), **TEN, stopping_criteria=[flushes])
    record = flush()
    assert len(record["segments"]) > 1
    assert (counts(record), record["tokens"]["mean_output_length"]) == ((163, 40), 10)
    assert record["tokens"]["energy_j"] == approx(record["tasks"]["generate"]["energy_j"], rel=0.001)
    flush(reset=True)
    model.generate(**prompts(4, 2), **TEN)
    assert (counts(record := flush()), record["tokens"]["mean_batch_size"]) == ((6, 20), 2)


def test_threads_that_generate_at_once_share_the_energy_and_keep_their_counts(model, truth, board, clock):
    def client(length):
        for _ in range(8):
            truth.generate(model.generate, **prompts(length), **TEN)

    model.generate(**prompts(10), **TEN)
    flush(reset=True)
    started_s = rig.now()
    run_in_threads(clock, *(lambda length=length: client(length) for length in (20, 45, 70)))
    whole_j = board.joules(started_s, board.free_at()).total
    record = flush()
    assert counts(record) == (8 * 135, 240)
    assert (record["tokens"]["energy_j"], record["spoiled"]) == (approx(record["total_j"], rel=0.01), False)
    assert record["tokens"]["energy_j"] <= 1.01 * whole_j
    true_mj = 1000 * (PREFILL_W + board["idle_w"]) * PROMPT_TOKEN_S
    assert record["tokens"]["prompt_mj_per_token"] == approx(true_mj, abs=record["tokens"]["prompt_margin_mj"])
    assert "tasks_overlap" in record["flags"]


def test_on_a_shared_gpu_the_tokens_have_the_jobs_share(clock, monkeypatch):
    gpu = rig.add_board("h100-real")
    rig.stand_in_for_cuda(patch=monkeypatch.setattr)
    gpu.add_process(NEIGHBOUR, 2**30)
    truth = Truth(model := track_generate(tiny_gpt2(), trackers=[]), gpu)
    model.generate(**prompts(10), **TEN)

    def neighbour():
        for _ in range(900):
            gpu.run_as(NEIGHBOUR, DECODE_W, PASS_S)

    def job():
        for length in range(20, 70):
            truth.generate(model.generate, **prompts(length), **TEN)

    run_in_threads(clock, job, neighbour)
    record = flush()
    tokens = record["tokens"]
    assert "share_estimated" in record["flags"]
    assert tokens["energy_j"] == approx(record["total_j"], rel=0.02)
    assert tokens["energy_j"] < 0.9 * record["whole_gpu_j"]
    true_mj = 1000 * (PREFILL_W + record["tasks"]["prefill"]["idle_w"]) * PROMPT_TOKEN_S
    assert tokens["prompt_mj_per_token"] == approx(true_mj, abs=tokens["prompt_margin_mj"])


@pytest.mark.parametrize("trackers", [None, []])
def test_in_a_trainers_evaluation_it_is_a_part_of_validation(trackers, board, store):
    model, callback = track_generate(tiny_t5()), EnergyCallback(devices=0, trackers=trackers)
    model.register_forward_pre_hook(lambda *_: board.run(150, 0.05) and None)
    model.generation_config.update(**TEN)
    rows = [{"input_ids": row, "labels": row} for row in prompts(*[6] * 8)["input_ids"]]
    arguments = Seq2SeqTrainingArguments(
        "out", num_train_epochs=2, per_device_train_batch_size=2, per_device_eval_batch_size=4, eval_strategy="epoch",
        predict_with_generate=True, use_cpu=True, disable_tqdm=True, save_strategy="no", report_to=[],
    )  # fmt: skip
    data = {"train_dataset": rows, "eval_dataset": rows, "compute_metrics": lambda _: {}}
    Seq2SeqTrainer(model, arguments, **data, callbacks=[callback]).train()
    record = callback.record
    assert (counts(record), record["task"], record["tasks"]["generate"]["parent"]) == ((96, 160), "train", "validation")
    assert ("tasks_overlap" in record["flags"], len(store.runs())) == (False, trackers is None)


def test_autolog_tracks_every_model_until_it_is_undone(cuda):
    original = GenerationMixin.generate
    autolog(trackers=[], samples=32, unit="image")
    tiny_gpt2().generate(**prompts(5), **TEN)
    tiny_t5().generate(**prompts(7), **TEN)
    autolog(disable=True)
    tiny_gpt2().generate(**prompts(5), **TEN)
    record = flush()
    assert (counts(record), record["tasks"]["generate"]["unit"], GenerationMixin.generate) == (
        (12, 20),
        "token",
        original,
    )


@pytest.mark.parametrize("also_evaluates", [False, True])
def test_a_plain_loop_does_not_take_it_for_validation_or_lose_the_validation_around_it(also_evaluates, cuda, board):
    autolog(trackers=[])
    truth = Truth(model := tiny_gpt2(), board)
    optimizer, evaluations = torch.optim.SGD(model.parameters(), lr=0), []

    def sample():
        model.eval()
        with torch.no_grad():
            evaluations.extend(board.run(90, 0.4) for _ in range(also_evaluates))
            truth.generate(model.generate, **prompts(60, 50), max_new_tokens=60, min_new_tokens=60)
            evaluations.extend(board.run(90, 0.3) for _ in range(also_evaluates))

    for _ in range(3):
        model.train()
        for _ in range(10):
            board.run(250, 0.11)
            optimizer.step()
        sample()
    record = flush()
    assert_true(record, truth, 330, 360)
    tasks = record["tasks"]
    assert (record["task"], tasks["train"]["invocations"], "validation" in tasks) == ("train", 30, also_evaluates)
    if also_evaluates:
        true_j = sum(board.joules(*each).total for each in evaluations)
        assert (tasks["validation"]["invocations"], tasks["validation"]["energy_j"]) == (3, approx(true_j, rel=0.03))


def test_nor_does_it_when_a_call_outlasts_the_loops_patience(cuda, board):
    autolog(trackers=[])
    (model := tiny_gpt2()).register_forward_pre_hook(lambda *_: board.run(100, 4) and None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(10):
        board.run(250, 0.11)
        optimizer.step()
        if step == 5:
            with torch.no_grad():
                model.generate(**prompts(5), **TEN)
    tasks = flush()["tasks"]
    assert (set(tasks), tasks["train"]["busy_s"]) == ({"train", "generate", "prefill", "decode"}, approx(1.1, rel=0.02))


def test_generating_before_a_loops_first_step_or_in_every_step_is_no_validation(cuda, board):
    autolog(trackers=[])
    truth = Truth(model := tiny_gpt2(), board)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(8):
        model.eval()
        with torch.no_grad():
            truth.generate(model.generate, **prompts(60, 50), **TEN)
        model.train()
        board.run(250, 0.23)
        optimizer.step()
    record = flush()
    assert_true(record, truth, 880, 160)
    assert set(record["tasks"]) == {"train", "generate", "prefill", "decode"}


def test_a_request_gets_the_tokens_even_from_a_streamers_thread(cuda, board):
    truth, app = Truth(model := track_generate(tiny_gpt2()), board), FastAPI()
    app.add_middleware(EnergyMiddleware, trackers=[])

    def generate(**more):
        return truth.generate(model.generate, **prompts(30), **TEN, **more)

    @app.get("/twice")
    def twice():
        return [generate().tolist(), generate().tolist()]

    @app.get("/stream")
    def stream():
        streamer = TextIteratorStreamer(Digits(), skip_prompt=True, timeout=60)
        threading.Thread(target=generate, kwargs={"streamer": streamer}).start()
        return StreamingResponse(streamer)

    @app.get("/own")
    def own():
        generate()
        current_call().samples += 3

    client = TestClient(app)
    replies = [client.get(path) for path in ("/twice", "/stream", "/stream", "/own")]
    assert len(replies[1].text.split()) == 10
    record = flush()
    routes = {name: each["samples"] for name, each in record["tasks"].items() if name.startswith("/")}
    assert (routes, counts(record)) == ({"/twice": 20, "/stream": 20, "/own": 3}, (150, 50))
    assert (record["tasks"]["/stream"]["unit"], "tasks_overlap" in record["flags"]) == ("token", False)
    assert sum(record["tasks"]["generate"]["inside"].values()) == approx(1)
