"""Users' own model files, which between them use every part of the interface."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import click_job, fault, refused, same_weights, write
from support.servers import ThreadServer

import slotrec
from slotrec.models import RetrievalModel, TableSpec

OWN = Path(__file__).parent / "own"


def own_job(name, slots, lines, **runner):
    job = click_job(model=str(OWN / name), **{"epochs": 3, **runner})
    write("train.txt", "".join(lines[:-300]))
    write("test.txt", "".join(lines[-300:]))
    config = job.read_text().replace("click user item tag", slots).replace("dense_slots: price:1", "")
    return write(job, config.replace("  model:", "  thread_num: 1\n  model:"))


def histories():
    rng = np.random.default_rng(0)
    seen = [rng.integers(10, size=50 if i % 97 == 0 else 1 + i % 3) for i in range(2000)]
    return ["".join(f"history:{item} " for item in items) + f"next:{(3 * items[-1] + 1) % 10}\n" for items in seen]


@pytest.mark.slow
def test_a_full_softmax_learns_from_the_last_id_of_a_history_whatever_it_is_batched_with():
    job = own_job("next_item.py", "history next", histories())
    together = slotrec.run(job)[-1].metrics
    assert together["accuracy"] == 1
    (alone,) = slotrec.run(job, ["mode=test", "runner.test.init_model_path=ck/2", "dataset.test.batch_size=1"])
    assert alone.metrics == pytest.approx(together, abs=1e-6)


@fault(33)
def test_a_models_closed_vocabulary_is_enforced_line_by_line():
    job = own_job("next_item.py", "history next", ["history:77 next:9\n", "history:1 next:10\n", *histories()])
    with refused(slotrec.DataError, "train.txt:2:", 'slot "next", 0 to 9'):
        slotrec.run(job)
    assert slotrec.run(job, {"hyper_parameters.items": 11})[0].rows == 1702


@pytest.mark.slow
def test_a_model_that_samples_negatives_learns_and_resumes_to_the_same_weights():
    lines = [f"user:{i % 20} item:{1000 + 7 * i % 20}\n" for i in range(1500)]
    job = own_job("two_towers.py", "user item", lines, save_step_interval=7)
    assert slotrec.run(job)[-1].metrics["recall"] == 1
    Path("ck").rename("unbroken")
    shutil.copytree("unbroken/steps/epoch_1_batch_7", "ck/steps/epoch_1_batch_7")
    slotrec.run(job, resume=True)
    assert same_weights("ck/2", "unbroken/2")


def test_a_model_may_have_several_labels():
    items = np.random.default_rng(0).integers(100, size=3000)
    lines = [f"item:{item} click:{item % 2} buy:{item % 2 * int(item < 50)}\n" for item in items]
    job = own_job("two_tasks.py", "item click buy", lines)
    metrics = slotrec.run(job, ["dataset.train.label=click buy"])[-1].metrics
    assert min(metrics["click_auc"], metrics["buy_auc"]) > 0.95
    assert metrics["loss"] == pytest.approx(metrics["click_logloss"] + metrics["buy_logloss"], rel=1e-3)


HEAD = "from slotrec.models import Model\nclass Mine(Model):\n"


@fault(41)
@pytest.mark.parametrize(
    ("model", "source", "phrases"),
    [
        ("deepfn", None, ["job.yaml:", 'Did you mean "deepfm"?']),
        ("rank/mine/model.py", None, ["job.yaml:", "rank/mine/model.py does not exist"]),
        ("rank/dnn/modle.py", None, ["job.yaml:", "does not exist"]),
        ("m.py", "import paddle.fluid as fluid\n", ["is Paddle code"]),
        ("m.py", "x = 1\nimport nothing_of_the_kind\n", ["m.py:2:", "ModuleNotFoundError"]),
        ("m.py", "x = 1\ndef\n", ["m.py:2:", "SyntaxError"]),
        ("m.py", "x = 1\n", ["defines none"]),
        ("m.py", HEAD + "  pass\n", ["has no forward"]),
        ("m.py", HEAD + "  def forward(self, x): return x.fields('t')\n", ['the table "t"']),
        ("m.py", HEAD + "  def forward(self, x): return x.dense.repeat(1, 2)\n", ["one logit a row"]),
        ("m.py", HEAD + "  def forward(self, x): return x.dense\n", ["nothing to train"]),
    ],
)
def test_a_wrong_model_gets_one_clear_error(model, source, phrases):
    if source:
        write(model, source)
    with refused(slotrec.ConfigError, *phrases):
        slotrec.run(click_job(model=model))


def test_an_own_retrieval_model_with_item_slots_recommends_and_is_served():
    class Towers(RetrievalModel):
        item_slots = ("item", "kind")

        def __init__(self, config, schema):
            super().__init__(config, schema)
            self.tables = {"all": TableSpec(dim=8, init_std=0.3, share_ids=False)}

        def encode_query(self, inputs):
            return inputs.pooled("all", "user")

        def encode_item(self, inputs):
            return inputs.pooled("all", "item") + inputs.pooled("all", "kind")

    pairs = [(user, item) for user in range(6) for item in range(12)] * 30
    lines = [f"click:{int(user % 3 == item % 3)} user:{user} item:{item} kind:{item % 3}\n" for user, item in pairs]
    job = own_job("two_towers.py", "click user item kind", lines, save_inference_path="out")
    slotrec.run(job, {"phase.train.model": Towers})
    model = slotrec.load("ck", model=Towers)
    found = model.recommend(["user:4"], 4)
    items, logits = found["item"].to_pylist(), found["score"].to_numpy()
    assert sorted(items) == [1, 4, 7, 10] and model.evaluate("test.txt")["auc"] == 1
    chances = model.predict([{"user": 4, "item": item, "kind": 1} for item in items])
    assert chances == pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-5)
    with ThreadServer("out") as server:
        served = server.post("/v1/retrieve", {"context": {"user": 4}, "k": 3, "exclude": items[:1]})["results"]
    assert [each["item"] for each in served] == items[1:]


@pytest.mark.slow
def test_a_model_of_the_public_sequence_layers_learns_and_its_bundle_scores_alike():
    rng = np.random.default_rng(0)
    rows = [{"history": rng.integers(8, size=1 + i % 4).tolist(), "item": int(rng.integers(8))} for i in range(4000)]
    lines = [
        f"click:{int(item in history)} item:{item}{''.join(f' history:{each}' for each in history)}\n"
        for history, item in map(dict.values, rows)
    ]
    job = own_job("history_layers.py", "click history item", lines, save_inference_path="out")
    assert slotrec.run(job, {"hyper_parameters.optimizer.learning_rate": 0.01})[-1].metrics["auc"] > 0.9
    scores = [
        each.predict(rows[:50])
        for each in (slotrec.load("ck/2", model=OWN / "history_layers.py"), slotrec.load("out/2"))
    ]
    np.testing.assert_allclose(*scores, atol=1e-5)
